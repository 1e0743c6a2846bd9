"""Softmax, cross-entropy, accuracy and layer norm. Empty inputs are left to the definitions."""

import math
from typing import Any

import cupy

from microdl._kernels import cuda
from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import FLOAT32, MAX_COUNT, THREADS, ceil_div, kernel, real_of
from microdl._kernels.cuda.layout import BUSY_BLOCKS, dense, lanes_for, meeting, packed, partition_for_sums, to_second

_FEW_ROWS = 8 * THREADS  # that every block can count again sooner than another kernel could be launched


def _launch(name: str, x: Array, columns: int, *arguments: Any) -> None:
    """Run a kernel on the rows of a dense x. A long row has whole warps, with a few elements for each thread."""
    lanes = lanes_for(max(columns // 4, min(columns, 32)), THREADS)
    rows = x.size // columns
    blocks = min(ceil_div(rows * lanes, THREADS), 4 * BUSY_BLOCKS)
    kernel("rows.cu", name, x.dtype)(blocks, *arguments, (rows, columns, lanes))


def _along(name: str, axis: int, logarithm: bool, *arrays: Array) -> Any:
    if not arrays[0].size or not arrays[0].ndim:
        return NotImplemented
    operands = [cupy.ascontiguousarray(cupy.moveaxis(array, axis, -1)) for array in arrays]
    result = cupy.empty(operands[0].shape, operands[0].dtype)
    _launch(name, result, result.shape[-1], *operands, result, logarithm)
    return cupy.moveaxis(result, -1, axis)


def softmax(input: Array, axis: int) -> Any:
    """With `axis` innermost in memory."""
    return _along("softmax", axis, False, input)


def log_softmax(input: Array, axis: int) -> Any:
    """Likewise."""
    return _along("softmax", axis, True, input)


def softmax_backward(g: Array, input: None, axis: int, result: Array, **_: Any) -> Any:
    """Runs only where the forward kernel did."""
    return (_along("softmax_backward", axis, False, g, result),)


def log_softmax_backward(g: Array, input: None, axis: int, result: Array, **_: Any) -> Any:
    """Likewise."""
    return (_along("softmax_backward", axis, True, g, result),)


def _labels(target: Array) -> Array:
    return cupy.ascontiguousarray(target, "int64")


def count_targets(target: Array, weight: Array | None, ignored: int) -> Array:
    """The 0-d float64 that the mean of a cross-entropy divides by."""
    dtype, classes = (FLOAT32, 2**62) if weight is None else (weight.dtype, len(weight))
    total, blocks = cupy.empty((), "float64"), min(target.size // _FEW_ROWS + 1, BUSY_BLOCKS)
    launch = kernel("rows.cu", "count_targets", dtype)
    launch(blocks, _labels(target), dense(weight), ignored, classes, target.size, total, meeting())
    return total


def cross_entropy(input: Array, target: Array, weight: Any, ignored: int, reduction: str, smoothing: float) -> Any:
    """The loss, in one launch that also checks the labels."""
    if not input.size:
        return NotImplemented
    x, classes = packed(input), input.shape[1]
    result = cupy.empty(target.shape if reduction == "none" else (), x.dtype)
    outputs = (result, None, False) if reduction == "none" else (None, result, reduction == "mean")
    check = cuda.gpu().checks.expect(f"Target {{}} is out of bounds: {classes} classes need 0 to {classes - 1}")
    operands = x, _labels(target), dense(weight), ignored, smoothing
    _launch("cross_entropy", x, classes, *operands, *outputs, *check, meeting())
    return result


def cross_entropy_backward(
    g: Array, input: Array, target: Array, weight: Any, ignored: int, reduction: str, smoothing: float, *_: None,
    **__: Any,
) -> Any:  # fmt: skip
    """The gradient of the input."""
    x, mean = packed(input), reduction == "mean"
    count = count_targets(target, weight, ignored) if mean and target.size > _FEW_ROWS else None
    operands, x_grad = (dense(g), x, _labels(target), dense(weight), ignored, smoothing), cupy.empty(x.shape, x.dtype)
    _launch("cross_entropy_backward", x, input.shape[1], *operands, reduction == "none", mean, count, x_grad)
    return (to_second(x_grad),)


def count_right(scores: Array, target: Array, ignored: int, also_ignored: int) -> Array:
    """For scores (N, C, ...): how many labels have the highest, and how many are neither negative nor ignored."""
    x, counts = packed(scores), cupy.empty(2, "int64")
    _launch("count_right", x, scores.shape[1], x, _labels(target), ignored, also_ignored, counts, meeting())
    return counts


def layer_norm(input: Array, weight: Any, bias: Any, shape: tuple[int, ...], eps: float) -> Any:
    """The result, and the mean and variance of each row."""
    columns = math.prod(shape)
    if not input.size or max(columns, input.size // columns) > MAX_COUNT:
        return NotImplemented
    x, result = dense(input), cupy.empty(input.shape, input.dtype)
    statistics = [cupy.empty(input.size // columns, "float64") for _ in ("mean", "variance")]
    _launch("layer_norm", x, columns, x, dense(weight), dense(bias), eps, result, *statistics)
    return result, *statistics


def layer_norm_backward(
    g: Array, input: Array, weight: Any, bias: Any, shape: tuple[int, ...], eps: float, result: None, mean: Array,
    variance: Array, *, needs: Any, **_: Any,
) -> Any:  # fmt: skip
    """The gradients of the input, weight and bias."""
    g, x, columns = dense(g), dense(input), math.prod(shape)
    x_grad, inverses = cupy.empty(input.shape, input.dtype), cupy.empty(len(mean), real_of(input.dtype))
    _launch("layer_norm_backward", x, columns, g, x, dense(weight), mean, variance, eps, x_grad, inverses)
    if tuple(needs) == (0,):
        return (x_grad,)
    vectors, partition = [cupy.empty(shape, input.dtype) for _ in range(2)], partition_for_sums(len(mean), columns)
    kernel("rows.cu", "layer_norm_sums", input.dtype)(
        partition.blocks, g, x, mean, inverses, *vectors, meeting(), partition
    )
    return x_grad, *vectors
