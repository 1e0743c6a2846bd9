"""Activation layers. Each formula is given with its function in `nn.functional`."""

from __future__ import annotations

from microdl._device import DeviceLike
from microdl._dtype import dtype as DType
from microdl._ops.creation import empty
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn import init as _init
from microdl.nn.functional._variants import check_rank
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
