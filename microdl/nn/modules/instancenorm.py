"""Instance normalisation layers."""

from __future__ import annotations

from microdl import _dtype
from microdl._device import DeviceLike
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.modules.batchnorm import _NormBase


class _InstanceNorm(_NormBase):
    """The base of the instance norm layers."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: _dtype.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input if input.ndim == self._ranks[-1] else input.unsqueeze(0)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        from_input = self.training or not self.track_running_stats
        output = F.instance_norm(batch, *tensors, from_input, self.momentum or 0.0, self.eps)
        return output if batch is input else output.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Standardize each channel of each sample of ([N,] C, L)."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Standardize each channel of each sample of ([N,] C, H, W)."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Standardize each channel of each sample of ([N,] C, D, H, W)."""

    _ranks = (4, 5)
