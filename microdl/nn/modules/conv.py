"""Convolution and transposed convolution layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from microdl._device import DeviceLike
from microdl._dtype import dtype as DType
from microdl._errors import ShapeError
from microdl._ops.conv import same_padding
from microdl._size import Ints, Shape, integers, per_axis
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.functional._variants import check_rank
from microdl.nn.modules.linear import _Weighted


class _ConvNd(_Weighted):
    """The base of all the convolution layers. It takes PyTorch's arguments, as users' own layers subclass it."""

    _rank = 0  # in such a layer, the length of `kernel_size` tells

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Ints, stride: Ints, padding: Ints | str, dilation: Ints,
        transposed: bool, output_padding: Ints, groups: int, bias: bool, padding_mode: str = "zeros",
        device: DeviceLike | None = None, dtype: DType | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        name, self.transposed = type(self).__name__, transposed
        self._rank = self._rank or len(integers(name, (kernel_size,)))
        if groups < 1 or in_channels % groups or out_channels % groups:
            channels = f"in_channels={in_channels} and out_channels={out_channels}"
            raise ShapeError(f"{name} needs groups to be a positive divisor of {channels}, got {groups}")
        if padding_mode not in (modes := ("zeros",) if transposed else ("zeros", "reflect", "replicate", "circular")):
            raise ShapeError(f"{name} needs a padding_mode among {modes}, got {padding_mode!r}")
        named = isinstance(padding, str) and not transposed
        if named and padding not in ("same", "valid"):
            raise ShapeError(f"{name} needs padding to be numbers, 'same' or 'valid', got {padding!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = self._per_axis("kernel_size", kernel_size), self._per_axis("stride", stride)
        self.dilation = self._per_axis("dilation", dilation)
        self.output_padding = self._per_axis("output_padding", output_padding)
        self.padding: Any = padding if named else self._per_axis("padding", padding)
        self.padding_mode = padding_mode
        first, second = (in_channels, out_channels) if transposed else (out_channels, in_channels)
        shape = (first, second // groups, *self.kernel_size)
        self._make_parameters(shape, out_channels if bias else None, device=device, dtype=dtype)

    def _per_axis(self, argument: str, value: Any) -> Shape:
        return per_axis(type(self).__name__, argument, value, self._rank)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        defaults = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        shown = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"]
        shown += [f"{name}={getattr(self, name)}" for name, usual in defaults.items() if getattr(self, name) != usual]
        shown += ["bias=False"] if self.bias is None else []
        shown += [f"padding_mode={self.padding_mode}"] if self.padding_mode != "zeros" else []
        return ", ".join(shown)


class _Conv(_ConvNd):
    """The base of the ordinary convolution layers."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, False, 0, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            input, padding = F.pad(input, self._margins(input), self.padding_mode), 0
        return getattr(F, f"conv{self._rank}d")(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _margins(self, input: Tensor) -> list[int]:
        """The padding as `F.pad` takes it."""
        check_rank(f"conv{self._rank}d", input, self._rank + 1, self._rank + 2)
        if self.padding == "same":
            steps = self._per_axis("stride", self.stride), self._per_axis("dilation", self.dilation)
            sides = list(map(same_padding, input.shape[-self._rank :], self.kernel_size, *steps))
        else:
            sides = [(each, each) for each in self._per_axis("padding", self.padding)]
        return [amount for pair in reversed(sides) for amount in pair]


class _ConvTransposeNd(_ConvNd):
    """The base of the transposed convolution layers."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, True, output_padding, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_to_reach(input, output_size)
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return getattr(F, f"conv_transpose{self._rank}d")(input, self.weight, self.bias, *options)

    def _padding_to_reach(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        name, rank = f"conv_transpose{self._rank}d", self._rank
        check_rank(name, input, rank + 1, rank + 2)
        if len(output_size) not in (rank, input.ndim):
            raise ShapeError(f"{name} needs {rank} or {input.ndim} sizes as output_size, got {tuple(output_size)}")
        axes = zip(input.shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        least = tuple((size - 1) * step - 2 * margin + gap * (taps - 1) + 1 for size, taps, step, margin, gap in axes)
        extras = tuple(wanted - size for wanted, size in zip(output_size[-rank:], least, strict=True))
        if not all(0 <= extra < step for extra, step in zip(extras, self.stride, strict=True)):
            raise ShapeError(
                f"{name} of {tuple(input.shape)} gives sizes from {least} to less than a stride {self.stride} more, "
                f"got output_size {tuple(output_size)}"
            )
        return extras


class Conv1d(_Conv):
    """Convolution of ([N,] C, L) with learned filters."""

    _rank = 1


class Conv2d(_Conv):
    """Convolution of ([N,] C, H, W) with learned filters."""

    _rank = 2


class Conv3d(_Conv):
    """Convolution of ([N,] C, D, H, W) with learned filters."""

    _rank = 3


class ConvTranspose1d(_ConvTransposeNd):
    """Transposed convolution of ([N,] C, L): with a stride, learned upsampling."""

    _rank = 1


class ConvTranspose2d(_ConvTransposeNd):
    """Transposed convolution of ([N,] C, H, W): with a stride, learned upsampling."""

    _rank = 2


class ConvTranspose3d(_ConvTransposeNd):
    """Transposed convolution of ([N,] C, D, H, W): with a stride, learned upsampling."""

    _rank = 3
