"""Softmax and its logarithm."""

from __future__ import annotations

from typing import TYPE_CHECKING

from microdl import _dtype
from microdl._engine import fused
from microdl._ops.conventions import same_shape
from microdl._size import axis_of

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["log_softmax", "softmax"]


def _shifted(input: Tensor, axis: int) -> Tensor:
    """With the largest value at 0, so that exp cannot overflow."""
    return input - input.detach().amax(axis, True) if input.numel() else input


@fused("softmax", same_shape, floating=True, input=lambda g, result, axis: result * (g - (g * result).sum(axis, True)))
def _softmax(input: Tensor, axis: int) -> Tensor:
    powers = _shifted(input, axis).exp()
    return powers / powers.sum(axis, True)


@fused("log_softmax", same_shape, floating=True, input=lambda g, result, axis: g - result.exp() * g.sum(axis, True))
def _log_softmax(input: Tensor, axis: int) -> Tensor:
    shifted = _shifted(input, axis)
    return shifted - shifted.exp().sum(axis, True).log()


def softmax(input: Tensor, dim: int, dtype: _dtype.dtype | None = None) -> Tensor:
    """exp(input), scaled to sum to 1 along `dim`."""
    return _softmax(input if dtype is None else input.to(dtype), axis_of("softmax", dim, input.ndim))


def log_softmax(input: Tensor, dim: int, dtype: _dtype.dtype | None = None) -> Tensor:
    """log(softmax(input)), without overflow."""
    return _log_softmax(input if dtype is None else input.to(dtype), axis_of("log_softmax", dim, input.ndim))
