"""The less common elementwise functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from microdl._engine import pointwise
from microdl._kernels.backend import Array, scipy_for
from microdl._ops.compare import shift_left, shift_right, where

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "bitwise_left_shift", "bitwise_right_shift", "deg2rad", "fmax", "fmin", "hypot", "isneginf", "isposinf", "lgamma",
    "logit", "rad2deg",
]  # fmt: skip


def _polygamma_kernel(xp: Any, input: Array, order: int) -> Array:
    special = scipy_for(xp, "special")
    if order < 0:
        return special.gammaln(xp.where(xp.isinf(input), math.inf, input))
    return special.polygamma(xp.full((), order, "int64"), input)


# Derivative number `order + 1` of log |gamma|.
_polygamma: pointwise = pointwise(
    "polygamma", _polygamma_kernel, floating=True, input=lambda g, input, order: g * _polygamma(input, order + 1)
)
_hypot = pointwise(
    "hypot", "hypot", floating=True,
    input=lambda g, input, result: g * input / result, other=lambda g, other, result: g * other / result,
)  # fmt: skip


def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    return _polygamma(input, -1)


def hypot(input: Tensor, other: Tensor) -> Tensor:
    """sqrt(input ** 2 + other ** 2), without overflow."""
    return _hypot(input, other)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """log(input / (1 - input)), the inverse of sigmoid. With an `eps`, input is first clamped to [eps, 1 - eps]."""
    if eps is not None:
        input = where(input < eps, eps, where(input > 1 - eps, 1 - eps, input))
    return (input / (1.0 - input)).log()


def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return input * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return input * (180 / math.pi)


def fmax(input: Tensor, other: Tensor) -> Tensor:
    """The larger of the two, or the one that is not NaN."""
    return where((input >= other) | other.isnan(), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    """The smaller of the two, or the one that is not NaN."""
    return where((input <= other) | other.isnan(), input, other)


def isposinf(input: Tensor) -> Tensor:
    """Whether it is +inf."""
    return input == math.inf


def isneginf(input: Tensor) -> Tensor:
    """Whether it is -inf."""
    return input == -math.inf


def bitwise_left_shift(input: Tensor | int, other: Tensor | int) -> Tensor:
    """input << other."""
    return shift_left(input, other)


def bitwise_right_shift(input: Tensor | int, other: Tensor | int) -> Tensor:
    """input >> other."""
    return shift_right(input, other)
