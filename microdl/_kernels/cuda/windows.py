"""Max pooling, and `resample`: average pooling, interpolation and padding by the edges."""

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from microdl._kernels.axis_maps import Adaptive, AxisMap, table_of
from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import is_float, kernel, real_of
from microdl._kernels.cuda.layout import empty_packed, packed, partition_of, pixels_in, to_second

Axes = tuple[AxisMap, ...]


class _Tables(NamedTuple):
    """The tables of three axes, end to end on the GPU."""

    starts: Array
    sources: Array
    weights: Array
    taps: Array
    maps: tuple[int, ...]  # the struct Maps of windows.cu
    space: tuple[int, ...]  # of the result
    window: int  # the most taps in one


@functools.lru_cache(256)
def _tables(axes: Axes, transposed: bool, real: np.dtype[Any]) -> _Tables:
    padded = (Adaptive(1, 1),) * (3 - len(axes)) + axes
    tables = [table_of(axis, transposed) for axis in padded]
    starts, maps, rows, entries = [], [], 0, 0
    for axis, table in zip(padded, tables, strict=True):
        maps += [axis.length if transposed else axis.size, len(table.starts) - 1, rows, table.width]
        starts.append(table.starts + entries)
        rows, entries = rows + len(table.starts), entries + len(table.sources)
    return _Tables(
        starts=cupy.asarray(np.concatenate(starts), np.int64),
        sources=cupy.asarray(np.concatenate([table.sources for table in tables]), np.int64),
        weights=cupy.asarray(np.concatenate([table.weights for table in tables]), real),
        taps=cupy.asarray(np.concatenate([table.taps for table in tables]), np.int64),
        maps=tuple(maps),
        space=tuple(axis.size if transposed else axis.length for axis in axes),
        window=math.prod(table.width for table in tables),
    )


def _apply(name: str, input: Array, tables: _Tables, per_entry: Array, *winners: Array) -> Array:
    shape = input.shape[:2] + tables.space
    result, partition = empty_packed(shape, input.dtype), partition_of(pixels_in(shape), shape[1])
    operands = packed(input), result, *winners, tables.starts, tables.sources, per_entry
    kernel("windows.cu", name, input.dtype)(partition.blocks, *operands, tables.maps, partition)
    return to_second(result)


def resample(input: Array, axes: Axes, transposed: bool) -> Any:
    """Apply each axis's matrix, or its transpose."""
    if not is_float(input.dtype):
        return NotImplemented
    tables = _tables(axes, transposed, real_of(input.dtype))
    return _apply("resample", input, tables, tables.weights)


def max_pool(input: Array, axes: Axes) -> Any:
    """The maxima and their taps, for windows whose taps fit in a byte."""
    tables = _tables(axes, False, real_of(input.dtype))
    if not is_float(input.dtype) or tables.window > 256:
        return NotImplemented
    winners = empty_packed(input.shape[:2] + tables.space, np.uint8)
    return _apply("max_pool", input, tables, tables.taps, winners), to_second(winners)


def max_pool_backward(g: Array, input: None, axes: Axes, result: None, taps: Array, **_: Any) -> Any:
    """The gradient of the input."""
    tables = _tables(axes, True, real_of(g.dtype))
    return (_apply("max_pool_backward", g, tables, tables.taps, packed(taps)),)
