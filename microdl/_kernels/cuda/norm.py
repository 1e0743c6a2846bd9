"""Batch and group norm. Empty inputs are left to the definitions."""

import math
from collections.abc import Callable
from typing import Any

import cupy

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import THREADS, ceil_div, kernel
from microdl._kernels.cuda.layout import dense, meeting, packed, partition_for_sums, partition_of, to_second

_OPEN = math.nan, math.nan  # a gate that stops nothing
_RELU = 0, math.nan  # the gate that has no options


class _Norm:
    """Normalizes each group of channels of each sample. For batch norm, the whole batch is one sample."""

    def __init__(self, input: Array, weight: Any, bias: Any, samples: int, groups: int, eps: float) -> None:
        self.x, self.weight, self.bias, self.eps = packed(input), dense(weight), dense(bias), eps
        self.samples, self.channels, self.width = samples, input.shape[1], input.shape[1] // groups
        self.groups, rows = samples * groups, input.size // (samples * self.channels)
        self.summing = partition_for_sums(rows, self.channels, samples)
        self.mapping = partition_of(rows, self.channels, tasks=samples)

    def _launch(self, name: str, *arguments: Any) -> None:
        """Run a kernel whose last argument is its partition."""
        kernel("norm.cu", name, self.x.dtype)(self.samples * arguments[-1].blocks, *arguments)

    def _operands(self, statistics: Any) -> tuple[Any, ...]:
        mean, variance = (cupy.ascontiguousarray(each, "float64") for each in statistics)
        return self.x, self.weight, self.bias, mean, variance, self.eps, self.width

    def measure(self) -> list[Array]:
        """The mean and variance of each group."""
        moments = [cupy.empty(self.groups * self.width, "float64") for _ in ("mean", "variance")]
        self._launch("moments", self.x, *moments, meeting(), self.summing)
        if self.width == 1:
            return moments
        pooled = [cupy.empty(self.groups, "float64") for _ in moments]
        pool = kernel("norm.cu", "pool_moments", self.x.dtype)
        pool(ceil_div(self.groups, THREADS), *moments, *pooled, self.groups, self.width)
        return pooled

    def result(self, statistics: Any) -> Array:
        """The input, normalized by these."""
        result = cupy.empty(self.x.shape, self.x.dtype)
        self._launch("normalize", *self._operands(statistics), result, self.mapping)
        return to_second(result)

    def forward(self) -> tuple[Array, ...]:
        """The result, and the statistics that it used."""
        statistics = self.measure()
        return self.result(statistics), *statistics

    def backward(self, g: Array, statistics: Any, own: bool, *, needs: Any, gate: Any = _OPEN, **_: Any) -> Any:
        """The gradients of the input, weight and bias. With `gate=(low, high)`, g is of the result clamped so."""
        operands, dtype = (packed(g), *(gate or _RELU), *self._operands(statistics)), self.x.dtype
        totals, pooled = cupy.empty((self.samples, self.channels, 2), "float64"), None
        self._launch("gradient_sums", *operands, totals, meeting(), self.summing)
        if self.width > 1:
            pooled, pool = cupy.empty((self.groups, 2), "float64"), kernel("norm.cu", "pool_sums", dtype)
            pool(ceil_div(pooled.size, THREADS), totals, self.weight, pooled, self.groups, self.width, self.channels)
        x_grad = cupy.empty(self.x.shape, dtype) if 0 in needs else None
        vectors = [cupy.empty(self.channels, dtype) for _ in ("weight", "bias")]
        self._launch("normalize_backward", *operands, totals, pooled, x_grad, *vectors, own, self.samples, self.mapping)
        return None if x_grad is None else to_second(x_grad), *vectors


def batch_norm(x: Array, weight: Any, bias: Any, eps: float) -> Any:
    """The result, and the mean and variance of the batch."""
    return _Norm(x, weight, bias, 1, x.shape[1], eps).forward() if x.size else NotImplemented


def group_norm(x: Array, weight: Any, bias: Any, groups: int, eps: float) -> Any:
    """The result, and the mean and variance of each group of each sample."""
    return _Norm(x, weight, bias, len(x), groups, eps).forward() if x.size else NotImplemented


def batch_norm_inference(x: Array, weight: Any, bias: Any, mean: Array, variance: Array, eps: float) -> Any:
    """Normalize by given statistics."""
    return _Norm(x, weight, bias, 1, x.shape[1], eps).result((mean, variance)) if x.size else NotImplemented


def _batch_backward(g: Array, x: Array, weight: Any, bias: Any, eps: float, _: None, *moments: Any, **how: Any) -> Any:
    return _Norm(x, weight, bias, 1, x.shape[1], eps).backward(g, moments, True, **how)


def _group_backward(
    g: Array, x: Array, weight: Any, bias: Any, groups: int, eps: float, _: None, *moments: Any, **how: Any
) -> Any:
    return _Norm(x, weight, bias, len(x), groups, eps).backward(g, moments, True, **how)


def _inference_backward(
    g: Array, x: Array, weight: Any, bias: Any, mean: Array, variance: Array, eps: float, _: None, **how: Any
) -> Any:
    return _Norm(x, weight, bias, 1, x.shape[1], eps).backward(g, (mean, variance), False, **how)


KERNELS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (batch_norm, group_norm, batch_norm_inference)
}
for _gate in ("", "_relu", "_hardtanh"):
    KERNELS[f"batch_norm{_gate}_backward"] = _batch_backward
    KERNELS[f"group_norm{_gate}_backward"] = _group_backward
    KERNELS[f"batch_norm_inference{_gate}_backward"] = _inference_backward
