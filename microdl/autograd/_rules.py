"""Helpers for the derivative rules that users write, in `Function` and `Op`."""

from __future__ import annotations

from typing import Any

from microdl._engine import array_of, is_tensor, wrap
from microdl._engine.plan import Spec
from microdl._errors import ShapeError
from microdl._ops.creation import zeros
from microdl._tensor import Tensor


def alias_of(tensor: Any) -> Tensor:
    """The same memory, which reverse mode cannot pass through, though forward mode can."""
    alias = wrap(array_of(tensor), tensor._backend, tensor._memory)
    alias._tangents = tensor._tangents
    return alias


def spec_of(tensor: Tensor) -> Spec:
    """All but the values."""
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.device)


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
