"""Telling a file's format from its first bytes, and putting its tensors on their devices."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np

from microdl._device import device
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.serialization import _safetensors
from microdl.serialization._files import reading

File = str | os.PathLike[str] | IO[bytes]
MapLocation = str | device | Mapping[str, str | device] | Callable[[Tensor, str], Tensor | None] | None

_OLD_PYTORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019"), b"119547037146038801333356"  # by the pickle's protocol


def read(
    f: File,
    map_location: MapLocation = None,
    encoding: str | None = None,
    resolve: Callable[[str, str], Any] | None = None,
    makers: Mapping[str, Any] | None = None,
) -> Any:
    """What `load` does. With `resolve` a PyTorch file is trusted, and that gives the globals that its pickle names.

    `makers` replace the reader's own, under names such as "torch._utils._rebuild_parameter".
    """
    if isinstance(f, str | os.PathLike):
        with open(f, "rb") as file:
            return read(file, map_location, encoding, resolve, makers)

    place = partial(_place, map_location)
    with reading(getattr(f, "name", "the file object")):
        start = f.tell()
        head = f.read(512)
        f.seek(start)
        if head[8:9] == b"{" and head[4:8] == bytes(4):  # the header's 64-bit length, then its JSON
            return _safetensors.deserialize(f, place)

        from microdl.serialization._pytorch import Reader

        reader = Reader(place, encoding or "utf-8", resolve, makers or {})
        if head.startswith(b"PK\x03\x04"):
            return reader.read_zip(f)
        if any(magic in head[:32] for magic in _OLD_PYTORCH_MAGIC):
            return reader.read_stream(f)
        if head[257:262] == b"ustar":
            return reader.read_tar(f)
        found = f"starts with {head[:32]!r}" if head else "has no bytes to read"
        raise ValueError(f"expected a safetensors file or one that PyTorch saved, but it {found}")


def _place(map_location: MapLocation, array: np.ndarray, location: str) -> Tensor:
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
