"""The gradients of the convolutions, as functions. Each can itself be differentiated.

`grad_output` is the gradient of the convolution's result. The operand being differentiated is given by its shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from microdl._engine import is_tensor
from microdl._errors import ShapeError
from microdl._kernels.geometry import ConvGeometry
from microdl._ops.conv import conv, conv_input_grad, conv_weight_grad, geometry_of, transposed_geometry_of
from microdl._size import Ints, integers
from microdl._tensor import Tensor

__all__ = [
    "conv1d_bias", "conv1d_input", "conv1d_weight", "conv2d_bias", "conv2d_input", "conv2d_weight", "conv3d_bias",
    "conv3d_input", "conv3d_weight", "conv_transpose1d_bias", "conv_transpose1d_input", "conv_transpose1d_weight",
    "conv_transpose2d_bias", "conv_transpose2d_input", "conv_transpose2d_weight", "conv_transpose3d_bias",
    "conv_transpose3d_input", "conv_transpose3d_weight",
]  # fmt: skip

Gradient = Callable[..., Tensor]


def _geometry(build: Any, rank: int, input: Sequence[int], weight: Sequence[int], *options: Any) -> ConvGeometry:
    shapes = (integers("a convolution's gradient", (each,)) for each in (input, weight))
    return build(rank, *shapes, *(tuple(each) if isinstance(each, list) else each for each in options))


def _shape(tensor: Tensor, grad_output: Tensor) -> Sequence[int]:
    if not (is_tensor(tensor) and is_tensor(grad_output)):
        found = f"{type(tensor).__name__} and {type(grad_output).__name__}"
        raise TypeError(f"a convolution's gradient needs Tensors for the other operand and grad_output, got {found}")
    return tensor.shape


def _named(prefix: str, input: Gradient, weight: Gradient, rank: int) -> tuple[Gradient, Gradient, Gradient]:
    def bias(grad_output: Tensor) -> Tensor:
        if len(_shape(grad_output, grad_output)) != rank + 2:
            raise ShapeError(f"{prefix}_bias needs a {rank + 2}-D grad_output, got {tuple(grad_output.shape)}")
        return grad_output.sum((0, *range(2, rank + 2)))

    for role, function in (("input", input), ("weight", weight), ("bias", bias)):
        function.__name__ = function.__qualname__ = f"{prefix}_{role}"
        function.__doc__ = f"The gradient of `{prefix}` with respect to its {role}."
    return input, weight, bias


def _plain(rank: int) -> tuple[Gradient, Gradient, Gradient]:
    def of_input(
        input_size: Sequence[int], weight: Tensor, grad_output: Tensor,
        stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1,
    ) -> Tensor:  # fmt: skip
        shapes = input_size, _shape(weight, grad_output)
        geometry = _geometry(geometry_of, rank, *shapes, stride, padding, dilation, groups)
        return conv_input_grad(grad_output, weight, None, geometry)

    def of_weight(
        input: Tensor, weight_size: Sequence[int], grad_output: Tensor,
        stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1,
    ) -> Tensor:  # fmt: skip
        shapes = _shape(input, grad_output), weight_size
        geometry = _geometry(geometry_of, rank, *shapes, stride, padding, dilation, groups)
        return conv_weight_grad(input, grad_output, geometry)

    return _named(f"conv{rank}d", of_input, of_weight, rank)


def _transposed(rank: int) -> tuple[Gradient, Gradient, Gradient]:
    def geometry_for(grad_output: Tensor, *arguments: Any) -> ConvGeometry:
        geometry = _geometry(transposed_geometry_of, rank, *arguments)
        if grad_output.shape != geometry.input_shape:  # the ops would call this their input
            found = tuple(grad_output.shape)
            raise ShapeError(f"{geometry.name} needs its gradient to be {geometry.input_shape}, got {found}")
        return geometry

    def of_input(
        input_size: Sequence[int], weight: Tensor, grad_output: Tensor,
        stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1, groups: int = 1, output_padding: Ints = 0,
    ) -> Tensor:  # fmt: skip
        shapes = input_size, _shape(weight, grad_output)
        geometry = geometry_for(grad_output, *shapes, stride, padding, output_padding, groups, dilation)
        return conv(grad_output, weight, None, geometry)

    def of_weight(
        input: Tensor, weight_size: Sequence[int], grad_output: Tensor,
        stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1, groups: int = 1, output_padding: Ints = 0,
    ) -> Tensor:  # fmt: skip
        shapes = _shape(input, grad_output), weight_size
        geometry = geometry_for(grad_output, *shapes, stride, padding, output_padding, groups, dilation)
        return conv_weight_grad(grad_output, input, geometry)

    return _named(f"conv_transpose{rank}d", of_input, of_weight, rank)


conv1d_input, conv1d_weight, conv1d_bias = _plain(1)
conv2d_input, conv2d_weight, conv2d_bias = _plain(2)
conv3d_input, conv3d_weight, conv3d_bias = _plain(3)
conv_transpose1d_input, conv_transpose1d_weight, conv_transpose1d_bias = _transposed(1)
conv_transpose2d_input, conv_transpose2d_weight, conv_transpose2d_bias = _transposed(2)
conv_transpose3d_input, conv_transpose3d_weight, conv_transpose3d_bias = _transposed(3)
