"""Conveniences that arrange axes and positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._device import DeviceLike
from microdl._engine import is_tensor
from microdl._errors import ShapeError
from microdl._ops.creation import ones
from microdl._size import Size, axis_of, broadcast, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_shapes", "split_with_sizes", "tensordot", "tril_indices",
    "triu_indices",
]  # fmt: skip


def _at_least(rank: int, tensors: Any) -> Any:
    def raised(each: Tensor) -> Tensor:
        if not is_tensor(each):
            raise TypeError(f"atleast_{rank}d needs Tensors, got {type(each).__name__}")
        return each if each.ndim >= rank else raised(each.unsqueeze(0 if each.ndim < 2 else 2))

    tensors = tensors[0] if len(tensors) == 1 else tensors
    return tuple(map(raised, tensors)) if isinstance(tensors, list | tuple) else raised(tensors)


def atleast_1d(*tensors: Any) -> Any:
    """Each tensor, with a number as (1,)."""
    return _at_least(1, tensors)


def atleast_2d(*tensors: Any) -> Any:
    """Each tensor, with a vector as (1, n)."""
    return _at_least(2, tensors)


def atleast_3d(*tensors: Any) -> Any:
    """Each tensor, with a vector as (1, n, 1) and a matrix as (m, n, 1)."""
    return _at_least(3, tensors)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    checked = [integers("broadcast_shapes", (each,)) for each in shapes]
    if any(size < 0 for shape in checked for size in shape):
        raise ShapeError(f"broadcast_shapes needs sizes of at least 0, got {checked}")
    return Size(broadcast("broadcast_shapes", *checked))


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of the listed lengths along `dim`."""
    return input.split(list(split_sizes), dim)


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sum the products over the last `dims` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    dims = dims.tolist() if is_tensor(dims) else dims
    if isinstance(dims, int) and not 0 <= dims <= min(a.ndim, b.ndim):
        raise ShapeError(f"tensordot cannot sum {dims} axes of shapes {tuple(a.shape)} and {tuple(b.shape)}")
    left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = ([axis_of("tensordot", axis, x.ndim) for axis in axes] for x, axes in ((a, left), (b, right)))
    if len(left) != len(right):
        raise ShapeError(f"tensordot needs as many axes of a as of b, got {dims}")
    summed = broadcast("tensordot", tuple(map(a.size, left)), tuple(map(b.size, right)))

    def as_matrix(x: Tensor, axes: list[int]) -> tuple[Tensor, list[int]]:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        kept = [x.size(axis) for axis in others]
        return x.permute(others + axes).expand((*kept, *summed)).reshape(math.prod(kept), math.prod(summed)), kept

    (first, rows), (second, columns) = as_matrix(a, left), as_matrix(b, right)
    return (first @ second.t()).view(rows + columns)


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: _dtype.dtype = _dtype.int64, device: DeviceLike | None = None
) -> Tensor:
    """The rows and columns, (2, count), of the elements that `tril` keeps."""
    return ones(row, col, dtype=_dtype.bool).tril(offset).nonzero().t().contiguous().to(device, dtype)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: _dtype.dtype = _dtype.int64, device: DeviceLike | None = None
) -> Tensor:
    """The rows and columns, (2, count), of the elements that `triu` keeps."""
    return ones(row, col, dtype=_dtype.bool).triu(offset).nonzero().t().contiguous().to(device, dtype)
