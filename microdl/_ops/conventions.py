"""What the op families have in common: stock rules, `out=`, NumPy's spellings of keywords, and in-place forms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from microdl import _dtype
from microdl._engine import is_tensor, pointwise, state
from microdl._engine.op import positional
from microdl._errors import DTypeError, ShapeError
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


def same_shape(input: Shape, *options: Any) -> Shape:
    """The shape rule of an op that keeps its input's shape."""
    return input


def flat(g: Tensor) -> Tensor:
    """The derivative rule of a function that is constant between its jumps."""
    return g.new_zeros(g.shape)


def check_mask(name: str, mask: Any) -> None:
    """Refuse anything but a bool Tensor."""
    if not is_tensor(mask) or mask.dtype is not _dtype.bool:
        raise DTypeError(f"{name} needs a bool Tensor as its mask, got {getattr(mask, 'dtype', type(mask).__name__)}")


def declared_in(namespace: dict[str, Any]) -> list[str]:
    """The `__all__` of an elementwise family: its own functions, and its ops that have a description.

    Set it under `if not TYPE_CHECKING`. A type checker cannot work the list out, and with none it exports every name.
    """

    def is_declared(value: Any) -> bool:
        is_own = isinstance(value, pointwise) or getattr(value, "__module__", None) == namespace["__name__"]
        return is_own and bool(value.__doc__)

    return [name for name, value in namespace.items() if not name.startswith("_") and is_declared(value)]


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Check that `input` is a Tensor, and accept `out=`, `axis=` and `keepdims=`."""
    takes_tensor = positional(function)[:1] == ("input",)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if takes_tensor and args and not is_tensor(args[0]):
            raise TypeError(f"{function.__name__} needs a Tensor, got {type(args[0]).__name__}")
        if not kwargs:
            return function(*args, **kwargs)
        kwargs = {_NUMPY_SPELLINGS.get(name, name): value for name, value in kwargs.items()}
        if (out := kwargs.pop("out", None)) is None:
            return function(*args, **kwargs)
        if state.grad_enabled and any(is_tensor(arg) and arg.requires_grad for arg in (*args, *kwargs.values())):
            args = tuple(_safe_from(out, arg) for arg in args)
        return _store(function.__name__, function(*args, **kwargs), out)

    return call


def _safe_from(out: Any, arg: Any) -> Any:
    """Backward may need an argument that writing to `out` would spoil."""
    return arg.clone() if is_tensor(arg) and is_tensor(out) and arg._memory is out._memory else arg


def _store(name: str, result: Any, out: Any) -> Any:
    if isinstance(result, tuple):
        return type(result)(*(_store(name, part, target) for part, target in zip(result, out, strict=True)))
    if not out.numel():  # an empty `out` takes any shape
        out.resize_(result.shape)
    if result.shape != out.shape:
        raise ShapeError(f"{name} gives shape {tuple(result.shape)}, which cannot be written into {tuple(out.shape)}")
    if not _dtype.can_cast(result.dtype, out.dtype):
        raise DTypeError(f"{name} gives {result.dtype}, which cannot be written into a tensor of {out.dtype}")
    return out.copy_(result)


def scalar_may_lead(keyword: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Also accept the old order, with a scaling factor second: `x.add_(-rate, step)` for `alpha=-rate`."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        arity = len(positional(getattr(function, "__wrapped__", function)))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Result:
            if len(args) > arity and keyword not in kwargs:
                args, kwargs[keyword] = (args[0], *args[2:]), args[1]
            return function(*args, **kwargs)

        return call

    return decorate


def with_in_place(function: Callable[..., Tensor]) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """A function that takes `out=`, and its form that writes into its first argument."""

    def in_place(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(input, *args, out=input, **kwargs)

    in_place.__name__ = in_place.__qualname__ = f"{function.__name__}_"
    in_place.__doc__ = f"`{function.__name__}`, in place."
    return function, in_place


def reflected(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """The method that serves `other - tensor` and the like."""
    return lambda tensor, other: function(other, tensor)
