"""The autograd engine: ops, the graph, views and both modes of differentiation. It knows no particular op.

A file with a `.pxd` beside it is also compiled, so build again after changing it.
"""

from microdl._engine.fused import Fused, Mutation, derived, fused, mutation
from microdl._engine.graph import Node
from microdl._engine.kinds import OPS, ViewOp, bilinear, general, linear, pointwise, result_type
from microdl._engine.op import Op
from microdl._engine.precision import rounded_once, widened
from microdl._engine.reverse import after_backward
from microdl._engine.state import (
    Observer,
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    observing,
    set_grad_enabled,
    state,
    switched,
    unrecorded,
)
from microdl._engine.storage import relaid
from microdl._engine.variable import Supplied, Variable, array_of, is_tensor, spec_of, values_of, wrap

__all__ = [
    "OPS", "Fused", "Mutation", "Node", "Observer", "Op", "Supplied", "Variable", "ViewOp", "after_backward",
    "array_of", "bilinear", "derived", "enable_grad", "fused", "general", "inference_mode", "is_grad_enabled",
    "is_tensor", "linear", "mutation", "no_grad", "observing", "pointwise", "relaid", "result_type", "rounded_once",
    "set_grad_enabled", "spec_of", "state", "switched", "unrecorded", "values_of", "widened", "wrap",
]  # fmt: skip
