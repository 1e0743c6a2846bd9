"""Helpers for the derivative rules that users write, in `Function` and `Op`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from microdl._creation import zeros
from microdl._engine import array_of, is_tensor, state, switched, wrap
from microdl._engine.plan import Spec
from microdl._engine.reverse import gradients
from microdl._errors import ShapeError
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


def transposed(
    name: str,
    vjp: Callable[..., Mapping[int, Tensor | None]],
    outputs: Sequence[Tensor],
    tangents: Mapping[int, Tensor],
) -> list[Tensor | None]:
    """The tangent of each output. `vjp(*gradients)`, which answers by place, is linear: its derivative is the jvp."""
    seeds = [each.new_ones(each.shape, requires_grad=True) for each in outputs]
    with switched(grad_enabled=True):
        pulled = vjp(*seeds)
    pairs = [(gradient, tangents[place]) for place in tangents if (gradient := pulled.get(place)) is not None]
    if any(not gradient.requires_grad and array_of(gradient).any() for gradient, _ in pairs):
        raise RuntimeError(
            f"forward mode through {name} needs its backward rule to be written in differentiable Tensor operations, "
            "or else a Function with a jvp method"
        )
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    return gradients(pairs, seeds, retain_graph=True, create_graph=state.grad_enabled)
