"""Exponentials, logarithms, trigonometry and the error function."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from microdl._engine import pointwise
from microdl._kernels.backend import scipy_for
from microdl._ops.conventions import declared_in

_real = functools.partial(pointwise, floating=True)
_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0


def _special(name: str) -> Any:
    return lambda xp, input: getattr(scipy_for(xp, "special"), name)(input)


exp = _real("exp", "exp", "e ** input.", input=lambda g, result: g * result)
exp2 = _real("exp2", "exp2", "2 ** input.", input=lambda g, result: g * result * math.log(2))
expm1 = _real("expm1", "expm1", "exp(input) - 1, accurate near 0.", input=lambda g, result: g * (result + 1))
log = _real("log", "log", "the natural logarithm.", input=lambda g, input: g / input)
log2 = _real("log2", "log2", "the logarithm to base 2.", input=lambda g, input: g / (input * math.log(2)))
log10 = _real("log10", "log10", "the logarithm to base 10.", input=lambda g, input: g / (input * math.log(10)))
log1p = _real("log1p", "log1p", "log(1 + input), accurate near 0.", input=lambda g, input: g / (1 + input))
logaddexp = _real(
    "logaddexp", "logaddexp", "log(exp(input) + exp(other)), without overflow.",
    input=lambda g, input, other: g * sigmoid(input - other),
    other=lambda g, input, other: g * sigmoid(other - input),
)  # fmt: skip
xlogy = _real(
    "xlogy", lambda xp, input, other: xp.where((input == 0) & (other == other), 0, input * xp.log(other)),
    "input * log(other), and 0 where input is 0.",
    input=lambda g, input, other: xlogy(g, other).masked_fill((input == 0) & (other <= 0), 0),
    other=lambda g, input, other: g * input / other,
)  # fmt: skip

sin = _real("sin", "sin", "the sine.", input=lambda g, input: g * cos(input))
cos = _real("cos", "cos", "the cosine.", input=lambda g, input: -g * sin(input))
tan = _real("tan", "tan", "the tangent.", input=lambda g, result: g * (1 + result * result))
asin = _real("asin", "arcsin", "the inverse sine.", input=lambda g, input: g * (1 - input * input).rsqrt())
acos = _real("acos", "arccos", "the inverse cosine.", input=lambda g, input: -g * (1 - input * input).rsqrt())
atan = _real("atan", "arctan", "the inverse tangent.", input=lambda g, input: g / (1 + input * input))
atan2 = _real(
    "atan2", "arctan2", "the angle of the point (other, input).",
    input=lambda g, input, other: g * other / (input * input + other * other),
    other=lambda g, input, other: -g * input / (input * input + other * other),
)  # fmt: skip

sinh = _real("sinh", "sinh", "the hyperbolic sine.", input=lambda g, input: g * cosh(input))
cosh = _real("cosh", "cosh", "the hyperbolic cosine.", input=lambda g, input: g * sinh(input))
tanh = _real("tanh", "tanh", "the hyperbolic tangent.", input=lambda g, result: g * (1 - result * result))
asinh = _real("asinh", "arcsinh", "the inverse of sinh.", input=lambda g, input: g * (input * input + 1).rsqrt())
acosh = _real("acosh", "arccosh", "the inverse of cosh.", input=lambda g, input: g * (input * input - 1).rsqrt())
atanh = _real("atanh", "arctanh", "the inverse of tanh.", input=lambda g, input: g / (1 - input * input))
sigmoid = _real(
    "sigmoid", lambda xp, input: 1 / (1 + xp.exp(-input)), "1 / (1 + exp(-input)).",
    input=lambda g, result: g * result * (1 - result),
)  # fmt: skip

erf = _real("erf", _special("erf"), "the error function.", input=lambda g, input: g * _ERF_SLOPE * exp(-(input**2)))
erfc = _real("erfc", _special("erfc"), "1 - erf(input).", input=lambda g, input: -g * _ERF_SLOPE * exp(-(input**2)))
erfinv = _real(
    "erfinv", _special("erfinv"), "the inverse of erf.", input=lambda g, result: g / _ERF_SLOPE * exp(result**2)
)


if not TYPE_CHECKING:
    __all__ = declared_in(globals())
