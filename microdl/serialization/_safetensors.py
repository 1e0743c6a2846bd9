"""microdl's own format: a safetensors file whose metadata holds, as JSON, the structure around the tensors.

JSON's own values stand for themselves. Anything else is an object with one key, which names its kind.
docs/file-formats.md is the specification.
"""

import json
import math
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from microdl import _dtype
from microdl._device import device
from microdl._engine import values_of
from microdl._size import Size
from microdl._tensor import Tensor
from microdl.serialization._files import CHUNK_BYTES, Bounded

Place = Callable[[np.ndarray, str], Tensor]  # makes a tensor from an array and the device that it was saved from

VERSIONS = (1, 2)
MAX_DEPTH = 100
MAX_HEADER_BYTES = 10**8  # the format's own limit
_MAX_RANK = 64

# A subclass stands before its base: the first match names a value's kind.
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"Size": Size, "tuple": tuple, "set": set}

_TYPE_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"} | {
    f"{letter}{bits}": f"{name}{bits}" for letter, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
}
_TYPE_CODES = {name: code for code, name in _TYPE_NAMES.items()}


def numpy_dtype(name: str) -> np.dtype:
    """The NumPy type of this name, bfloat16 included."""
    return _dtype.DTYPES[name].numpy if name in _dtype.DTYPES else np.dtype(name)


def serialize(value: Any) -> Iterator[bytes]:
    """The file for `value`, a piece at a time. A value that cannot be saved raises at once, before the first piece."""
    encoder = _Encoder()
    encoded = encoder.encode(value, ())
    document = {"version": encoder.version, "value": encoded} | ({"metadata": encoder.notes} if encoder.notes else {})
    header: dict[str, Any] = {"__metadata__": {"microdl": json.dumps(document, separators=(",", ":"))}}
    stored, end = sorted(encoder.arrays.items(), key=lambda item: -item[1].itemsize), 0  # so that each is aligned
    for name, array in stored:
        start, end = end, end + math.prod(array.shape) * array.itemsize
        header[name] = {"dtype": _TYPE_CODES[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"save: the plain values take {len(text):,} bytes, past {MAX_HEADER_BYTES:,}; use tensors")
    return chain([len(text).to_bytes(8, "little"), text], *(_pieces(array) for _, array in stored))


def _pieces(stored: Tensor | np.ndarray) -> Iterator[bytes]:
    """The elements, little-endian and in C order, whatever their order in memory."""
    array = values_of(stored) if isinstance(stored, Tensor) else np.asarray(stored)
    bits = np.dtype(f"u{array.itemsize}")
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    array = array.view(bits if array.dtype.isnative else bits.newbyteorder())
    for chunk in np.nditer(array, flags, None, bits.newbyteorder("<"), "C", buffersize=CHUNK_BYTES // bits.itemsize):
        yield np.asarray(chunk).tobytes()


def _read_header(file: Bounded) -> tuple[dict[str, Any], dict[str, str]]:
    """The entries of the tensors, in the order of their data and checked against the file's size, and the metadata."""
    misfit = ValueError(f"it is cut off or damaged: its header does not fit its {file.left:,} bytes")
    if (length := int.from_bytes(file.read(8), "little")) > min(file.left, MAX_HEADER_BYTES):
        raise misfit
    header = _parsed(file.read(length))
    metadata, end = header.pop("__metadata__", None) or {}, 0
    entries = dict(sorted(header.items(), key=lambda item: item[1]["data_offsets"]))
    for name, entry in entries.items():
        if entry["dtype"] not in _TYPE_NAMES:
            raise ValueError(f"its tensor {name!r} has the unsupported type {entry['dtype']}")
        entry["dtype"], shape = numpy_dtype(_TYPE_NAMES[entry["dtype"]]), entry["shape"]
        if len(shape) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"its tensor {name!r} has an impossible shape")
        start, end = end, end + math.prod(shape) * entry["dtype"].itemsize
        if entry["data_offsets"] != [start, end]:
            raise misfit
    if end != file.left:
        raise misfit
    return entries, metadata


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None


def deserialize(source: IO[bytes], place: Place) -> Any:
    """Rebuild the saved object."""
    file = Bounded(source)
    entries, metadata = _read_header(file)
    document = _parsed(metadata["microdl"]) if "microdl" in metadata else None
    if document is not None and (version := document["version"]) not in VERSIONS:
        raise ValueError(f"it has format version {version} and this microdl reads up to {VERSIONS[-1]}; upgrade it")
    arrays = {
        name: file.read_array(entry["dtype"], math.prod(entry["shape"])).reshape(entry["shape"])
        for name, entry in entries.items()
    }
    if document is None:
        return {name: place(array, "cpu") for name, array in arrays.items()}
    decoder = _Decoder(arrays, place)
    value = decoder.decode(document["value"])
    for number, note in document.get("metadata", ()):
        decoder.ordered[number]._metadata = decoder.decode(note)
    return value


class _Encoder:
    """Turns a value into JSON's types, setting its arrays aside under the keys that lead to them."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}  # tensors too, which leave their device one at a time
        self.ordered = 0  # the OrderedDicts so far
        self.notes: list[Any] = []  # the `_metadata` of those that are a `state_dict`, by their numbers
        self.version = 1  # the lowest that has every kind so far, so that older releases can read most files

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"save: the object contains itself or is nested more than {MAX_DEPTH} levels deep")
        match value:
            case np.bool_() | np.integer() | np.floating():
                return self.encode(value.item(), path)
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case None | int() | float() | str():
                return value
            case Tensor():
                if value.is_meta:
                    raise ValueError(f"save: {_where(path)} is on the meta device, and has no values")
                name = self._set_aside(value, path)
                return {"tensor": [name, str(value.device), value.requires_grad]}
            case np.ndarray() if value.dtype.name in _TYPE_NAMES.values():
                return {"array": self._set_aside(value, path)}
            case bytes():
                return {"bytes": value.hex()}
            case Path():
                self.version = 2
                return {"Path": str(value)}
            case Namespace():
                self.version = 2
                return {"Namespace": self.encode(vars(value), path)["dict"]}
            case device():
                return {"device": str(value)}
            case _dtype.dtype():
                return {"dtype": value.name}
            case Mapping():
                pairs = [[self.encode(key, path), self.encode(item, (*path, key))] for key, item in value.items()]
                if isinstance(value, OrderedDict):
                    self.ordered += 1
                    if hasattr(value, "_metadata"):
                        self.notes.append([self.ordered - 1, self._note(value._metadata, path)])
                return {_kind(value, _MAPPINGS) or "dict": pairs}
            case list() | tuple() | set():
                items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
                return items if isinstance(value, list) else {_kind(value, _COLLECTIONS): items}
        cure = "save its state_dict()" if hasattr(value, "state_dict") else "convert it to one of those"
        raise TypeError(
            f"save: {_where(path)} is a {type(value).__name__}, but a file holds only tensors, numeric arrays, "
            f"plain values, and dicts, lists and tuples of them; {cure}"
        )

    def _note(self, metadata: Any, path: tuple[Any, ...]) -> Any:
        counted = self.ordered, self.notes
        self.notes = []
        note = self.encode(metadata, (*path, "_metadata"))
        self.ordered, self.notes = counted
        return note

    def _set_aside(self, array: Tensor | np.ndarray, path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path)) or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = array
        return name


def _kind(value: Any, kinds: Mapping[str, type]) -> str | None:
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), None)


def _where(path: tuple[Any, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


class _Decoder:
    def __init__(self, arrays: Mapping[str, np.ndarray], place: Place) -> None:
        self.arrays, self.place = arrays, place
        self.ordered: list[Any] = []  # the OrderedDicts, in the order in which they end

    def decode(self, node: Any, depth: int = 0) -> Any:
        def decode(child: Any) -> Any:
            return self.decode(child, depth + 1)

        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        if isinstance(node, list):
            return [decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        match kind:
            case "tensor":
                name, location, requires_grad = content
                return self.place(self.arrays[name], location).requires_grad_(requires_grad)
            case "array":
                return self.arrays[content]
            case "float":
                return float(content)
            case "bytes":
                return bytes.fromhex(content)
            case "Path":
                return Path(content)
            case "Namespace":
                return Namespace(**{name: decode(item) for name, item in content})
            case "device":
                return device(content)
            case "dtype":
                return _dtype.DTYPES[content]
            case _ if kind in _MAPPINGS:
                mapping = _MAPPINGS[kind]({decode(key): decode(item) for key, item in content})
                self.ordered += [mapping] * (kind == "OrderedDict")
                return mapping
            case _ if kind in _COLLECTIONS:
                return _COLLECTIONS[kind]([decode(item) for item in content])
        raise ValueError(f"it holds a value of the unknown kind {kind!r}")
