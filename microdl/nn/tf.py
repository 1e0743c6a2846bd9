"""Convolutions and their gradients in TensorFlow's conventions: views of the same three ops, so images are not copied.

A filter is (*kernel, channels / groups, filters), or for depthwise (*kernel, channels, multiplier). `strides` and
`dilations` are one number, one for each axis of space, or one for each axis with 1 for batch and channels. `padding` is
"VALID", "SAME", or (before, after) for each axis. Where sizes are asked for, a tensor of that shape will do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from microdl._engine import is_tensor, relaid
from microdl._errors import ShapeError
from microdl._kernels.geometry import ConvGeometry
from microdl._ops.conv import conv, conv_input_grad, conv_weight_grad, same_padding
from microdl._size import Ints, Shape, integers, per_axis
from microdl._tensor import Tensor

__all__ = [
    "conv2d", "conv2d_backprop_filter", "conv2d_backprop_input", "conv3d", "conv3d_backprop_filter",
    "conv3d_backprop_input", "depthwise_conv2d", "depthwise_conv2d_backprop_filter", "depthwise_conv2d_backprop_input",
]  # fmt: skip

Padding = str | Sequence[Sequence[int]]
Sizes = Tensor | Sequence[int]


class _Call:
    """One call's geometry, and the views between TensorFlow's order of axes and the ops'."""

    def __init__(
        self, name: str, rank: int, input: Sizes, filter: Sizes, strides: Ints, padding: Padding, data_format: str,
        dilations: Ints,
    ) -> None:  # fmt: skip
        letters = "DHW"[-rank:]
        formats = {f"N{letters}C": True, f"NC{letters}": False, "channels_last": True, "channels_first": False}
        if data_format not in formats:
            raise ShapeError(f"{name} needs a data_format among {list(formats)}, got {data_format!r}")
        self.name, self.rank, self.channels_last = name, rank, formats[data_format]
        self.depthwise, self.filter_shape = name.startswith("depthwise"), self._shape("filter", filter)
        batch, channels, *space = self._channels_first(self._shape("input", input))
        *kernel, reads, writes = self.filter_shape
        if not reads or channels % reads or (self.depthwise and channels != reads):
            raise ShapeError(f"{name} with filter {self.filter_shape} cannot take {channels} {data_format} channels")
        weight = (channels * writes, 1, *kernel) if self.depthwise else (writes, reads, *kernel)
        steps, gaps = self._per_axis("strides", strides), self._per_axis("dilations", dilations)
        if isinstance(padding, str) and padding.upper() == "SAME":
            sides = tuple(map(same_padding, space, kernel, steps, gaps))
        else:
            sides = self._sides(padding)
        self.geometry = ConvGeometry((batch, channels, *space), weight, steps, sides, gaps, channels // weight[1])

    def _channels_first(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return (values[0], values[-1], *values[1:-1]) if self.channels_last else tuple(values)

    def _shape(self, role: str, sizes: Any) -> Shape:
        if hasattr(sizes, "ndim"):
            sizes = sizes.tolist() if sizes.ndim == 1 else tuple(sizes.shape)
        if len(shape := integers(f"{self.name}'s {role} sizes", (sizes,))) != self.rank + 2:
            raise ShapeError(f"{self.name} needs a {self.rank + 2}-D {role}, got {shape}")
        return shape

    def _per_axis(self, argument: str, value: Ints) -> Shape:
        if isinstance(value, Sequence) and len(value) == self.rank + 2:
            if (ordered := self._channels_first(value))[:2] != (1, 1):
                raise ShapeError(f"{self.name} needs {argument} of 1 for the batch and the channels, got {value}")
            value = ordered[2:]
        return per_axis(self.name, argument, value, self.rank)

    def _sides(self, padding: Padding) -> Any:
        if isinstance(padding, str) and padding.upper() == "VALID":
            return ((0, 0),) * self.rank
        if isinstance(padding, (tuple, list)) and len(padding) == self.rank + 2:
            pairs = self._channels_first([integers(f"{self.name}'s padding", (pair,)) for pair in padding])
            if pairs[:2] == ((0, 0), (0, 0)) and all(len(pair) == 2 and min(pair) >= 0 for pair in pairs):
                return pairs[2:]
        raise ShapeError(f"{self.name} needs padding of 'VALID', 'SAME' or a pair for each axis, got {padding!r}")

    def images(self, role: str, tensor: Tensor, expected: Shape) -> Tensor:
        if not is_tensor(tensor):
            raise TypeError(f"{self.name} needs a Tensor as its {role}, got {type(tensor).__name__}")
        expected = (expected[0], *expected[2:], expected[1]) if self.channels_last else expected
        if tensor.shape != expected:
            raise ShapeError(f"{self.name} needs its {role} to be {expected}, got {tuple(tensor.shape)}")
        return tensor.movedim(-1, 1) if self.channels_last else tensor

    def from_images(self, images: Tensor) -> Tensor:
        return relaid(images.movedim(1, -1) if self.channels_last else images)

    def weight(self, filter: Tensor) -> Tensor:
        if not is_tensor(filter) or filter.ndim == 1:
            raise TypeError(f"{self.name} needs a {self.rank + 2}-D Tensor as its filter, got {filter!r}")
        filter = filter.flatten(-2).unsqueeze(-2) if self.depthwise else filter
        return filter.movedim((-1, -2), (0, 1))

    def from_weight(self, weight: Tensor) -> Tensor:
        return relaid(weight.movedim((0, 1), (-1, -2)).reshape(self.filter_shape))


def _family(name: str, rank: int, default_format: str) -> tuple[Callable[..., Tensor], ...]:
    def forward(
        input: Tensor, filter: Tensor,
        strides: Ints = 1, padding: Padding = "VALID", data_format: str = default_format, dilations: Ints = 1,
    ) -> Tensor:  # fmt: skip
        """Cross-correlate `input` with `filter`."""
        call = _Call(name, rank, input, filter, strides, padding, data_format, dilations)
        images = call.images("input", input, call.geometry.input_shape)
        return call.from_images(conv(images, call.weight(filter), None, call.geometry))

    def backprop_input(
        input_sizes: Sizes, filter: Tensor, out_backprop: Tensor,
        strides: Ints = 1, padding: Padding = "VALID", data_format: str = default_format, dilations: Ints = 1,
    ) -> Tensor:  # fmt: skip
        """The gradient of the convolution's input, given `out_backprop`, that of its result."""
        call = _Call(f"{name}_backprop_input", rank, input_sizes, filter, strides, padding, data_format, dilations)
        gradient = call.images("out_backprop", out_backprop, call.geometry.output_shape)
        return call.from_images(conv_input_grad(gradient, call.weight(filter), None, call.geometry))

    def backprop_filter(
        input: Tensor, filter_sizes: Sizes, out_backprop: Tensor,
        strides: Ints = 1, padding: Padding = "VALID", data_format: str = default_format, dilations: Ints = 1,
    ) -> Tensor:  # fmt: skip
        """The gradient of the convolution's filter, given `out_backprop`, that of its result."""
        call = _Call(f"{name}_backprop_filter", rank, input, filter_sizes, strides, padding, data_format, dilations)
        images = call.images("input", input, call.geometry.input_shape)
        gradient = call.images("out_backprop", out_backprop, call.geometry.output_shape)
        return call.from_weight(conv_weight_grad(images, gradient, call.geometry))

    functions: dict[str, Any] = {"": forward, "_backprop_input": backprop_input, "_backprop_filter": backprop_filter}
    for suffix, function in functions.items():
        function.__name__ = function.__qualname__ = name + suffix
    return tuple(functions.values())


conv2d, conv2d_backprop_input, conv2d_backprop_filter = _family("conv2d", 2, "NHWC")
conv3d, conv3d_backprop_input, conv3d_backprop_filter = _family("conv3d", 3, "NDHWC")
depthwise_conv2d, depthwise_conv2d_backprop_input, depthwise_conv2d_backprop_filter = _family(
    "depthwise_conv2d", 2, "NHWC"
)
