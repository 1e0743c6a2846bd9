"""The values that records hold, to and from what JSON can hold. Only the registered classes are ever built."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import reprlib
from collections.abc import Callable
from typing import Any, Self

from microdl._dtype import DTYPES, dtype
from microdl._kernels.axis_maps import Adaptive, AxisMap, Interpolation, Padding, Sliding

MAX_DEPTH = 8  # of the lists and objects in one record
MAX_TABLE = 2**24  # entries for one axis of a pooling or resampling, which is expanded just to check a shape

FORMER: dict[str, Callable[[dict[str, Any]], tuple[str, dict[str, Any]]]] = {}  # a record's present name and fields
_BUILDERS: dict[str, Callable[[], Any]] = {}


def register(*classes: type, **builders: Callable[[], type]) -> None:
    """Allow some dataclasses in stored graphs. There are many record classes, so each is built on first use."""
    _BUILDERS.update({each.__name__: functools.partial(lambda kind: kind, each) for each in classes}, **builders)


def class_named(name: Any) -> Any:
    """The registered class of that name, or None."""
    return _BUILDERS[name]() if name in _BUILDERS else None


register(Adaptive, Interpolation, Padding, Sliding)


class Serializable:
    """A frozen dataclass that converts to and from a dict of plain values, by field name."""

    def to_dict(self) -> dict[str, Any]:
        """The class's name under "type", and each field under its own."""
        return encode(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The inverse of `to_dict`. The result is checked as `create` would check it."""
        if not isinstance(value := decode(data), cls):
            raise ValueError(f"expected a {cls.__name__}, got {reprlib.repr(data)}")
        return value

    def _check(self) -> None:
        """Raise unless the fields agree with one another."""


def encode(value: Any) -> Any:
    """`value` as None, bools, finite numbers, strings, lists and dicts."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if isinstance(value, dtype):
        return {"type": "dtype", "value": value.name}
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, tuple):
        return list(map(encode, value))
    if class_named(name := type(value).__name__) is not type(value):
        raise TypeError(f"{name} is not built into microdl, and a stored graph holds no code")
    return {"type": name} | {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}


def decode(data: Any, depth: int = 0) -> Any:
    """The inverse of `encode`."""
    if not isinstance(data, (list, tuple, dict)):
        return data
    if depth > MAX_DEPTH:
        raise ValueError(f"values are nested more than {MAX_DEPTH} deep")
    if not isinstance(data, dict):
        return tuple(decode(each, depth + 1) for each in data)
    fields = {key: decode(each, depth + 1) for key, each in data.items()}
    name = fields.pop("type", None)
    if name == "float" and fields.get("value") in ("inf", "-inf", "nan"):
        return math.nan if fields["value"] == "nan" else float(fields["value"])
    if name == "dtype" and fields.get("value") in DTYPES:
        return DTYPES[fields["value"]]
    if name in FORMER:
        name, fields = FORMER[name](fields)
    if (kind := class_named(name)) is None:
        raise ValueError(f"unknown type {reprlib.repr(fields.get('value', name))}")
    if fields.keys() != set(expected := [field.name for field in dataclasses.fields(kind)]):
        raise ValueError(f"{name} needs the fields {expected}, got {reprlib.repr(list(fields))}")
    value = kind(**fields)
    if isinstance(value, AxisMap):
        _check_axis(value)
    else:
        value._check()
    return value


def _check_axis(axis: AxisMap) -> None:
    for field in dataclasses.fields(axis):
        if type(getattr(axis, field.name)).__name__ not in str(field.type).split(" | "):
            raise ValueError(f"{type(axis).__name__} needs its {field.name} to be {field.type}, got {axis}")
    if getattr(axis, "divisor", 1) == 0:  # its weights would be NaN, even outside the input
        raise ValueError(f"{axis} needs a divisor other than 0")
    taps = max(getattr(axis, "kernel", 1), getattr(axis, "step", 1))
    if max(axis.size, axis.length * taps) > MAX_TABLE:
        raise ValueError(f"{axis} has more than {MAX_TABLE} entries")
