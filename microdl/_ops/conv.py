"""Convolution: three bilinear ops that transpose into one another.

All three differentiate the same number, sum(grad * conv(input, weight)): each fixes two of (input, weight, grad) and
gives the derivative with respect to the third. So the derivatives of each one are the other two, to any order.
Transposed, grouped, depthwise, 1-D and 3-D convolution are these ops with a different geometry.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

from microdl._engine import bilinear, is_tensor, linear
from microdl._engine.strides import Spec, Strides, has_channels_last, pixel_major, same_format
from microdl._errors import ShapeError
from microdl._kernels.geometry import ConvGeometry
from microdl._size import Ints, Shape, per_axis

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def _check(geometry: ConvGeometry, **found_and_expected: tuple[Shape | None, Shape]) -> None:
    for role, (found, expected) in found_and_expected.items():
        if found != expected and not (role == "bias" and found is None):
            weight = geometry.weight_shape
            raise ShapeError(f"{geometry.name} with weight {weight} needs its {role} to be {expected}, got {found}")


def _conv_shape(input: Shape, weight: Shape, bias: Shape | None, geometry: ConvGeometry) -> Shape:
    result = geometry.output_shape
    _check(
        geometry, input=(input, geometry.input_shape), weight=(weight, geometry.weight_shape), bias=(bias, result[1:2])
    )
    return result


def _input_grad_shape(grad: Shape, weight: Shape, bias: Shape | None, geometry: ConvGeometry) -> Shape:
    result = geometry.input_shape
    _check(geometry, gradient=(grad, geometry.output_shape), weight=(weight, geometry.weight_shape))
    _check(geometry, bias=(bias, result[1:2]))
    return result


def _weight_grad_shape(input: Shape, grad: Shape, geometry: ConvGeometry) -> Shape:
    _check(geometry, input=(input, geometry.input_shape), gradient=(grad, geometry.output_shape))
    return geometry.weight_shape


def _bias_grad_shape(grad: Shape, geometry: ConvGeometry) -> Shape:
    if grad != geometry.input_shape:  # the bias may have been added on either side
        _check(geometry, gradient=(grad, geometry.output_shape))
    return grad[1:2]


def _conv_strides(shape: Shape, input: Spec, weight: Spec, *others: Any) -> Strides:
    """Channels last if either operand has them so. In 1-D only the weight counts."""
    return pixel_major(shape) if has_channels_last(weight, (3,)) else same_format(shape, input, weight)


class _Convolution(bilinear):
    """An op that users call directly, as a convolution or as a transposed one."""

    def titles(self, args: tuple[Any, ...]) -> tuple[str, ...]:
        geometry = args[-1]
        if self is (conv_input_grad if geometry.transposed else conv):
            return geometry.name, *conv.parameters
        return super().titles(args)


conv = _Convolution(
    "conv", None, _conv_shape, floating=True, strides=_conv_strides,
    input=lambda g, weight, geometry: conv_input_grad(g, weight, None, geometry),
    weight=lambda g, input, geometry: conv_weight_grad(input, g, geometry),
    bias=lambda g, geometry: conv_bias_grad(g, geometry),
)  # fmt: skip
conv_input_grad = _Convolution(
    "conv_input_grad", None, _input_grad_shape, floating=True, strides=_conv_strides,
    grad=lambda g, weight, geometry: conv(g, weight, None, geometry),
    weight=lambda g, grad, geometry: conv_weight_grad(g, grad, geometry),
    bias=lambda g, geometry: conv_bias_grad(g, geometry),
)  # fmt: skip
conv_weight_grad = bilinear(
    "conv_weight_grad", None, _weight_grad_shape, floating=True,
    input=lambda g, grad, geometry: conv_input_grad(grad, g, None, geometry),
    grad=lambda g, input, geometry: conv(input, g, None, geometry),
)  # fmt: skip
conv_bias_grad = linear(
    "conv_bias_grad", lambda xp, grad, geometry: grad.sum((0, *range(2, grad.ndim)), "float64"), _bias_grad_shape,
    floating=True, grad=lambda g, source, geometry: g.view(len(g), *[1] * geometry.rank).expand(source.shape),
)  # fmt: skip


def _check_ranks(name: str, rank: int, input: Shape, weight: Shape) -> None:
    if len(input) != rank + 2 or len(weight) != rank + 2:
        raise ShapeError(
            f"{name} needs a {rank + 1}-D or {rank + 2}-D input and a {rank + 2}-D weight: "
            f"input is {input}, weight is {weight}"
        )


def same_padding(size: int, kernel: int, stride: int, dilation: int) -> tuple[int, int]:
    """The padding that gives ceil(size / stride) outputs. An odd cell goes at the end."""
    total = max(0, (size - 1) // max(stride, 1) * stride + (kernel - 1) * dilation + 1 - size)
    return total // 2, total - total // 2


@functools.lru_cache(maxsize=1024, typed=True)
def geometry_of(
    rank: int, input: Shape, weight: Shape, stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> ConvGeometry:
    """The geometry for PyTorch's arguments, which must be hashable. `padding` may also be "same" or "valid"."""
    name = f"conv{rank}d"
    _check_ranks(name, rank, input, weight)
    strides, dilations = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    if padding == "same":
        sides = tuple(map(same_padding, input[2:], weight[2:], strides, dilations))
    elif isinstance(padding, str) and padding != "valid":
        raise ShapeError(f"{name} needs padding to be numbers, 'same' or 'valid', got {padding!r}")
    else:
        sides = tuple(
            (each, each) for each in per_axis(name, "padding", 0 if isinstance(padding, str) else padding, rank)
        )
    return ConvGeometry(input, weight, strides, sides, dilations, operator.index(groups))


@functools.lru_cache(maxsize=1024, typed=True)
def transposed_geometry_of(
    rank: int,
    input: Shape,
    weight: Shape,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> ConvGeometry:
    """The geometry of the convolution whose input gradient is this transposed convolution."""
    name = f"conv_transpose{rank}d"
    _check_ranks(name, rank, input, weight)
    options = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    strides, margins, extras, dilations = (per_axis(name, *option, rank) for option in options.items())
    shapes = f"input is {input}, weight is {weight}"
    if input[1] != weight[0] or 0 in input[2:]:
        raise ShapeError(f"{name} needs {weight[0]} input channels and no empty axis of space: {shapes}")
    if not all(0 <= extra < max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True)):
        raise ShapeError(f"{name} needs output_padding {extras} below stride {strides} or dilation: {shapes}")
    sides = tuple((margin, margin - extra) for margin, extra in zip(margins, extras, strict=True))
    space = (
        (size - 1) * step + (kernel - 1) * gap + 1 - sum(both)
        for size, kernel, step, gap, both in zip(input[2:], weight[2:], strides, dilations, sides, strict=True)
    )
    groups = operator.index(groups)
    return ConvGeometry((input[0], weight[1] * groups, *space), weight, strides, sides, dilations, groups, True)


def _convolve(op: bilinear, build: Any, rank: int, input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    if not (is_tensor(input) and is_tensor(weight) and (bias is None or is_tensor(bias))):
        found = ", ".join(type(each).__name__ for each in (input, weight, bias))
        raise TypeError(f"a convolution needs Tensors for its input, weight and bias, got {found}")
    if input._array.ndim == rank + 1:
        return _convolve(op, build, rank, input.unsqueeze(0), weight, bias, *options).squeeze(0)
    hashable = [tuple(option) if isinstance(option, list) else option for option in options]
    return op(input, weight, bias, build(rank, input._array.shape, weight._array.shape, *hashable))


def convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate input ([N,] C, *space) with weight (filters, C / groups, *kernel), in `rank`-D."""
    return _convolve(conv, geometry_of, rank, input, weight, bias, stride, padding, dilation, groups)


def transposed_convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The `rank`-D transposed convolution of input ([N,] C, *space) by weight (C, filters / groups, *kernel)."""
    options = stride, padding, output_padding, groups, dilation
    return _convolve(conv_input_grad, transposed_geometry_of, rank, input, weight, bias, *options)
