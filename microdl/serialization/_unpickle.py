"""Reading other programs' pickles without running the code that they name.

A pickle reaches the outside world only through the globals that it asks for by name. Here each name is looked up in a
short table of stand-ins, which check their arguments and build plain data.
"""

import io
import pickle
import pickletools
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from microdl.serialization._safetensors import MAX_DEPTH


def unpickle(data: bytes, allowed: Mapping[str, Any], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Load a pickle of plain values, NumPy numbers and the globals in `allowed`, keyed as "module.name"."""
    _dry_run(data)
    table = {**_PLAIN_VALUES, **allowed}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = table.get(f"{module}.{name}".replace("numpy.core.", "numpy._core."))  # NumPy 2 renamed it
            if found is None:
                raise ValueError(f"it holds a pickled {module}.{name}, which is not on the allow-list of plain data")
            # A pickle can set attributes on whatever it is handed, so it gets a throwaway wrapper.
            if found is Namespace:  # pickles make one by `__new__`, which takes a class
                return type("Maker", (), {"__new__": lambda _: Namespace()})
            return (lambda *arguments: found(*arguments)) if callable(found) else found

        def persistent_load(self, key: Any) -> Any:
            return persistent_load(key) if persistent_load else super().persistent_load(key)

    return Unpickler(io.BytesIO(data), encoding="latin1").load()  # Python 2 wrote bytes as strings


def _dry_run(data: bytes) -> None:
    """Refuse what would harm the unpickler: a false size, which it allocates, or nesting that overflows its C stack."""
    stacks: list[list[int]] = [[]]  # the depth of each value on the pickle's stack; every mark starts a new list
    memo: dict[Any, int] = {}
    for opcode, argument, _ in pickletools.genops(data):
        name, takes = opcode.name, opcode.stack_before
        if name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(data):
            raise ValueError(f"its pickle of {len(data):,} bytes claims a size of {argument:,}")
        if name == "MARK":
            stacks.append([])
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stacks[-1][-1]
        elif name.endswith("GET") or name == "DUP":
            stacks[-1].append(stacks[-1][-1] if name == "DUP" else memo[argument])
        else:
            marked = pickletools.markobject in takes
            parts = stacks.pop() if marked else []
            parts += [stacks[-1].pop() for _ in range(takes.index(pickletools.markobject) if marked else len(takes))]
            container = parts.pop() if name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD")) else 0
            depth = max(container, max(parts, default=-1) + 1)
            if depth > MAX_DEPTH:
                raise ValueError(f"its pickle nests more than {MAX_DEPTH} levels deep")
            stacks[-1] += [depth] * len(opcode.stack_after)


class _NumberType:
    """Stands in for numpy.dtype, whose own pickled state can describe pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise ValueError(f"it holds NumPy data of type {self.dtype}, and only numbers are on the allow-list")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _array(data: bytes | str, kind: _NumberType, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(_as_bytes(data), kind.dtype).reshape(shape, order=order)


def _as_bytes(data: bytes | str, encoding: str = "latin1") -> bytes:
    return data.encode("latin1") if isinstance(data, str) else data


class _PendingArray:
    """Stands in for an array, which a pickle makes empty and then fills. `np.asarray` gives the result."""

    def __init__(self, *_: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, data = state
        self.array = _array(data, kind, shape, "F" if fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array, dtype, copy=copy)


_PLAIN_VALUES = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "argparse.Namespace": Namespace,
    **{f"pathlib{private}.{system}Path": Path for private in ("", "._local") for system in ("Posix", "Windows")},
    "builtins.set": set,
    "__builtin__.set": set,
    "_codecs.encode": _as_bytes,
    "numpy.dtype": _NumberType,
    "numpy._core.multiarray.scalar": lambda kind, data: _array(data, kind, ()).item(),
}

NUMPY_ARRAYS = {
    "numpy.ndarray": _PendingArray,
    "numpy._core.multiarray._reconstruct": _PendingArray,
    "numpy._core.numeric._frombuffer": _array,
}
