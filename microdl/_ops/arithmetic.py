"""Elementwise arithmetic and rounding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._dtype import HALF_TYPES
from microdl._engine import is_tensor, pointwise, relaid, result_type, rounded_once, writes
from microdl._errors import ShapeError
from microdl._kernels import division
from microdl._ops.conventions import binary, flat, scalar_may_lead, unary

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "ceil", "div", "floor", "floor_divide", "fmod", "frac", "lerp", "mul", "neg",
    "pow", "reciprocal", "remainder", "round", "rsqrt", "sign", "sqrt", "square", "sub", "true_divide", "trunc",
]  # fmt: skip

plus = binary("add", "add", "input + other.", input=lambda g: g, other=lambda g: g)
minus = binary("sub", "subtract", "input - other.", input=lambda g: g, other=lambda g: -g)
neg = unary("neg", "negative", "-input.", input=lambda g: -g)
mul = binary("mul", "multiply", "input * other.", input=lambda g, other: g * other, other=lambda g, input: g * input)
true_divide = binary(
    "div", "true_divide", "input / other.", floating=True,
    input=lambda g, other: g / other,
    other=lambda g, input, other: -g * (input / other / other),
)  # fmt: skip
reciprocal = unary("reciprocal", "reciprocal", "1 / input.", floating=True, input=lambda g, result: -g * result**2)
sqrt = unary("sqrt", "sqrt", "The square root.", floating=True, input=lambda g, result: g / (2 * result))
rsqrt = unary(
    "rsqrt", lambda xp, input: 1 / xp.sqrt(input), "1 / sqrt(input).", floating=True,
    input=lambda g, result: -0.5 * g * result**3,
)  # fmt: skip
_square = pointwise("square", "square", input=lambda g, input: g * (2 * input))
abs = unary("abs", "absolute", "The magnitude.", input=lambda g, input: g * input.sign())
sign = unary("sign", lambda xp, input: (input > 0).astype("int8") - (input < 0), "-1, 0 or 1.", input=flat)

floor = unary("floor", "floor", "The nearest whole number below.", input=flat)
ceil = unary("ceil", "ceil", "The nearest whole number above.", input=flat)
trunc = unary("trunc", "trunc", "The nearest whole number toward zero.", input=flat)
_round = pointwise("round", lambda xp, input, decimals: xp.round(input, decimals), input=flat)


def _dividing(ufunc: str) -> Any:
    def kernel(xp: Any, input: Any, other: Any) -> Any:
        if xp.result_type(input, other).kind == "f":
            if xp is not np and ufunc != "fmod":
                return getattr(division, ufunc)(xp, input, other)
        elif not xp.all(xp.asarray(other)):
            raise ZeroDivisionError(f"{ufunc} of integers needs a divisor with no zeros")
        return getattr(xp, ufunc)(input, other)

    return kernel


floor_divide = binary("floor_divide", _dividing("floor_divide"), "input // other.", input=flat, other=flat)
remainder = binary(
    "remainder", _dividing("remainder"), "input % other, with the sign of other.",
    input=lambda g: g, other=lambda g, input, other: -g * floor_divide(input, other),
)  # fmt: skip
fmod = binary(
    "fmod", _dividing("fmod"), "The remainder with the sign of input.",
    input=lambda g: g, other=lambda g, input, other: -g * trunc(input / other),
)  # fmt: skip


def _base_rule(g: Tensor, input: Tensor, exponent: Tensor | float) -> Tensor:
    if is_tensor(exponent):
        return g * (exponent * input ** (exponent - 1)).masked_fill((exponent == 0) & (input == 0), 0)
    return g * (exponent * input ** (exponent - 1)) if exponent else flat(g)


def _exponent_rule(g: Tensor, input: Tensor, exponent: Tensor) -> Tensor:
    return g * input**exponent * input.masked_fill((input == 0) & (exponent >= 0), 1).log()


_pow = pointwise("pow", lambda xp, input, exponent: input**exponent, input=_base_rule, exponent=_exponent_rule)


# Each of these is one pass over memory. Optimizers and moving averages are made of them.
_add_scaled = pointwise(
    "add_scaled", lambda xp, input, other, alpha: input + alpha * other,
    input=lambda g: g, other=lambda g, alpha: g * alpha, alpha=lambda g, other: g * other,
)  # fmt: skip
_addcmul = pointwise(
    "addcmul", lambda xp, input, tensor1, tensor2, value: input + value * tensor1 * tensor2,
    input=lambda g: g,
    tensor1=lambda g, tensor2, value: g * value * tensor2,
    tensor2=lambda g, tensor1, value: g * value * tensor1,
    value=lambda g, tensor1, tensor2: g * tensor1 * tensor2,
)  # fmt: skip
_addcdiv = pointwise(
    "addcdiv", lambda xp, input, tensor1, tensor2, value: input + value * tensor1 / tensor2, floating=True,
    input=lambda g: g,
    tensor1=lambda g, tensor2, value: g * value / tensor2,
    tensor2=lambda g, tensor1, tensor2, value: -g * value * (tensor1 / tensor2 / tensor2),
    value=lambda g, tensor1, tensor2: g * tensor1 / tensor2,
)  # fmt: skip


def _from_nearer_end(xp: Any, input: Any, end: Any, weight: Any) -> Any:
    """So that a weight of 1 gives `end` exactly."""
    gap, is_near = end - input, (weight > -0.5) & (weight < 0.5)
    if isinstance(is_near, bool):
        return input + gap * weight if is_near else end + gap * (weight - 1)
    return xp.where(is_near, input + gap * weight, end + gap * (weight - 1))


_lerp = pointwise(
    "lerp", _from_nearer_end,
    input=lambda g, weight: g * (1 - weight), end=lambda g, weight: g * weight,
    weight=lambda g, input, end: g * (end - input),
)  # fmt: skip


def _at_once(op: pointwise, *operands: Any, out: Tensor | None) -> Tensor:
    """The op. With 16-bit floats its rules too run in float32, or their steps would overflow."""
    if not (is_tensor(operands[0]) and operands[0].dtype in HALF_TYPES):
        return op(*operands, out=out)
    formula = rounded_once(lambda *wide: op(*wide))
    return formula(*operands) if out is None else writes.write_result(op.name, out, formula, operands, {})


def _is_float_tensor(value: Tensor | float) -> bool:
    return is_tensor(value) and value.is_floating_point()


@scalar_may_lead("alpha")
def add(input: Tensor | float, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """input + alpha * other."""
    if alpha != 1 and is_tensor(other) and (other.is_floating_point() or _is_float_tensor(input)):
        return _add_scaled(input, other, alpha, out=out)
    return plus(input, other if alpha == 1 else other * alpha, out=out)


@scalar_may_lead("alpha")
def sub(input: Tensor | float, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
    """input - alpha * other."""
    if alpha != 1 and is_tensor(other) and (other.is_floating_point() or _is_float_tensor(input)):
        return _add_scaled(input, other, -1.0 * alpha, out=out)
    return minus(input, other if alpha == 1 else other * alpha, out=out)


def div(
    input: Tensor | float, other: Tensor | float, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """input / other, rounded if `rounding_mode` is "floor" or "trunc"."""
    if rounding_mode is None:
        return true_divide(input, other, out=out)
    if rounding_mode == "floor":
        return floor_divide(input, other, out=out)
    if rounding_mode != "trunc":
        raise ShapeError(f"div needs a rounding_mode of None, 'floor' or 'trunc', got {rounding_mode!r}")
    if out is not None:
        return writes.write_result("div", out, div, (input, other), {"rounding_mode": "trunc"})
    if result_type(input, other).is_floating_point:
        return trunc(true_divide(input, other))
    return floor_divide(input - fmod(input, other), other)


def pow(input: Tensor | float, exponent: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """input ** exponent."""
    if not is_tensor(input) and is_tensor(exponent):
        result = _pow(exponent.new_full((), input, dtype=result_type(input, exponent)), exponent, out=out)
        return relaid(result) if out is None else result
    return _pow(input, exponent, out=out)


def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """input * input."""
    return _square(input.long() if input._array.dtype == bool else input, out=out)


def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """Round to `decimals` places, with halves going to the even neighbour."""
    return _round(input, decimals, out=out)


def frac(input: Tensor) -> Tensor:
    """The fractional part, with the sign of `input`."""
    return input - trunc(input)


@scalar_may_lead("value")
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1, out: Tensor | None = None) -> Tensor:
    """input + value * tensor1 * tensor2."""
    if isinstance(value, float) and value.is_integer() and not any(map(_is_float_tensor, (input, tensor1, tensor2))):
        value = int(value)  # so that integers stay integers
    return _at_once(_addcmul, input, tensor1, tensor2, value, out=out)


@scalar_may_lead("value")
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1, out: Tensor | None = None) -> Tensor:
    """input + value * tensor1 / tensor2."""
    return _at_once(_addcdiv, input, tensor1, tensor2, value, out=out)


def lerp(input: Tensor, end: Tensor, weight: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The point a fraction `weight` of the way from `input` to `end`."""
    return _at_once(_lerp, input, end, weight, out=out)
