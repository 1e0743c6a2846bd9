"""Comparisons, logic, and choosing between elements."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import is_tensor, pointwise, result_type
from microdl._errors import ShapeError
from microdl._ops.conventions import check_mask, declared_in, public

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def _test(name: str, ufunc: str, doc: str, operands: tuple[str, ...] = ("input", "other")) -> pointwise:
    return pointwise(name, ufunc, doc, dtype=_dtype.bool, **dict.fromkeys(operands))


eq = _test("eq", "equal", "input == other.")
ne = _test("ne", "not_equal", "input != other.")
lt = _test("lt", "less", "input < other.")
le = _test("le", "less_equal", "input <= other.")
gt = _test("gt", "greater", "input > other.")
ge = _test("ge", "greater_equal", "input >= other.")
logical_and = _test("logical_and", "logical_and", "whether both are non-zero.")
logical_or = _test("logical_or", "logical_or", "whether either is non-zero.")
logical_xor = _test("logical_xor", "logical_xor", "whether exactly one is non-zero.")
logical_not = _test("logical_not", "logical_not", "whether it is zero.", ("input",))
isnan = _test("isnan", "isnan", "whether it is NaN.", ("input",))
isinf = _test("isinf", "isinf", "whether it is infinite.", ("input",))
isfinite = _test("isfinite", "isfinite", "whether it is neither infinite nor NaN.", ("input",))

bitwise_and = pointwise("bitwise_and", "bitwise_and", "input & other.", input=None, other=None)
bitwise_or = pointwise("bitwise_or", "bitwise_or", "input | other.", input=None, other=None)
bitwise_xor = pointwise("bitwise_xor", "bitwise_xor", "input ^ other.", input=None, other=None)
bitwise_not = pointwise("bitwise_not", "invert", "~input.", input=None)
shift_left = pointwise("shift_left", "left_shift", input=None, other=None)
shift_right = pointwise("shift_right", "right_shift", input=None, other=None)

_where = pointwise(
    "where", lambda xp, condition, input, other: xp.where(condition, input, other),
    input=lambda g, condition: _where(condition, g, 0),
    other=lambda g, condition: _where(condition, 0, g),
)  # fmt: skip


def _share(g: Tensor, tied: Tensor, lost: Tensor) -> Tensor:
    return _where(lost, 0, _where(tied, g / 2, g))


maximum = pointwise(
    "maximum", "maximum", "the larger of the two; a tie shares the gradient.",
    input=lambda g, input, other: _share(g, input == other, input < other),
    other=lambda g, input, other: _share(g, input == other, input > other),
)  # fmt: skip
minimum = pointwise(
    "minimum", "minimum", "the smaller of the two; a tie shares the gradient.",
    input=lambda g, input, other: _share(g, input == other, input > other),
    other=lambda g, input, other: _share(g, input == other, input < other),
)  # fmt: skip
clamp_min = pointwise(
    "clamp_min", "maximum", "input, raised to min where it is lower.",
    input=lambda g, input, min: _where(input >= min, g, 0), min=lambda g, input, min: _where(input < min, g, 0),
)  # fmt: skip
clamp_max = pointwise(
    "clamp_max", "minimum", "input, lowered to max where it is higher.",
    input=lambda g, input, max: _where(input <= max, g, 0), max=lambda g, input, max: _where(input > max, g, 0),
)  # fmt: skip


@public
def where(condition: Tensor, input: Tensor | float | None = None, other: Tensor | float | None = None) -> Any:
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


@public
def masked_fill(input: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """`input`, with `value` where `mask` holds."""
    check_mask("masked_fill", mask)
    return _where(mask, value.to(input.dtype) if is_tensor(value) else input.dtype.numpy.type(value).item(), input)


@public
def clamp(input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """Limit each element to [min, max]. Where min > max, max wins."""
    if max is not None:
        return clamp_max(input if min is None else clamp_min(input, min), max)
    if min is None:
        raise ShapeError("clamp needs min, max or both, got neither")
    return clamp_min(input, min)


@public
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities; by default with 0 and the most extreme finite values."""
    if not input.is_floating_point():
        return input.clone()
    limits = _dtype.finfo(input.dtype)
    result = _where(isnan(input), nan or 0.0, input)
    result = _where(input == math.inf, limits.max if posinf is None else posinf, result)
    return _where(input == -math.inf, limits.min if neginf is None else neginf, result)


@public
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether |input - other| <= atol + rtol * |other|, element by element."""
    distance = maximum(input, other) - minimum(input, other)
    close = (input == other) | (isfinite(distance) & (distance <= atol + rtol * other.abs()))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


@public
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input.detach(), other.detach(), rtol, atol, equal_nan).all())


@public
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the two have the same shape and elements."""
    return input.shape == other.shape and bool((input == other).all())


if not TYPE_CHECKING:
    __all__ = declared_in(globals())
