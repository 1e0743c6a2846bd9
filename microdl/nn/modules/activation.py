"""Activation layers. Each formula is given with its function in `nn.functional`."""

from __future__ import annotations

from microdl._device import DeviceLike
from microdl._dtype import dtype as DType
from microdl._errors import ShapeError
from microdl._ops.creation import empty
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn import init as _init
from microdl.nn.functional._variants import check_rank
from microdl.nn.modules.linear import Linear
from microdl.nn.modules.module import Module
from microdl.nn.modules.utils import _Layer
from microdl.nn.parameter import Parameter


class _InPlace(_Layer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self._keep(inplace=inplace)

    def forward(self, input: Tensor) -> Tensor:
        return self._function(input, self.inplace)


class _Exponential(_Layer):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self._keep(alpha=alpha, inplace=inplace)


class _Shrink(_Layer):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self._keep(lambd=lambd)


class _AlongDim(_Layer):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self._keep(dim=dim)


class ReLU(_InPlace, function=F.relu):
    """max(input, 0)."""


class ReLU6(_InPlace, function=F.relu6):
    """input, limited to [0, 6]."""

    min_val, max_val = 0.0, 6.0


class SiLU(_InPlace, function=F.silu):
    """input * sigmoid(input)."""


class Mish(_InPlace, function=F.mish):
    """input * tanh(softplus(input))."""


class SELU(_InPlace, function=F.selu):
    """The scaled ELU that keeps activations at mean 0 and variance 1."""


class Hardsigmoid(_InPlace, function=F.hardsigmoid):
    """clamp(input + 3, 0, 6) / 6."""


class Hardswish(_InPlace, function=F.hardswish):
    """input * hardsigmoid(input)."""


class ELU(_Exponential, function=F.elu):
    """input where it is positive, and alpha * (exp(input) - 1) elsewhere."""


class CELU(_Exponential, function=F.celu):
    """input where it is positive, and alpha * (exp(input / alpha) - 1) elsewhere."""


class Sigmoid(_Layer, function=F.sigmoid):
    """1 / (1 + exp(-input))."""


class LogSigmoid(_Layer, function=F.logsigmoid):
    """log(sigmoid(input))."""


class Tanh(_Layer, function=F.tanh):
    """The hyperbolic tangent."""


class Softsign(_Layer, function=F.softsign):
    """input / (1 + |input|)."""


class Tanhshrink(_Layer, function=F.tanhshrink):
    """input - tanh(input)."""


class Hardshrink(_Shrink, function=F.hardshrink):
    """input, with 0 where its magnitude is at most `lambd`."""


class Softshrink(_Shrink, function=F.softshrink):
    """input, moved toward 0 by `lambd` but not past it."""


class Softmax(_AlongDim, function=F.softmax):
    """exp(input), scaled to sum to 1 along `dim`."""


class Softmin(_AlongDim, function=F.softmin):
    """softmax(-input)."""


class LogSoftmax(_AlongDim, function=F.log_softmax):
    """log(softmax(input))."""


class Softmax2d(Module):
    """Softmax over the channels of ([N,] C, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        check_rank("Softmax2d", input, 3, 4)
        return F.softmax(input, -3)


class LeakyReLU(_Layer, function=F.leaky_relu):
    """input where it is positive, and negative_slope * input elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self._keep(negative_slope=negative_slope, inplace=inplace)


class RReLU(_Layer):
    """LeakyReLU with slopes drawn from [lower, upper) in training, and their mean otherwise."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__()
        self._keep(lower=lower, upper=upper, inplace=inplace)

    def forward(self, input: Tensor) -> Tensor:
        return F.rrelu(input, training=self.training, **self._options())


class PReLU(Module):
    """LeakyReLU with a learned slope: one in all, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: DeviceLike | None = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(empty(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        _init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class Hardtanh(_Layer, function=F.hardtanh):
    """input, limited to [min_val, max_val]. `min_value` and `max_value` are their older names."""

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        super().__init__()
        low, high = min_val if min_value is None else min_value, max_val if max_value is None else max_value
        self._keep(min_val=low, max_val=high, inplace=inplace)


class Threshold(_Layer, function=F.threshold):
    """input where it is above `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__()
        self._keep(threshold=threshold, value=value, inplace=inplace)


class GELU(_Layer, function=F.gelu):
    """input times the normal distribution function, exact or by the "tanh" approximation."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self._keep(approximate=approximate)


class GLU(_Layer, function=F.glu):
    """The first half along `dim` times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self._keep(dim=dim)


class Softplus(_Layer, function=F.softplus):
    """log(1 + exp(beta * input)) / beta."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self._keep(beta=beta, threshold=threshold)


class MultiheadAttention(Module):
    """Each of `num_heads` heads mixes the values by how well their keys match a query, in its own share of features.

    The query is (L, [N,] embed_dim), the key (S, [N,] kdim) and the value (S, [N,] vdim); `batch_first` puts N first.
    `attn_mask` is ([N * heads,] L, S) and `key_padding_mask` ([N,] S). True hides a key, and floats add to its score.
    It returns the output and, if `need_weights`, the attention ([N,] [heads,] L, S).
    """

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True, add_bias_kv: bool = False,
        add_zero_attn: bool = False, kdim: int | None = None, vdim: int | None = None, batch_first: bool = False,
        device: DeviceLike | None = None, dtype: DType | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ShapeError(f"MultiheadAttention needs num_heads to divide embed_dim={embed_dim}, got {num_heads}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = joined = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in (
            ("q_proj_weight", (embed_dim, embed_dim), not joined),
            ("k_proj_weight", (embed_dim, self.kdim), not joined),
            ("v_proj_weight", (embed_dim, self.vdim), not joined),
            ("in_proj_weight", (3 * embed_dim, embed_dim), joined),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            self.register_parameter(name, Parameter(empty(shape, device=device, dtype=dtype)) if wanted else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for fill, parameters in (
            (_init.xavier_uniform_, (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight, self.in_proj_weight)),
            (_init.xavier_normal_, (self.bias_k, self.bias_v)),
            (_init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Tensor | None = None,
        need_weights: bool = True, attn_mask: Tensor | None = None, average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        if swapped := self.batch_first and query.ndim == 3:
            # One tensor given three times stays one, and is projected in a single product.
            turned = {id(each): each.transpose(0, 1) for each in (query, key, value)}
            query, key, value = turned[id(query)], turned[id(key)], turned[id(value)]
        output, weights = F.multi_head_attention_forward(
            query, key, value, self.embed_dim, self.num_heads, self.in_proj_weight, self.in_proj_bias, self.bias_k,
            self.bias_v, self.add_zero_attn, self.dropout, self.out_proj.weight, self.out_proj.bias, self.training,
            key_padding_mask, need_weights, attn_mask, not self._qkv_same_embed_dim, self.q_proj_weight,
            self.k_proj_weight, self.v_proj_weight, average_attn_weights=average_attn_weights, is_causal=is_causal,
        )  # fmt: skip
        return output.transpose(0, 1) if swapped else output, weights
