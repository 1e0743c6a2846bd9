"""Picking elements by pattern or by value: diagonals, triangles, windows, masks and repeats."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from microdl import _dtype
from microdl._engine import ViewOp, is_tensor, relaid, values_of
from microdl._engine.variable import strides_of
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import Array
from microdl._ops.conventions import check_mask
from microdl._ops.copying import packed_copy
from microdl._ops.creation import arange, as_tensor, tensor
from microdl._ops.gather import add_at, index_select, put_at
from microdl._ops.views import broadcast_tensors
from microdl._size import Shape, axis_of, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "argwhere", "bincount", "diag", "diag_embed", "diagonal", "histc", "masked_select", "nonzero", "repeat_interleave",
    "trace", "tril", "triu", "unique",
]  # fmt: skip


def _diagonal_shape(input: Shape, offset: int) -> Shape:
    *batch, rows, columns = input
    return (*batch, max(0, min(rows + min(offset, 0), columns - max(offset, 0))))


def _diagonal_positions(values: Tensor, offset: int) -> tuple[Any, ...]:
    steps = arange(values.size(-1), device=values.device)
    return values.ndim - 1, False, steps + max(-offset, 0), steps + max(offset, 0)


def _unfold_shape(input: Shape, size: int, step: int) -> Shape:
    if not 0 < size <= input[-1] or step < 1:
        raise ShapeError(f"unfold needs a size in [1, {input[-1]}] and a positive step, got {size} and {step}")
    return (*input[:-1], (input[-1] - size) // step + 1, size)


def _diagonal_strides(strides: Shape) -> Shape:
    return (*strides[:-2], strides[-2] + strides[-1])


def _unfold_strides(strides: Shape, step: int) -> Shape:
    return (*strides[:-1], step * strides[-1], strides[-1])


def _diagonal_kernel(xp: Any, input: Array, offset: int) -> Array:
    corner = input[..., max(-offset, 0) :, max(offset, 0) :]
    return xp.lib.stride_tricks.as_strided(
        corner, _diagonal_shape(input.shape, offset), _diagonal_strides(input.strides)
    )


def _unfold_kernel(xp: Any, input: Array, size: int, step: int) -> Array:
    shape = _unfold_shape(input.shape, size, step)
    return xp.lib.stride_tricks.as_strided(input, shape, _unfold_strides(input.strides, step))


def _unfold_rule(g: Tensor, source: Any, size: int, step: int) -> Tensor:
    windows = arange(source.shape[-1], device=g.device).unfold(0, size, step)
    return add_at(g.new_zeros(source.shape), g, g.ndim - 2, False, windows)


# These work on the last axes.
_diagonal = ViewOp(
    "diagonal", _diagonal_kernel, _diagonal_shape,
    strides=lambda shape, input, offset: _diagonal_strides(input.strides),
    shift=lambda input, offset: abs(offset) * strides_of(input)[-1 if offset > 0 else -2],
    input=lambda g, source, offset: put_at(g.new_zeros(source.shape), g, *_diagonal_positions(g, offset)),
)  # fmt: skip
_unfold = ViewOp(
    "unfold", _unfold_kernel, _unfold_shape, input=_unfold_rule,
    strides=lambda shape, input, size, step: _unfold_strides(input.strides, step),
)  # fmt: skip


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two axes, which becomes the last axis. A positive offset is above the main one."""
    return _diagonal(input.movedim((dim1, dim2), (-2, -1)), offset)


def fill_diagonal_(input: Tensor, fill_value: float) -> Tensor:
    """Set the main diagonal of a matrix."""
    if input.ndim != 2:
        raise ShapeError(f"fill_diagonal_ needs a matrix, got shape {tuple(input.shape)}")
    _diagonal(input, 0).fill_(fill_value)
    return input


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices with the last axis of `input` on a diagonal."""
    side = input.size(-1) + abs(offset)
    matrices = put_at(input.new_zeros((*input.shape[:-1], side, side)), input, *_diagonal_positions(input, offset))
    return relaid(matrices.movedim((-2, -1), (dim1, dim2)))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A vector as a diagonal matrix, or a copy of a matrix's diagonal."""
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, got shape {tuple(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else _diagonal(input, diagonal).clone()


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ShapeError(f"trace needs a matrix, got shape {tuple(input.shape)}")
    return _diagonal(input, 0).sum()


def _positions(input: Tensor, diagonal: int) -> tuple[Tensor, Tensor]:
    """Each column of the last two axes, and the column at which each row meets a diagonal."""
    rows, columns = input.size(-2), input.size(-1)
    positions = functools.partial(arange, device=input.device, dtype=_dtype.int32)
    first = min(max(diagonal, -rows), columns)
    return positions(columns), positions(first, first + rows).unsqueeze(1)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The lower triangle of each matrix, with zeros above it."""
    return input.masked_fill(operator.gt(*_positions(input, diagonal)), 0)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The upper triangle of each matrix, with zeros below it."""
    return input.masked_fill(operator.lt(*_positions(input, diagonal)), 0)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of `size` along an axis, `step` apart. A new last axis runs along each window."""
    axis = axis_of("unfold", dimension, input.ndim)
    return _unfold(input.movedim(axis, -1), size, step).movedim(-2, axis)


# The shapes below depend on values, which are therefore read on the host.


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the non-zero elements: a row for each, or with `as_tuple` a vector for each axis."""
    marks = np.atleast_1d(values_of(input)).astype(bool, copy=False)
    indices = [np.flatnonzero(marks)]  # NumPy searches quickly only in a vector of bools
    for size in marks.shape[:0:-1]:
        outer = indices[0] // max(size, 1)
        indices[:1] = outer, indices[0] - outer * size
    if as_tuple:
        return tuple(tensor(index, device=input.device) for index in indices)
    return tensor(np.array(indices)[: input.ndim].T, device=input.device)  # a 0-d input gets no column


def argwhere(input: Tensor) -> Tensor:
    """The same as `nonzero`."""
    return nonzero(input)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where `mask` holds."""
    check_mask("masked_select", mask)
    input, mask = broadcast_tensors(input, mask)
    return input[mask]


def repeat_interleave(
    input: Tensor, repeats: Tensor | int, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each slice along `dim`, or each element, a fixed or its own number of times."""
    if dim is None:
        input, dim = input.flatten(), 0
    counts, size = values_of(repeats) if is_tensor(repeats) else np.asarray(repeats), input.size(dim)
    if counts.shape not in ((), (1,), (size,)) or counts.dtype.kind not in "iu" or (counts < 0).any():
        raise ShapeError(f"repeat_interleave needs one count, or {size}, each an integer of at least 0, got {counts}")
    index = np.repeat(np.arange(size), counts)
    if output_size not in (None, len(index)):
        raise ShapeError(f"repeat_interleave gives {len(index)} slices, but output_size is {output_size}")
    if counts.ndim:
        return index_select(input, dim, as_tensor(index, device=input.device))
    shape, axis = input._array.shape, axis_of("repeat_interleave", dim, input.ndim)
    stretched = input.unsqueeze(axis + 1).expand(resized(shape, axis, size, int(counts)))
    return relaid(packed_copy(stretched).view(resized(shape, axis, len(index))))


@overload
def unique(input: Tensor, sorted: bool = True, *, dim: int | None = None) -> Tensor: ...
@overload
def unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = ..., return_counts: bool = ..., dim: int | None = None
) -> tuple[Tensor, ...]: ...
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """The distinct elements or slices, sorted; optionally also where each input went, and how many went to each."""
    extras: Any = {"return_inverse": return_inverse, "return_counts": return_counts}
    found = np.unique(values_of(input), axis=dim, equal_nan=False, **extras)
    if not (return_inverse or return_counts):
        return tensor(found, device=input.device)
    return tuple(tensor(part, device=input.device) for part in found)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each non-negative integer occurs, or the sum of its weights."""
    if input.is_floating_point() or input.ndim != 1:
        raise DTypeError(f"bincount needs a vector of integers, got {input.dtype} of shape {tuple(input.shape)}")
    length = max(int(input.max()) + 1 if len(input) else 0, minlength)
    if weights is None:
        weights = input.new_ones(input.shape, dtype=_dtype.int64)
    elif weights.dtype is not _dtype.float32:
        weights = weights.double()
    return weights.segment_sum(input.long(), 0, length)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements lie in each of `bins` equal parts of [min, max]; if those are equal, of the elements' range."""
    values, limits = values_of(input if input.dtype is _dtype.float32 else input.double()), (float(min), float(max))
    if min == max and values.size:
        limits = float(values.min()), float(values.max())
    if bins < 1 or not np.isfinite(limits).all() or limits[0] > limits[1]:
        raise ShapeError(f"histc needs some bins and a finite range, got {bins} from {limits[0]} to {limits[1]}")
    margin = limits[0] == limits[1]
    low, high = np.array([limits[0] - margin, limits[1] + margin], np.float64 if margin else values.dtype)
    inside = values[(values >= low) & (values <= high)]
    places = (inside - low) * bins / (high - low)  # in the values' own type, which decides the bin of one on an edge
    counts = np.bincount(places.astype(np.int64).clip(0, bins - 1), minlength=bins)
    return tensor(counts, dtype=input.dtype, device=input.device)
