"""Arithmetic on a step's loss and its weight. On a GPU they stay there, so each operation is a launch."""

from __future__ import annotations

from typing import Any

from microdl._engine import array_of, wrap
from microdl._tensor import Tensor

Number = Any  # a float, or on a GPU a 0-d float64 tensor that is not waited for


def as_number(value: Tensor | float) -> Number:
    """One number, in double precision."""
    if not isinstance(value, Tensor):
        return float(value)
    return value.detach().double().reshape(()) if value.is_cuda else float(value.item())


def plus(total: Number, more: Number) -> Number:
    """The sum, at no cost while the total is a plain 0."""
    return total + more if isinstance(total, Tensor) or total else more


def weighted(value: Tensor | float, weight: Number) -> Number:
    """The product, which is 0 for a weight of 0: a mean of nothing is NaN."""
    if not isinstance(value, Tensor) or not value.is_cuda:
        if not isinstance(weight, Tensor):
            return as_number(value) * weight if weight else 0.0
        value = weight.new_full((), as_number(value))
    value = value if value.is_floating_point() else value.double()
    factor = array_of(weight) if isinstance(weight, Tensor) else weight
    return wrap(value._backend.kernels["weighted"](array_of(value), factor), value._backend)
