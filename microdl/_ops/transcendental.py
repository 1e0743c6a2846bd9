"""Exponentials, logarithms, trigonometry and the error function."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from microdl._engine import fused
from microdl._kernels.backend import scipy_for
from microdl._ops.conventions import binary, same_shape, unary

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "sigmoid",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "xlogy",
]  # fmt: skip

_real = functools.partial(unary, floating=True)
_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0


def _special(name: str) -> Any:
    return lambda xp, input: getattr(scipy_for(xp, "special"), name)(input)


# These are ops so that a gradient penalty keeps nothing for tanh and sigmoid that was not kept already.


@fused(
    "tanh_slope",
    same_shape,
    scale=lambda g, value: _tanh_slope(g, value),
    value=lambda g, scale, value: -2 * g * scale * value,
)
def _tanh_slope(scale: Tensor, value: Tensor) -> Tensor:
    return scale * (1 - value * value)


@fused(
    "sigmoid_slope",
    same_shape,
    scale=lambda g, value: _sigmoid_slope(g, value),
    value=lambda g, scale, value: g * scale * (1 - 2 * value),
)
def _sigmoid_slope(scale: Tensor, value: Tensor) -> Tensor:
    return scale * value * (1 - value)


exp = _real("exp", "exp", "e ** input.", input=lambda g, result: g * result)
exp2 = _real("exp2", "exp2", "2 ** input.", input=lambda g, result: g * result * math.log(2))
expm1 = _real("expm1", "expm1", "exp(input) - 1, accurate near 0.", input=lambda g, result: g * (result + 1))
log = _real("log", "log", "The natural logarithm.", input=lambda g, input: g / input)
log2 = _real("log2", "log2", "The logarithm to base 2.", input=lambda g, input: g / (input * math.log(2)))
log10 = _real("log10", "log10", "The logarithm to base 10.", input=lambda g, input: g / (input * math.log(10)))
log1p = _real("log1p", "log1p", "log(1 + input), accurate near 0.", input=lambda g, input: g / (1 + input))
logaddexp = binary(
    "logaddexp", "logaddexp", "log(exp(input) + exp(other)), without overflow.", floating=True,
    input=lambda g, input, other: g * sigmoid(input - other),
    other=lambda g, input, other: g * sigmoid(other - input),
)  # fmt: skip
xlogy = binary(
    "xlogy", lambda xp, input, other: xp.where((input == 0) & (other == other), 0, input * xp.log(other)),
    "input * log(other), and 0 where input is 0.", floating=True,
    input=lambda g, input, other: xlogy(g, other).masked_fill((input == 0) & (other <= 0), 0),
    other=lambda g, input, other: g * input / other,
)  # fmt: skip

sin = _real("sin", "sin", "The sine.", input=lambda g, input: g * cos(input))
cos = _real("cos", "cos", "The cosine.", input=lambda g, input: -g * sin(input))
tan = _real("tan", "tan", "The tangent.", input=lambda g, result: g * (1 + result * result))
asin = _real("asin", "arcsin", "The inverse sine.", input=lambda g, input: g * (1 - input * input).rsqrt())
acos = _real("acos", "arccos", "The inverse cosine.", input=lambda g, input: -g * (1 - input * input).rsqrt())
atan = _real("atan", "arctan", "The inverse tangent.", input=lambda g, input: g / (1 + input * input))
atan2 = binary(
    "atan2", "arctan2", "The angle of the point (other, input).", floating=True,
    input=lambda g, input, other: g * other / (input * input + other * other),
    other=lambda g, input, other: -g * input / (input * input + other * other),
)  # fmt: skip

sinh = _real("sinh", "sinh", "The hyperbolic sine.", input=lambda g, input: g * cosh(input))
cosh = _real("cosh", "cosh", "The hyperbolic cosine.", input=lambda g, input: g * sinh(input))
tanh = _real("tanh", "tanh", "The hyperbolic tangent.", input=lambda g, result: _tanh_slope(g, result))
asinh = _real("asinh", "arcsinh", "The inverse of sinh.", input=lambda g, input: g * (input * input + 1).rsqrt())
acosh = _real("acosh", "arccosh", "The inverse of cosh.", input=lambda g, input: g * (input * input - 1).rsqrt())
atanh = _real("atanh", "arctanh", "The inverse of tanh.", input=lambda g, input: g / (1 - input * input))
sigmoid = _real(
    "sigmoid", lambda xp, input: 1 / (1 + xp.exp(-input)), "1 / (1 + exp(-input)).",
    input=lambda g, result: _sigmoid_slope(g, result),
)  # fmt: skip

erf = _real("erf", _special("erf"), "The error function.", input=lambda g, input: g * _ERF_SLOPE * exp(-(input**2)))
erfc = _real("erfc", _special("erfc"), "1 - erf(input).", input=lambda g, input: -g * _ERF_SLOPE * exp(-(input**2)))
erfinv = _real(
    "erfinv", _special("erfinv"), "The inverse of erf.", input=lambda g, result: g / _ERF_SLOPE * exp(result**2)
)
