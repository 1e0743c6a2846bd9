"""Batch norm, and the bias gradient, which is one of its sums. Empty inputs are left to the definitions."""

from collections.abc import Sequence
from typing import Any

import cupy

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import THREADS, ceil_div, kernel
from microdl._kernels.cuda.layout import MAX_SPLITS, Partition, dense, packed, partition_of, to_second


def _partition(x: Array, *most_splits: int) -> Partition:
    return partition_of(x.size // x.shape[-1], x.shape[-1], *most_splits)


def _moments(x: Array, g: Array | None, centre: Array | None) -> tuple[Array, Partition]:
    partition = _partition(x, MAX_SPLITS)
    partials = cupy.empty((partition.splits, 2, partition.channels), "float64")
    kernel("norm.cu", "moments", x.dtype)(partition.blocks, x, g, centre, partials, partition)
    return partials, partition


def _totals(x: Array, g: Array, centre: Array | None) -> Array:
    """(2, channels): the sums of g and of g * (x - centre)."""
    partials, partition = _moments(x, g, centre)
    totals = cupy.empty((2, partition.channels), "float64")
    kernel("norm.cu", "add_moments", x.dtype)(ceil_div(totals.size, THREADS), partials, totals, partition)
    return totals


def _in_double(*statistics: Array) -> list[Array]:
    return [cupy.ascontiguousarray(each, "float64") for each in statistics]


def _normalize(x: Array, weight: Array | None, bias: Array | None, statistics: Sequence[Array], eps: float) -> Array:
    result, partition = cupy.empty(x.shape, x.dtype), _partition(x)
    kernel("norm.cu", "normalize", x.dtype)(
        partition.blocks, x, dense(weight), dense(bias), *statistics, result, eps, partition
    )
    return to_second(result)


def _gradients(
    g: Array, input: Array, weight: Array | None, statistics: Sequence[Array], eps: float, own: bool, to_input: bool
) -> Any:
    g, x = packed(g), packed(input)
    x_grad, partition = cupy.empty(x.shape, x.dtype) if to_input else None, _partition(x)
    vectors = [cupy.empty(partition.channels, x.dtype) for _ in ("weight", "bias")]
    operands = g, x, dense(weight), *statistics, _totals(x, g, statistics[0])
    kernel("norm.cu", "normalize_backward", x.dtype)(partition.blocks, *operands, x_grad, *vectors, eps, own, partition)
    return to_second(x_grad) if to_input else None, *vectors


def batch_norm(input: Array, weight: Array | None, bias: Array | None, eps: float) -> Any:
    """The result, and the mean and variance of the batch."""
    if not input.size:
        return NotImplemented
    x = packed(input)
    partials, partition = _moments(x, None, None)
    statistics = [cupy.empty(partition.channels, "float64") for _ in ("mean", "variance")]
    kernel("norm.cu", "statistics", x.dtype)(ceil_div(partition.channels, THREADS), x, partials, *statistics, partition)
    return _normalize(x, weight, bias, statistics, eps), *statistics


def batch_norm_backward(
    g: Array, input: Array, weight: Any, bias: Any, eps: float, result: None, *statistics: Array, needs: Any, **_: bool
) -> Any:
    """The gradients of the input, weight and bias."""
    return _gradients(g, input, weight, statistics, eps, True, 0 in needs)


def batch_norm_inference(input: Array, weight: Any, bias: Any, mean: Array, variance: Array, eps: float) -> Any:
    """Normalize by given statistics."""
    return _normalize(packed(input), weight, bias, _in_double(mean, variance), eps) if input.size else NotImplemented


def batch_norm_inference_backward(
    g: Array, input: Array, weight: Any, bias: Any, mean: Array, variance: Array, eps: float, result: None,
    *, needs: Any, **_: bool,
) -> Any:  # fmt: skip
    """The gradients of the input, weight and bias."""
    return _gradients(g, input, weight, _in_double(mean, variance), eps, False, 0 in needs)


def conv_bias_grad(grad: Array, geometry: Any) -> Any:
    """The sum of each channel. CuPy's own would give each sum to a single block."""
    if not grad.size:
        return NotImplemented
    g = packed(grad)
    return _totals(g, g, None)[0].astype(g.dtype)
