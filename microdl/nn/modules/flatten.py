"""Layers that only rearrange their input."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._size import Ints
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.modules.utils import _Layer


class Flatten(_Layer):
    """Merge the axes from `start_dim` to `end_dim`: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self._keep(start_dim=start_dim, end_dim=end_dim)

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(_Layer):
    """Split one axis into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self._keep(dim=dim, unflattened_size=unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


class PixelShuffle(_Layer, function=F.pixel_shuffle):
    """(..., C * r * r, H, W) to (..., C, H * r, W * r)."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self._keep(upscale_factor=upscale_factor)


class PixelUnshuffle(_Layer, function=F.pixel_unshuffle):
    """(..., C, H * r, W * r) to (..., C * r * r, H, W)."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self._keep(downscale_factor=downscale_factor)


class ChannelShuffle(_Layer, function=F.channel_shuffle):
    """Interleave the channels of `groups` groups."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self._keep(groups=groups)


class Unfold(_Layer, function=F.unfold):
    """The patches that a convolution sees, as columns: ([N,] C, H, W) to ([N,] C * taps, patches)."""

    def __init__(self, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> None:
        super().__init__()
        self._keep(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)


class Fold(_Layer, function=F.fold):
    """The transpose of Unfold: add each column back into its patch of an image of `output_size`."""

    def __init__(
        self, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
    ) -> None:
        super().__init__()
        self._keep(output_size=output_size, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)
