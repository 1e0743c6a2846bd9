"""Comparisons, logic, and choosing between elements."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, overload

from microdl import _dtype
from microdl._engine import is_tensor, pointwise, relaid, result_type, writes
from microdl._errors import ShapeError
from microdl._ops.conventions import binary, check_mask, unary

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "allclose", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "clamp", "clamp_max", "clamp_min", "eq",
    "equal", "ge", "gt", "isclose", "isfinite", "isinf", "isnan", "le", "logical_and", "logical_not", "logical_or",
    "logical_xor", "lt", "masked_fill", "maximum", "minimum", "nan_to_num", "ne", "where",
]  # fmt: skip

_test = functools.partial(binary, dtype=_dtype.bool, input=None, other=None)
_property = functools.partial(unary, dtype=_dtype.bool, input=None)

eq = _test("eq", "equal", "input == other.")
ne = _test("ne", "not_equal", "input != other.")
lt = _test("lt", "less", "input < other.")
le = _test("le", "less_equal", "input <= other.")
gt = _test("gt", "greater", "input > other.")
ge = _test("ge", "greater_equal", "input >= other.")
logical_and = _test("logical_and", "logical_and", "Whether both are non-zero.")
logical_or = _test("logical_or", "logical_or", "Whether either is non-zero.")
logical_xor = _test("logical_xor", "logical_xor", "Whether exactly one is non-zero.")
logical_not = _property("logical_not", "logical_not", "Whether it is zero.")
isnan = _property("isnan", "isnan", "Whether it is NaN.")
isinf = _property("isinf", "isinf", "Whether it is infinite.")
isfinite = _property("isfinite", "isfinite", "Whether it is neither infinite nor NaN.")

bitwise_and = binary("bitwise_and", "bitwise_and", "input & other.", input=None, other=None)
bitwise_or = binary("bitwise_or", "bitwise_or", "input | other.", input=None, other=None)
bitwise_xor = binary("bitwise_xor", "bitwise_xor", "input ^ other.", input=None, other=None)
bitwise_not = unary("bitwise_not", "invert", "~input.", input=None)
shift_left = binary("shift_left", "left_shift", "input << other.", input=None, other=None)
shift_right = binary("shift_right", "right_shift", "input >> other.", input=None, other=None)

_where = pointwise(
    "where", lambda xp, condition, input, other: xp.where(condition, input, other),
    input=lambda g, condition: _where(condition, g, 0),
    other=lambda g, condition: _where(condition, 0, g),
)  # fmt: skip


def _share(g: Tensor, tied: Tensor, lost: Tensor) -> Tensor:
    return _where(lost, 0, _where(tied, g / 2, g))


maximum = binary(
    "maximum", "maximum", "The larger of the two; a tie shares the gradient.",
    input=lambda g, input, other: _share(g, input == other, input < other),
    other=lambda g, input, other: _share(g, input == other, input > other),
)  # fmt: skip
minimum = binary(
    "minimum", "minimum", "The smaller of the two; a tie shares the gradient.",
    input=lambda g, input, other: _share(g, input == other, input > other),
    other=lambda g, input, other: _share(g, input == other, input < other),
)  # fmt: skip
_clamp_min = pointwise(
    "clamp_min", "maximum",
    input=lambda g, input, min: _where(input >= min, g, 0), min=lambda g, input, min: _where(input < min, g, 0),
)  # fmt: skip
_clamp_max = pointwise(
    "clamp_max", "minimum",
    input=lambda g, input, max: _where(input <= max, g, 0), max=lambda g, input, max: _where(input > max, g, 0),
)  # fmt: skip
_clamp = pointwise(
    "clamp", lambda xp, input, low, high: xp.clip(input, low, high), floating=True,
    input=lambda g, input, low, high: _where((input >= low) & (input <= high), g, 0),
)  # fmt: skip


def clamp_min(input: Tensor, min: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """input, raised to min where it is lower."""
    return _clamp_min(input, min, out=out)


def clamp_max(input: Tensor, max: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """input, lowered to max where it is higher."""
    return _clamp_max(input, max, out=out)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor: ...
def where(
    condition: Tensor, input: Tensor | float | None = None, other: Tensor | float | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`input` where `condition` holds and `other` elsewhere. Given `condition` alone, the indices where it holds."""
    if input is None or other is None:
        if input is not other:
            raise TypeError("where needs both input and other, or neither")
        return condition.nonzero(as_tuple=True)
    if is_tensor(condition) and condition.dtype is _dtype.uint8:  # the masks of older programs
        condition = condition.bool()
    check_mask("where", condition)
    if not is_tensor(input) and not is_tensor(other):
        input = condition.new_full((), input, dtype=result_type(input, other))
    return _where(condition, input, other)


def where_else(input: Tensor, condition: Tensor, other: Tensor | float) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """`input`, with `value` where `mask` holds."""
    check_mask("masked_fill", mask)
    filler = value.to(input.dtype) if is_tensor(value) else input.dtype.numpy.type(value).item()
    return relaid(_where(mask, filler, input))


def clamp(
    input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Limit each element to [min, max]. Where min > max, max wins."""
    if isinstance(min, (int, float)) and isinstance(max, (int, float)) and min <= max and input.is_floating_point():
        return _clamp(input, min, max, out=out)
    if min is not None and max is not None and out is not None:  # the first step keeps what the second would overwrite
        return writes.write_result("clamp", out, clamp, (input, min, max), {})
    if max is not None:
        return clamp_max(input if min is None else clamp_min(input, min), max, out=out)
    if min is None:
        raise ShapeError("clamp needs min, max or both, got neither")
    return clamp_min(input, min, out=out)


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities; by default with 0 and the most extreme finite values."""
    if not input.is_floating_point():
        return input.clone()
    limits = _dtype.finfo(input.dtype)
    result = _where(isnan(input), nan or 0.0, _clamp(input, limits.min, limits.max))
    result = result if posinf is None else _where(input == math.inf, posinf, result)
    return result if neginf is None else _where(input == -math.inf, neginf, result)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether |input - other| <= atol + rtol * |other|, element by element."""
    if min(rtol, atol) < 0:
        raise ShapeError(f"isclose needs an rtol and atol of at least 0, got {rtol} and {atol}")
    if input.dtype is _dtype.bool:
        input, other = input.byte(), other.byte()
    distance = maximum(input, other) - minimum(input, other)
    close = (input == other) | (isfinite(distance) & (distance <= atol + rtol * other.abs()))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input.detach(), other.detach(), rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the two have the same shape and elements."""
    return input.shape == other.shape and bool((input == other).all())
