"""Formulas that a device may replace by one native kernel. The formula stays as the oracle and for higher orders."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine.call import Call
from microdl._engine.kinds import general
from microdl._engine.op import RuleFunction, positional
from microdl._engine.precision import widened
from microdl._engine.reverse import gradients
from microdl._engine.state import state, switched, unrecorded
from microdl._engine.storage import relaid
from microdl._engine.variable import wrap
from microdl._engine.writes import count_write
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def derived(gradient: Tensor) -> Tensor:
    """In place of a fused op's rule: differentiate its definition."""
    raise AssertionError("a marker, never called")


class Fused(general):
    """An op defined by a formula in other ops, which returns the result followed by any extras."""

    def __init__(
        self, name: str, definition: Callable[..., Any], shape_rule: Callable[..., Shape], **rules: Any
    ) -> None:
        super().__init__(name, None, shape_rule, positional(definition), **rules)
        self.definition, self.__doc__ = definition, definition.__doc__
        self._derived = derived in self.rules.values()

    def compute(
        self, call: Call, args: tuple[Any, ...], arrays: list[Any], recording: bool, out: Tensor | None
    ) -> tuple[Tensor, ...]:
        values = NotImplemented if state.levels else call.run_native(arrays, None)
        if values is not NotImplemented:
            backend = call.backend
            outputs = tuple([wrap(each, backend) for each in values]) if self.extras else (wrap(values, backend),)
            outputs[0]._strides = call.strides
        elif self._derived or state.levels or call.widens:
            return self._expand(call, args)
        else:
            with unrecorded():  # its own rules save less than the formula's ops would
                outputs = self._expand(call, args)
            if (node := self.finish(call, args, outputs, recording)[0]._node) is not None:
                node.has_kernel = False  # type: ignore[attr-defined]
            return outputs
        return self.finish(call, args, outputs, recording)

    def _expand(self, call: Call, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
        outputs = widened(lambda *wide: self.apply(wide))(*args) if call.widens else self.definition(*args)
        result, *extras = outputs if isinstance(outputs, tuple) else (outputs,)
        return relaid(result, call.strides), *extras

    def saves(self, call: Call, sources: Sequence[int]) -> set[int]:
        if not self._derived:
            return super().saves(call, sources)
        return set(range(call.arity + 1 + len(self.extras))) - {call.arity}  # all but the result

    def vjp(self, call: Call, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> Sequence[Tensor | None]:
        if not self._derived:
            return super().vjp(call, values, gradient, sources)
        args = values[: call.arity]
        with switched(grad_enabled=True):
            for place in sources:  # a node of its own for each, in case one operand was computed from another
                args[place] = args[place].view_as(args[place])
            result = self._expand(call, tuple(args))[0]
        inputs = [args[place] for place in sources]
        return gradients([(result, gradient)], inputs, retain_graph=True, create_graph=state.grad_enabled)


def fused(
    name: str, shape_rule: Callable[..., Shape], **rules: RuleFunction | Any
) -> Callable[[Callable[..., Any]], Fused]:
    """Declare the decorated formula as a fused op. Each operand's rule may be `derived`."""
    return lambda definition: Fused(name, definition, shape_rule, **rules)


class Mutation:
    """An update of tensors in place that is never differentiated, such as an optimizer's. Its tensors come first."""

    def __init__(self, name: str, writes: Sequence[str], definition: Callable[..., None]) -> None:
        self.name, self.definition, self.__doc__ = name, definition, definition.__doc__
        self._written = [positional(definition).index(written) for written in writes]
        self._tensors = sum("Tensor" in str(each) for each in definition.__annotations__.values())

    def __call__(self, *args: Any) -> None:
        if state.observer is None:
            self._run(args)
        else:
            state.observer.op(self, args, functools.partial(self._run, args))

    def _run(self, args: tuple[Any, ...]) -> tuple[()]:
        backend = args[self._written[0]]._backend
        kernel, arrays = backend.kernels.get(self.name), list(args)
        for place in range(self._tensors):
            tensor = args[place]
            if tensor is not None:
                arrays[place] = tensor._array
                if tensor._backend is not backend:
                    kernel = None  # the definition's ops know how to refuse mixed devices
        for place in self._written:
            if args[place] is not None:
                count_write(args[place])
        if kernel is None or kernel(*arrays) is NotImplemented:
            with unrecorded():
                self.definition(*args)
        return ()


def mutation(name: str, writes: Sequence[str]) -> Callable[[Callable[..., None]], Mutation]:
    """Declare the decorated function as a mutation of the arguments named in `writes`.

    No shape rule runs, so a native kernel must decline arrays that do not match one another.
    """
    return functools.partial(Mutation, name, writes)
