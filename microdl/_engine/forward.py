"""Forward mode: tangents travel beside values. Each jvp call has a level of its own, so that calls can nest."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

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


def propagate(result: Tensor, args: Sequence[Any], jvp: Callable[[dict[int, Tensor]], Tensor | None]) -> None:
    """Give `result` its tangent at each level. `jvp` gets the tangents of `args` by place."""
    levels = state.levels
    if result._tangents is None:
        result._tangents = {}
    for depth, level in enumerate(levels):
        tangents = {
            place: arg._tangents[level]
            for place, arg in enumerate(args)
            if is_tensor(arg) and arg._tangents and level in arg._tangents
        }
        if tangents:
            with switched(levels=levels[:depth]):  # only enclosing calls differentiate this tangent
                tangent = jvp(tangents)
            if tangent is not None:
                result._tangents[level] = tangent
