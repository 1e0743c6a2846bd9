"""Helpers for the derivative rules that users write, in `Function` and `Op`."""

from __future__ import annotations

from typing import Any

from microdl._engine import is_tensor
from microdl._engine.strides import Spec
from microdl._errors import ShapeError
from microdl._ops.creation import zeros
from microdl._tensor import Tensor


def zeros_for(spec: Spec) -> Tensor:
    """The gradient or tangent of a tensor that has none."""
    return zeros(spec.shape, dtype=spec.dtype, device=spec.device)


def conformed(what: str, derivative: Any, spec: Spec) -> Tensor | None:
    """A derivative from a user's rule, with broadcasting undone and in the dtype of the tensor that it belongs to."""
    if derivative is None:
        return None
    if not is_tensor(derivative):
        raise TypeError(f"{what} must be a Tensor or None, got {type(derivative).__name__}")
    if derivative.device != spec.device and derivative.ndim:
        raise RuntimeError(f"{what} must be on {spec.device}, got a tensor on {derivative.device}")
    derivative._refresh()
    try:
        return derivative.sum_to_size(spec.shape).to(spec.device, spec.dtype)
    except ShapeError:
        raise ShapeError(f"{what} must have shape {spec.shape}, got {tuple(derivative.shape)}") from None
