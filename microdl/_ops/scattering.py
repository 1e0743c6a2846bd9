"""Scattering by a mask, and scattering that combines the values which meet."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import general
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import Array
from microdl._ops.conventions import check_mask, same_shape
from microdl._ops.gather import _locate_elements
from microdl._ops.views import broadcast_tensors
from microdl._size import axis_of

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["masked_scatter", "scatter_reduce"]


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy of `input` with the first elements of `source`, in order, where `mask` holds."""
    check_mask("masked_scatter", mask)
    input, mask = broadcast_tensors(input, mask)
    places = mask.flatten().nonzero().flatten()
    if source.numel() < len(places):
        raise ShapeError(f"masked_scatter needs {len(places)} elements for its mask, got {source.numel()}")
    return input.flatten().index_copy(0, places, source.flatten()[: len(places)]).view(input.shape)


def _extreme_kernel(xp: Any, input: Array, values: Array, axis: int, index: Array, largest: bool) -> Array:
    result = input.astype("int32" if input.itemsize < 4 else input.dtype)  # a GPU has no narrower atomic operations
    places = _locate_elements(xp, input.shape, axis, False, [index])
    (xp.maximum if largest else xp.minimum).at(result, places, values)
    if xp.__name__ == "cupy" and input.dtype.kind == "f":  # its atomic extremes skip NaN
        xp.add.at(result, places, xp.where(xp.isnan(values), values, 0))
        return xp.where(xp.isnan(input), input, result)
    return result


def _share(g: Tensor, input: Tensor, values: Tensor, axis: int, index: Tensor, result: Tensor) -> Tensor:
    """The gradient of each of the values that tie for a place."""
    winners = (values == result.gather(axis, index)).to(g.dtype)
    return g / (input == result).to(g.dtype).scatter_add(axis, index, winners)


def _input_rule(g: Tensor, input: Tensor, values: Tensor, axis: int, index: Tensor, result: Tensor) -> Tensor:
    return _share(g, input, values, axis, index, result) * (input == result)


def _values_rule(g: Tensor, input: Tensor, values: Tensor, axis: int, index: Tensor, result: Tensor) -> Tensor:
    return _share(g, input, values, axis, index, result).gather(axis, index) * (values == result.gather(axis, index))


_scatter_extreme = general("scatter_extreme", _extreme_kernel, same_shape, input=_input_rule, values=_values_rule)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, where a place gets the "sum", "mean", "amax" or "amin" of its values, its own included or not."""
    if reduce not in ("sum", "mean", "amax", "amin"):
        raise ShapeError(f"scatter_reduce needs a reduce of 'sum', 'mean', 'amax' or 'amin', got {reduce!r}")
    if src.dtype is not input.dtype:
        raise DTypeError(f"scatter_reduce needs an input and src of one dtype, got {input.dtype} and {src.dtype}")
    if not input.ndim:
        return scatter_reduce(input[None], dim, index.flatten(), src.flatten(), reduce, include_self=include_self)[0]
    if not index.numel():
        return input.clone()
    arrivals = input.new_zeros(input.shape, dtype=_dtype.int64).scatter(dim, index, 1, reduce="add")
    if not include_self:
        input = input.masked_fill(arrivals > 0, _neutral(reduce, input.dtype))
    if reduce in ("amax", "amin"):
        values = src[tuple(map(slice, index.shape))]
        if values.shape != index.shape:
            raise ShapeError(f"scatter_reduce needs a src of at least {tuple(index.shape)}, got {tuple(src.shape)}")
        return _scatter_extreme(input, values, axis_of("scatter_reduce", dim, input.ndim), index, reduce == "amax")
    total, counts = input.scatter_add(dim, index, src), (arrivals + include_self).clamp_min(1)
    return total if reduce == "sum" else total / counts if total.is_floating_point() else (total // counts).to(total)


def _neutral(reduce: str, dtype: _dtype.dtype) -> float:
    """The value that never changes the result."""
    if reduce in ("sum", "mean"):
        return 0
    if dtype.is_floating_point or dtype is _dtype.bool:
        low, high = (-math.inf, math.inf) if dtype.is_floating_point else (False, True)
    else:
        low, high = _dtype.iinfo(dtype).min, _dtype.iinfo(dtype).max
    return low if reduce == "amax" else high
