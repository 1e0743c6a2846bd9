"""Backward hooks on modules: a step is recorded on each side of `forward`, and backward passes through both."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine import is_tensor
from microdl._tensor import Tensor
from microdl.autograd import Function

if TYPE_CHECKING:
    from microdl.nn.modules.module import Module

Gradients = tuple[Tensor | None, ...]


class _Checkpoint(Function):
    """Copies tensors, so that their gradients all pass through `inspect` together, whatever is then done in place."""

    @staticmethod
    def forward(ctx: Any, inspect: Callable[[Gradients], Gradients], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.inspect = inspect
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        return None, *ctx.inspect(gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Gradients:
        return tangents


def _with_checkpoint(values: Sequence[Any], inspect: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """`values`, such that `inspect` gets and returns a gradient for each: None where there is none."""
    places = [place for place, value in enumerate(values) if is_tensor(value) and value.requires_grad]
    if not places:
        return tuple(values)
    inspect_all = functools.partial(_inspect_at, inspect, places, len(values))
    copies = dict(zip(places, _Checkpoint.apply(inspect_all, *(values[place] for place in places)), strict=True))
    return tuple(copies.get(place, value) for place, value in enumerate(values))


def _inspect_at(inspect: Callable[[Gradients], Gradients], places: list[int], count: int, some: Gradients) -> Gradients:
    by_place = dict(zip(places, some, strict=True))
    changed = inspect(tuple(by_place.get(place) for place in range(count)))
    return tuple(changed[place] for place in places)


class BackwardWatch:
    """The backward hooks of one call of a module."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.hooks, self.pre_hooks = list(module._backward_hooks.values()), list(module._backward_pre_hooks.values())
        self.grad_output: Gradients | None = None

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.count, self.tracked = len(args), any(is_tensor(arg) and arg.requires_grad for arg in args)
        return _with_checkpoint(args, self._leave)

    def outputs(self, output: Any) -> Any:
        given = output if isinstance(output, tuple) else (output,)
        results = list(_with_checkpoint(given, self._enter))
        for place, (original, copy) in enumerate(zip(given, results, strict=True)):
            if copy is not original and not original.is_leaf and original._base is None:
                original._take_history(copy)  # a forward hook that kept it must see later in-place writes
                results[place] = original
        return getattr(output, "_make", tuple)(results) if given is output else results[0]  # named tuples stay so

    def _enter(self, grad_output: Gradients) -> Gradients:
        self.grad_output = grad_output = self._run(self.pre_hooks, grad_output)
        if not self.tracked:  # backward will never reach the inputs
            self._leave((None,) * self.count)
        return grad_output

    def _leave(self, grad_input: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        return grad_input if grad_output is None else self._run(self.hooks, grad_input, grad_output)

    def _run(self, hooks: list[Callable[..., Any]], gradients: Gradients, *others: Gradients) -> Gradients:
        for hook in hooks:
            changed = hook(self.module, gradients, *others)
            if changed is None:
                continue
            if not isinstance(changed, (tuple, list)) or len(changed) != len(gradients):
                raise RuntimeError(
                    f"a backward hook of {type(self.module).__name__} must return None or a tuple of "
                    f"{len(gradients)} gradients: {hook!r}"
                )
            gradients = tuple(changed)
        return gradients
