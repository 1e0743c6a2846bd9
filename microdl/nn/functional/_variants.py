"""Making the 1-D, 2-D and 3-D forms of a function from one definition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from microdl._engine import is_tensor
from microdl._errors import ShapeError
from microdl._ops.conventions import fixing
from microdl._tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def by_rank(name: str, function: Callable[Concatenate[int, Parameters], Result]) -> list[Callable[Parameters, Result]]:
    """`function` with its first argument, the number of axes of space, fixed at 1, 2 and 3.

    The number also replaces each "`rank`" in the docstring.
    """
    doc = function.__doc__ or ""
    return [fixing(function, rank, f"{name}{rank}d", doc.replace("`rank`", str(rank))) for rank in (1, 2, 3)]


def check_rank(name: str, input: Tensor, *ranks: int) -> None:
    """Refuse anything but a Tensor with one of these numbers of axes."""
    if not is_tensor(input):
        raise TypeError(f"{name} needs a Tensor, got {type(input).__name__}")
    if input._array.ndim not in ranks:
        expected = " or ".join(f"{rank}-D" for rank in ranks)
        raise ShapeError(f"{name} needs a {expected} input, got shape {tuple(input.shape)}")
