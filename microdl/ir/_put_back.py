"""A write to a view, as ops that write to nothing: the parent's values with the view's in their place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from microdl._engine import Op
from microdl._ops.copying import overwrite, overwrite_unseen
from microdl._ops.creation import arange
from microdl._ops.gather import put_at
from microdl._ops.slicing import slice_scatter
from microdl._tensor import Tensor

_INVERSES: dict[str, Callable[..., Tensor]] = {
    "detach": overwrite_unseen,
    "permute": lambda parent, view, axes: overwrite(parent, view.movedim(list(range(len(axes))), axes)),
    "reshape": lambda parent, view, shape: overwrite(parent, view.reshape(parent.shape)),
    "slice": slice_scatter,
}


def put_back(op: Op, parent: Tensor, view: Tensor, options: tuple[Any, ...]) -> Tensor:
    """`parent`, such that `op(parent, *options)` gives the values of `view`."""
    if op.name in _INVERSES:
        return _INVERSES[op.name](parent, view, *options)
    positions = op(arange(parent.numel(), device=parent.device).view(parent.shape), *options)
    return put_at(parent.flatten(), view, 0, False, positions).view(parent.shape)
