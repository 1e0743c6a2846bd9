"""Reading what `torch.save` writes: one pickle, whose tensors point into storages that lie beside it.

Since PyTorch 1.6 these are the entries of a zip file. Before that they followed one another in a plain stream, and
at the very first they were in a tar file.
"""

import operator
import os
import struct
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from microdl import _dtype
from microdl._device import device
from microdl._size import Size
from microdl._tensor import Tensor
from microdl.serialization._files import Bounded
from microdl.serialization._safetensors import Place, numpy_dtype
from microdl.serialization._unpickle import NUMPY_ARRAYS, Resolver, listed, made_from_state, skim, unpickle

MAX_EXPANSION = 100  # PyTorch does not compress at all, and weights zipped again by hand shrink very little

STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


@dataclass(slots=True)
class _Storage:
    """Views of one storage stay views of one array."""

    elements: np.ndarray
    location: str


class Reader:
    """Rebuilds a saved object."""

    def __init__(self, place: Place, encoding: str, resolve: Resolver | None, makers: Mapping[str, Any]) -> None:
        self.place, self.encoding, self.resolve, self.makers = place, encoding, resolve, makers

    def read_zip(self, file: IO[bytes]) -> Any:
        """The format since PyTorch 1.6."""
        archive, folder = _open_zip(file)
        contents: dict[str, np.ndarray] = {}

        def load_storage(record: tuple[Any, ...]) -> _Storage:
            _, kind, key, location, _ = record
            if (name := f"{folder}/data/{key}") not in contents:
                with archive.open(name) as entry:
                    size = archive.getinfo(name).file_size
                    contents[name] = Bounded(entry, size).read_array(np.dtype(np.uint8), size)
            return _Storage(contents[name].view(_element_type(kind)), location)

        return self._unpickle(archive.read(f"{folder}/data.pkl"), load_storage)

    def read_stream(self, source: IO[bytes]) -> Any:
        """Five pickles (a magic number, a version, the machine, the object, its storages' keys), then the storages."""
        file = Bounded(source)
        for _ in range(3):
            skim(file)
        data, records = _next_pickle(file)
        kinds = {_key(record[2]): record[1] for record in records if record[0] == "storage"}
        contents = {key: _read_storage(file, kinds[_key(key)]) for key in _plain(file)}

        def load_storage(record: tuple[Any, ...]) -> Any:
            if len(record) == 4:  # a module's class, with its source code
                return record[1]
            _, _, key, location, _, part = record
            elements = contents[_key(key)]
            return _Storage(elements if part is None else elements[part[1] : part[1] + part[2]], _key(location))

        return self._unpickle(data, load_storage)

    def read_tar(self, source: IO[bytes]) -> Any:
        """Lists of storages and of tensors, and a pickle that names them by number."""
        size, found = Bounded(source).left, {}
        with tarfile.open(fileobj=source, mode="r:") as archive:

            def entry(name: str) -> Bounded:
                if name not in archive.getnames() or (member := archive.getmember(name)).size > size:
                    raise ValueError("it is a tar file, but not one that torch.save wrote")
                return Bounded(archive.extractfile(member), member.size)

            file = entry("storages")
            for _ in range(_plain(file)):
                key, location, kind = _plain(file)
                found[key] = _Storage(_read_storage(file, kind), location)
            for key, root, start, length in _plain(file):
                found[key] = _Storage(found[root].elements[start : start + length], found[root].location)
            file, tensors = entry("tensors"), {}
            for _ in range(_plain(file)):
                key, root, _ = _plain(file)
                (rank,) = struct.unpack("<i4x", file.read(8))
                *layout, offset = file.read_array(np.dtype("<i8"), 2 * rank + 1).tolist()
                tensors[key] = self._tensor(found[root], offset, layout[:rank], layout[rank:])
            file, objects = entry("pickle"), found | tensors
            return self._unpickle(file.read(file.left), lambda key: key[0] if type(key) is tuple else objects[int(key)])

    def _unpickle(self, data: bytes, load_storage: Callable[[Any], Any]) -> Any:
        allowed = _NAMES | {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
            "torch._tensor._rebuild_from_type_v2": _rebuilt,
            "torch.Tensor": "Tensor",
            "torch.Size": lambda sizes=(): Size(_sizes(sizes)),
            "torch.device": lambda *where: device(*where),
            "torch.torch_version.TorchVersion": lambda text: "" + text,
        }
        if self.resolve is None:
            # Before PyTorch 0.4, a parameter's state was (data, grad, hooks, requires_grad, volatile).
            old = made_from_state(lambda state: _parameter(state[0], state[3]))
            allowed |= NUMPY_ARRAYS | {"torch.nn.parameter.Parameter": old, "torch.autograd.variable.Variable": old}
            old = made_from_state(lambda state: self._tensor(*listed(state)))
            allowed |= dict.fromkeys(_OLD_TENSORS, old)
        return unpickle(data, allowed | dict(self.makers), load_storage, self.encoding, self.resolve)

    def _tensor(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, requires_grad: bool = False, *extras: Any
    ) -> Tensor:
        if len(extras) > 1 and extras[1]:
            raise ValueError(f"it holds a tensor with the pending operations {extras[1]}; save a clone() of it")
        array = _view(storage.elements, operator.index(offset), _sizes(shape), _sizes(strides))
        return self.place(array, storage.location).requires_grad_(requires_grad)


_NAMES: dict[str, Any] = {
    **{f"torch{cuda}.{name}": name for name in STORAGES for cuda in ("", ".cuda")},
    **{f"torch.{name}": each for name, each in _dtype.DTYPES.items()},
}
_OLD_TENSORS = [name.replace("Storage", "Tensor") for name in _NAMES if name.endswith("Storage")]


def _parameter(tensor: Tensor, requires_grad: bool, hooks: Any = None, state: Any = None) -> Tensor:
    return _with_attributes(tensor.requires_grad_(requires_grad), state)


def _rebuilt(make: Any, kind: Any, arguments: Any, state: Any) -> Tensor:
    if getattr(make, "__func__", None) is not Reader._tensor:
        raise ValueError("it holds a kind of tensor that is not on the allow-list")
    return _with_attributes(make(*listed(arguments)), state)


def _with_attributes(tensor: Tensor, state: Any) -> Tensor:
    """Set what a script had set on the tensor. Names that a tensor has of itself are not the file's to replace."""
    own = dir(Tensor) if state else ()
    vars(tensor).update({name: value for name, value in dict.items(state or {}) if name not in own})
    return tensor


def _sizes(values: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, listed(values)))


def _key(text: Any) -> str:
    return text.decode("latin1") if isinstance(text, bytes) else "" + text


def _element_type(storage: Any) -> np.dtype:
    if _key(storage) not in STORAGES:
        raise ValueError(f"it holds a {storage}, whose type is not supported")
    return numpy_dtype(STORAGES[storage])


def _next_pickle(file: Bounded) -> tuple[bytes, list[Any]]:
    """The bytes of the next pickle, and its persistent ids."""
    left = file.left
    records = skim(file)
    file.back(length := left - file.left)
    return file.read(length), records


def _plain(file: Bounded) -> Any:
    return unpickle(_next_pickle(file)[0], _NAMES | dict.fromkeys(_OLD_TENSORS, "Tensor"))


def _read_storage(file: Bounded, kind: Any) -> np.ndarray:
    return file.read_array(_element_type(kind), file.read_array(np.dtype("<i8"), 1).item())


def _open_zip(file: IO[bytes]) -> tuple[zipfile.ZipFile, str]:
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
