"""Extremes with their positions, and sorting: a search for indices, then a gather that carries the gradient."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from microdl._dtype import int64
from microdl._engine import general, is_tensor
from microdl._engine.strides import preserving
from microdl._errors import ShapeError
from microdl._kernels.backend import Array
from microdl._ops.compare import maximum, minimum
from microdl._ops.conventions import same_shape
from microdl._ops.copying import laid_like, packed_copy
from microdl._ops.reduce import amax, amin, picked
from microdl._size import Shape, axes_of, axis_of, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["argmax", "argmin", "argsort", "kthvalue", "max", "median", "min", "quantile", "sort", "topk"]


class Picked(NamedTuple):
    """Elements, and where along the axis they were found."""

    values: Tensor
    indices: Tensor

    @property
    def n_fields(self) -> int:
        """The length, by the name that PyTorch's results give it."""
        return len(self)


def _search_shape(input: Shape, axis: int) -> Shape:
    return picked(input, (axis,))


def _argsort_kernel(xp: Any, input: Array, axis: int, descending: bool) -> Array:
    if input.ndim > 32:  # with more, NumPy 2.1 crashes
        lines = input.reshape(math.prod(input.shape[:axis]), input.shape[axis], math.prod(input.shape[axis + 1 :]))
        return _argsort_kernel(xp, lines, 1, descending).reshape(input.shape)
    if not descending:
        return xp.argsort(input, axis, kind="stable")
    # Reversing before and after keeps ties in order and puts NaN first.
    return input.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(input, axis), axis, kind="stable"), axis)


_argmax = general(
    "argmax", lambda xp, input, axis: input.argmax(axis, keepdims=True), _search_shape, dtype=int64, input=None
)
_argmin = general(
    "argmin", lambda xp, input, axis: input.argmin(axis, keepdims=True), _search_shape, dtype=int64, input=None
)
_argsort = general("argsort", _argsort_kernel, same_shape, dtype=int64, strides=preserving, input=None)
_topk = general(
    "topk",
    lambda xp, input, axis, descending, k: _argsort_kernel(xp, input, axis, descending).take(xp.arange(k), axis),
    lambda input, axis, descending, k: resized(input, axis, k), dtype=int64, input=None,
)  # fmt: skip


def _search(op: general, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None or not input.ndim:
        return op(input.flatten(), 0).view([1] * input.ndim if keepdim else [])
    found = op(input, axis_of(op.name, dim, input.ndim))
    return found if keepdim else found.squeeze(dim)


def _pick(input: Tensor, dim: int, indices: Tensor, keepdim: bool = True) -> Picked:
    values = input.gather(dim, indices) if input.ndim else input.clone()
    return Picked(values, indices) if keepdim else Picked(values.squeeze(dim), indices.squeeze(dim))


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor."""
    return _search(_argmax, input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor."""
    return _search(_argmin, input, dim, keepdim)


@overload
def max(input: Tensor) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Picked: ...
@overload
def max(input: Tensor, other: Tensor) -> Tensor: ...
def max(  # type: ignore[misc]  # the second argument has two names
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Tensor | Picked:
    """The largest element; (values, indices) along `dim`; or, given another tensor, the elementwise maximum."""
    if is_tensor(dim) or other is not None:
        return maximum(input, dim if other is None else other)
    return amax(input) if dim is None else _pick(input, dim, argmax(input, dim, True), keepdim)


@overload
def min(input: Tensor) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Picked: ...
@overload
def min(input: Tensor, other: Tensor) -> Tensor: ...
def min(  # type: ignore[misc]  # the second argument has two names
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Tensor | Picked:
    """The smallest element; (values, indices) along `dim`; or, given another tensor, the elementwise minimum."""
    if is_tensor(dim) or other is not None:
        return minimum(input, dim if other is None else other)
    return amin(input) if dim is None else _pick(input, dim, argmin(input, dim, True), keepdim)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that sort along `dim`. The sort is always stable, and NaN counts as largest."""
    axis = axis_of("sort", dim, input.ndim)
    return _argsort(input, axis, bool(descending)) if input.ndim else argmax(input)


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Picked:
    """(values, indices), sorted along `dim`."""
    values, indices = _pick(input, dim, argsort(input, dim, descending))
    return Picked(laid_like(values, input), indices)


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    """(values, indices) of the `k` largest or smallest elements along `dim`, in order."""
    if not 0 <= k <= input.size(dim):
        raise ShapeError(f"topk needs k in [0, {input.size(dim)}] for shape {tuple(input.shape)}, got {k}")
    return _pick(input, dim, _topk(input, axis_of("topk", dim, input.ndim), bool(largest), operator.index(k)))


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    """(values, indices) of the `k`-th smallest element along `dim`, counting from 1."""
    if not 1 <= k <= input.size(dim):
        raise ShapeError(f"kthvalue needs k in [1, {input.size(dim)}] for shape {tuple(input.shape)}, got {k}")
    return _pick(input, dim, packed_copy(argsort(input, dim).narrow(dim, k - 1, 1)), keepdim)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> Picked: ...
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Picked:
    """The lower median of all elements, or (values, indices) along `dim`. Any NaN makes it NaN."""
    if dim is None:
        return median(input.flatten(), 0).values
    middle = kthvalue(input, (input.size(dim) + 1) // 2, dim, True).indices
    return _pick(input, dim, argmax(input, dim, True).where(input.isnan().any(dim, True), middle), keepdim)


def quantile(
    input: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The values below which the fractions `q` of the elements lie. A vector `q` becomes the first axis."""
    fractions = q.to(input.dtype) if is_tensor(q) else input.new_tensor(q)
    modes = ("linear", "lower", "higher", "nearest", "midpoint")
    if interpolation not in modes or fractions.ndim > 1 or not ((fractions >= 0) & (fractions <= 1)).all():
        raise ShapeError(f"quantile needs q in [0, 1] and an interpolation among {modes}, got {q}, {interpolation!r}")
    shape = picked(input.shape, axes_of("quantile", dim, input.ndim), keepdim)
    ordered = sort(input.flatten() if dim is None else input.movedim(dim, 0), 0).values
    rank = fractions * (len(ordered) - 1)
    low, high = ordered[rank.floor().long()], ordered[rank.ceil().long()]
    if interpolation == "linear":
        result = low.lerp(high, rank.frac().view(*rank.shape, *[1] * (ordered.ndim - 1)))
    else:
        nearest = ordered[rank.round().long()]
        result = {"lower": low, "higher": high, "nearest": nearest, "midpoint": (low + high) / 2}[interpolation]
    return result.masked_fill(ordered[-1].isnan(), math.nan).view((*fractions.shape, *shape))
