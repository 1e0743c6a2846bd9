"""Formulas that a device may replace by one native kernel. The formula stays as the oracle and for higher orders."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._dtype import HALF_TYPES
from microdl._engine import writes
from microdl._engine.kinds import general
from microdl._engine.op import RuleFunction, positional
from microdl._engine.plan import Plan
from microdl._engine.reverse import gradients
from microdl._engine.state import state, switched
from microdl._engine.variable import Variable, is_tensor, wrap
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
        self, plan: Plan, args: tuple[Any, ...], arrays: list[Any], recording: bool, out: Tensor | None
    ) -> tuple[Tensor, ...]:
        values = NotImplemented if state.levels else plan.run_native(arrays, None)
        if values is NotImplemented:
            return self._expand(plan, args)
        backend = plan.backend
        outputs = tuple([wrap(each, backend) for each in values]) if self.extras else (wrap(values, backend),)
        return self.finish(plan, args, outputs, recording)

    def apply_widened(self, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """`apply` in float32, for a first argument of 16-bit floats. The result is given that one's type."""
        wide = (arg.float() if is_tensor(arg) and arg.is_floating_point() else arg for arg in args)
        result, *extras = self.apply(tuple(wide))
        return result.to(args[0].dtype), *extras

    def _expand(self, plan: Plan, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
        if plan.operand_dtype in HALF_TYPES:
            return self.apply_widened(args)
        outputs = self.definition(*args)
        return outputs if self.extras else (outputs,)

    def saves(self, plan: Plan, sources: Sequence[int]) -> set[int]:
        if not self._derived:
            return super().saves(plan, sources)
        return set(range(plan.arity + 1 + len(self.extras))) - {plan.arity}  # all but the result

    def vjp(self, plan: Plan, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> Sequence[Tensor | None]:
        if not self._derived:
            return super().vjp(plan, values, gradient, sources)
        args = values[: plan.arity]
        with switched(grad_enabled=True):
            for place in sources:  # a node of its own for each, in case one operand was computed from another
                args[place] = args[place].view_as(args[place])
            result = self._expand(plan, tuple(args))[0]
        inputs = [args[place] for place in sources]
        return gradients([(result, gradient)], inputs, retain_graph=True, create_graph=state.grad_enabled)


def fused(
    name: str, shape_rule: Callable[..., Shape], **rules: RuleFunction | Any
) -> Callable[[Callable[..., Any]], Fused]:
    """Declare the decorated formula as a fused op. Each operand's rule may be `derived`."""
    return lambda definition: Fused(name, definition, shape_rule, **rules)


class Mutation:
    """An update of tensors in place that is never differentiated, such as an optimizer's."""

    def __init__(self, name: str, writes: Sequence[str], definition: Callable[..., None]) -> None:
        self.name, self.definition, self.__doc__ = name, definition, definition.__doc__
        self._written = [positional(definition).index(written) for written in writes]

    def __call__(self, *args: Any) -> None:
        if state.observer is None:
            self._run(args)
        else:
            state.observer.op(self, args, functools.partial(self._run, args))

    def _run(self, args: tuple[Any, ...]) -> tuple[()]:
        backend = args[self._written[0]]._backend
        kernel, arrays = backend.kernels.get(self.name), []
        for arg in args:
            if isinstance(arg, Variable) and (arg._view is not None or arg._backend is not backend):
                kernel = None  # the definition's ops know how to write to views, and how to refuse mixed devices
            arrays.append(arg._array if isinstance(arg, Variable) else arg)
        if kernel is None or kernel(*arrays) is NotImplemented:
            with switched(grad_enabled=False, levels=()):
                self.definition(*args)
        else:
            for place in self._written:
                if args[place] is not None:
                    writes.count_write(args[place])
        return ()


def mutation(name: str, writes: Sequence[str]) -> Callable[[Callable[..., None]], Mutation]:
    """Declare the decorated function as a mutation of the arguments named in `writes`.

    No shape rule runs, so a native kernel must decline arrays that do not match one another.
    """
    return functools.partial(Mutation, name, writes)
