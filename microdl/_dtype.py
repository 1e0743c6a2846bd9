"""Element types and PyTorch's rules for mixing them."""

from __future__ import annotations

import builtins
import functools
import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from microdl._errors import DTypeError

__all__ = [
    "bfloat16", "bool", "can_cast", "dtype", "finfo", "float16", "float32", "float64", "get_default_dtype", "iinfo",
    "int8", "int16", "int32", "int64", "promote_types", "set_default_dtype", "uint8",
]  # fmt: skip

BOOLEAN, INTEGER, FLOATING = range(3)  # kinds; mixing two gives the higher
DTYPES: dict[str, dtype] = {}
prefix = "microdl"  # of the names that types print. `as_torch` changes it, as programs compare such text


class dtype:
    """The type of a tensor's elements, such as `microdl.float32`."""

    is_complex = False

    def __init__(self, name: str, kind: int, itemsize: int) -> None:
        self.name, self._kind, self.itemsize = name, kind, itemsize
        self.is_floating_point = kind == FLOATING
        self.is_signed = name not in ("bool", "uint8")
        DTYPES[name] = self

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The same type in NumPy."""
        if self.name == "bfloat16":
            importlib.import_module("ml_dtypes")  # teaches NumPy the name
        return np.dtype(self.name)

    def __repr__(self) -> str:
        return f"{prefix}.{self.name}"

    def __reduce__(self) -> str:
        return self.name


bool = dtype("bool", BOOLEAN, 1)
uint8 = dtype("uint8", INTEGER, 1)
int8 = dtype("int8", INTEGER, 1)
int16 = dtype("int16", INTEGER, 2)
int32 = dtype("int32", INTEGER, 4)
int64 = dtype("int64", INTEGER, 8)
float16 = dtype("float16", FLOATING, 2)
bfloat16 = dtype("bfloat16", FLOATING, 2)
float32 = dtype("float32", FLOATING, 4)
float64 = dtype("float64", FLOATING, 8)

HALF_TYPES = (float16, bfloat16)  # for storage only: arithmetic on them is done in float32
_default = float32


def get_default_dtype() -> dtype:
    """The type that Python floats and new floating-point tensors get."""
    return _default


def set_default_dtype(d: dtype) -> None:
    """Choose the type that Python floats and new floating-point tensors get."""
    global _default
    if not (isinstance(d, dtype) and d.is_floating_point):
        raise DTypeError(f"set_default_dtype needs a floating-point dtype, got {d!r}")
    _default = d


@functools.cache
def from_numpy_dtype(numpy_dtype: np.dtype[Any]) -> dtype:
    """The microdl type for a NumPy type."""
    if numpy_dtype.name not in DTYPES or not numpy_dtype.isnative:
        raise DTypeError(f"a tensor holds one of {', '.join(DTYPES)} in native byte order, got {numpy_dtype}")
    return DTYPES[numpy_dtype.name]


def as_dtype(value: object) -> dtype:
    """A `dtype=` argument as a dtype; Python's float, int and bool stand for the widest of their kind."""
    if isinstance(value, dtype):
        return value
    for python_type, meaning in ((float, float64), (int, int64), (builtins.bool, bool)):
        if value is python_type:
            return meaning
    raise DTypeError(f"dtype must be a microdl dtype such as microdl.float32, got {value!r}")


def of_number(number: float) -> dtype:
    """The type that a Python number takes when nothing else decides."""
    return bool if isinstance(number, builtins.bool) else int64 if isinstance(number, int) else _default


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest type that holds the values of both."""
    if type1._kind != type2._kind:
        return max(type1, type2, key=lambda each: each._kind)
    if type1 in HALF_TYPES and type2 in HALF_TYPES:
        return type1 if type1 is type2 else float32
    if type1._kind == INTEGER:
        return from_numpy_dtype(np.promote_types(type1.numpy, type2.numpy))
    return max(type1, type2, key=lambda each: each.itemsize)


def common_type(*ranks: Iterable[dtype]) -> dtype:
    """Promote within each rank (tensors, 0-d tensors, numbers); a later rank counts only if its kind is higher."""
    winners = [functools.reduce(promote_types, types) for rank in ranks if (types := list(rank))]
    return max(winners, key=lambda each: each._kind)


def can_cast(from_: dtype, to: dtype) -> builtins.bool:
    """Whether a result of one type may be written in place into a tensor of the other."""
    return from_._kind <= to._kind


class finfo:
    """The limits of a floating-point type: `bits`, `eps`, `min`, `max`, `tiny`, `smallest_normal`, `resolution`."""

    def __init__(self, type: dtype | None = None) -> None:
        type = type or _default
        is_numpys = issubclass(type.numpy.type, np.number)
        limits = (np if is_numpys else importlib.import_module("ml_dtypes")).finfo(type.numpy)
        self.dtype, self.bits = type.name, limits.bits
        self.eps, self.resolution = float(limits.eps), float(limits.resolution)
        self.min, self.max = float(limits.min), float(limits.max)
        self.tiny = self.smallest_normal = float(limits.tiny)


class iinfo:
    """The limits of an integer type: `bits`, `min`, `max`."""

    def __init__(self, type: dtype) -> None:
        limits = np.iinfo(type.numpy)
        self.dtype, self.bits, self.min, self.max = type.name, limits.bits, limits.min, limits.max
