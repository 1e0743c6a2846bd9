"""Reading other programs' pickles without running the code that they name.

A pickle is a program for a small stack machine. This machine knows only how to build plain data: it looks each global
up in a short table, calls nothing but checked makers, and counts the work that shared values would multiply.
"""

import datetime
import io
import pickle
import pickletools
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from microdl.serialization._safetensors import MAX_DEPTH

Resolver = Callable[[str, str], Any]  # from a global's module and name to the object

_FREE_WORK, _WORK_PER_BYTE = 10**6, 16  # in values that are hashed or copied
_LITERALS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


def unpickle(
    data: bytes,
    allowed: Mapping[str, Any],
    persistent_load: Callable[[Any], Any] | None = None,
    encoding: str = "latin1",
    resolve: Resolver | None = None,
) -> Any:
    """Load a pickle of plain values and the globals in `allowed`, keyed as "module.name".

    `encoding` is that of Python 2's strings. With `resolve` the pickle is trusted: it runs as Python would run it, and
    `resolve` gives every global that is not in `allowed`.
    """
    if resolve is None:
        return _Machine(_PLAIN_VALUES | dict(allowed), persistent_load, encoding, len(data)).run(data)

    trusted = resolve

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module, name = _modern(module, name)
            return allowed.get(f"{module}.{name}") or trusted(module, name)

        def persistent_load(self, key: Any) -> Any:
            return persistent_load(key) if persistent_load else super().persistent_load(key)

    return Unpickler(io.BytesIO(data), encoding=encoding).load()


def skim(file: Any) -> list[Any]:
    """Move past one pickle and return its persistent ids, in which a global is its name. Nothing else is built."""
    found: list[Any] = []
    _Skimmer({}, found.append, "latin1", 0).run(file)
    return found


def _modern(module: str, name: str) -> tuple[str, str]:
    """A global's name since Python 3 and NumPy 2."""
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    return module.replace("numpy.core.", "numpy._core."), name


@dataclass(slots=True)
class _Cell:
    """A value on the stack or in the memo, measured as if none of its parts were shared."""

    value: Any
    depth: int = 0
    size: int = 1
    nested: bool = False  # once it is part of another value it may not grow, which keeps the measures true


class _Machine:
    def __init__(self, table: Mapping[str, Any], persistent_load: Any, encoding: str, length: int) -> None:
        self.table, self.persistent_load, self.encoding = table, persistent_load, encoding
        self.work_left = _FREE_WORK + _WORK_PER_BYTE * length

    def run(self, source: Any) -> Any:
        stacks: list[list[_Cell]] = [[]]  # every mark starts a new one
        memo: dict[Any, _Cell] = {}
        for opcode, argument, _ in pickletools.genops(source):
            name, takes = opcode.name, opcode.stack_before
            if name == "FRAME" and isinstance(source, bytes) and (argument or 0) > len(source):
                raise ValueError(f"it is cut off: its pickle of {len(source):,} bytes claims a size of {argument:,}")
            if name == "MARK":
                stacks.append([])
            elif name.endswith("PUT") or name == "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stacks[-1][-1]
            elif name.endswith("GET") or name == "DUP":
                stacks[-1].append(stacks[-1][-1] if name == "DUP" else memo[argument])
            elif name != "STOP":
                marked = pickletools.markobject in takes
                parts = stacks.pop() if marked else []
                count = takes.index(pickletools.markobject) if marked else len(takes)
                parts[:0] = reversed([stacks[-1].pop() for _ in range(count)])
                if opcode.stack_after:
                    stacks[-1].append(self.step(name, argument, parts))
        return stacks[-1][-1].value

    def step(self, name: str, argument: Any, parts: list[_Cell]) -> _Cell:
        changes = name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD"))
        cell = parts.pop(0) if changes else _Cell(None, size=1 + len(argument) // 8 if _is_text(argument) else 1)
        for part in parts:
            cell.depth, cell.size, part.nested = max(cell.depth, part.depth + 1), cell.size + part.size, True
        if cell.nested:
            raise ValueError("it holds a value that contains itself")
        if cell.depth > MAX_DEPTH:
            raise ValueError(f"its pickle nests more than {MAX_DEPTH} levels deep")
        if name.startswith(("SETITEM", "DICT")):
            self.spend(sum(key.size for key in parts[::2]))
        elif name.startswith(("ADDITEMS", "FROZENSET", "REDUCE", "NEWOBJ", "BUILD")) or name.endswith("PERSID"):
            self.spend(sum(part.size for part in parts))
        values = [part.value for part in parts]
        cell.value = self.changed(name, cell.value, values) if changes else self.made(name, argument, values)
        return cell

    def spend(self, work: int) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise ValueError("its pickle repeats shared values so often that it would take far too long to build")

    def made(self, name: str, argument: Any, parts: list[Any]) -> Any:
        match name.removeprefix("EMPTY_"):
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(parts)
            case "LIST":
                return parts
            case "DICT":
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case "SET":
                return set()
            case "FROZENSET":
                return frozenset(parts)
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":  # Python 2's, which may be text or data
                data = _as_bytes(argument)
                return data if self.encoding == "bytes" else data.decode(self.encoding, "surrogateescape")
            case "GLOBAL" | "STACK_GLOBAL":
                return self.find(*(parts or argument.split(" ", 1)))
            case "REDUCE" | "NEWOBJ":
                return self.call(parts[0], listed(parts[1]))
            case "PERSID" | "BINPERSID" if self.persistent_load:
                return self.persistent_load(*parts or [argument])
            case _ if name in _LITERALS:
                return _LITERALS[name]
            case _ if argument is not None and name != "INST" and not name.startswith(("EXT", "PERSID")):
                return argument
        raise ValueError(f"its pickle has the instruction {name}, which is not on the allow-list of plain data")

    def find(self, module: Any, name: Any) -> Any:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("its pickle is damaged")
        if (found := self.table.get(".".join(_modern(module, name)))) is None:
            raise ValueError(f"it holds a pickled {module}.{name}, which is not on the allow-list of plain data")
        return found

    def call(self, function: Any, arguments: Any) -> Any:
        if function is _scalar:
            return _array(self.raw(arguments[1]), arguments[0], ())[()]
        if isinstance(function, type):  # a class in the table is a mere value, unless it has a maker
            if function not in _MAKERS:
                raise ValueError(f"it calls {function.__name__}, which is not on the allow-list of plain data")
            return _MAKERS[function](*arguments)
        return function(*arguments)

    def changed(self, name: str, target: Any, parts: list[Any]) -> Any:
        kind = type(target)
        if name.startswith("APPEND") and kind in (list, deque):
            target.extend(parts)
        elif name.startswith("SETITEM") and isinstance(target, dict):
            for key, value in zip(parts[::2], parts[1::2], strict=True):
                target[key] = value
        elif name == "ADDITEMS" and kind is set:
            target.update(parts)
        elif name == "BUILD" and kind is _Unfinished:
            return target.finish(self, parts[0])
        elif name == "BUILD" and isinstance(target, np.dtype):  # the rest of its state can describe pointers
            return np.dtype(target.newbyteorder(parts[0][1]).str)
        elif name == "BUILD" and kind in (OrderedDict, Namespace, SimpleNamespace):
            vars(target).update(dict.items(parts[0]))
        else:
            raise ValueError(f"its pickle changes a {kind.__name__} in a way that is not on the allow-list")
        return target

    def raw(self, data: Any) -> Any:
        """An array's data, which Python 2 wrote as a string."""
        return data.encode(self.encoding, "surrogateescape") if isinstance(data, str) else data


class _Skimmer(_Machine):
    def step(self, name: str, argument: Any, parts: list[_Cell]) -> _Cell:
        values = [part.value for part in parts]
        if name.endswith("GLOBAL"):
            return _Cell((values or argument.split(" "))[-1])
        return _Cell(self.made(name, argument, values) if name.startswith("TUPLE") or "PERSID" in name else argument)


@dataclass
class _Unfinished:
    """Stands in for an object that a pickle makes empty and then gives its state."""

    finish: Callable[[_Machine, Any], Any]


def made_from_state(make: Callable[[Any], Any]) -> Callable[..., Any]:
    """A table's entry for a class whose pickles hold everything in their state."""
    return lambda *_: _Unfinished(lambda machine, state: make(state))


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes | bytearray)


def listed(items: Any = ()) -> Any:
    """`items`, if going through them is work that has been counted."""
    if not isinstance(items, list | tuple | dict):
        raise ValueError(f"its pickle has a {type(items).__name__} in place of a list")
    return items


def _as_bytes(data: bytes | str = b"", encoding: str = "latin1") -> bytes:
    return data.encode("latin1") if isinstance(data, str) else b"" + data


def _dtype(code: str, *_: object) -> np.dtype:
    if not _is_text(code) or (dtype := np.dtype(code)).kind not in "biufcSUO":
        raise ValueError(f"it holds NumPy data of type {code}, which is not on the allow-list of plain data")
    return dtype


def _array(data: Any, dtype: np.dtype, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray:
    if dtype.kind == "O":
        return np.fromiter(listed(data), object).reshape(listed(shape))
    array = np.frombuffer(_as_bytes(data), dtype).astype(dtype.newbyteorder("=").str)
    return array.reshape(listed(shape), order="F" if order == "F" else "C").transpose(axes or range(len(shape)))


def _filled_array(machine: _Machine, state: Any) -> np.ndarray:
    _, shape, dtype, fortran, data = listed(state)
    return _array(machine.raw(data), dtype, shape, "F" if fortran else "C")


def _scalar() -> None:
    """Stands for NumPy's maker of scalars, which the machine runs itself as it knows the encoding."""


_TIMES: list[Any] = [datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone]
_MAKERS: dict[type, Callable[..., Any]] = {
    **{kind: kind for kind in (complex, range, slice, Namespace, SimpleNamespace, *_TIMES)},
    **{kind: lambda items=(), kind=kind: kind(listed(items)) for kind in (set, frozenset, Counter)},
    OrderedDict: lambda pairs=(): OrderedDict(map(listed, listed(pairs))),
    defaultdict: lambda factory=None: defaultdict(factory),
    deque: lambda items=(), limit=None: deque(listed(items), limit),
    bytes: _as_bytes,
    bytearray: lambda *data: bytearray(_as_bytes(*data)),
    np.dtype: _dtype,
}
_NUMPY_TYPES = {np.dtype(code).type for code in "?bhilqBHILQefd"}
_CLASSES = [*_MAKERS, *_NUMPY_TYPES, bool, int, float, str, list, dict]
_PLAIN_VALUES: dict[str, Any] = {
    **{f"{each.__module__}.{each.__name__}": each for each in _CLASSES},
    **{
        f"pathlib{private}.{system}Path": lambda *parts: Path(*parts)
        for private in ("", "._local")
        for system in ("Posix", "Windows")
    },
    "_codecs.encode": _as_bytes,
    "numpy.bool_": np.bool_,
    "numpy._core.multiarray.scalar": _scalar,
}

NUMPY_ARRAYS = {
    "numpy.ndarray": np.ndarray,
    "numpy._core.multiarray._reconstruct": lambda *_: _Unfinished(_filled_array),
    "numpy._core.numeric._frombuffer": _array,
}
