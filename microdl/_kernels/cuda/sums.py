"""Reductions, in the order of memory. CuPy gives each result of an array that is not in C order to a single block."""

import math
from collections.abc import Callable
from typing import Any

import cupy

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import MAX_COUNT, THREADS, is_float, kernel
from microdl._kernels.cuda.layout import BUSY_BLOCKS, meeting, memory_order, partition_for_sums, turned_back

Axes = tuple[int, ...]


def _reduce(function: Callable[[Array], Array], input: Array, axes: Axes, keepdim: bool) -> Any:
    """Give `function` the input as a dense (tasks, rows, channels), whose rows it reduces."""
    shape = input.shape
    order = [axis for axis in memory_order(input) if shape[axis] > 1]
    places = [place for place, axis in enumerate(order) if axis in axes]
    if not places or not input.size:
        return NotImplemented
    outer = [axis for axis in order[: places[-1]] if axis not in axes]  # a copy moves them out of the way
    parts = outer, [axis for axis in order if axis in axes], order[places[-1] + 1 :]
    order = [axis for axis, size in enumerate(shape) if size == 1] + [axis for part in parts for axis in part]
    sizes = [math.prod(shape[axis] for axis in part) for part in parts]
    totals = function(cupy.ascontiguousarray(input.transpose(order)).reshape(sizes))
    result = turned_back(totals.reshape([1 if axis in axes else shape[axis] for axis in order]), order)
    return result if keepdim else result.squeeze(axes)


def _add_rows(x: Array, euclidean: bool = False) -> Array:
    tasks, rows, channels = x.shape
    if not is_float(x.dtype):
        return x.sum(1, x.dtype)
    if max(x.shape) > MAX_COUNT or (tasks > BUSY_BLOCKS and rows * channels < THREADS):  # most threads would idle
        x = x.astype("float32") if (dtype := x.dtype).itemsize == 2 else x
        return (cupy.sqrt(cupy.square(x).sum(1, "float64")) if euclidean else x.sum(1, "float64")).astype(dtype)
    result, partition = cupy.empty((tasks, channels), x.dtype), partition_for_sums(rows, channels, tasks)
    kernel("sums.cu", "add_rows", x.dtype)(tasks * partition.blocks, x, result, euclidean, meeting(), partition)
    return result


def sum(input: Array, axes: Axes, keepdim: bool) -> Any:
    """The sum over `axes`."""
    return _reduce(_add_rows, input, axes, keepdim)


def norm(input: Array, axes: Axes, keepdim: bool, order: float) -> Any:
    """The Euclidean norm, without storing the squares."""
    return _reduce(lambda x: _add_rows(x, True), input, axes, keepdim) if order == 2 else NotImplemented


def amax(input: Array, axes: Axes, keepdim: bool) -> Any:
    """The largest over `axes`. The engine widens 16-bit floats first."""
    return NotImplemented if input.itemsize == 2 else _reduce(lambda x: x.max(1, keepdims=True), input, axes, keepdim)


def amin(input: Array, axes: Axes, keepdim: bool) -> Any:
    """The smallest, likewise."""
    return NotImplemented if input.itemsize == 2 else _reduce(lambda x: x.min(1, keepdims=True), input, axes, keepdim)


def conv_bias_grad(grad: Array, geometry: Any) -> Any:
    """The sum of each channel."""
    return sum(grad, (0, *range(2, grad.ndim)), False)
