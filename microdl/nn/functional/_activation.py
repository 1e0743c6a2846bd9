"""The activations that are formulas in other ops."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from microdl import _dtype
from microdl._engine import relaid, result_type, widened, writes
from microdl._errors import DTypeError, ShapeError
from microdl._ops import attention
from microdl._ops import softmax as _softmax
from microdl._ops.activation import elu, hardtanh, leaky, leaky_relu, relu, softplus
from microdl._ops.compare import where
from microdl._ops.conventions import in_place
from microdl._ops.copying import laid_like
from microdl._ops.sampling import rand_like
from microdl._tensor import Tensor
from microdl.nn.functional._dropout import dropout

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # Klambauer et al., 2017


def _apply(formula: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    formula = widened(formula) if input.itemsize == 2 else formula
    return writes.write_result("an activation", input, formula, (input,), {}) if inplace else formula(input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """input, limited to [0, 6]."""
    return hardtanh(input, 0.0, 6.0, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """input * tanh(softplus(input))."""
    return _apply(lambda x: x * softplus(x).tanh(), input, inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The scaled `elu` that keeps activations at mean 0 and variance 1."""
    return _apply(lambda x: _SELU_SCALE * elu(x, _SELU_ALPHA), input, inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """input where it is positive, and alpha * (exp(input / alpha) - 1) elsewhere."""
    if not alpha:
        raise ShapeError("celu needs an alpha other than 0")
    return _apply(lambda x: where(x > 0, x, alpha * (x.clamp_max(0) / alpha).expm1()), input, inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one in all, or one for each channel (axis 1)."""
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ShapeError(
            f"prelu needs 1 or {channels} slopes for input {tuple(input.shape)}, got {tuple(weight.shape)}"
        )
    slopes = weight.view(-1, *[1] * (input.ndim - 2)) if input.ndim else weight.view(())
    common = result_type(input, weight)
    return leaky(input.to(common), slopes.to(common))


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with slopes drawn from [lower, upper) in training, and their mean otherwise."""
    if lower > upper:
        raise ValueError(f"rrelu needs lower <= upper, got {lower} and {upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    return _apply(lambda x: relaid(where(x > 0, x, x * (lower + (upper - lower) * rand_like(x)))), input, inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """input where it is above `threshold`, and `value` elsewhere."""
    return _apply(lambda x: where(x <= threshold, x.new_full((), value), x), input, inplace)


@widened
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim` times the sigmoid of the second."""
    if input.size(dim) % 2:
        raise ShapeError(f"glu needs an even size along dim {dim}, got shape {tuple(input.shape)}")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


@widened
def softsign(input: Tensor) -> Tensor:
    """input / (1 + |input|)."""
    return input / (1 + input.abs())


@widened
def tanhshrink(input: Tensor) -> Tensor:
    """input - tanh(input)."""
    return input - input.tanh()


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """input, with 0 where its magnitude is at most `lambd`."""
    return where(input.abs() <= lambd, 0, input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """input, moved toward 0 by `lambd` but not past it."""
    if lambd < 0:
        raise ShapeError(f"softshrink needs a lambd of at least 0, got {lambd}")
    return input - input.clamp(-lambd, lambd)


def _softmax_dim(name: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(f"{name} with no dim is deprecated; pass dim={dim}", stacklevel=stacklevel + 1)
    return dim


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _dtype.dtype | None = None) -> Tensor:
    """exp(input), scaled to sum to 1 along `dim`."""
    return _softmax.softmax(input, _softmax_dim("softmax", input, dim, _stacklevel), dtype=dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _dtype.dtype | None = None) -> Tensor:
    """softmax(-input)."""
    return _softmax.softmax(-input, _softmax_dim("softmin", input, dim, _stacklevel), dtype=dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _dtype.dtype | None = None
) -> Tensor:
    """log(softmax(input)), without overflow."""
    return _softmax.log_softmax(input, _softmax_dim("log_softmax", input, dim, _stacklevel), dtype=dtype)


@widened  # 16-bit scores would overflow
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * query @ key.mT + attn_mask) @ value. By default `scale` is 1 / sqrt(the size of the last axis).

    A bool mask is True where a query may see a key, and `is_causal` hides later keys. One that sees none gets zeros.
    """
    if attn_mask is not None and attn_mask.dtype is not _dtype.bool and not attn_mask.is_floating_point():
        raise DTypeError(f"scaled_dot_product_attention needs a bool or floating-point mask, got {attn_mask.dtype}")
    options = attn_mask, is_causal, query.size(-1) ** -0.5 if scale is None else scale
    if dropout_p:
        result = attention.attend_plainly(query, key, value, *options, lambda shares: dropout(shares, dropout_p))
    else:
        result = attention.attend(query, key, value, *options)
    # Programs count on this to `view` the heads back together.
    follows_query = query.ndim == 4 and result.shape == query.shape and query.stride(-1) == 1 and not dropout_p
    return laid_like(result, query) if follows_query else result


relu_, leaky_relu_, rrelu_ = in_place(relu), in_place(leaky_relu), in_place(rrelu)
elu_, selu_, celu_ = in_place(elu), in_place(selu), in_place(celu)
hardtanh_, threshold_ = in_place(hardtanh), in_place(threshold)
