"""The optimizer updates, running statistics and dropout."""

import math
from typing import Any

import cupy

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import THREADS, ceil_div, is_float, kernel
from microdl._kernels.cuda.layout import packed, runs_along_channels, to_second


def _alike(first: Array, *others: Array | None) -> bool:
    """Whether these are dense floats of one shape and type. Nothing has checked the arguments of a mutation."""
    present = (array for array in (first, *others) if array is not None)
    return is_float(first.dtype) and all(
        array.shape == first.shape and array.dtype == first.dtype and array.flags.c_contiguous for array in present
    )


def _for_each(name: str, arrays: tuple[Array, ...], *options: Any) -> None:
    size = arrays[0].size
    kernel("elementwise.cu", name, arrays[0].dtype)(ceil_div(size, THREADS), *arrays, size, *options)


def sgd_update(
    parameter: Array, grad: Array, velocity: Array | None, lr: float, momentum: float, dampening: float, *options: Any
) -> Any:
    """One step of SGD, in place."""
    arrays = parameter, grad, velocity
    return _for_each("sgd_update", arrays, lr, momentum, 1 - dampening, *options) if _alike(*arrays) else NotImplemented


def adam_update(
    parameter: Array, grad: Array, mean: Array, square: Array, peak: Array | None, step: float, lr: float,
    beta1: float, beta2: float, eps: float, weight_decay: float, decoupled: bool, maximize: bool,
) -> Any:  # fmt: skip
    """One step of Adam, in place."""
    if not _alike(*(arrays := (parameter, grad, mean, square, peak))):
        return NotImplemented
    averages = lr / (1 - beta1**step), 1 - beta1, beta2, 1 - beta2, math.sqrt(1 - beta2**step)
    decay = (0, 1 - lr * weight_decay) if decoupled else (weight_decay, 1)
    return _for_each("adam_update", arrays, *averages, eps, *decay, maximize)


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
