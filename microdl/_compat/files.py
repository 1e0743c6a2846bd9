"""`torch.save` and `torch.load`, which use PyTorch's own format: a zip file of one pickle and the tensors' bytes."""

import argparse
import contextlib
import importlib
import io
import os
import pickle
import pkgutil
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from microdl._compat.pickling import Pickler
from microdl._tensor import Tensor
from microdl.nn import Parameter
from microdl.serialization._files import FileFormatError, atomic_write
from microdl.serialization._pytorch import _with_attributes
from microdl.serialization._reading import File, MapLocation, read

_ALIGNMENT = 64  # of each tensor in the file, for readers that map it into memory
_PLAIN_GLOBALS = {"collections.OrderedDict", "collections.Counter", "builtins.set", "_codecs.encode"}
_safe_globals: list[Any] = []


def save(
    obj: Any,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Write anything that can be pickled, as a file that PyTorch loads. A path is replaced atomically."""
    _check_pickle_module("save", pickle_module)
    pickler = Pickler(data := io.BytesIO(), pickle_protocol)
    pickler.dump(obj)
    destination: Any = atomic_write(f) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f)
    with destination as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {"data.pkl": data.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            _add(archive, name, content)
        for key, tensor in enumerate(pickler.storages):
            _add(archive, f"data/{key}", tensor.cpu().contiguous().numpy().reshape(-1).view("uint8").data)


def _add(archive: zipfile.ZipFile, name: str, content: bytes | memoryview) -> None:
    entry = zipfile.ZipInfo(f"archive/{name}")
    entry.file_size = entry.compress_size = len(content)
    entry.CRC, large = 0, len(content) * 1.05 > zipfile.ZIP64_LIMIT
    padding = -(archive.start_dir + len(entry.FileHeader(large)) + 4) % _ALIGNMENT
    entry.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
    with archive.open(entry, "w", force_zip64=large) as stream:
        stream.write(content)


def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str | None = None,
) -> Any:
    """Read a file of PyTorch's or microdl's. Code that its pickle names runs only if `weights_only` is False."""
    _check_pickle_module("load", pickle_module)
    if weights_only is not None and not weights_only:
        makers = _MAKERS | {"torch._tensor._rebuild_from_type_v2": _subclass}
        return read(f, map_location, encoding, _imported, makers)
    start = None if isinstance(f, str | os.PathLike) else f.tell()
    try:
        try:
            return read(f, map_location, encoding, None, _MAKERS)
        except FileFormatError as error:
            if "allow-list" not in str(error) or all(each is argparse.Namespace for each in _safe_globals):
                raise
        if not isinstance(f, str | os.PathLike):
            f.seek(start or 0)
        return read(f, map_location, encoding, _vouched_for, _MAKERS)
    except FileFormatError as error:
        if "allow-list" in str(error):
            error.args = (f"{error}. If you trust the file, pass weights_only=False, which runs the code in it",)
        raise


def _check_pickle_module(function: str, module: Any) -> None:
    if module not in (None, pickle):
        raise NotImplementedError(f"microdl's torch.{function} takes no pickle_module but Python's own, got {module!r}")


def _parameter(data: Tensor, requires_grad: bool, hooks: Any = None, state: Any = None) -> Tensor:
    return _with_attributes(Parameter(data, requires_grad), state)


def _subclass(make: Any, kind: Any, arguments: Any, state: Any) -> Tensor:
    tensor = make(*arguments)
    if isinstance(kind, type) and kind is not type(tensor):
        tensor = tensor.detach().as_subclass(kind).requires_grad_(tensor.requires_grad)
    return _with_attributes(tensor, state)


_MAKERS: dict[str, Any] = dict.fromkeys(
    ["torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"], _parameter
)


def _imported(module: str, name: str) -> Any:
    importlib.import_module(module)
    return pkgutil.resolve_name(f"{module}:{name}")


def _vouched_for(module: str, name: str) -> Any:
    path = f"{module}.{name}"
    for each in _safe_globals:
        value, known_as = each if isinstance(each, tuple) else (each, ".".join(Pickler.name_of(each)))
        if known_as == path:
            return value
    if path not in _PLAIN_GLOBALS:
        raise ValueError(f"it holds a pickled {path}, which is not on the allow-list")
    return _imported(module, name)


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` call these classes and functions without `weights_only=False`."""
    _safe_globals.extend(safe_globals)


def get_safe_globals() -> list[Any]:
    """What `add_safe_globals` was given."""
    return list(_safe_globals)


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, for a `with` block."""
    add_safe_globals(added := list(safe_globals))
    try:
        yield
    finally:
        for each in added:
            _safe_globals.remove(each)
