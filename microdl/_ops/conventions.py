"""What the op families have in common: stock rules, the functions of elementwise ops, and in-place forms."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from microdl import _dtype
from microdl._engine import Op, is_tensor, pointwise, writes
from microdl._engine.strides import Spec, Strides
from microdl._errors import DTypeError
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
First = TypeVar("First")


def same_shape(input: Shape, *options: Any) -> Shape:
    """The shape rule of an op that keeps its input's shape."""
    return input


def same_strides(shape: Shape, input: Spec, *options: Any) -> Strides:
    """The strides rule of an op that keeps its input's strides."""
    return input.strides


def flat(g: Tensor) -> Tensor:
    """The derivative rule of a function that is constant between its jumps."""
    return g.new_zeros(g.shape)


def check_mask(name: str, mask: Any) -> None:
    """Refuse anything but a bool Tensor."""
    if not is_tensor(mask) or mask.dtype is not _dtype.bool:
        raise DTypeError(f"{name} needs a bool Tensor as its mask, got {getattr(mask, 'dtype', type(mask).__name__)}")


def parameters_of(function: Any) -> dict[str, Any]:
    """The annotation of each named parameter. Far quicker than `inspect.signature`, and this runs at import."""
    if isinstance(function, functools.partial):
        return dict(list(parameters_of(function.func).items())[len(function.args) :])
    if hasattr(function, "__wrapped__") and not hasattr(function, "__signature__"):
        return parameters_of(function.__wrapped__)
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {name: function.__annotations__.get(name) for name in names}


def fixing(
    function: Callable[Concatenate[First, Parameters], Result], first: First, name: str, doc: str | None
) -> Callable[Parameters, Result]:
    """`function` with its first argument fixed, under a name of its own."""
    fixed: Any = functools.partial(function, first)
    fixed.__name__, fixed.__doc__ = name, doc
    return fixed


def _of_one(op: Op, /, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    return op.run(*op.prepare((input,)))[0] if out is None else writes.write(out, op, (input,))


def _of_two(op: Op, /, input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    return op.run(*op.prepare((input, other)))[0] if out is None else writes.write(out, op, (input, other))


def _declaring(form: Callable[Concatenate[Op, Parameters], Tensor]) -> Callable[..., Callable[Parameters, Tensor]]:
    return lambda name, kernel, doc, **rules: fixing(form, pointwise(name, kernel, **rules), name, doc)


# Each declares a `pointwise` op from (name, kernel, docstring, **rules), and returns the function that applies it.
unary, binary = _declaring(_of_one), _declaring(_of_two)


def scalar_may_lead(keyword: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Also accept the old order, with a scaling factor second: `x.add_(-rate, step)` for `alpha=-rate`."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        arity = function.__code__.co_argcount

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Result:
            if len(args) > arity and keyword not in kwargs:
                args, kwargs[keyword] = (args[0], *args[2:]), args[1]
            return function(*args, **kwargs)

        return call

    return decorate


def in_place(function: Callable[Parameters, Tensor]) -> Callable[Parameters, Tensor]:
    """The form of a function that writes into its first argument."""
    name, parameters, signature = f"{function.__name__}_", parameters_of(function), inspect.signature(function)
    apply: Callable[..., Tensor] = function

    def form(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "inplace" in parameters:
            return apply(input, *args, inplace=True, **kwargs)
        if "out" in parameters:
            return apply(input, *args, out=input, **kwargs)
        return writes.write_result(name, input, function, (input, *args), kwargs)

    kept = [each for each in signature.parameters.values() if each.name not in ("inplace", "out")]
    vars(form)["__signature__"] = signature.replace(parameters=kept)
    form.__name__, form.__doc__ = name, f"`{function.__name__}`, in place."
    return form  # type: ignore[return-value]


def with_in_place(
    function: Callable[Parameters, Tensor],
) -> tuple[Callable[Parameters, Tensor], Callable[Parameters, Tensor]]:
    """A function and its `in_place` form."""
    return function, in_place(function)


def reflected(function: Callable[..., Tensor]) -> Callable[[Tensor, Tensor | float], Tensor]:
    """The method that serves `other - tensor` and the like."""
    return lambda tensor, other: function(other, tensor)


def of_numbers(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """An operator that leaves other operands to Python: `tensor == None` is False, and `[0] * tensor` a list."""
    return lambda input, other: function(input, other) if hasattr(other, "__float__") else NotImplemented
