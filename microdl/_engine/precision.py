"""16-bit floats are only stored. They are widened to float32 to be computed with, and the result is rounded once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from microdl._dtype import HALF_TYPES, float32, promote_types
from microdl._engine.variable import is_tensor
from microdl._kernels.mode import mode

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def widen(value: Any) -> Any:
    """A tensor of 16-bit floats as float32, and anything else as it is."""
    return value.to(float32) if is_tensor(value) and value.dtype in HALF_TYPES else value


def unmixed(*args: Any) -> tuple[Any, ...] | None:
    """A product's arguments as float32, if they mix that or 16-bit floats under `autocast`."""
    tensors = [arg for arg in args if is_tensor(arg)]
    types = {tensor.dtype for tensor in tensors}
    is_mixed = len(types) > 1 and types <= {float32, *HALF_TYPES}
    return tuple(map(widen, args)) if is_mixed and tensors[0].device.type in mode.autocast else None


def widened(formula: Callable[Parameters, Result], deciding: int = 1) -> Callable[Parameters, Result]:
    """`formula`, computed in float32 if its first argument has 16-bit floats.

    Its result, or the first of several, gets the common type of the first `deciding` arguments.
    """

    @functools.wraps(formula)
    def compute(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), None)
        if not (is_tensor(first) and first._array.itemsize == 2 and first.dtype in HALF_TYPES):
            return formula(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values())[:deciding] if is_tensor(each)]
        dtype = functools.reduce(promote_types, [each.dtype for each in tensors if each.ndim or each is tensors[0]])
        outputs: Any = formula(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        return (outputs[0].to(dtype), *outputs[1:]) if isinstance(outputs, tuple) else outputs.to(dtype)

    return compute


def rounded_once(formula: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`widened`, for a formula of up to three operands, such as a loss, whose result has their common type."""
    return widened(formula, deciding=3)
