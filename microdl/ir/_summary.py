"""A model's layers, shapes, parameters and work, from the shape rules alone."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from microdl._device import backend_of, device
from microdl._dtype import dtype, get_default_dtype
from microdl._engine import OPS, Mutation, Observer, is_tensor, observing, switched, wrap
from microdl._errors import ShapeError
from microdl._kernels.backend import Backend
from microdl._ops.random import get_rng_state, set_rng_state
from microdl._size import Shape, integers
from microdl._tensor import Tensor
from microdl._tree import leaves_of
from microdl.ir._profile import aligned
from microdl.ir._record import infer
from microdl.nn.modules.module import Module

_PRODUCTS = OPS["conv"], OPS["conv_input_grad"], OPS["conv_weight_grad"]


@dataclasses.dataclass
class Layer:
    """One call of a module. The counts leave out what other rows count."""

    name: str
    type: str
    output_shapes: list[Shape]
    parameters: int
    multiply_adds: int = 0


@dataclasses.dataclass
class Summary:
    """What `microdl.summary` found. A parameter that is shared counts once."""

    layers: list[Layer] = dataclasses.field(repr=False)
    parameters: int
    trainable_parameters: int
    multiply_adds: int

    def __str__(self) -> str:
        cells = [["layer", "type", "output shape", "parameters", "multiply-adds"]]
        for row in self.layers:
            shapes = ", ".join(map(str, row.output_shapes))
            cells.append([row.name, row.type, shapes, f"{row.parameters:,}", f"{row.multiply_adds:,}"])
        cells.append(["total", "", "", f"{self.parameters:,}", f"{self.multiply_adds:,}"])
        if self.trainable_parameters != self.parameters:
            cells.append(["trainable", "", "", f"{self.trainable_parameters:,}", ""])
        return aligned(cells, "<<<>>")


class _DryRun(Observer):
    """Answers every op from its shape rule, and runs none.

    Meta tensors would do the same, but could not meet the plain tensors that a model keeps or makes on the way.
    """

    def __init__(self, model: Module) -> None:
        self.names = {id(module): name or "(model)" for name, module in model.named_modules()}
        self.layers: list[Layer] = []
        self.running: list[Layer] = []
        self.counted: set[int] = set()
        self.element = np.zeros(1)  # the memory of every stand-in

    def stand_in(self, shape: Shape, dtype: dtype, backend: Backend) -> Tensor:
        return wrap(np.ndarray(shape, dtype.numpy, self.element, strides=(0,) * len(shape)), backend)

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        if isinstance(op, Mutation):
            return ()
        if op.shape_rule is None and op.definition is not None:  # a user's op
            return (op.definition(*args),)
        outputs = infer(op, args)
        if op in _PRODUCTS:
            self.running[-1].multiply_adds += args[-1].multiply_adds
        elif op in (OPS["matmul"], OPS["linear"]):
            self.running[-1].multiply_adds += math.prod(outputs[0][0]) * args[0].size(-1)
        elif op.name == "lstm":
            self.running[-1].multiply_adds += args[0].numel() * args[1].size(-1)
        return tuple(self.stand_in(*each, op.prepare(args)[0].result_backend) for each in outputs)

    def module(self, module: Any, args: tuple[Any, ...], proceed: Callable[[], Any]) -> Any:
        layer = Layer(self.names.get(id(module), ""), type(module).__name__, [], 0)
        self.running.append(layer)
        first_child = len(self.layers)
        output = proceed()
        self.running.pop()
        layer.output_shapes = [tuple(each.shape) for each in leaves_of(output) if is_tensor(each)]
        is_leaf = len(self.layers) == first_child
        fresh = {id(each): each for each in module.parameters(recurse=is_leaf) if id(each) not in self.counted}
        layer.parameters = sum(each.numel() for each in fresh.values())
        self.counted.update(fresh)
        if is_leaf or layer.parameters or layer.multiply_adds:
            self.layers.append(layer)
        return output

    def read(self, tensor: Tensor) -> None:
        if tensor._array.base is self.element:
            raise RuntimeError("summary computes shapes only, but the model reads the values of a tensor")


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Hold a model in evaluation mode, and leave its modes and the random stream as they were."""
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, Module) else []
    random_state = get_rng_state()
    try:
        if modes:
            model.eval()
        yield
    finally:
        set_rng_state(random_state)
        for module, training in modes:  # parents first, so that a child's own mode has the last word
            if module.training != training:
                module.train(training)


def summary(model: Module, input_shape: Sequence[int] | Sequence[Sequence[int] | Tensor] | Tensor) -> Summary:
    """Print each layer's output shape, parameters and multiply-adds in evaluation mode, and return them.

    `input_shape` includes the batch. For several inputs give a list of shapes; an example tensor may stand for one
    whose dtype is not the parameters'. Convolutions and matrix products are counted. Nothing is computed or changed.
    """
    several = isinstance(input_shape, (tuple, list)) and any(np.iterable(each) for each in input_shape)
    parameters, run = list(model.parameters()), _DryRun(model)
    usual, where = (parameters[0].dtype, parameters[0].device) if parameters else (get_default_dtype(), device("cpu"))
    inputs = []
    for each in input_shape if several else [input_shape]:
        shape = tuple(each.shape) if is_tensor(each) else integers("summary's input_shape", (each,))
        if min(shape, default=0) < 0:
            raise ShapeError(f"summary needs sizes of at least 0, got {shape}")
        inputs.append(run.stand_in(shape, each.dtype if is_tensor(each) else usual, backend_of(where)))

    with evaluating(model), observing(run), switched(grad_enabled=False):
        model(*inputs)
    trainable = sum(each.numel() for each in parameters if each.requires_grad)
    result = Summary(
        run.layers,
        sum(each.numel() for each in parameters),
        trainable,
        sum(layer.multiply_adds for layer in run.layers),
    )
    print(result)
    return result
