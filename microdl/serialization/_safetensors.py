"""microdl's own format: a safetensors file whose metadata holds, as JSON, the structure around the tensors.

JSON's own values stand for themselves. Anything else is an object with one key, which names its kind.
docs/file-formats.md is the specification.
"""

import json
import math
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from microdl import _dtype
from microdl._device import device
from microdl._size import Size
from microdl._tensor import Tensor

VERSIONS = (1, 2)
MAX_DEPTH = 100

# A subclass stands before its base: the first match names a value's kind.
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"Size": Size, "tuple": tuple, "set": set}

_TYPE_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"} | {
    f"{letter}{bits}": f"{name}{bits}" for letter, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
}


def numpy_dtype(name: str) -> np.dtype:
    """The NumPy type of this name, bfloat16 included."""
    return _dtype.DTYPES[name].numpy if name in _dtype.DTYPES else np.dtype(name)


def serialize(value: Any) -> bytes:
    """The whole file for `value`."""
    import safetensors.numpy

    encoder = _Encoder()
    encoded = encoder.encode(value, ())
    document = {"version": encoder.version, "value": encoded}
    return safetensors.numpy.save(encoder.arrays, {"microdl": json.dumps(document, separators=(",", ":"))})


def deserialize(data: bytes, place: Callable[[np.ndarray, str], Tensor]) -> Any:
    """Rebuild the saved object. `place` makes a tensor from an array and the name of the device it was saved from."""
    import safetensors

    try:
        entries = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"it is cut off or damaged: its header does not fit its {len(data):,} bytes ({error})"
        ) from None
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.pop("__metadata__", None) or {}
    arrays = {name: _to_array(name, entries[name]) for name in header}
    if "microdl" not in metadata:
        return {name: place(array, "cpu") for name, array in arrays.items()}

    try:
        document = json.loads(metadata["microdl"])
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None
    if (version := document["version"]) not in VERSIONS:
        raise ValueError(f"it has format version {version} and this microdl reads up to {VERSIONS[-1]}; upgrade it")
    return _decode(document["value"], arrays, place, depth=0)


class _Encoder:
    """Turns a value into JSON's types, setting its arrays aside under the keys that lead to them."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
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
                name = self._set_aside(value.detach().cpu().numpy(), path)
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
                return {_kind(value, _MAPPINGS) or "dict": pairs}
            case list() | tuple() | set():
                items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
                return items if isinstance(value, list) else {_kind(value, _COLLECTIONS): items}
        where = "obj" + "".join(f"[{key!r}]" for key in path)
        cure = "save its state_dict()" if hasattr(value, "state_dict") else "convert it to one of those"
        raise TypeError(
            f"save: {where} is a {type(value).__name__}, but a file holds only tensors, numeric arrays, "
            f"plain values, and dicts, lists and tuples of them; {cure}"
        )

    def _set_aside(self, array: np.ndarray, path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path)) or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = np.asarray(array, order="C")  # safetensors writes raw memory, whatever the strides
        return name


def _kind(value: Any, kinds: Mapping[str, type]) -> str | None:
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), None)


def _to_array(name: str, entry: Mapping[str, Any]) -> np.ndarray:
    if entry["dtype"] not in _TYPE_NAMES:
        raise ValueError(f"its tensor {name!r} has the unsupported type {entry['dtype']}")
    return np.frombuffer(entry["data"], numpy_dtype(_TYPE_NAMES[entry["dtype"]])).reshape(entry["shape"])


def _decode(node: Any, arrays: Mapping[str, np.ndarray], place: Callable[[np.ndarray, str], Tensor], depth: int) -> Any:
    def decode(child: Any) -> Any:
        return _decode(child, arrays, place, depth + 1)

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
            return place(arrays[name], location).requires_grad_(requires_grad)
        case "array":
            return arrays[content]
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
            return _MAPPINGS[kind]({decode(key): decode(item) for key, item in content})
        case _ if kind in _COLLECTIONS:
            return _COLLECTIONS[kind]([decode(item) for item in content])
    raise ValueError(f"it holds a value of the unknown kind {kind!r}")
