"""Finding values among others."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import is_tensor, result_type
from microdl._errors import ShapeError
from microdl._ops.creation import tensor
from microdl._ops.join import cat

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["bucketize", "isin", "searchsorted", "unique_consecutive"]


def _beside(value: Tensor | float, other: Tensor) -> Tensor:
    return value if is_tensor(value) else tensor(value, dtype=result_type(other, value), device=other.device)


def searchsorted(
    sorted_sequence: Tensor, input: Tensor | float, *, out_int32: bool = False, right: bool = False,
    side: str | None = None, sorter: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Where each value would go in a rising vector, or in its own row: before any equal ones, or to their `right`.

    `sorter` holds the indices that sort the sequence, if it is not sorted yet.
    """
    values, rows = _beside(input, sorted_sequence).detach(), sorted_sequence.detach()
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ShapeError(f"searchsorted needs a side of 'left' or 'right', got side={side!r} and right={right}")
    if not rows.ndim or (rows.ndim > 1 and rows.shape[:-1] != values.shape[:-1]):
        found = f"{tuple(rows.shape)} and {tuple(values.shape)}"
        raise ShapeError(f"searchsorted needs one sorted vector, or one for each row of the values, got {found}")
    if sorter is not None and sorter.shape != rows.shape:
        raise ShapeError(f"searchsorted needs a sorter of shape {tuple(rows.shape)}, got {tuple(sorter.shape)}")
    rows, length = rows if sorter is None else rows.gather(-1, sorter), rows.size(-1)
    wanted = values.flatten() if rows.ndim == 1 else values
    low, high = (wanted.new_full(wanted.shape, each, dtype=_dtype.int64) for each in (0, length))
    for _ in range(length.bit_length()):  # all the binary searches, in step
        middle = (low + high) >> 1
        pivots = rows.gather(-1, middle.clamp_max(length - 1))
        is_before = (pivots > wanted if right or side == "right" else pivots >= wanted) | (low == high)
        low, high = low.where(is_before, middle + 1), middle.where(is_before, high)
    return low.reshape(values.shape).to(_dtype.int32 if out_int32 else _dtype.int64)


def bucketize(input: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """How many of the rising `boundaries` lie below each value, or with `right` at or below it."""
    if boundaries.ndim != 1:
        raise ShapeError(f"bucketize needs a vector of boundaries, got shape {tuple(boundaries.shape)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each of `elements` is among `test_elements`. One of the two may be a number."""
    elements = _beside(elements, test_elements)
    known = _beside(test_elements, elements).flatten()
    known = known[~known.isnan()].sort().values
    if not len(known):
        return elements.new_full(elements.shape, invert, dtype=_dtype.bool)
    nearest = known.take(searchsorted(known, elements).clamp_max(len(known) - 1))
    return nearest != elements if invert else nearest == elements


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """The first of each run of equal elements or slices; optionally also each input's run, and the runs' lengths."""
    items = input.flatten() if dim is None else input.movedim(dim, 0)
    rows = items.reshape(len(items), math.prod(items.shape[1:]))
    starts = cat([rows.new_ones(min(len(rows), 1), dtype=_dtype.bool), (rows[1:] != rows[:-1]).any(1)])
    firsts, runs = items[starts].movedim(0, dim or 0).contiguous(), starts.cumsum(0) - 1
    extras = [runs.view(input.shape) if dim is None else runs] if return_inverse else []
    extras += [runs.bincount()] if return_counts else []
    return (firsts, *extras) if extras else firsts
