"""Pooling over 1 to 3 axes. An average is a `resample`; a maximum is a search followed by a gather.

The search gives each window's winning tap: its number among the window's positions. That usually fits in a byte, and
is all that backward keeps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import fused, general
from microdl._engine.strides import Spec, Strides, same_format
from microdl._errors import ShapeError
from microdl._kernels.axis_maps import Adaptive, Sliding, table_of
from microdl._kernels.backend import Array
from microdl._kernels.geometry import MAX_SIZE
from microdl._ops.copying import laid_like
from microdl._ops.resample import Axes, batched, mapped_shape, mapped_strides, space_of, weighted
from microdl._size import Ints, Shape, per_axis

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def _search_kernel(xp: Any, input: Array, axes: Axes, dtype: _dtype.dtype) -> Array:
    # The last axis goes first, so that a tie goes to the earliest position.
    taps, radix = xp.zeros(input.shape, dtype.numpy), 1
    for place, axis in reversed(list(enumerate(axes, 2))):
        sources = xp.asarray(table_of(axis).padded()[0])
        windows = input.take(sources, place)  # this axis becomes (length, taps)
        choice = windows.argmax(place + 1, keepdims=True)
        input = xp.take_along_axis(windows, choice, place + 1).squeeze(place + 1)
        taps = (xp.take_along_axis(taps.take(sources, place), choice, place + 1) + choice * radix).squeeze(place + 1)
        radix *= sources.shape[1]
    return taps


def _indices_kernel(xp: Any, taps: Array, axes: Axes) -> Array:
    indices, taps, stride = 0, taps.astype("int32"), 1
    for depth, axis in enumerate(reversed(axes)):
        sources = stride * xp.asarray(table_of(axis).padded()[0].astype("int64"))
        width = sources.shape[1]
        rest, rows = taps // width, width * xp.arange(axis.length).reshape(-1, *[1] * depth)
        indices += sources.reshape(-1).take(rows + (taps - rest * width), 0)
        taps, stride = rest, stride * axis.size
    return indices


def _max_pool_shape(input: Shape, axes: Axes, *options: Any) -> Shape:
    shape = mapped_shape(input, axes)
    for axis in axes:
        starts = table_of(axis).starts
        if (starts[1:] == starts[:-1]).any():
            raise ShapeError(f"max pooling needs a value in every window, but {axis} steps over all of {input}")
    return shape


def _max_pool_strides(shape: Shape, input: Spec, axes: Axes) -> Strides:
    return same_format(shape, input) if isinstance(axes[0], Sliding) else mapped_strides(shape, input, axes)


_search = general("max_pool_search", _search_kernel, _max_pool_shape, input=None)
_indices = general("max_pool_indices", _indices_kernel, lambda taps, axes: taps, dtype=_dtype.int64, taps=None)


def _spread(g: Tensor, source: Any, axes: Axes, taps: Tensor) -> Tensor:
    zeros = g.new_zeros(source.shape).flatten(2)
    return zeros.scatter_add(2, _indices(taps, axes).flatten(2), g.flatten(2)).view(source.shape)


@fused("max_pool", _max_pool_shape, extras=("taps",), strides=_max_pool_strides, input=_spread)
def max_pool(input: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The largest value in each window of input (N, C, *space), and the tap where it lies. A NaN wins."""
    taps = _search(input, axes, _dtype.uint8 if math.prod(table_of(a).width for a in axes) <= 256 else _dtype.int32)
    return input.flatten(2).gather(2, _indices(taps, axes).flatten(2)).view(taps.shape), taps


def _maxima(input: Tensor, axes: Axes, return_indices: bool) -> Any:
    if not return_indices:
        return batched(max_pool, input, axes)
    result, taps = max_pool.apply((input if input.ndim == len(axes) + 2 else input.unsqueeze(0), axes))
    indices = laid_like(_indices(taps, axes), result)
    return (result, indices) if result.ndim == input.ndim else (result.squeeze(0), indices.squeeze(0))


@functools.lru_cache(maxsize=1024, typed=True)
def _sliding_axes(name: str, space: Shape, ceil_mode: bool, divisor: int | str, *options: Any) -> Axes:
    names = ("kernel_size", "stride", "padding", "dilation")
    settings = {each: per_axis(name, each, option, len(space)) for each, option in zip(names, options, strict=True)}
    axes = []
    for size, kernel, stride, padding, dilation in zip(space, *settings.values(), strict=True):
        if not all(1 <= each <= MAX_SIZE for each in (kernel, stride, dilation)) or not 0 <= padding <= kernel // 2:
            raise ShapeError(f"{name} needs positive options, and padding of at most half the kernel, got {settings}")
        room = size + 2 * padding - (kernel - 1) * dilation - 1
        length = (room + (stride - 1) * ceil_mode) // stride + 1
        length -= ceil_mode and (length - 1) * stride >= size + padding  # no window starts in the trailing padding
        if length < 1:
            raise ShapeError(f"{name} needs a window that fits in the padded input, got {settings} for {space}")
        axes.append(Sliding(size, length, kernel, stride, padding, dilation, ceil_mode, divisor))
        divisor = divisor if isinstance(divisor, str) else 1  # a number divides only once
    return tuple(axes)


def _sliding(name: str, rank: int, input: Tensor, ceil_mode: bool, divisor: int | str, *options: Any) -> Axes:
    kernel, stride, padding, dilation = (tuple(each) if isinstance(each, list) else each for each in options)
    stride = kernel if stride is None or (isinstance(stride, tuple) and not stride) else stride
    return _sliding_axes(name, space_of(name, rank, input), bool(ceil_mode), divisor, kernel, stride, padding, dilation)


def _adaptive(name: str, rank: int, input: Tensor, output_size: int | Sequence[int | None]) -> Axes:
    space = space_of(name, rank, input)
    wanted: Any = output_size
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        wanted = [old if new is None else new for old, new in zip(space, output_size, strict=True)]
    lengths = per_axis(name, "output_size", wanted, rank)
    if min(lengths) < 1:
        raise ShapeError(f"{name} needs a positive output_size, got {output_size}")
    return tuple(map(Adaptive, space, lengths))


def max_pooling(
    rank: int,
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The largest value in each window of input ([N,] C, *space), and if asked its index in the flattened space."""
    axes = _sliding(f"max_pool{rank}d", rank, input, ceil_mode, 1, kernel_size, stride, padding, dilation)
    return _maxima(input, axes, return_indices)


def adaptive_max_pooling(
    rank: int, input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The largest value in each of the windows that give `output_size`, where None keeps a size."""
    return _maxima(input, _adaptive(f"adaptive_max_pool{rank}d", rank, input, output_size), return_indices)


def avg_pooling(
    rank: int,
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: Ints = 1,
) -> Tensor:
    """The average of each window of input ([N,] C, *space), which is padded with zeros."""
    name = f"avg_pool{rank}d"
    if divisor_override is not None and not (isinstance(divisor_override, int) and divisor_override):
        raise ShapeError(f"{name} needs a divisor_override that is an integer other than 0, got {divisor_override!r}")
    divisor = divisor_override or ("padded" if count_include_pad else "inside")
    return weighted(
        name, input, _sliding(name, rank, input, ceil_mode, divisor, kernel_size, stride, padding, dilation)
    )


def adaptive_avg_pooling(rank: int, input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The average of each of the windows that give `output_size`, where None keeps a size."""
    name = f"adaptive_avg_pool{rank}d"
    axes = _adaptive(name, rank, input, output_size)
    if all(axis.length == 1 for axis in axes):  # the gradient of a mean takes no memory
        return input.mean(tuple(range(-rank, 0)), True)
    return weighted(name, input, axes)
