"""The three passes of convolution: packing the operands, and choosing between tiled.cu and direct.cu."""

import math
from collections.abc import Callable
from typing import Any

import cupy

from microdl._errors import ShapeError
from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import MAX_COUNT, THREADS, ceil_div, kernel, real_of
from microdl._kernels.cuda.layout import (
    BUSY_BLOCKS,
    MAX_SPLITS,
    dense,
    empty_packed,
    packed,
    partition_of,
    pixels_in,
    strided_over,
    to_last,
    to_second,
)
from microdl._kernels.geometry import ConvGeometry

Tile = tuple[int, int]  # (rows, columns)

WIDE, SQUARE, NARROW = (128, 128), (64, 64), (128, 32)
_RUN = 4  # as in direct.cu
_LEAST_SPAN = 256  # pixels in a partial sum of the weight gradient


def tiles_for(itemsize: int) -> tuple[Tile, ...]:
    """The tiles that fit in shared memory."""
    return (SQUARE, NARROW) if itemsize == 8 else (WIDE, SQUARE, NARROW)


def choose_tile(rows: int, columns: int, products: int, itemsize: int) -> Tile:
    """The largest tile that is not mostly empty, and of which `products` results have enough to go round."""
    if columns <= NARROW[1]:
        return NARROW
    plenty = products * ceil_div(rows, WIDE[0]) * ceil_div(columns, WIDE[1]) >= BUSY_BLOCKS // 8
    return WIDE if plenty and min(rows, columns) > SQUARE[0] and WIDE in tiles_for(itemsize) else SQUARE


def is_direct(geometry: ConvGeometry) -> bool:
    """Whether the groups are too narrow for a tile."""
    filters, channels = geometry.weight_shape[:2]
    return geometry.groups > 1 and filters // geometry.groups * channels <= 16


def _record(geometry: ConvGeometry, inputs: int, outputs: int) -> tuple[int, ...]:
    """The struct Conv of walk.cuh."""
    shapes = geometry.input_shape, geometry.output_shape, geometry.weight_shape
    depth = math.prod(geometry.weight_shape[2:]) * 4 * ceil_div(inputs, 4)
    if max(pixels_in(shapes[0]), pixels_in(shapes[1]), depth) > MAX_COUNT:
        raise ShapeError(
            f"{geometry.name} on a GPU needs at most {MAX_COUNT} pixels in a batch and weights in a filter: "
            f"input is {shapes[0]}, weight is {shapes[2]}"
        )
    before = (margin for margin, _ in geometry.padding)
    axes = zip(*(shape[2:] for shape in shapes), geometry.stride, before, geometry.dilation, strict=True)
    unused = (1, 1, 1, 1, 0, 1) * (3 - geometry.rank)
    return geometry.input_shape[0], geometry.groups, inputs, outputs, *unused, *(n for axis in axes for n in axis)


def _in_quads(array: Array, groups: int = 1) -> Array:
    """(N, C, *space) packed and aligned, with each group of channels padded with zeros to a multiple of 4."""
    width = array.shape[1] // groups
    if width % 4 == 0:
        result = packed(array)
        return result.copy() if result.data.ptr % 16 else result
    source, padded = to_last(array), 4 * ceil_div(width, 4)
    result = cupy.empty((*source.shape[:-1], groups, padded), array.dtype)
    kernel("elementwise.cu", "pad_runs", array.dtype)(
        ceil_div(result.size, THREADS), source, result, result.size, width, padded, strided_over(source.shape, source)
    )
    return result


def _tiled(name: str, dtype: Any, tile: Tile) -> Callable[..., None]:
    return kernel("tiled.cu", name, dtype, ROWS=tile[0], COLUMNS=tile[1])


def _correlate(x: Array, weight: Array, bias: Array | None, geometry: ConvGeometry, backward: bool) -> Array:
    groups, shape = geometry.groups, geometry.input_shape if backward else geometry.output_shape
    inputs, outputs = x.shape[1] // groups, shape[1] // groups
    conv, result = _record(geometry, inputs, outputs), empty_packed(shape, x.dtype)
    weight = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    weight = weight.swapaxes(1, 2) if backward else weight  # (groups, outputs, inputs, taps)

    steps = geometry.stride if backward else (1,) * geometry.rank
    phases = math.prod(map(min, steps, shape[2:]))
    *lines, width = map(ceil_div, shape[2:], steps)  # the outputs of the largest phase
    if is_direct(geometry):
        partition = partition_of(shape[0] * math.prod(lines) * ceil_div(width, _RUN), shape[1])
        operands = packed(x), cupy.ascontiguousarray(weight.transpose(3, 2, 0, 1)), dense(bias), result
        kernel("direct.cu", "correlate", x.dtype)(phases * partition.blocks, *operands, conv, backward, partition)
    else:
        rows = shape[0] * math.prod(lines) * width
        tile = choose_tile(rows, outputs, phases * groups, x.itemsize)
        row_tiles = ceil_div(rows, tile[0])
        operands = _in_quads(x, groups), _in_quads(weight.reshape(shape[1], inputs, -1)), dense(bias), result
        blocks = phases * groups * row_tiles * ceil_div(outputs, tile[1])
        _tiled("correlate", x.dtype, tile)(blocks, *operands, conv, backward, row_tiles)
    return to_second(result)


def conv(x: Array, weight: Array, bias: Array | None, geometry: ConvGeometry) -> Array:
    """The forward pass, channels-last."""
    return _correlate(x, weight, bias, geometry, False)


def conv_input_grad(grad: Array, weight: Array, bias: Array | None, geometry: ConvGeometry) -> Array:
    """The input gradient, channels-last."""
    return _correlate(grad, weight, bias, geometry, True)


def conv_weight_grad(x: Array, grad: Array, geometry: ConvGeometry) -> Array:
    """The weight gradient, in C order: partial sums over sets of pixels, which are then added in order."""
    filters, inputs, *window = geometry.weight_shape
    groups, taps, pixels, dtype = geometry.groups, math.prod(window), pixels_in(grad.shape), x.dtype
    outputs = filters // groups
    conv = _record(geometry, inputs, outputs)
    if is_direct(geometry):
        partition = partition_of(pixels, filters, MAX_SPLITS)
        partials = cupy.empty((partition.splits, taps, inputs, filters), real_of(dtype))
        blocks = inputs * math.prod(window[:-1]) * ceil_div(window[-1], _RUN) * partition.blocks
        kernel("direct.cu", "weight_partials", dtype)(blocks, packed(x), packed(grad), partials, conv, partition)
    else:
        padded, most_splits = 4 * ceil_div(inputs, 4), min(max(pixels // _LEAST_SPAN, 1), MAX_SPLITS)
        tile = choose_tile(taps * padded, outputs, groups * most_splits, x.itemsize)
        tiles = groups * ceil_div(taps * padded, tile[0]) * ceil_div(outputs, tile[1])
        span = max(ceil_div(pixels, min(ceil_div(BUSY_BLOCKS // 2, tiles), most_splits)), 1)
        partials = cupy.empty((max(ceil_div(pixels, span), 1), taps, padded, filters), real_of(dtype))
        operands = _in_quads(x, groups), _in_quads(grad, groups), partials
        _tiled("weight_partials", dtype, tile)(len(partials) * tiles, *operands, conv, span)
    result, blocks = cupy.empty(geometry.weight_shape, dtype), ceil_div(partials.size // len(partials), THREADS)
    kernel("direct.cu", "add_partials", dtype)(blocks, partials, result, *partials.shape, inputs)
    return result
