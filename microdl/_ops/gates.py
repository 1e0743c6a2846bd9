"""Backward through an activation and the norm before it in one kernel, which saves three of eight passes over memory.

The kernel `<norm>_gated_backward` recomputes the norm's result, and lets the gradient through where that lies in an
open range. So none of the values involved may have changed since the forward pass, even behind backward's back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from microdl._engine import Fused
from microdl._engine.graph import Deferred, OpNode

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_RANGES: dict[str, Callable[..., tuple[float, float]]] = {
    "relu": lambda: (0, math.nan),  # nothing is >= NaN, not even inf
    "hardtanh": lambda low, high: (low, high),
    "hardtanh_inplace": lambda low, high: (low, high),
}


class Gated(Fused):
    """A fused op whose backward kernel may take an activation's deferred gradient."""

    def kernel_after(self, node: OpNode, deferred: Deferred) -> Callable[..., Any] | None:
        kernel = node.call.backend.kernels.get(f"{self.name}_gated_backward")
        gate = _RANGES.get(deferred.node.title)
        if kernel is None or gate is None or not (node.saved.is_intact() and deferred.node.saved.is_intact()):
            return None
        return functools.partial(kernel, gate=gate(*deferred.options))


def follows_norm(input: Tensor, result: Tensor) -> bool:
    """Whether an activation's input is a norm's result, just as that computed it."""
    node, storage = input._node, input._storage
    own_writes = int(storage is result._storage)
    is_gated = type(node) is OpNode and isinstance(node.call.op, Gated)
    return is_gated and storage.writes == own_writes and not storage.exposed
