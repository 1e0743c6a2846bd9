"""The Op: one declaration that gives an operation's value, shape and derivatives of every order."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._dtype import dtype
from microdl._engine import forward, writes
from microdl._engine.graph import OpNode
from microdl._engine.plan import Plan
from microdl._engine.state import state
from microdl._engine.variable import Variable, wrap
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

RuleFunction = Callable[..., "Tensor"]
MAX_PLANS = 512  # for each op, so that ever-changing shapes cannot fill the memory


class Op:
    """An operation on tensors.

    `kernel(xp, *args)` computes it on arrays, unless the device has a native kernel of this name.
    `shape_rule(*args)` gets shapes in place of tensors, checks them, and returns the result's.
    `rules` has an entry for each operand: None if no gradient flows to it, or else `rule(g, ...)`, which turns the
    result's gradient into the operand's using Tensor operations. A rule names what else it needs, and only that is
    saved: any of the op's arguments, `result`, one of `extras`, `source` (the operand's shape, dtype and device) or
    `position` (its index among `*operands`). Arguments not in `rules` are options, indices and masks.
    An op that only clamps its input has a `gate(*options)`: the open range of inputs whose gradient it lets through.
    With `spares_result`, a later write to the result, which must be all that is saved, copies it rather than spoils it.
    """

    elementwise = False  # whether native kernels take `out=`
    computes = True  # False if it only moves values, so that 16-bit floats need no widening
    put_back: Callable[..., tuple[Op, tuple[Any, ...]]] | None = None  # if it is a view that can be written: see ViewOp

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any] | None,
        shape_rule: Callable[..., Shape] | None,
        rules: dict[str, RuleFunction | None],
        *,
        parameters: Sequence[str] = (),
        dtype: dtype | None = None,
        floating: bool = False,
        extras: tuple[str, ...] = (),
        gate: Callable[..., tuple[float, float]] | None = None,
        spares_result: bool = False,
    ) -> None:
        self.name = self.__name__ = name
        self.kernel, self.shape_rule, self.rules = kernel, shape_rule, rules
        self.dtype, self.floating, self.extras = dtype, floating, extras
        self.gate, self.spares_result = gate, spares_result
        self.parameters = tuple(parameters) or (positional(kernel)[1:] if kernel else positional(shape_rule))
        self.variadic = not parameters and kernel is not None and _is_variadic(kernel)
        self.takes_out = "out" in (getattr(kernel, "__kwdefaults__", None) or ())
        self.reads = {operand: positional(rule)[1:] for operand, rule in rules.items() if rule}
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Callable[..., Tensor]:
        """In the body of Tensor, an op is a method."""
        return self if tensor is None else types.MethodType(self, tensor)

    def __call__(self, *args: Any, out: Tensor | None = None, **named: Any) -> Tensor:
        if named:
            missing = self.parameters[len(args) :]
            if set(named) != set(missing):
                raise TypeError(f"{self.name} takes ({', '.join(self.parameters)}), got keywords {sorted(named)}")
            args += tuple(named[name] for name in missing)
        return self.run(*self.prepare(args))[0] if out is None else writes.write(out, self, args)

    def parameter_at(self, place: int) -> str:
        """The name of an argument; the last name covers any number of them."""
        return self.parameters[min(place, len(self.parameters) - 1)]

    def titles(self, args: tuple[Any, ...]) -> tuple[str, ...]:
        """What an error about this call names the op, and then each argument."""
        return self.name, *map(self.parameter_at, range(len(args)))

    def apply(self, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """Compute the result, and return it with the extras."""
        return self.run(*self.prepare(args))

    def prepare(self, args: tuple[Any, ...]) -> tuple[Plan, tuple[Any, ...], list[Any], bool]:
        """The plan, the arguments it applies to, their arrays, and whether any of them requires a gradient."""
        signature: list[Any] = []
        arrays, tracked = [], False
        for arg in args:
            if isinstance(arg, Variable):
                if arg._view is not None:
                    arg._refresh()
                array = arg._array
                arrays.append(array)
                signature.append((array.shape, array.dtype, arg._backend))
                tracked = tracked or arg._requires_grad
            else:
                arrays.append(arg)
                signature.append(type(arg) if self.elementwise else arg)
        try:
            plan = self._plans.get(key := tuple(signature))
        except TypeError:
            found = ", ".join(f"{self.parameter_at(place)}: {type(arg).__name__}" for place, arg in enumerate(args))
            raise TypeError(f"{self.name} takes no list or array in place of a Tensor or tuple, got {found}") from None
        if plan is None:
            if (converted := self.convert(args)) is not args:
                return self.prepare(converted)
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(self, args)
        return plan, args, arrays, tracked

    def convert(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments in the types that the op computes in: `args` itself if they already are."""
        return args

    def run(
        self, plan: Plan, args: tuple[Any, ...], arrays: list[Any], tracked: bool, out: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Compute a prepared call, in the memory of `out` if that is given, and let the observer see it."""
        recording = tracked and plan.differentiable and state.grad_enabled
        if state.observer is None:
            return self.compute(plan, args, arrays, recording, out)
        return state.observer.op(self, args, functools.partial(self.compute, plan, args, arrays, recording, out))

    def compute(
        self, plan: Plan, args: tuple[Any, ...], arrays: list[Any], recording: bool, out: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Run a kernel, then attach the graph node and the tangents."""
        buffer = None if out is None else out._array
        values = plan.run_native(arrays, buffer)
        if values is NotImplemented:
            values = plan.run_generic(arrays, buffer)
        if out is None:
            return self.finish(plan, args, (wrap(values, plan.result_backend),), recording)
        if values is not buffer:
            out._array[...] = values
        return self.finish(plan, args, (wrap(buffer, out._backend, out._memory),), recording)

    def finish(
        self, plan: Plan, args: tuple[Any, ...], outputs: tuple[Tensor, ...], recording: bool
    ) -> tuple[Tensor, ...]:
        """Give the result its history, for both modes of differentiation."""
        carries_tangents = state.levels and plan.differentiable
        if carries_tangents:
            outputs[0]._tangents = {}  # shared with the node's copy of the result, and filled in below
        if recording:
            OpNode(plan, args, outputs)
        if carries_tangents:
            self._carry_tangents(plan, args, outputs)
        return outputs

    def _carry_tangents(self, plan: Plan, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        values = [*args, *outputs]
        forward.propagate(forward.tangents_of(args), outputs[:1], lambda given: [self.jvp(plan, values, given)])

    def saves(self, plan: Plan, sources: Sequence[int]) -> set[int]:
        """The places of the values that the gradients of `sources` depend on."""
        reads = [read for place in sources for read in plan.rules[place].reads.values()]
        return {place for read in reads for place in (range(plan.arity)[read] if isinstance(read, slice) else [read])}

    def vjp(self, plan: Plan, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> Sequence[Tensor | None]:
        """Reverse mode: the gradient of each operand in `sources`. `values` is [*args, *outputs]."""
        return [plan.rules[place](gradient, values) for place in sources]

    def jvp(self, plan: Plan, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        """Forward mode: the vjp is linear in the gradient, so differentiating it gives its transpose."""
        sources = [place for place in tangents if place in plan.rules]

        def vjp(seed: Tensor) -> dict[int, Tensor]:
            pulled = zip(sources, self.vjp(plan, values, seed, sources), strict=True)
            return {place: each.sum_to_size(plan.specs[place].shape) for place, each in pulled if each is not None}

        return forward.transposed(self.name, vjp, [values[plan.arity]], tangents)[0]


def positional(function: Any) -> tuple[str, ...]:
    """The names of a function's positional parameters."""
    if not isinstance(function, types.FunctionType):
        return tuple(inspect.signature(function).parameters)
    code = function.__code__  # far quicker than `inspect.signature`, and every op is declared at import
    names = code.co_varnames[: code.co_argcount]
    return (*names, code.co_varnames[code.co_argcount + code.co_kwonlyargcount]) if _is_variadic(function) else names


def _is_variadic(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and bool(function.__code__.co_flags & inspect.CO_VARARGS)
