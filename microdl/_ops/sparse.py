"""Sparse tensors in coordinate form, as a way to build dense ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._device import DeviceLike
from microdl._engine import Supplied
from microdl._errors import ShapeError
from microdl._ops.creation import as_tensor, sparse_coo
from microdl._size import Size, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["sparse_coo_tensor"]


class SparseTensor:
    """Values with their coordinates. Operations take it as its dense form."""

    layout, is_sparse = sparse_coo, True

    def __init__(self, indices: Tensor, values: Tensor, shape: Size) -> None:
        self._coordinates, self._entries, self.shape = indices, values, shape
        self.dtype, self.device, self.requires_grad = values.dtype, values.device, values.requires_grad

    def size(self) -> Size:
        """The shape of the dense form."""
        return self.shape

    def to_dense(self) -> Tensor:
        """The dense form. Values at equal coordinates add up, and each gets the gradient at its coordinates."""
        return self._entries.new_zeros(self.shape).index_put(tuple(self._coordinates), self._entries, accumulate=True)

    def to(self, *args: Any, **options: Any) -> SparseTensor:
        """With values of another dtype, or on another device."""
        values = self._entries.to(*args, **options)
        return SparseTensor(self._coordinates.to(values.device), values, self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(isinstance(arg, cls) for arg in args):
            return NotImplemented
        return func(*(arg.to_dense() if isinstance(arg, cls) else arg for arg in args), **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") or not callable(getattr(Supplied.tensor_class, name, None)):  # a write would be lost
            raise AttributeError(f"a sparse tensor has no {name}; call to_dense() first")
        return getattr(self.to_dense(), name)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.to_dense() @ other

    def __repr__(self) -> str:
        return f"sparse_coo_tensor({self._coordinates}, {self._entries}, size={tuple(self.shape)})"


def to_sparse(input: Tensor) -> SparseTensor:
    """The non-zero elements, with their coordinates."""
    return sparse_coo_tensor(input.nonzero().T, input[input != 0], input.shape)


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: _dtype.dtype | None = None,
    device: DeviceLike | None = None,
) -> SparseTensor:
    """A sparse tensor from `indices` of shape (rank, count) and `count` values."""
    entries = as_tensor(values, dtype, device)
    coordinates = as_tensor(indices, _dtype.int64, entries.device)
    if coordinates.ndim != 2 or coordinates.shape[1:] != entries.shape[:1] or not len(coordinates):
        found = f"{tuple(coordinates.shape)} and {tuple(entries.shape)}"
        raise ShapeError(f"sparse_coo_tensor needs indices (rank, count) and values (count, ...), got {found}")
    rows = coordinates.tolist()
    needed = (*(max(row, default=-1) + 1 for row in rows), *entries.shape[1:])
    shape = needed if size is None else integers("sparse_coo_tensor", size)
    if len(shape) != len(needed) or shape[len(rows) :] != needed[len(rows) :]:
        raise ShapeError(f"sparse_coo_tensor needs a size like {needed} for these indices and values, got {shape}")
    if any(map(int.__gt__, needed, shape)) or min(min(row, default=math.inf) for row in rows) < 0:
        raise IndexError(f"sparse_coo_tensor has an index out of range for size {shape}")
    return SparseTensor(coordinates, entries, Size(shape))
