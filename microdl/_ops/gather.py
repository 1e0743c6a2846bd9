"""Reading and writing at positions given by index tensors.

There are two ways to name positions. `take` uses one index tensor for each of some adjacent axes, as `x[:, i, j]` does.
`gather` uses one index for each element of the result. Either way there are three ops, which transpose into one
another: read the positions, add into them, and overwrite them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._engine import is_tensor, linear
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import Array, check_range
from microdl._ops.arranging import atleast_1d
from microdl._ops.copying import laid_like
from microdl._size import Shape, axis_of, broadcast, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "gather", "index_add", "index_copy", "index_fill", "index_select", "scatter", "scatter_add", "take",
    "take_along_dim",
]  # fmt: skip


def _in_range(xp: Any, index: Array, shape: Shape, axis: int, wraps: bool) -> Array:
    complaint = f"index {{}} is out of range for axis {axis} of shape {shape}"
    check_range(xp, index, -shape[axis] if wraps else 0, shape[axis], complaint)
    return index


def _locate_axes(xp: Any, shape: Shape, axis: int, wraps: bool, indices: Sequence[Array]) -> tuple[Any, ...]:
    checked = (_in_range(xp, index, shape, position, wraps) for position, index in enumerate(indices, axis))
    return (*[slice(None)] * axis, *checked)


def _locate_elements(xp: Any, shape: Shape, axis: int, wraps: bool, indices: Sequence[Array]) -> tuple[Any, ...]:
    (index,) = indices
    grid = list(xp.ix_(*map(xp.arange, index.shape)))
    grid[axis] = _in_range(xp, index, shape, axis, wraps)
    return tuple(grid)


def _take_shape(input: Shape, axis: int, wraps: bool, *indices: Shape) -> Shape:
    if axis + len(indices) > len(input):
        raise IndexError(f"too many indices for a tensor of shape {input}")
    return (*input[:axis], *broadcast("indexing", *indices), *input[axis + len(indices) :])


def _gather_shape(input: Shape, axis: int, wraps: bool, index: Shape) -> Shape:
    if len(index) != len(input) or any(map(int.__gt__, resized(index, axis), resized(input, axis))):
        raise ShapeError(f"gather and scatter need an index that fits in {input} apart from dim {axis}, got {index}")
    return index


def _family(names: Sequence[str], locate: Callable[..., Any], read_shape: Callable[..., Shape]) -> Sequence[linear]:
    """The ops that read, add into and overwrite the positions that `locate` names. With `wraps`, -1 is the last."""

    def read_kernel(xp: Any, input: Array, axis: int, wraps: bool, *indices: Array) -> Array:
        place = locate(xp, input.shape, axis, wraps, indices)
        if xp is np and len(place) == 1 and input.flags.c_contiguous:  # several times quicker on short rows
            return input.take(place[0], 0)
        return input[place]

    def add_kernel(xp: Any, input: Array, values: Array, axis: int, wraps: bool, *indices: Array) -> Array:
        # Long sums need float64, and a GPU has no atomic sums below 32 bits. NumPy's `add.at` is quick only on vectors.
        wide = "float64" if input.dtype.kind == "f" else "int32" if input.itemsize < 4 else input.dtype
        slots = xp.arange(input.size).reshape(input.shape)[locate(xp, input.shape, axis, wraps, indices)]
        result = input.astype(wide).reshape(-1)
        xp.add.at(result, slots.reshape(-1), values.astype(wide).reshape(-1))
        return result.reshape(input.shape)

    def put_kernel(
        xp: Any, input: Array, values: Array, axis: int, wraps: bool, *indices: Array, out: Array = None
    ) -> Array:
        result = input if out is input else input.copy("K")
        result[locate(xp, input.shape, axis, wraps, indices)] = values
        return result

    def write_shape(input: Shape, values: Shape, *positions: Any) -> Shape:
        if values != read_shape(input, *positions):
            raise ShapeError(f"indexing {input} needs values of shape {read_shape(input, *positions)}, got {values}")
        return input

    def reading(g: Tensor, axis: int, wraps: bool, indices: Sequence[Tensor]) -> Tensor:
        return read(g, axis, wraps, *indices)

    def spreading(g: Tensor, source: Any, axis: int, wraps: bool, indices: Sequence[Tensor]) -> Tensor:
        return add(g.new_zeros(()).expand(source.shape), g, axis, wraps, *indices)

    def erasing(g: Tensor, axis: int, wraps: bool, indices: Sequence[Tensor]) -> Tensor:
        shape = read_shape(g._array.shape, axis, wraps, *(index._array.shape for index in indices))
        return put(g, g.new_zeros(shape), axis, wraps, *indices)

    read = linear(names[0], read_kernel, read_shape, input=spreading)
    add = linear(names[1], add_kernel, write_shape, input=lambda g: g, values=reading)
    put = linear(names[2], put_kernel, write_shape, input=erasing, values=reading)
    return read, add, put


take_at, add_at, put_at = _family(("take", "take_add", "take_put"), _locate_axes, _take_shape)
_gather, _scatter_add, _scatter = _family(("gather", "scatter_add", "scatter"), _locate_elements, _gather_shape)


def _index(name: str, index: Tensor) -> Tensor:
    if not is_tensor(index) or index.dtype not in (_dtype.int64, _dtype.int32):
        raise DTypeError(f"{name} needs an int64 or int32 index Tensor, got {getattr(index, 'dtype', type(index))}")
    return index


def _slices(name: str, input: Tensor, dim: int, index: Tensor, wraps: bool = False) -> tuple[int, bool, Tensor]:
    if _index(name, index).ndim > 1:
        raise ShapeError(f"{name} needs a vector of indices, got shape {tuple(index.shape)}")
    return axis_of(name, dim, input.ndim), wraps, index.view(index.numel())


def _corner(input: Tensor, source: Tensor | float, shape: Shape) -> Tensor:
    """The part of `source`, or copies of a number, that an index of `shape` uses."""
    if not is_tensor(source):
        return input.new_full((), source).expand(shape)
    source = atleast_1d(source)
    return source[tuple(map(slice, shape))] if source.ndim == len(shape) else source


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For dim=1: result[i, j] = input[i, index[i, j]]."""
    if not (_index("gather", index).ndim and input.ndim):
        return gather(atleast_1d(input), dim, atleast_1d(index)).view(index.shape)
    return _gather(input, axis_of("gather", dim, input.ndim), False, index)


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | float | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy of `input` in which, for dim=1, [i, index[i, j]] is src[i, j] or `value`. `reduce="add"` adds instead."""
    source = value if src is None else src
    if source is None or reduce not in (None, "add"):
        raise ShapeError(f"scatter needs src or value, and a reduce of None or 'add', got reduce={reduce!r}")
    if not (_index("scatter", index).ndim and input.ndim):
        return scatter(atleast_1d(input), dim, atleast_1d(index), source, reduce=reduce).view(input.shape)
    values = _corner(input, source, index._array.shape)
    return (_scatter_add if reduce else _scatter)(input, values, axis_of("scatter", dim, input.ndim), False, index)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Like `scatter`, but the values are added, and repeated positions add up."""
    return scatter(input, dim, index, src, reduce="add")


def scatter_sum(input: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """Add each element into the slot that `index` gives it, among `size` slots along `dim`."""
    shape = resized(input._array.shape, axis_of("scatter_sum", dim, input.ndim), size)
    return scatter_add(input.new_zeros(shape), dim, index, input)


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other axes broadcast; with no `dim`, from the flattened tensor."""
    if dim is None:
        return take(input, indices.flatten())
    axis = axis_of("take_along_dim", dim, input.ndim)
    shape = broadcast("take_along_dim", *(resized(each._array.shape, axis, 1) for each in (input, indices)))
    indices = indices.where(indices >= 0, indices + input.size(axis))
    return gather(input.expand(resized(shape, axis, -1)), axis, indices.expand(resized(shape, axis, -1)))


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements of the flattened tensor at `index`, in the shape of `index`."""
    return take_at(input.flatten(), 0, True, _index("take", index))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices at `index` along `dim`."""
    return take_at(input, *_slices("index_select", input, dim, index))


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """A copy of `input` with slice j of `alpha * source` added to slice index[j]."""
    return add_at(input, source if alpha == 1 else source * alpha, *_slices("index_add", input, dim, index))


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy of `input` whose slice index[j] is slice j of `source`."""
    return put_at(input, source, *_slices("index_copy", input, dim, index))


def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    """A copy of `input` whose slices at `index` are `value`."""
    axis, wraps, index = _slices("index_fill", input, dim, index, wraps=True)
    chosen = input.new_zeros(input.size(axis), dtype=_dtype.bool)
    chosen = put_at(chosen, chosen.new_ones(index.shape), 0, wraps, index)
    return laid_like(input.masked_fill(chosen.view(len(chosen), *[1] * (input.ndim - axis - 1)), value), input)


def segment_sum(input: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """Add slice j along `dim` into slot index[j], among `size` slots."""
    shape = resized(input._array.shape, axis_of("segment_sum", dim, input.ndim), size)
    return index_add(input.new_zeros(shape), dim, index, input)
