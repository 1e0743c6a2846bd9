"""`tensor[key]` and `tensor[key] = value`: a slice first, then any index tensors and masks."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._engine import is_tensor, relaid
from microdl._engine.strides import ordered, row_major
from microdl._ops.creation import as_tensor
from microdl._ops.gather import add_at, put_at, take_at
from microdl._ops.slicing import bound_of, take_slice
from microdl._size import broadcast

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_MASK_TYPES = (_dtype.bool, _dtype.uint8)


def _item(item: Any, tensor: Tensor) -> Any:
    """One part of a key as None, an ellipsis, a slice, a bool, an int, or an index or mask on the tensor's device."""
    if item is None or item is ... or isinstance(item, (int, slice)):
        return item
    if isinstance(item, (np.integer, np.bool_)):
        return item.item()
    if isinstance(item, (list, tuple, range, np.ndarray)):
        item = as_tensor(item) if np.size(item) else as_tensor(item, _dtype.int64)
    if not is_tensor(item) or item.is_floating_point():
        found = getattr(item, "dtype", type(item).__name__)
        raise IndexError(f"an index must be an int, a slice, None, ..., or hold integers or bools, got {found}")
    if not item.ndim:
        return bool(item) if item.dtype in _MASK_TYPES else operator.index(item)
    return item.to(tensor.device)


def _is_several(key: Any) -> bool:
    """Whether the key has a part for each axis. As in PyTorch, so has a short list that holds more than numbers."""
    if isinstance(key, list) and len(key) < 32:
        return not all(isinstance(item, (int, float, np.generic)) for item in key)
    return isinstance(key, tuple)


def _axes_used(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.ndim if is_tensor(item) and item.dtype in _MASK_TYPES else 1


def _split(tensor: Tensor, key: Any) -> tuple[Tensor, int, list[Tensor]]:
    """The view that the key's slices select, and the index tensors for its adjacent axes from a first one."""
    shape = tensor._array.shape
    items = [_item(item, tensor) for item in (key if _is_several(key) else (key,))]
    skipped = len(shape) - sum(map(_axes_used, items))
    if skipped < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for a tensor of shape {shape}")

    bounds: list[Any] = []  # for each axis of the tensor
    new_axes: list[int] = []  # positions in the view, as are the keys of `indices`
    indices: dict[int, Tensor] = {}
    position = 0
    for item in items:
        if item is None or isinstance(item, bool):
            new_axes.append(position)
            if item is not None:
                indices[position] = tensor.new_zeros(int(item), dtype=_dtype.int64)
            position += 1
        elif isinstance(item, int):
            bounds.append(item)
        elif isinstance(item, slice):
            bounds.append(bound_of(item, shape[len(bounds)]))
            position += 1
        else:
            sizes = shape[len(bounds) :][: skipped if item is ... else _axes_used(item)]
            if item is not ...:
                indices.update(enumerate(_positions(item, sizes), position))
            bounds += [(0, size, 1) for size in sizes]
            position += len(sizes)

    view = take_slice(tensor, tuple(bounds))
    for axis in new_axes:
        view = view.unsqueeze(axis)
    axes = list(indices)
    if axes and axes[-1] - axes[0] >= len(axes):  # indices that stand apart put their result first, as in NumPy
        return view.movedim(axes, list(range(len(axes)))), 0, list(indices.values())
    return view, min(axes, default=0), list(indices.values())


def _positions(item: Tensor, sizes: tuple[int, ...]) -> Any:
    if item.dtype not in _MASK_TYPES:
        return [item]
    if item.shape != sizes:
        raise IndexError(f"a mask needs the shape of the axes that it indexes, {sizes}, got {tuple(item.shape)}")
    return item.nonzero(as_tuple=True)


def getitem(tensor: Tensor, key: Any) -> Tensor:
    """`tensor[key]`: a view if the key has only ints, slices, None and `...`, and otherwise a copy."""
    if type(key) is int and tensor._array.ndim:  # the commonest key, as datasets use it for every sample
        return take_slice(tensor, (key,))
    if is_tensor(key) and key.dtype is _dtype.bool and key.ndim > 1 and key.shape == tensor.shape:
        tensor, key = tensor.flatten(), key.flatten()  # one index is quicker than one for each axis
    view, axis, indices = _split(tensor, key)
    if not indices:
        return view
    result = take_at(view, axis, True, *indices)
    if view._strides is None:
        return result
    # The axes that remain keep their order in memory, and so do those of the indices.
    shape, before, after = result._array.shape, view._strides[:axis], view._strides[axis + len(indices) :]
    picked = row_major(shape[axis : len(shape) - len(after)])
    own, theirs = (*before, *[0] * len(picked), *after), (*[0] * axis, *picked, *[0] * len(after))
    return relaid(result, ordered(shape, [own, theirs]))


def setitem(tensor: Tensor, key: Any, value: Any, accumulate: bool = False) -> None:
    """`tensor[key] = value`."""
    view, axis, indices = _split(tensor, key)
    shape = view._array.shape
    if indices:
        picked = broadcast("indexing", *(index._array.shape for index in indices))
        shape = (*shape[:axis], *picked, *shape[axis + len(indices) :])
    value = as_tensor(value, tensor.dtype, tensor.device)
    while value.ndim > len(shape) and len(value) == 1:
        value = value.squeeze(0)
    if indices:
        (add_at if accumulate else put_at)(view, value.expand(shape), axis, True, *indices, out=view)
        if view.shape == tensor.shape:  # then it is the tensor itself that was written to, as in PyTorch
            tensor._refresh()
    else:
        view.copy_(value)


def index_put(
    input: Tensor, indices: tuple[Tensor, ...], values: Tensor, accumulate: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """A copy of `input` after `input[indices] = values`. With `accumulate`, the values are added."""
    result = input.clone() if out is None else out if out is input else out.copy_(input)
    setitem(result, tuple(indices), values, accumulate)
    return result
