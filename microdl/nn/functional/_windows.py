"""Convolution, pooling and normalisation under their public names, with the variants that are formulas in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol, cast, overload

from microdl import _dtype
from microdl._engine import relaid, spec_of, widened
from microdl._engine.strides import same_format
from microdl._errors import ShapeError
from microdl._ops import conv, pool
from microdl._size import Ints, integers, per_axis
from microdl._tensor import Tensor
from microdl.nn.functional._variants import by_rank, check_rank

if TYPE_CHECKING:  # what these return depends on `return_indices`

    class _MaxPooling(Protocol):
        @overload
        def __call__(
            self, input: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1,
            ceil_mode: bool = False, return_indices: Literal[False] = False,
        ) -> Tensor: ...  # fmt: skip
        @overload
        def __call__(
            self, input: Tensor, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1,
            ceil_mode: bool = False, return_indices: bool = ...,
        ) -> tuple[Tensor, Tensor]: ...  # fmt: skip

    class _AdaptiveMaxPooling(Protocol):
        @overload
        def __call__(  # type: ignore[overload-overlap]
            self, input: Tensor, output_size: _Size, return_indices: Literal[False] = False
        ) -> Tensor: ...
        @overload
        def __call__(self, input: Tensor, output_size: _Size, return_indices: bool) -> tuple[Tensor, Tensor]: ...

    _Size = int | Sequence[int | None]


def _max_unpooling(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima of `rank`-D max pooling back at their `indices`, with zeros elsewhere."""
    name = f"max_unpool{rank}d"
    check_rank(name, input, rank + 1, rank + 2)
    if indices.shape != input.shape:
        raise ShapeError(f"{name} needs indices shaped like its input {tuple(input.shape)}, got {tuple(indices.shape)}")
    options = (per_axis(name, "option", each, rank) for each in (kernel_size, stride or kernel_size, padding))
    axes = zip(input.shape[-rank:], *options, strict=True)
    usual = [(size - 1) * step + kernel - 2 * margin for size, kernel, step, margin in axes]
    space = usual if output_size is None else per_axis(name, "output_size", output_size[-rank:], rank)
    zeros = input.new_zeros((*input.shape[:-rank], math.prod(space)))
    result = zeros.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, space)
    return relaid(result, same_format(result._array.shape, spec_of(input)) if rank == 2 else None)


def _power_pooling(
    rank: int, input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """sum(input ** norm_type) ** (1 / norm_type) over each `rank`-D window."""
    taps = math.prod(per_axis(f"lp_pool{rank}d", "kernel_size", kernel_size, rank))
    sums = pool.avg_pooling(rank, input**norm_type, kernel_size, stride, 0, ceil_mode) * taps
    return sums.where(sums != 0, 0) ** (1 / norm_type)  # the mask stops the infinite slope at 0


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """input / (k + alpha * the mean square over `size` neighbouring channels) ** beta."""
    if input.ndim < 3:
        raise ShapeError(f"local_response_norm needs an input (N, C, *space), got {tuple(input.shape)}")
    if not input.numel():
        return input.clone()
    squares = input.square().flatten(2).transpose(1, 2)  # (N, pixels, C), to pool along the channels
    means = pool.avg_pooling(1, squares, size, 1, size // 2)[..., : input.size(1)]  # an even size gives one too many
    return input / (k + alpha * means.transpose(1, 2).view(input.shape)) ** beta


@widened
def rms_norm(input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square over the last axes, which have `normalized_shape`, then scale each element."""
    shape = integers("rms_norm", (normalized_shape,))
    if not shape or input.shape[-len(shape) :] != shape or (weight is not None and weight.shape != shape):
        found = f"{tuple(input.shape)} and {None if weight is None else tuple(weight.shape)}"
        raise ShapeError(f"rms_norm needs an input that ends in {shape} and a weight of that shape, got {found}")
    squares = input.square().mean(tuple(range(-len(shape), 0)), True)
    result = input * (squares + (_dtype.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    result = (result if weight is None else result * weight).to(input.dtype)
    return relaid(result, same_format(input._array.shape, spec_of(input)))


conv1d, conv2d, conv3d = by_rank("conv", conv.convolution)
conv_transpose1d, conv_transpose2d, conv_transpose3d = by_rank("conv_transpose", conv.transposed_convolution)

max_pool1d, max_pool2d, max_pool3d = cast("list[_MaxPooling]", by_rank("max_pool", pool.max_pooling))
avg_pool1d, avg_pool2d, avg_pool3d = by_rank("avg_pool", pool.avg_pooling)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = cast(
    "list[_AdaptiveMaxPooling]", by_rank("adaptive_max_pool", pool.adaptive_max_pooling)
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = by_rank("adaptive_avg_pool", pool.adaptive_avg_pooling)
max_unpool1d, max_unpool2d, max_unpool3d = by_rank("max_unpool", _max_unpooling)
lp_pool1d, lp_pool2d, lp_pool3d = by_rank("lp_pool", _power_pooling)
