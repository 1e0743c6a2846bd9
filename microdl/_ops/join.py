"""Building a tensor from others: joining, repeating, padding and reversing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from microdl._dtype import promote_types
from microdl._engine import is_tensor, linear, relaid, spec_of
from microdl._engine.strides import (
    Spec,
    Strides,
    has_channels_last,
    pixel_major,
    preserving,
    regrouped,
    row_major,
    same_format,
)
from microdl._errors import ShapeError
from microdl._ops.conventions import same_shape
from microdl._ops.copying import packed_copy
from microdl._ops.slicing import embed, slice_scatter, take_slice
from microdl._size import Dims, Shape, axes_of, axis_of, integers, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["cat", "flip", "fliplr", "flipud", "hstack", "meshgrid", "roll", "rot90", "stack", "tile", "vstack"]


def _cat_shape(axis: int, lengths: Shape, *tensors: Shape) -> Shape:
    if any(shape != resized(tensors[0], axis, length) for shape, length in zip(tensors, lengths, strict=True)):
        raise ShapeError(f"cat needs shapes that differ only in dim {axis}, got {', '.join(map(str, tensors))}")
    return resized(tensors[0], axis, sum(lengths))


def _cat_strides(shape: Shape, axis: int, lengths: Shape, *tensors: Spec) -> Strides:
    return same_format(shape, *tensors) if all(map(has_channels_last, tensors)) else row_major(shape)


_cat = linear(
    "cat", lambda xp, axis, lengths, *tensors: xp.concatenate(tensors, axis), _cat_shape, strides=_cat_strides,
    tensors=lambda g, axis, lengths, position: g.narrow(axis, sum(lengths[:position]), lengths[position]),
)  # fmt: skip
_flip = linear(
    "flip", lambda xp, input, axes: xp.flip(input, axes).copy("K"), same_shape, strides=preserving,
    input=lambda g, axes: _flip(g, axes),
)  # fmt: skip


def _checked(name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(tensors, (tuple, list)) or not all(map(is_tensor, tensors)):
        found = [type(each).__name__ for each in tensors] if isinstance(tensors, (tuple, list)) else type(tensors)
        raise TypeError(f"{name} needs a list or tuple of Tensors, got {found}")
    if not tensors:
        raise ShapeError(f"{name} needs at least one tensor, got none")
    return tensors


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing axis."""
    types = {each._array.dtype: each for each in _checked("cat", tensors)}
    # An empty vector, such as `tensor([])`, joins with anything.
    parts = [each for each in tensors if each._array.shape != (0,)] or tensors
    if len(types) > 1:
        dtype = functools.reduce(promote_types, [each.dtype for each in types.values()])
        parts = [each.to(dtype) for each in parts]
    shapes = [each._array.shape for each in parts]
    if len(set(map(len, shapes))) > 1 or not shapes[0]:
        raise ShapeError(f"cat needs tensors of one rank, at least 1, got {shapes}")
    axis = axis_of("cat", dim, len(shapes[0]))
    return _cat(axis, tuple([shape[axis] for shape in shapes]), *parts)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    if len(shapes := dict.fromkeys(each._array.shape for each in _checked("stack", tensors))) > 1:
        raise ShapeError(f"stack needs tensors of one shape, got {' and '.join(map(str, shapes))}")
    result, first = cat([each.unsqueeze(dim) for each in tensors], dim), tensors[0]
    axis = axis_of("stack", dim, result.ndim)
    if first._strides is None or axis == first.ndim or not all(has_channels_last(spec_of(each)) for each in tensors):
        return result
    joined = resized(first._array.shape, axis, len(tensors) * first.size(axis))  # PyTorch splits an axis of their `cat`
    return relaid(result, regrouped(joined, pixel_major(joined), result._array.shape))


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join side by side: along the second axis, or the only one."""
    parts = [each if each.ndim else each.view(1) for each in _checked("hstack", tensors)]
    return cat(parts, min(parts[0].ndim - 1, 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first axis, taking vectors as rows."""
    return cat([each if each.ndim > 1 else each.view(1, each.numel()) for each in _checked("vstack", tensors)])


def repeat(input: Tensor, *repeats: Any) -> Tensor:
    """Copies of the whole tensor, so many along each axis."""
    counts = integers("repeat", repeats)
    if len(counts) < input.ndim or min(counts, default=0) < 0:
        raise ShapeError(f"repeat needs a count of at least 0 for each axis of {tuple(input.shape)}, got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + tuple(input.shape), strict=True))
    stretched = input.view([each for _, size in pairs for each in (1, size)]).expand(*itertools.chain(*pairs))
    return relaid(packed_copy(stretched).view([count * size for count, size in pairs]))


def tile(input: Tensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Like `repeat`, but leading axes with no count are not repeated."""
    counts = integers("tile", counts if dims is None else dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Coordinate grids from vectors. `indexing="xy"` swaps the first two axes."""
    vectors = _checked("meshgrid", tensors[0] if len(tensors) == 1 and not is_tensor(tensors[0]) else tensors)
    if indexing not in (None, "ij", "xy") or any(each.ndim > 1 for each in vectors):
        raise ShapeError(f"meshgrid needs vectors and an indexing of 'ij' or 'xy', got indexing={indexing!r}")
    shape = tuple(each.numel() for each in vectors)
    grids = (each.view(shape[axis], *[1] * (len(shape) - axis - 1)).expand(shape) for axis, each in enumerate(vectors))
    return tuple(grid.t() if indexing == "xy" else grid for grid in grids)


def flip(input: Tensor, *axes: Any, dims: Dims = None) -> Tensor:
    """Reverse the order along some axes."""
    chosen = integers("flip", axes if dims is None else (dims,))
    return _flip(input, axes_of("flip", chosen, input.ndim) if chosen else ())


def fliplr(input: Tensor) -> Tensor:
    """Reverse the second axis."""
    return flip(input, 1)


def flipud(input: Tensor) -> Tensor:
    """Reverse the first axis."""
    return flip(input, 0)


def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """Shift along some axes, wrapping round; with no `dims`, along the flattened tensor."""
    if dims is None or dims == ():
        return relaid(roll(input.flatten(), shifts, 0).view(input.shape))
    for shift, dim in zip(integers("roll", (shifts,)), integers("roll", (dims,)), strict=True):
        cut = -shift % max(input.size(dim), 1)
        input = cat([input.slice(dim, cut), input.slice(dim, 0, cut)], dim)
    return input


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turn by `k` right angles, from the first of `dims` toward the second."""
    if len(axes_of("rot90", dims, input.ndim)) != 2 or len(dims) != 2:
        raise ShapeError(f"rot90 needs two dims of the shape {tuple(input.shape)}, got {dims}")
    first, second = dims
    turned = flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return turned.transpose(first, second) if k % 2 else turned


def constant_pad(input: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    """Pad with `value`. `pad` is (before, after) for the last axis, then the one before...; negative amounts crop."""
    amounts, shape = integers("pad", pad), input._array.shape
    if len(amounts) % 2 or len(amounts) > 2 * len(shape):
        raise ShapeError(f"pad needs a pair of amounts for at most each axis of {shape}, got {amounts}")
    amounts += (0,) * (2 * len(shape) - len(amounts))
    sides = list(zip(shape, amounts[-2::-2], amounts[::-2], strict=True))
    if any(size + min(before, 0) + min(after, 0) < 0 for size, before, after in sides):
        raise ShapeError(f"pad cannot crop more than there is, got {tuple(pad)} for shape {shape}")
    padded = tuple(map(sum, sides))
    strides = same_format(padded, spec_of(input))
    if min(amounts, default=0) < 0:
        input = take_slice(input, tuple((max(-before, 0), size + min(after, 0), 1) for size, before, after in sides))
    if max(amounts, default=0) <= 0:
        return input.clone()
    inside = tuple((max(before, 0), before + size + min(after, 0), 1) for size, before, after in sides)
    result = slice_scatter(input.new_full(padded, value), input, inside) if value else embed(input, padded, inside)
    return relaid(result, strides)
