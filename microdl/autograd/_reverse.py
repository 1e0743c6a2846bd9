"""Reverse mode from several outputs at once."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from microdl._engine import is_tensor, reverse, switched
from microdl._ops.join import stack
from microdl._tensor import Tensor

Tensors = Tensor | Iterable[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None


def as_tuple(value: Any) -> tuple[Any, ...]:
    """One value or a sequence of them, as a tuple."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _tensors(name: str, argument: str, value: Tensors) -> tuple[Tensor, ...]:
    tensors = tuple(value) if isinstance(value, Iterable) and not is_tensor(value) else (value,)
    if not tensors or not all(map(is_tensor, tensors)):
        raise TypeError(f"{name} needs one or more Tensors as {argument}, got {[type(x).__name__ for x in tensors]}")
    return tensors


def _seeds(name: str, outputs: Tensors, gradients: Gradients) -> reverse.Seeds:
    outputs = _tensors(name, "its outputs", outputs)
    given = (None,) * len(outputs) if gradients is None else as_tuple(gradients)
    if len(given) != len(outputs):
        raise RuntimeError(f"{name} needs a gradient for each of its {len(outputs)} outputs, got {len(given)}")
    return list(map(reverse.seed_for, outputs, given))


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Gradients = None,
    inputs: Tensors | None = None,
) -> None:
    """`Tensor.backward` for several tensors in one pass. `grad_variables` is the old name of `grad_tensors`."""
    seeds = _seeds("backward", tensors, grad_variables if grad_tensors is None else grad_tensors)
    targets = None if inputs is None else _tensors("backward", "inputs", inputs)
    reverse.backward(seeds, create_graph if retain_graph is None else retain_graph, create_graph, targets)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No `.grad` changes.

    With `create_graph` the gradients can be differentiated again. An input that the outputs do not depend on is an
    error, unless `allow_unused` asks for None or `materialize_grads` for zeros. With `is_grads_batched`, each of
    `grad_outputs` and of the results has an extra first axis.
    """
    outputs, inputs = _tensors("grad", "outputs", outputs), _tensors("grad", "inputs", inputs)
    if not only_inputs:
        warnings.warn("grad never accumulates into .grad, even with only_inputs=False", FutureWarning, stacklevel=2)
    if materialize_grads and allow_unused is False:
        raise ValueError("grad cannot have both materialize_grads=True and allow_unused=False")
    for place, each in enumerate(inputs):
        if not each.requires_grad:
            raise RuntimeError(f"grad was asked for the gradient of input {place}, which does not require grad")
    keep = create_graph if retain_graph is None else retain_graph

    if is_grads_batched:
        rows = zip(*_tensors("grad", "batched grad_outputs", grad_outputs), strict=True)  # type: ignore[arg-type]
        found = [reverse.gradients(_seeds("grad", outputs, row), inputs, True, create_graph) for row in rows]
        results = [None if column[0] is None else stack(column) for column in zip(*found, strict=True)]
    else:
        results = reverse.gradients(_seeds("grad", outputs, grad_outputs), inputs, keep, create_graph)

    for place, each in enumerate(inputs):
        if results[place] is None and materialize_grads:
            results[place] = each.new_zeros(each.shape, requires_grad=create_graph)
        elif results[place] is None and not allow_unused:
            raise RuntimeError(
                f"grad's input {place} appears to not have been used in the graph; pass allow_unused=True to get None"
            )
    with switched(grad_enabled=create_graph):
        return tuple(each if each is None else reverse.for_users(each) for each in results)


class _VariableType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return is_tensor(instance)


class Variable(metaclass=_VariableType):
    """The old way to write `data.detach().requires_grad_(requires_grad)`. Every Tensor counts as an instance."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        if not is_tensor(data):
            raise TypeError(f"Variable needs a Tensor, got {type(data).__name__}")
        if volatile:
            warnings.warn("volatile has no effect; use `with microdl.no_grad():`", stacklevel=2)
        return data.detach().requires_grad_(requires_grad)
