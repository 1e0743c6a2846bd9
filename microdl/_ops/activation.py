"""Activation functions. (`sigmoid` and `tanh` stand with the transcendental functions.)"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from microdl._engine import derived, fused, is_tensor, pointwise
from microdl._engine.strides import following
from microdl._errors import ShapeError
from microdl._kernels.backend import scipy_for
from microdl._ops.compare import where
from microdl._ops.conventions import same_shape, unary
from microdl._ops.gates import Gate, follows_norm
from microdl._ops.transcendental import sigmoid, tanh
from microdl._size import Shape, broadcast

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)  # of GELU's tanh approximation


def _pair(
    name: str, kernel: Any, from_input: Any, from_result: Any, borrows_result: bool = False
) -> Callable[..., Tensor]:
    """An activation whose slope can be told from its result, so that working in place needs no copy of the input.

    Otherwise the rule reads the input, which leaves the caller free to change the result. So it does if the options are
    such that the result does not tell.
    """
    apart = Gate(name, kernel, input=from_input)
    in_place = pointwise(
        f"{name}_inplace", kernel, floating=True, defers=follows_norm, input=from_result, borrows_result=borrows_result
    )

    def activation(input: Tensor, inplace: bool, result_tells: bool, *options: float) -> Tensor:
        return (in_place if inplace and result_tells else apart)(input, *options, out=input if inplace else None)

    return activation


def _gelu_rule(g: Tensor, input: Tensor) -> Tensor:
    density = (-0.5 * input * input).exp() / math.sqrt(2 * math.pi)
    return g * (0.5 * (-input / math.sqrt(2)).erfc() + input * density)


def _gelu_tanh_rule(g: Tensor, input: Tensor) -> Tensor:
    gate = tanh(_SLOPE * (input + _CUBIC * input**3))
    return g * 0.5 * (1 + gate + input * (1 - gate * gate) * _SLOPE * (1 + 3 * _CUBIC * input * input))


def _silu_rule(g: Tensor, input: Tensor) -> Tensor:
    gate = sigmoid(input)
    return g * gate * (1 + input * (1 - gate))


_relu = pointwise(
    "relu", lambda xp, input, *, out=None: xp.maximum(input, 0, out=out),
    input=lambda g, result: where(result <= 0, 0, g), defers=follows_norm,
)  # fmt: skip
_leaky_relu = _pair(
    "leaky_relu", lambda xp, input, slope: xp.where(input > 0, input, input * slope),
    lambda g, input, slope: where(input > 0, g, g * slope),
    lambda g, result, slope: where(result > 0, g, g * slope),
)  # fmt: skip
_hardtanh = _pair(
    "hardtanh", lambda xp, input, low, high: xp.clip(input, low, high),
    lambda g, input, low, high: where((input <= low) | (input >= high), 0, g),
    lambda g, result, low, high: where((result <= low) | (result >= high), 0, g),
    borrows_result=True,  # PyTorch lets `relu6_(x).add_(y)` through
)  # fmt: skip
_elu = _pair(
    "elu", lambda xp, input, alpha: xp.where(input > 0, input, alpha * xp.expm1(input)),
    lambda g, input, alpha: where(input > 0, g, g * alpha * input.clamp_max(0).exp()),
    lambda g, result, alpha: where(result > 0, g, g * (result + alpha)),
)  # fmt: skip
_gelu = Gate("gelu", lambda xp, input: input * scipy_for(xp, "special").ndtr(input), input=_gelu_rule)
_gelu_tanh = Gate(
    "gelu_tanh", lambda xp, input: 0.5 * input * (1 + xp.tanh(_SLOPE * (input + _CUBIC * input * input * input))),
    input=_gelu_tanh_rule,
)  # fmt: skip
_silu = Gate("silu", lambda xp, input: input / (1 + xp.exp(-input)), input=_silu_rule)
_softplus = pointwise(
    "softplus",
    lambda xp, input, beta, limit: xp.where(input * beta > limit, input, xp.log1p(xp.exp(input * beta)) / beta),
    floating=True, input=lambda g, input, beta, limit: where(input * beta > limit, g, g * sigmoid(input * beta)),
)  # fmt: skip
_hardsigmoid = pointwise(
    "hardsigmoid", lambda xp, input: xp.clip(input + 3, 0, 6) / 6, floating=True,
    input=lambda g, input: where(input.abs() < 3, g / 6, 0),
)  # fmt: skip
_hardswish = Gate(
    "hardswish", lambda xp, input: input * xp.clip(input + 3, 0, 6) / 6,
    input=lambda g, input: where(input <= -3, 0, where(input < 3, g * (input / 3 + 0.5), g)),
)  # fmt: skip
logsigmoid = unary(
    "logsigmoid", lambda xp, input: xp.minimum(input, 0) - xp.log1p(xp.exp(-xp.abs(input))),
    "log(sigmoid(input)), without overflow.", floating=True, strides=None, input=lambda g, input: g * sigmoid(-input),
)  # fmt: skip


def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """max(input, 0)."""
    return _relu(input, out=input if inplace else out)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """input where it is positive, and negative_slope * input elsewhere."""
    return _leaky_relu(input, inplace, negative_slope >= 0, negative_slope)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """input, limited to [min_val, max_val]."""
    if min_val > max_val:
        raise ShapeError(f"hardtanh needs min_val <= max_val, got {min_val} and {max_val}")
    if is_tensor(input) and not input.is_floating_point():
        return (input.clamp_ if inplace else input.clamp)(int(min_val), int(max_val))
    return _hardtanh(input, inplace, True, min_val, max_val)


@fused(
    "huber",
    same_shape,
    floating=True,
    strides=following,
    error=lambda g, error, delta: g * hardtanh(error, -delta, delta),
)
def huber(error: Tensor, delta: float) -> Tensor:
    """Half the square of `error` up to a size of `delta`, and a straight line beyond: the integral of `hardtanh`."""
    slope = hardtanh(error, -delta, delta)
    return slope * (error - 0.5 * slope)


def _leaky_shape(input: Shape, slopes: Shape) -> Shape:
    if broadcast("prelu", input, slopes) != input:
        raise ShapeError(f"prelu needs slopes that broadcast to the input {input}, got {slopes}")
    return input


@fused("prelu", _leaky_shape, strides=following, input=derived, slopes=derived)
def leaky(input: Tensor, slopes: Tensor) -> Tensor:
    """`leaky_relu` with a tensor of slopes, which broadcasts to the input."""
    return where(input > 0, input, input * slopes)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """input where it is positive, and alpha * (exp(input) - 1) elsewhere."""
    return _elu(input, inplace, alpha > 0, alpha)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """input times the normal distribution function, exact or by the "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ShapeError(f"gelu needs approximate to be 'none' or 'tanh', got {approximate!r}")
    return _gelu(input) if approximate == "none" else _gelu_tanh(input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """input * sigmoid(input), also called swish."""
    return _silu(input, out=input if inplace else None)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * input)) / beta, or just input where beta * input > threshold."""
    return _softplus(input, beta, threshold)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """clamp(input + 3, 0, 6) / 6."""
    return _hardsigmoid(input, out=input if inplace else None)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """input * hardsigmoid(input)."""
    return _hardswish(input, out=input if inplace else None)
