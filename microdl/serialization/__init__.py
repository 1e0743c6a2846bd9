"""Saving and loading tensors, and the dicts and lists around them."""

import os
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np

from microdl._device import device
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.serialization import _safetensors
from microdl.serialization._files import atomic_write, reading

__all__ = ["load", "save"]

_File = str | os.PathLike[str] | IO[bytes]
_MapLocation = str | device | Mapping[str, str | device] | Callable[[Tensor, str], Tensor | None] | None

_OLD_PYTORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")


def save(
    obj: Any,
    f: _File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Write tensors and plain values, nested in dicts, lists and tuples, to one safetensors file.

    `f` is a path or a binary file object. A path is replaced atomically: if the write fails or the process dies,
    the old file is still there. Nothing is pickled, so the arguments that pick PyTorch's format have no effect.
    """
    _check_pickle_module("save", pickle_module)
    data = _safetensors.serialize(obj)
    if isinstance(f, str | os.PathLike):
        with atomic_write(f) as file:
            file.write(data)
    else:
        f.write(data)


def load(
    f: _File,
    map_location: _MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str | None = None,
) -> Any:
    """Read a file written by `save`, a plain safetensors file, or a PyTorch zip file (`.pt`, `.pth`) of tensors.

    Tensors return to the device they were saved from, unless `map_location` gives another: a device, a dict from saved
    device names to devices, or a function of the tensor (on the CPU) and its saved device's name that returns a tensor.
    No code from the file runs, whatever `weights_only` says, and the file is read into memory, whatever `mmap` says.
    `encoding` concerns only Python 2's files, which are in a format that is refused.
    """
    _check_pickle_module("load", pickle_module)
    if isinstance(f, str | os.PathLike):
        with open(f, "rb") as file:
            return load(file, map_location)

    place = partial(_place, map_location)
    with reading(getattr(f, "name", "the file object")):
        start = f.tell()
        head = f.read(32)
        f.seek(start)
        if head[8:9] == b"{" and head[4:8] == bytes(4):  # the header's 64-bit length, then its JSON
            return _safetensors.deserialize(f.read(), place)
        if head.startswith(b"PK\x03\x04"):
            from microdl.serialization import _pytorch

            return _pytorch.read(f, place)
        if _OLD_PYTORCH_MAGIC in head:
            raise ValueError("it is in the format of PyTorch before 1.6; load and save it with a newer PyTorch")
        found = f"starts with {head!r}" if head else "has no bytes to read"
        raise ValueError(f"expected a safetensors file or a PyTorch zip file, but it {found}")


def _place(map_location: _MapLocation, array: np.ndarray, location: str) -> Tensor:
    tensor = from_numpy(array)
    target: str | device = location
    if callable(map_location):
        if (placed := map_location(tensor, location)) is not None:
            return placed
    elif isinstance(map_location, Mapping):
        target = map_location.get(location, location)
    elif map_location is not None:
        target = map_location
    try:
        return tensor.to(target)
    except (RuntimeError, ValueError, ImportError) as error:
        raise ValueError(f"its tensors cannot go to {target}; pass map_location='cpu' ({error})") from error


def _check_pickle_module(function: str, module: Any) -> None:
    if module not in (None, pickle):
        raise ValueError(f"{function}: pickle_module is not supported, since microdl neither writes nor runs pickles")
