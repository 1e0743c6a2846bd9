"""Summaries that are formulas over the reductions."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from microdl import _dtype
from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import arange
from microdl._ops.join import cat
from microdl._ops.order import Picked
from microdl._size import Dims, axis_of

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["aminmax", "cov", "cummax", "nanmean", "nansum", "trapezoid", "trapz"]


class Extremes(NamedTuple):
    """The smallest and the largest elements."""

    min: Tensor
    max: Tensor


def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """(amin, amax) along `dim`, or of all elements."""
    return Extremes(input.amin(dim, keepdim), input.amax(dim, keepdim))


def cummax(input: Tensor, dim: int) -> Picked:
    """(values, indices) of the largest element so far along `dim`. Of equal ones it is the last; NaN is largest."""
    axis = axis_of("cummax", dim, input.ndim)
    if not input.ndim:
        return Picked(input.clone(), input.argmax())
    values, reach = input.detach().movedim(axis, -1), 1
    indices = arange(values.size(-1), device=input.device).expand(values.shape)
    while reach < values.size(-1):  # each index is that of the largest of the last `reach` elements
        best = values.gather(-1, indices)
        later_wins = (best[..., reach:] >= best[..., :-reach]) | best[..., reach:].isnan()
        indices = cat([indices[..., :reach], indices[..., reach:].where(later_wins, indices[..., :-reach])], -1)
        reach *= 2
    indices = indices.movedim(-1, axis).contiguous()
    return Picked(input.gather(axis, indices), indices)


def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _dtype.dtype | None = None) -> Tensor:
    """The sum of the elements that are not NaN."""
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: _dtype.dtype | None = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    if not input.is_floating_point():
        raise DTypeError(f"nanmean needs a floating-point input, got {input.dtype}")
    dtype = dtype or input.dtype
    total = nansum(input, dim, keepdim, dtype=_dtype.promote_types(dtype, _dtype.float32))
    return (total / (~input.isnan()).sum(dim, keepdim)).to(dtype)


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances of the rows of (variables, observations).

    `fweights` says how often each observation was made, and `aweights` how much it counts.
    """
    if input.ndim > 2 or input.dtype is _dtype.bool:
        raise ShapeError(f"cov needs numbers (variables, observations), got {input.dtype} {tuple(input.shape)}")
    rows = input.reshape(1, input.numel()) if input.ndim < 2 else input
    if rows.dtype in _dtype.HALF_TYPES:
        return cov(rows.float(), correction=correction, fweights=fweights, aweights=aweights).to(rows.dtype)
    weights = rows.new_ones(rows.size(1), dtype=_dtype.int64)
    for name, given, kind in (("fweights", fweights, "integer"), ("aweights", aweights, "float")):
        if given is not None:
            is_kind = given.is_floating_point() == (kind == "float")
            if given.ndim > 1 or given.numel() != len(weights) or not is_kind or (given < 0).any():
                raise ShapeError(f"cov needs {name} to be {len(weights)} {kind}s of at least 0, got {given}")
            weights = weights * given
    total = weights.sum()
    freedom = total - (correction if aweights is None else correction * (weights * aweights).sum() / total)
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return ((centred * weights) @ centred.t() / freedom.clamp_min(0)).squeeze()


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1.0, dim: int = -1) -> Tensor:
    """The area under straight lines between the values of `y` along `dim`, which stand at `x` or `dx` apart."""
    heights = y.movedim(dim, -1)
    if x is None:
        return (heights[..., 1:] + heights[..., :-1]).sum(-1) * (dx / 2)
    places = x if x.ndim == 1 else x[(None,) * (y.ndim - x.ndim)].movedim(dim, -1)
    if places.size(-1) != heights.size(-1):
        raise ShapeError(f"trapezoid needs an x for each y along dim {dim}, got {tuple(x.shape)} and {tuple(y.shape)}")
    return ((heights[..., 1:] + heights[..., :-1]) * (places[..., 1:] - places[..., :-1])).sum(-1) / 2


trapz = trapezoid
