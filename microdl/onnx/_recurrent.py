"""Recurrent layers as ONNX's own nodes. Their loop would be traced step by step, and so for one length only."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from microdl._ops.join import cat, stack
from microdl._size import Shape
from microdl._tensor import Tensor
from microdl.autograd import Op
from microdl.nn.modules.module import Module
from microdl.nn.modules.rnn import RNNBase
from microdl.onnx._builder import Value

RECURRENCE = "microdl_onnx_recurrence"

# For each mode: the node, which of PyTorch's gates stands at each of ONNX's places, and the activation.
_NODES = {
    "LSTM": ("LSTM", (0, 3, 1, 2), None),
    "GRU": ("GRU", (1, 0, 2), None),
    "RNN_TANH": ("RNN", (0,), "Tanh"),
    "RNN_RELU": ("RNN", (0,), "Relu"),
}


def _shape(input: Shape, weight: Shape, recurrent: Shape, bias: Shape, state: Shape, mode: str) -> Shape:
    return (input[0] + state[0], *state[1:])  # (steps, then the parts of the last state; directions, N, hidden)


def _kernel(xp: Any, input: Any, weight: Any, recurrent: Any, bias: Any, state: Any, mode: str) -> Any:
    return xp.full(_shape(input.shape, (), (), (), state.shape, mode), xp.nan, input.dtype)  # a trace keeps no values


recurrence = Op(RECURRENCE, _kernel, compute_shape=_shape)


def recurrence_form(x: Value, weight: Value, recurrent: Value, bias: Value, state: Value, mode: str) -> Value:
    """One layer, in one direction or both."""
    (type, _, activation), (parts, directions, _, hidden) = _NODES[mode], state.shape
    options = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    options |= {"activations": [activation] * directions} if activation else {}
    options |= {"linear_before_reset": 1} if mode == "GRU" else {}
    starts = [state("Gather", x.builder.computed(part)) for part in range(parts)]
    x(type, weight, recurrent, bias, None, *starts, output=parts, **options)
    steps, *ends = (Value(x.builder, name, x.dtype) for name in x.builder.nodes[-1].outputs)
    return steps("Concat", *(each("Unsqueeze", [0]) for each in ends), axis=0)


def _layers(module: RNNBase, data: Tensor, start: tuple[Tensor, ...], *looping: Any) -> tuple[Tensor, Any]:
    if data.ndim != 3 or module.proj_size:  # packed, unbatched or projected, for which there is no node
        return type(module)._layers(module, data, start, *looping)
    gates, directions, ends = _NODES[module.mode][1], 1 + module.bidirectional, []

    def reordered(tensor: Tensor) -> Tensor:
        return cat([tensor.chunk(len(gates))[gate] for gate in gates])

    for first in range(0, len(module.all_weights), directions):
        by_kind = zip(*module.all_weights[first : first + directions], strict=True)
        weight, recurrent, *biases = (stack([reordered(each) for each in kind]) for kind in by_kind)
        bias = cat(biases, 1) if biases else weight.new_zeros(directions, 2 * weight.size(1))
        state = stack([part[first : first + directions] for part in start])
        result = recurrence(data, weight, recurrent, bias, state, module.mode)
        data = result[: -len(start)].transpose(1, 2).flatten(2)
        ends.append(result[-len(start) :])
    return data, cat(ends, 1).unbind()


@contextmanager
def whole_recurrences(model: Any) -> Iterator[None]:
    """Within the block, each layer of the model's recurrent modules is one op."""
    modules = [each for each in model.modules() if isinstance(each, RNNBase)] if isinstance(model, Module) else []
    try:
        for module in modules:
            vars(module)["_layers"] = functools.partial(_layers, module)
        yield
    finally:
        for module in modules:
            vars(module).pop("_layers", None)
