"""Forward mode: tangents travel beside values. Each jvp call has a level of its own, so that calls can nest."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine.reverse import gradients
from microdl._engine.state import state, switched
from microdl._engine.variable import is_tensor

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_counter = itertools.count()


@contextlib.contextmanager
def new_level() -> Iterator[int]:
    """Carry the tangents of a new level for the length of a block."""
    level = next(_counter)
    with switched(levels=(*state.levels, level)):
        yield level


def with_tangent(primal: Tensor, tangent: Tensor, level: int) -> Tensor:
    """A copy of `primal` that carries `tangent`."""
    dual = primal.clone()
    dual._tangents = {**(dual._tangents or {}), level: tangent}
    return dual


def tangent_of(tensor: Tensor, level: int) -> Tensor | None:
    """The tangent that `tensor` carries at a level, if any."""
    tensor._refresh()
    return tensor._tangents.get(level) if tensor._tangents else None


def tangents_of(args: Sequence[Any]) -> dict[int, dict[int, Tensor]]:
    """The tangents that each argument carries, by place and then by level."""
    return {place: arg._tangents for place, arg in enumerate(args) if is_tensor(arg) and arg._tangents}


def propagate(
    carried: dict[int, dict[int, Tensor]],
    results: Sequence[Any],
    jvp: Callable[[dict[int, Tensor]], Sequence[Tensor | None]],
) -> None:
    """Fill in the results' tangents at each level. `jvp` gets that level's of the `carried` ones, by place."""
    levels = state.levels
    for depth, level in enumerate(levels):
        if given := {place: each[level] for place, each in carried.items() if level in each}:
            with switched(levels=levels[:depth]):  # only enclosing calls differentiate this tangent
                found = jvp(given)
            for result, tangent in zip(results, found, strict=True):
                if tangent is not None:
                    result._tangents[level] = tangent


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
    if any(not gradient.requires_grad and gradient._array.any() for gradient, _ in pairs):
        raise RuntimeError(
            f"forward mode through {name} needs its backward rule to be written in differentiable Tensor operations, "
            "or else a Function with a jvp method"
        )
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    return gradients(pairs, seeds, retain_graph=True, create_graph=state.grad_enabled)
