"""Sums, extremes, moments and norms over axes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import general, linear, relaid, result_type, widened
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import Array
from microdl._ops.conventions import same_shape
from microdl._ops.join import cat
from microdl._size import Dims, Shape, axes_of, axis_of, broadcast, integers, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "all", "amax", "amin", "any", "cdist", "count_nonzero", "cumprod", "cumsum", "diff", "dist", "logsumexp", "mean",
    "norm", "prod", "renorm", "std", "std_mean", "sum", "var", "var_mean",
]  # fmt: skip

_MOST_DIFFERENCES = 2**20  # that `cdist` writes out
_DISTANCE_MODES = "use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"
_CANCELLATION = 1e-14  # the share of a float64 sum of products that may be rounding error


def reduced(input: Shape, axes: Shape, keepdim: bool = True, *options: Any) -> Shape:
    """The shape left by a reduction."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(input) if keepdim or axis not in axes)


def picked(input: Shape, axes: Shape, keepdim: bool = True) -> Shape:
    """The same, for a reduction that picks an element and so needs one."""
    if 0 in (input[axis] for axis in axes):
        raise IndexError(f"a maximum or minimum needs at least one element, got shape {input} with dims {axes}")
    return reduced(input, axes, keepdim)


def _accumulator(input: Array) -> Any:
    # NumPy often adds one element at a time, which float32 cannot bear.
    return "float64" if input.dtype.kind == "f" else input.dtype


def _sum_kernel(xp: Any, input: Array, axes: Shape, keepdim: bool) -> Array:
    return input.sum(axes, _accumulator(input), keepdims=keepdim)


def _extreme_rule(g: Tensor, input: Tensor, result: Tensor, axes: Shape) -> Tensor:
    shape = reduced(input._array.shape, axes)
    winners = ((input == result.view(shape)) | input.isnan()).to(g.dtype)
    return g.view(shape) * winners / _sum(winners, axes, True)  # a tie shares the gradient


def _norm_kernel(xp: Any, input: Array, axes: Shape, keepdim: bool, order: float) -> Array:
    return _sum_kernel(xp, xp.abs(input) ** order, axes, keepdim) ** (1 / order)


def _norm_rule(g: Tensor, input: Tensor, result: Tensor, axes: Shape, order: float) -> Tensor:
    shape = reduced(input._array.shape, axes)
    ratio = input / result.masked_fill(result == 0, 1).view(shape)  # the subgradient at 0 is 0
    if order != 2:
        ratio = ratio.sign() * ratio.abs().masked_fill(ratio == 0, 1) ** (order - 1)
    return g.view(shape) * ratio


_sum = linear(
    "sum", _sum_kernel, reduced, input=lambda g, source, axes: g.view(reduced(source.shape, axes)).expand(source.shape)
)
_amax = general("amax", lambda xp, input, axes, keepdim: input.max(axes, keepdims=keepdim), picked, input=_extreme_rule)
_amin = general("amin", lambda xp, input, axes, keepdim: input.min(axes, keepdims=keepdim), picked, input=_extreme_rule)
_norm = general("norm", _norm_kernel, reduced, floating=True, input=_norm_rule)
_cumsum = linear(
    "cumsum", lambda xp, input, axis: input.cumsum(axis, _accumulator(input)), same_shape,
    input=lambda g, axis: _cumsum(g.flip(axis), axis).flip(axis),
)  # fmt: skip


def _summable(input: Tensor, dtype: _dtype.dtype | None) -> Tensor:
    return input.to(dtype or _dtype.int64) if dtype or not input.is_floating_point() else input


def _floats(name: str, input: Tensor) -> Tensor:
    if not input.is_floating_point():
        raise DTypeError(f"{name} needs a floating-point tensor, got {input.dtype}; call .float() first")
    return input


@widened
def _mean(input: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    return _sum(input, axes, keepdim) / _count(input, axes)


def _count(input: Tensor, axes: Shape) -> int:
    return math.prod(input._array.shape[axis] for axis in axes)


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _dtype.dtype | None = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and bools add up as int64."""
    return _sum(_summable(input, dtype), axes_of("sum", dim, input.ndim), keepdim)


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """Undo broadcasting from `size`, by summing."""
    shape, own = integers("sum_to_size", size), input._array.shape
    if shape == own:
        return input if own else _summable(input, None)
    if broadcast("sum_to_size", shape, own) != own:
        raise ShapeError(f"sum_to_size needs a shape that broadcasts to {own}, got {shape}")
    padded = (1,) * (len(own) - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(own) if padded[axis] != length)
    return _sum(_summable(input, None), axes, True).view(shape)


def row_sum(input: Tensor) -> Tensor:
    """The sum over axis 1, which is kept."""
    return sum(input, 1, True)


def col_sum(input: Tensor) -> Tensor:
    """The sum over axis 0, which is kept."""
    return sum(input, 0, True)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _dtype.dtype | None = None) -> Tensor:
    """The average over `dim`, or over everything."""
    input, axes = input if dtype is None else input.to(dtype), axes_of("mean", dim, input.ndim)
    return _mean(_floats("mean", input), axes, keepdim)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance over `dim`, or over everything, dividing by the count less `correction` (1 unless biased)."""
    return _spread(input, "var", dim, unbiased, keepdim, correction)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _spread(input, "std", dim, unbiased, keepdim, correction)


@widened
def _spread(
    input: Tensor, name: str, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    if isinstance(dim, bool):  # x.var(False)
        dim, unbiased = None, dim
    axes, values = axes_of(name, dim, input.ndim), _floats(name, input)
    freedom = max(_count(input, axes) - (int(unbiased is not False) if correction is None else correction), 0)
    deviation = values - mean(values, axes, True)
    if name == "std":
        return _norm(deviation, axes, keepdim, 2) / math.sqrt(freedom)
    return _sum(deviation.square(), axes, keepdim) / freedom


def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    return var(input, dim, unbiased, keepdim, correction=correction), mean(
        input, None if type(dim) is bool else dim, keepdim
    )


def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    return std(input, dim, unbiased, keepdim, correction=correction), mean(
        input, None if type(dim) is bool else dim, keepdim
    )


def standardize(input: Tensor, dim: Dims = None, eps: float = 1e-5) -> Tensor:
    """The z-score over `dim`: (input - mean) / sqrt(unbiased variance + eps)."""
    return (input - mean(input, dim, True)) / (var(input, dim, keepdim=True) + eps).sqrt()


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element over `dim`, or over everything."""
    return _amax(input, axes_of("amax", dim, input.ndim), keepdim)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`, or over everything."""
    return _amin(input, axes_of("amin", dim, input.ndim), keepdim)


@widened
def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))) over `dim`, without overflow."""
    input = input if input.is_floating_point() else input.to(_dtype.get_default_dtype())
    peak = amax(input.detach(), dim, True).nan_to_num(0, 0, 0)
    total = sum((input - peak).exp(), dim, keepdim)
    return total.log() + peak.view(total.shape)


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: _dtype.dtype | None = None,
) -> Tensor:
    """The p-norm of the elements over `dim`, or of all of them; "fro" means 2, and "nuc" sums singular values."""
    input, order = input if dtype is None else input.to(dtype), 2 if p in (None, "fro") else p
    if order == "nuc" and len(axes := axes_of("norm", dim, input.ndim)) == 2:
        values = input.movedim(axes, (-2, -1)).svd().S
        return sum(values, -1).view(reduced(input.shape, axes, keepdim))
    if not isinstance(order, numbers.Real):
        raise ShapeError(f"norm needs p to be a number, 'fro' or, over two axes, 'nuc', got {p!r}")
    if order == 0:
        return count_nonzero(input, dim).view(reduced(input.shape, axes_of("norm", dim, input.ndim), keepdim)).to(input)
    if math.isinf(order):
        return (amax if order > 0 else amin)(input.abs(), dim, keepdim)
    return _norm(input, axes_of("norm", dim, input.ndim), keepdim, float(order))


@widened
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose p-norm is above `maxnorm`, to that norm."""
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        found = f"shape {tuple(input.shape)}, p={p} and maxnorm={maxnorm}"
        raise ShapeError(f"renorm needs at least 2 axes, a positive p and a maxnorm of at least 0, got {found}")
    norms = norm(input, p, resized(tuple(range(input.ndim)), axis_of("renorm", dim, input.ndim)), True)
    return relaid(input * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1))


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The p-norm of the difference."""
    return norm(input - other, p)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _DISTANCE_MODES[0]) -> Tensor:
    """The p-norm distance from each row of x1 (..., n, d) to each row of x2 (..., m, d).

    Every `compute_mode` is as accurate as PyTorch's most accurate one.
    """
    if compute_mode not in _DISTANCE_MODES:
        raise ShapeError(f"cdist needs a compute_mode among {_DISTANCE_MODES}, got {compute_mode!r}")
    if min(x1.ndim, x2.ndim) < 2 or x1.size(-1) != x2.size(-1):
        raise ShapeError(f"cdist needs shapes (..., n, d) and (..., m, d), got {tuple(x1.shape)} and {tuple(x2.shape)}")
    dtype = result_type(x1, x2)
    if p != 2 or dtype is _dtype.float64 or x1.size(-2) * x2.numel() <= _MOST_DIFFERENCES:
        return norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    # |a|² + |b|² - 2 a·b takes no memory for the differences, but its terms cancel, so it needs a wider type.
    left, right = (_floats("cdist", each.to(dtype)).double() for each in (x1, x2))
    # The lengths join the one product, a little short, so that equal rows are exactly 0 apart.
    near, far = ((1 - _CANCELLATION) * each.square().sum(-1, True) for each in (left, right))
    left, right = cat([-2 * left, near, near.new_ones(near.shape)], -1), cat([right, far.new_ones(far.shape), far], -1)
    return (left @ right.mT).relu().sqrt().to(dtype)


def euclidean_distance(input: Tensor, other: Tensor, dim: int) -> Tensor:
    """The distance between matching vectors along `dim`, which is kept."""
    return norm(input - other, 2, dim, True)


def squared_frobenius(input: Tensor) -> Tensor:
    """The sum of all squares."""
    return sum(input.square())


def soft_nll(input: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy of each row, -sum(input * target) over axis 1, which is kept. One of them is a logarithm."""
    return -row_sum(input * target)


def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero."""
    return sum(input != 0, dim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _sum(input.bool(), axes_of("any", dim, input.ndim), keepdim)  # bools add up as `or`


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero."""
    return ~any(input.logical_not(), dim, keepdim)


def cumsum(input: Tensor, dim: int, *, dtype: _dtype.dtype | None = None) -> Tensor:
    """The running sum along `dim`."""
    axis = axis_of("cumsum", dim, input.ndim)
    return _cumsum(_summable(input, dtype), axis) if input.ndim else sum(input, dtype=dtype)


def cumprod(input: Tensor, dim: int, *, dtype: _dtype.dtype | None = None) -> Tensor:
    """The running product along `dim`."""
    return _cumprod(_summable(input, dtype), dim)


@widened
def _cumprod(input: Tensor, dim: int) -> Tensor:
    # Doubling the reach each round needs only products, so the derivatives are right at zeros too.
    result, reach = input.clone(), 1
    while input.ndim and reach < input.size(dim):
        result = cat([result.slice(dim, 0, reach), result.slice(dim, reach) * result.slice(dim, 0, -reach)], dim)
        reach *= 2
    return relaid(result)


def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: _dtype.dtype | None = None) -> Tensor:
    """The product along `dim`, or of everything."""
    shape = reduced(input.shape, axes_of("prod", dim, input.ndim), keepdim)
    factors = _summable(input.flatten() if dim is None or not input.ndim else input.movedim(dim, 0), dtype)
    return _product_of_rows(factors).view(shape)


@widened
def _product_of_rows(factors: Tensor) -> Tensor:
    while paired := len(factors) // 2 * 2:  # neighbours: regrouping [10, 0.1] * 64 by halves would overflow
        products = factors[:paired:2] * factors[1:paired:2]
        factors = products if paired == len(factors) else cat([products, factors[paired:]])
    return factors.clone() if len(factors) else sum(factors, 0) + 1


def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences between neighbours along `dim`, taken `n` times."""
    parts = [part for part in (prepend, input, append) if part is not None] if n else [input]
    result = cat(parts, dim) if len(parts) > 1 or not n else input
    for _ in range(n):
        later, earlier = result.slice(dim, 1), result.slice(dim, 0, -1)
        result = later ^ earlier if result.dtype is _dtype.bool else later - earlier
    return result
