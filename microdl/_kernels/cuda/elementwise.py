"""Running statistics, dropout, and the weighing of a loss."""

import math
from typing import Any

import cupy

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import THREADS, ceil_div, is_float, kernel
from microdl._kernels.cuda.layout import packed, runs_along_channels, to_second


def _alike(first: Array, second: Array) -> bool:
    """Whether these are dense floats of one shape and type. Nothing has checked the arguments of a mutation."""
    is_dense = first.flags.c_contiguous and second.flags.c_contiguous
    return is_dense and is_float(first.dtype) and (first.shape, first.dtype) == (second.shape, second.dtype)


def _for_each(name: str, arrays: tuple[Array, ...], *options: Any) -> None:
    size = arrays[0].size
    kernel("elementwise.cu", name, arrays[0].dtype)(ceil_div(size, THREADS), *arrays, size, *options)


def track_statistics(
    running_mean: Array, running_var: Array, mean: Array, variance: Array, momentum: float, count: int
) -> Any:
    """Update the running statistics in place."""
    if not (_alike(running_mean, running_var) and _alike(mean, variance) and mean.shape == running_mean.shape):
        return NotImplemented
    return _for_each("track_statistics", (running_mean, running_var, mean, variance), momentum, count / (count - 1))


def dropout(input: Array, p: float, seed: int, rank: int, *, out: Array = None) -> Array:
    """Draw the same mask as the CPU, whatever the memory order. The engine copies the result to `out`."""
    last = runs_along_channels(input)
    x = packed(input) if last else cupy.asarray(input, order="C")
    result = cupy.empty(x.shape, x.dtype)
    order = (math.prod(input.shape[2:]), input.shape[1]) if last else (1, 1)
    mask = math.prod(input.shape[rank:]), seed & 0xFFFFFFFF, seed >> 32, int(p * 2**24)
    _for_each("dropout", (x, result), *order, *mask, 1 / (1 - p) if p < 1 else 0)
    return to_second(result) if last else result


def weighted(value: Array, weight: Array | float) -> Array:
    """One float times a number or a float64, as a 0-d float64. For a weight of 0 it is 0, even if the value is NaN."""
    result, factors = cupy.empty((), "float64"), (weight, 0) if isinstance(weight, cupy.ndarray) else (None, weight)
    kernel("elementwise.cu", "weighted", value.dtype)(1, value, *factors, result)
    return result
