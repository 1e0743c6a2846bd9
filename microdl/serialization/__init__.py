"""Saving and loading tensors, and the dicts and lists around them."""

import os
import pickle
from contextlib import nullcontext
from typing import Any

from microdl.serialization import _safetensors
from microdl.serialization._files import atomic_write
from microdl.serialization._reading import File, MapLocation, read

__all__ = ["load", "save"]


def save(
    obj: Any,
    f: File,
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
    pieces = _safetensors.serialize(obj)
    with atomic_write(f) if isinstance(f, str | os.PathLike) else nullcontext(f) as file:
        for piece in pieces:
            file.write(piece)


def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str | None = None,
) -> Any:
    """Read a file written by `save`, a plain safetensors file, or a PyTorch file (`.pt`, `.pth`) of plain data.

    Tensors return to the device they were saved from, unless `map_location` gives another: a device, a dict from saved
    device names to devices, or a function of the tensor (on the CPU) and its saved device's name that returns a tensor.
    No code from the file runs, whatever `weights_only` says, and the file is read into memory, whatever `mmap` says.
    `encoding` is that of the strings in Python 2's files: UTF-8 by default, or "bytes" to leave them as they are.
    """
    _check_pickle_module("load", pickle_module)
    return read(f, map_location, encoding)


def _check_pickle_module(function: str, module: Any) -> None:
    if module not in (None, pickle):
        raise ValueError(f"{function}: pickle_module is not supported, since microdl neither writes nor runs pickles")
