"""Making the 1-D, 2-D and 3-D forms of a function, and its in-place form, from one definition."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from microdl._engine import is_tensor
from microdl._errors import ShapeError
from microdl._tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _bound(name: str, doc: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    bound: Any = functools.partial(function, *args, **kwargs)
    bound.__name__, bound.__qualname__, bound.__doc__ = name, name, doc
    return bound


def by_rank(name: str, function: Callable[Concatenate[int, Parameters], Result]) -> list[Callable[Parameters, Result]]:
    """`function` with its first argument, the number of axes of space, fixed at 1, 2 and 3.

    The number also replaces each "`rank`" in the docstring.
    """
    doc = function.__doc__ or ""
    return [_bound(f"{name}{rank}d", doc.replace("`rank`", str(rank)), function, rank) for rank in (1, 2, 3)]


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` with `inplace=True`."""
    return _bound(f"{function.__name__}_", f"`{function.__name__}`, in place.", function, inplace=True)


def check_rank(name: str, input: Tensor, *ranks: int) -> None:
    """Refuse anything but a Tensor with one of these numbers of axes."""
    if not is_tensor(input):
        raise TypeError(f"{name} needs a Tensor, got {type(input).__name__}")
    if input._array.ndim not in ranks:
        expected = " or ".join(f"{rank}-D" for rank in ranks)
        raise ShapeError(f"{name} needs a {expected} input, got shape {tuple(input.shape)}")
