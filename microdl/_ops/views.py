"""Views: reshaping, reordering and stretching axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine import ViewOp, array_of, is_tensor, writes
from microdl._errors import ShapeError
from microdl._ops import layout
from microdl._ops.conventions import public, same_shape
from microdl._ops.copying import clone, contiguous_format, memory_format, overwrite, packed_copy
from microdl._size import Dims, Shape, axes_of, axis_of, broadcast, integers, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "broadcast_tensors", "broadcast_to", "flatten", "movedim", "permute", "ravel", "reshape", "squeeze", "t",
    "transpose", "unflatten", "unsqueeze",
]  # fmt: skip


def _reshape_shape(input: Shape, shape: Shape) -> Shape:
    if math.prod(shape) != math.prod(input) or min(shape, default=0) < 0:
        raise ShapeError(f"reshape needs a shape with the {math.prod(input)} elements of {input}, got {shape}")
    return shape


def _permute_shape(input: Shape, axes: Shape) -> Shape:
    if sorted(axes) != list(range(len(input))):
        raise ShapeError(f"permute needs each axis of {input} once, got {axes}")
    return tuple(input[axis] for axis in axes)


def _expand_shape(input: Shape, shape: Shape) -> Shape:
    if min(shape, default=0) < 0 or broadcast("expand", input, shape) != shape:
        raise ShapeError(f"expand can only stretch axes of size 1 and add leading ones, got {input} to {shape}")
    return shape


def _inverse(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


_reshape = ViewOp(
    "reshape", lambda xp, input, shape: input.reshape(shape), _reshape_shape,
    put_back=lambda parent, view, shape: (overwrite, (parent, _reshape(view, parent._array.shape))),
    input=lambda g, source: _reshape(g, source.shape),
)  # fmt: skip
_permute = ViewOp(
    "permute", lambda xp, input, axes: input.transpose(axes), _permute_shape,
    put_back=lambda parent, view, axes: (overwrite, (parent, _permute(view, _inverse(axes)))),
    input=lambda g, axes: _permute(g, _inverse(axes)),
)  # fmt: skip
_expand = ViewOp(
    "expand", lambda xp, input, shape: xp.broadcast_to(input, shape), _expand_shape, put_back=None, input=lambda g: g
)
_pack = ViewOp(
    "pack", lambda xp, input: input.copy("C"), same_shape,
    put_back=lambda parent, view: (overwrite, (parent, view)), input=lambda g: g,
)  # fmt: skip


def reshaping_in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of a view function that changes the tensor's own shape."""

    def in_place(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return writes.rearrange(input, lambda former: function(former, *args, **kwargs))

    in_place.__doc__ = f"`{function.__name__}`, in place."
    return in_place


def _resolved(name: str, sizes: Shape, elements: int) -> Shape:
    """`sizes`, with a -1 replaced by whatever makes `elements`."""
    if -1 not in sizes:
        return sizes
    known = -math.prod(sizes)
    if sizes.count(-1) > 1 or known <= 0 or elements % known:
        raise ShapeError(f"{name} cannot make shape {sizes} from {elements} elements")
    return resized(sizes, sizes.index(-1), elements // known)


def view(input: Tensor, *shape: Any, size: Sequence[int] | None = None) -> Tensor:
    """The same elements under another shape, one size of which may be -1. Writes reach the original."""
    return _reshape(input, _resolved("view", integers("view", shape if size is None else size), input._array.size))


@public
def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """Like `view` where the layout allows, and otherwise a copy."""
    new_shape = _resolved("reshape", integers("reshape", sizes if shape is None else shape), input._array.size)
    return _reshape(input if layout.can_alias(input, new_shape) else packed_copy(input), new_shape)


def contiguous(input: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    """This tensor with its elements in that order in memory, copied if they are not."""
    if not layout.is_contiguous(input, memory_format):
        return clone(input, memory_format=memory_format)
    # In PyTorch a convolution's result is contiguous already, so the packed form has to stay tied to it.
    return _pack(input) if memory_format is contiguous_format and not array_of(input).flags.c_contiguous else input


def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    return view(input, other.shape)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return reshape(input, other.shape)


@public
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`, inclusive."""
    shape = input._array.shape or (1,)
    start, end = axis_of("flatten", start_dim, len(shape)), axis_of("flatten", end_dim, len(shape))
    if start > end:
        raise ShapeError(f"flatten needs start_dim <= end_dim, got {start_dim} and {end_dim} for shape {shape}")
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def flatten_last(input: Tensor, count: int) -> Tensor:
    """Merge the last `count` axes."""
    if count < 1:
        raise ShapeError(f"flatten_last needs at least 1 axis, got {count}")
    return flatten(input, -count)


@public
def ravel(input: Tensor) -> Tensor:
    """All elements along one axis."""
    return flatten(input)


@public
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one axis into several, one size of which may be -1."""
    shape, axis = input._array.shape, axis_of("unflatten", dim, input.ndim)
    return _reshape(input, resized(shape, axis, *_resolved("unflatten", integers("unflatten", sizes), shape[axis])))


@public
def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    """Drop the axes of size 1: all of them, or those among `dim`."""
    axes = axes_of("squeeze", integers("squeeze", dims) if dims else dim, input.ndim)
    return _reshape(input, tuple(size for axis, size in enumerate(input.shape) if size != 1 or axis not in axes))


@public
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert an axis of size 1."""
    shape, axis = input._array.shape, axis_of("unsqueeze", dim, input.ndim + 1)
    return _reshape(input, (*shape[:axis], 1, *shape[axis:]))


@public
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Reorder the axes."""
    order = integers("permute", order if dims is None else dims)
    return _permute(input, tuple(axis_of("permute", dim, input.ndim) for dim in order))


@public
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two axes."""
    first, second = axis_of("transpose", dim0, input.ndim), axis_of("transpose", dim1, input.ndim)
    return _permute(input, tuple({first: second, second: first}.get(axis, axis) for axis in range(input.ndim)))


@public
def t(input: Tensor) -> Tensor:
    """Swap the first two axes, if there are two."""
    return transpose(input, 0, 1 if input.ndim > 1 else 0)


@public
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move axes to new positions, keeping the order of the others."""
    old, new = (
        [axis_of("movedim", dim, input.ndim) for dim in integers("movedim", (dims,))] for dims in (source, destination)
    )
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ShapeError(f"movedim needs a distinct destination for each distinct source, got {source}, {destination}")
    order = [axis for axis in range(input.ndim) if axis not in old]
    for position, axis in sorted(zip(new, old, strict=True)):
        order.insert(position, axis)
    return _permute(input, tuple(order[: input.ndim]))


def expand(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """Stretch axes of size 1 without copying; -1 keeps a size."""
    wanted, shape = integers("expand", sizes if size is None else size), input._array.shape
    if -1 in wanted:
        padded = (-1,) * (len(wanted) - len(shape)) + shape
        wanted = tuple(old if new == -1 else new for old, new in zip(padded, wanted, strict=False))
    if len(wanted) >= len(shape) and wanted == (1,) * (len(wanted) - len(shape)) + shape:
        return _reshape(input, wanted)  # nothing repeats, so it can stay writable
    return _expand(input, wanted)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return expand(input, other.shape)


@public
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand`, as a function."""
    return expand(input, size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, expanded to their common shape."""
    if not all(map(is_tensor, tensors)):
        raise TypeError(f"broadcast_tensors needs Tensors, got {[type(each).__name__ for each in tensors]}")
    shape = broadcast("broadcast_tensors", *(each._array.shape for each in tensors))
    return tuple(expand(each, shape) for each in tensors)
