"""Pooling layers."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._size import Ints
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.modules.utils import _Layer, _Wrapper


class _Windowed(_Layer):
    def __init__(self, kernel_size: Ints, stride: Ints | None) -> None:
        super().__init__()
        self._keep(kernel_size=kernel_size, stride=kernel_size if stride is None else stride)


class _MaxPoolNd(_Windowed):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride)
        self._keep(padding=padding, dilation=dilation, ceil_mode=ceil_mode, return_indices=return_indices)


class _AvgPoolNd(_Windowed):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        dilation: Ints = 1,
    ) -> None:
        super().__init__(kernel_size, stride)
        self._keep(padding=padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
        self._keep(divisor_override=divisor_override, dilation=dilation)


class _AdaptiveAvgPoolNd(_Layer):
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        self._keep(output_size=output_size)


class _AdaptiveMaxPoolNd(_Layer):
    def __init__(self, output_size: int | Sequence[int | None], return_indices: bool = False) -> None:
        super().__init__()
        self._keep(output_size=output_size, return_indices=return_indices)


class _MaxUnpoolNd(_Wrapper):
    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        super().__init__()
        self._keep(kernel_size=kernel_size, stride=kernel_size if stride is None else stride, padding=padding)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._function(input, indices, output_size=output_size, **self._options())


class _LPPoolNd(_Layer):
    def __init__(
        self, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self._keep(norm_type=norm_type, kernel_size=kernel_size, stride=stride, ceil_mode=ceil_mode)


class MaxPool1d(_MaxPoolNd, function=F.max_pool1d):
    """The largest value in each window of ([N,] C, L)."""


class MaxPool2d(_MaxPoolNd, function=F.max_pool2d):
    """The largest value in each window of ([N,] C, H, W)."""


class MaxPool3d(_MaxPoolNd, function=F.max_pool3d):
    """The largest value in each window of ([N,] C, D, H, W)."""


class AvgPool1d(_AvgPoolNd, function=F.avg_pool1d):
    """The average of each window of ([N,] C, L)."""


class AvgPool2d(_AvgPoolNd, function=F.avg_pool2d):
    """The average of each window of ([N,] C, H, W)."""


class AvgPool3d(_AvgPoolNd, function=F.avg_pool3d):
    """The average of each window of ([N,] C, D, H, W)."""


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool1d):
    """Max pooling of ([N,] C, L) down to `output_size`."""


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool2d):
    """Max pooling of ([N,] C, H, W) down to `output_size`."""


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool3d):
    """Max pooling of ([N,] C, D, H, W) down to `output_size`."""


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool1d):
    """Average pooling of ([N,] C, L) down to `output_size`."""


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool2d):
    """Average pooling of ([N,] C, H, W) down to `output_size`."""


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool3d):
    """Average pooling of ([N,] C, D, H, W) down to `output_size`."""


class MaxUnpool1d(_MaxUnpoolNd, function=F.max_unpool1d):
    """Put pooled maxima ([N,] C, L) back at their indices, among zeros."""


class MaxUnpool2d(_MaxUnpoolNd, function=F.max_unpool2d):
    """Put pooled maxima ([N,] C, H, W) back at their indices, among zeros."""


class MaxUnpool3d(_MaxUnpoolNd, function=F.max_unpool3d):
    """Put pooled maxima ([N,] C, D, H, W) back at their indices, among zeros."""


class LPPool1d(_LPPoolNd, function=F.lp_pool1d):
    """The p-norm of each window of ([N,] C, L)."""


class LPPool2d(_LPPoolNd, function=F.lp_pool2d):
    """The p-norm of each window of ([N,] C, H, W)."""


class LPPool3d(_LPPoolNd, function=F.lp_pool3d):
    """The p-norm of each window of ([N,] C, D, H, W)."""
