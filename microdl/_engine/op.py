"""The Op: one declaration that gives an operation's value, shape and derivatives of every order."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._dtype import dtype
from microdl._engine import forward, writes
from microdl._engine.call import Call
from microdl._engine.graph import Deferred, OpNode, record
from microdl._engine.precision import widen
from microdl._engine.state import state, switched
from microdl._engine.storage import alias
from microdl._engine.strides import Strides
from microdl._engine.variable import Variable, wrap
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

RuleFunction = Callable[..., "Tensor"]
MAX_CALLS = 512  # for each op, so that ever-changing shapes cannot fill the memory


class Op:
    """An operation on tensors.

    `kernel(xp, *args)` computes it on arrays, unless the device has a native kernel of this name.
    `shape_rule(*args)` gets shapes in place of tensors, checks them, and returns the result's.
    `rules` has an entry for each operand: None if no gradient flows to it, or else `rule(g, ...)`, which turns the
    result's gradient into the operand's using Tensor operations. A rule names what else it needs, and only that is
    saved: any of the op's arguments, `result`, one of `extras`, `source` (the operand's Spec), `specs` (every tensor's,
    by place) or `position` (its index among `*operands`). Arguments not in `rules` are options, indices and masks.

    `strides(shape, *args)` gives the result's strides if they are not always contiguous: see `strides.py`.
    `outline(option)` is all that those two rules read of an option: calls that differ in no more share a `Call`.
    `defers(input, result)` tells whether this call's gradient is worth passing on as a `Deferred`.
    With `borrows_result`, a later write to the result copies what was saved rather than spoils it.
    """

    elementwise = False  # whether native kernels take `out=`
    computes = True  # False if it only moves values, so that 16-bit floats need no widening
    multiplies = False  # whether it and its gradients follow the precision of products, which `autocast` lowers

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
        strides: Callable[..., Strides] | None = None,
        outline: Callable[[Any], Any] | None = None,
        defers: Callable[[Tensor, Tensor], bool] | None = None,
        borrows_result: bool = False,
    ) -> None:
        self.name = name
        self.kernel, self.shape_rule, self.rules = kernel, shape_rule, rules
        self.dtype, self.floating, self.extras = dtype, floating, extras
        self.strides_rule, self.outline, self.defers, self.borrows_result = strides, outline, defers, borrows_result
        self.parameters = tuple(parameters) or (positional(kernel)[1:] if kernel else positional(shape_rule))
        self.variadic = not parameters and kernel is not None and _is_variadic(kernel)
        self.takes_out = "out" in (getattr(kernel, "__kwdefaults__", None) or ())
        self.reads = {operand: positional(rule)[1:] for operand, rule in rules.items() if rule}
        self._calls: dict[tuple[Any, ...], Call] = {}

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": {}}  # a model that is copied or pickled may hold an op of its user's

    def __call__(self, *args: Any, out: Tensor | None = None) -> Tensor:
        if out is not None:
            return writes.write(out, self, args)
        call, args, arrays, tracked = self.prepare(args)
        return self.run(call, args, arrays, tracked)[0]

    def parameter_at(self, place: int) -> str:
        """The name of an argument; the last name covers any number of them."""
        return self.parameters[min(place, len(self.parameters) - 1)]

    def titles(self, args: tuple[Any, ...]) -> tuple[str, ...]:
        """What an error about this call names the op, and then each argument."""
        return self.name, *map(self.parameter_at, range(len(args)))

    def apply(self, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """Compute the result, and return it with the extras."""
        return self.run(*self.prepare(args))

    def prepare(self, args: tuple[Any, ...]) -> tuple[Call, tuple[Any, ...], list[Any], bool]:
        """The checked call, the arguments it applies to, their arrays, and whether any of them requires a gradient."""
        signature: list[Any] = []
        arrays, tracked = [], False
        for arg in args:
            if isinstance(arg, Variable):
                tensor = arg
                if tensor._base is not None:
                    tensor._refresh()
                array = tensor._array
                arrays.append(array)
                signature.append((array.shape, array.dtype, tensor._backend, tensor._strides))
                tracked = tracked or tensor._requires_grad
            else:
                arrays.append(arg)
                signature.append(arg if self.outline is None else self.outline(arg))
        try:
            call = self._calls.get(key := tuple(signature))
        except TypeError:
            found = ", ".join([f"{self.parameter_at(at)}: {type(arg).__name__}" for at, arg in enumerate(args)])
            raise TypeError(f"{self.name} takes no list or array in place of a Tensor or tuple, got {found}") from None
        if call is None:
            if (converted := self.convert(args)) is not args:
                return self.prepare(converted)
            if len(self._calls) >= MAX_CALLS:
                self._calls.clear()
            call = self._calls[key] = Call(self, args)
        return call, args, arrays, tracked

    def convert(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments in the types and strides that the op works on: `args` itself if they already are."""
        return args

    def run(
        self, call: Call, args: tuple[Any, ...], arrays: list[Any], tracked: bool, out: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Compute a prepared call, in the memory of `out` if that is given, and let the observer see it."""
        recording = tracked and call.differentiable and state.grad_enabled
        if state.observer is None:
            return self.compute(call, args, arrays, recording, out)
        return state.observer.op(self, args, functools.partial(self.compute, call, args, arrays, recording, out))

    def compute(
        self, call: Call, args: tuple[Any, ...], arrays: list[Any], recording: bool, out: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Run a kernel, then attach the graph node and the tangents."""
        buffer = None if out is None else out._array
        values = call.run_native(arrays, buffer)
        if values is NotImplemented:
            values = self._run_widened(call, args) if call.widens else call.run_generic(arrays, buffer)
        if out is None:
            return self.finish(call, args, (wrap(values, call.result_backend, call.strides),), recording)
        if values is not buffer:
            call.backend.elementwise(_assign, call.backend.xp, values, out=buffer)
        return self.finish(call, args, (out,), recording)

    def _run_widened(self, call: Call, args: tuple[Any, ...]) -> Any:
        if self.elementwise and not call.dtype.is_floating_point:  # a comparison, with a number as the type holds it
            dtype = call.operand_dtype.numpy
            args = tuple(_rounded(arg, dtype) if isinstance(arg, (int, float)) else arg for arg in args)
        with switched(grad_enabled=False, levels=(), observer=None):
            return self(*map(widen, args)).to(call.dtype)._array

    def retell(self, tensor: Any, args: tuple[Any, ...], recording: bool = True) -> None:
        """Give `tensor`, which holds the values already, the history of `self(*args)`; or just its tangents."""
        call, args, _, tracked = self.prepare(args)
        tensor._take_history(self.finish(call, args, (alias(tensor),), tracked and recording)[0], recording)

    def finish(
        self, call: Call, args: tuple[Any, ...], outputs: tuple[Tensor, ...], recording: bool
    ) -> tuple[Tensor, ...]:
        """Give the result its history, for both modes of differentiation."""
        carries_tangents = state.levels and call.differentiable
        if carries_tangents:
            outputs[0]._tangents = {}  # shared with the node's copy of the result, and filled in below
        if recording:
            record(call, args, outputs)
        if carries_tangents:
            self._carry_tangents(call, args, outputs)
        return outputs

    def _carry_tangents(self, call: Call, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        values = [*args, *outputs]
        forward.propagate(forward.tangents_of(args), outputs[:1], lambda given: [self.jvp(call, values, given)])

    def saves(self, call: Call, sources: Sequence[int]) -> set[int]:
        """The places of the values that the gradients of `sources` depend on."""
        reads = [read for place in sources for read in call.rules[place].reads.values()]
        return {place for read in reads for place in (range(call.arity)[read] if isinstance(read, slice) else [read])}

    def vjp(self, call: Call, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> Sequence[Tensor | None]:
        """Reverse mode: the gradient of each operand in `sources`. `values` is [*args, *outputs]."""
        return [call.rules[place](gradient, values) for place in sources]

    def kernel_after(self, node: OpNode, deferred: Deferred) -> Callable[..., Any] | None:
        """A backward kernel for `node` that also does the work of `deferred`, if there is one."""
        return None

    def add_gradient(self, total: Tensor, deferred: Deferred) -> bool:
        """Add this op's deferred gradient into `total`, if that is cheaper than working it out first."""
        return False

    def jvp(self, call: Call, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        """Forward mode: the vjp is linear in the gradient, so differentiating it gives its transpose."""
        sources = [place for place in tangents if place in call.rules]

        def vjp(seed: Tensor) -> dict[int, Tensor]:
            pulled = zip(sources, self.vjp(call, values, seed, sources), strict=True)
            return {place: each.sum_to_size(call.specs[place].shape) for place, each in pulled if each is not None}

        return forward.transposed(self.name, vjp, [values[call.arity]], tangents)[0]


@np.errstate(over="ignore")
def _rounded(number: float, dtype: np.dtype[Any]) -> float:
    return float(np.float64(number).astype(dtype))


def _assign(xp: Any, values: Any, *, out: Any) -> None:
    out[...] = values


def positional(function: Any) -> tuple[str, ...]:
    """The names of a function's positional parameters."""
    if not isinstance(function, types.FunctionType):
        return tuple(inspect.signature(function).parameters)
    code = function.__code__  # far quicker than `inspect.signature`, and every op is declared at import
    names = code.co_varnames[: code.co_argcount]
    return (*names, code.co_varnames[code.co_argcount + code.co_kwonlyargcount]) if _is_variadic(function) else names


def _is_variadic(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and bool(function.__code__.co_flags & inspect.CO_VARARGS)
