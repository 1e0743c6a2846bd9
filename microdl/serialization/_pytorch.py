"""Reading the zip files that `torch.save` writes: one pickle, whose tensors point into one entry for each storage."""

import os
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from microdl._device import device
from microdl._size import Size
from microdl._tensor import Tensor
from microdl.serialization._safetensors import numpy_dtype
from microdl.serialization._unpickle import unpickle

MAX_EXPANSION = 100  # PyTorch does not compress at all, and weights zipped again by hand shrink very little

_STORAGES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
}


def read(file: IO[bytes], place: Callable[[np.ndarray, str], Tensor]) -> Any:
    """Rebuild the saved object. `place` makes a tensor from an array and the name of the device it was saved from."""
    archive, folder = _open(file)
    contents: dict[str, bytearray] = {}  # views of one storage stay views of one buffer

    def load_storage(record: tuple[Any, ...]) -> tuple[np.ndarray, str]:
        _, type_name, key, location, _ = record
        if key not in contents:
            contents[key] = bytearray(archive.read(f"{folder}/data/{key}"))
        return np.frombuffer(contents[key], numpy_dtype(type_name)), location

    def rebuild_tensor(
        storage: Any, offset: int, shape: Any, strides: Any, requires_grad: bool, *extras: Any
    ) -> Tensor:
        elements, location = storage
        if len(extras) > 1 and extras[1]:
            raise ValueError(f"it holds a tensor with the pending operations {extras[1]}; save a clone() of it")
        return place(_view(elements, offset, shape, strides), location).requires_grad_(requires_grad)

    allowed = {
        **_STORAGES,
        "torch._utils._rebuild_tensor_v2": rebuild_tensor,
        "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor.requires_grad_(requires_grad),
        "torch.Size": Size,
        "torch.device": device,
    }
    return unpickle(archive.read(f"{folder}/data.pkl"), allowed, load_storage)


def _open(file: IO[bytes]) -> tuple[zipfile.ZipFile, str]:
    """The checked archive, and the name of the one folder that holds its entries."""
    size = file.seek(0, os.SEEK_END)
    if not zipfile.is_zipfile(file):
        raise ValueError("it starts as a zip file but has no index at its end, so it was probably cut off")
    archive = zipfile.ZipFile(file)
    claimed = sum(entry.file_size for entry in archive.infolist())
    if claimed > MAX_EXPANSION * size or any(entry.compress_size > size for entry in archive.infolist()):
        raise ValueError(f"its {size:,} bytes claim to hold {claimed:,}; the limit is {MAX_EXPANSION} times the file")

    names = archive.namelist()
    folder = names[0].partition("/")[0]
    if f"{folder}/data.pkl" not in names:
        raise ValueError("it is a zip file, but not one that torch.save wrote")
    if f"{folder}/byteorder" in names and archive.read(f"{folder}/byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine")
    return archive, folder


def _view(elements: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, elements.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min((offset, *shape, *strides)) < 0 or last >= elements.size:
        raise ValueError(f"a tensor of shape {shape} claims more than the {elements.size:,} elements stored for it")
    step = elements.itemsize
    return np.ndarray(shape, elements.dtype, elements.view(np.uint8), offset * step, [step * s for s in strides])
