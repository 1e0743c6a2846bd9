"""Views: reshaping, reordering and stretching axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from microdl import _dtype
from microdl._engine import ViewOp, is_tensor, relaid, storage, writes
from microdl._engine.graph import runs_rules
from microdl._engine.strides import Spec, regrouped, stretched, unless_row_major
from microdl._engine.variable import strides_of
from microdl._errors import ShapeError
from microdl._kernels.backend import Array
from microdl._ops.copying import packed_copy
from microdl._ops.layout import reinterpreted
from microdl._size import Dims, Shape, axes_of, axis_of, broadcast, integers, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "broadcast_tensors", "broadcast_to", "flatten", "movedim", "permute", "ravel", "reshape", "squeeze", "t",
    "transpose", "unflatten", "unsqueeze",
]  # fmt: skip

Parameters = ParamSpec("Parameters")
Subclass = TypeVar("Subclass", bound="Tensor")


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


def _reshape_kernel(xp: Any, input: Array, shape: Shape) -> Array:
    if input.flags.c_contiguous or regrouped(input.shape, input.strides, shape) is not None:
        return input.reshape(shape)
    return NotImplemented


def _reshape_rule(g: Tensor, source: Spec) -> Tensor:
    if not (runs_rules() or (g._strides is None and g._array.flags.c_contiguous)):
        # Nobody can tell whether this is a view or a copy, so let the array decide: nothing is then copied in vain.
        counter, g = g._counter, storage.as_it_lies(g._array, g._backend)
        g._counter = counter
    return _reshape(g, source.shape)


def _expand_kernel(xp: Any, input: Array, shape: Shape) -> Array:
    return xp.lib.stride_tricks.as_strided(input, shape, stretched(input.shape, input.strides, shape))


class _Reshape(ViewOp):
    """A view of its input if the strides allow, and otherwise of a copy."""

    def convert(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args if _can_view(*args) else (packed_copy(args[0]), args[1])


def _can_view(input: Tensor, shape: Shape) -> bool:
    old = input._array.shape
    return input._strides is None or regrouped(old, input._strides, _reshape_shape(old, shape)) is not None


_reshape: ViewOp = _Reshape(
    "reshape", _reshape_kernel, _reshape_shape, input=_reshape_rule,
    strides=lambda shape, input, same_shape: regrouped(input.shape, input.strides, shape),
)  # fmt: skip
_permute: ViewOp = ViewOp(
    "permute", lambda xp, input, axes: input.transpose(axes), _permute_shape,
    strides=lambda shape, input, axes: tuple(input.strides[axis] for axis in axes),
    input=lambda g, axes: _permute(g, _inverse(axes)),
)  # fmt: skip
_expand = ViewOp(
    "expand", _expand_kernel, _expand_shape, input=lambda g: g,
    strides=lambda shape, input, same_shape: stretched(input.shape, input.strides, shape),
)  # fmt: skip


def reshaping_in_place(function: Callable[Parameters, Tensor]) -> Callable[Parameters, Tensor]:
    """The form of a view function that changes the tensor's own shape."""

    @functools.wraps(function, assigned=())
    def form(*args: Any, **kwargs: Any) -> Tensor:
        return writes.rearrange(args[0], function(*args, **kwargs))

    form.__doc__ = f"`{function.__name__}`, in place."
    return form


def _resolved(name: str, sizes: Shape, elements: int) -> Shape:
    """`sizes`, with a -1 replaced by whatever makes `elements`."""
    if -1 not in sizes:
        return sizes
    known = -math.prod(sizes)
    if sizes.count(-1) > 1 or known <= 0 or elements % known:
        raise ShapeError(f"{name} cannot make shape {sizes} from {elements} elements")
    return resized(sizes, sizes.index(-1), elements // known)


def view(input: Tensor, *shape: Any, size: Sequence[int] | None = None, dtype: _dtype.dtype | None = None) -> Tensor:
    """The same memory under another shape, one size of which may be -1; or, given a dtype, as that type."""
    if dtype is not None or (shape and isinstance(dtype := shape[0], _dtype.dtype)):
        return input.view(input.shape) if dtype is input.dtype else reinterpreted(input, _dtype.as_dtype(dtype))
    new_shape = _resolved("view", integers("view", shape if size is None else size), input._array.size)
    if not _can_view(input, new_shape):
        raise ShapeError(
            f"view size is not compatible with the tensor's shape {input._array.shape} and strides {input._strides}: "
            f"{new_shape} would need a copy. Use reshape"
        )
    return _reshape(input, new_shape)


def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """Like `view` where the strides allow, and otherwise a copy."""
    new_shape = _resolved("reshape", integers("reshape", sizes if shape is None else shape), input._array.size)
    result = _reshape(input, new_shape)
    return result if result._storage is input._storage else relaid(result)


def as_subclass(input: Tensor, cls: type[Subclass]) -> Subclass:
    """A view of the whole tensor that is an instance of `cls`."""
    whole = _reshape(input, input._array.shape)
    result = storage.alias(whole, cls)
    result._base, result._seen = whole._base, whole._seen
    result._take_history(whole)
    return result


def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    return view(input, other.shape)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return reshape(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`, inclusive."""
    shape = input._array.shape or (1,)
    start, end = axis_of("flatten", start_dim, len(shape)), axis_of("flatten", end_dim, len(shape))
    if start > end:
        raise ShapeError(f"flatten needs start_dim <= end_dim, got {start_dim} and {end_dim} for shape {shape}")
    if start == end and input.ndim:
        return input
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def flatten_last(input: Tensor, count: int) -> Tensor:
    """Merge the last `count` axes."""
    if count < 1:
        raise ShapeError(f"flatten_last needs at least 1 axis, got {count}")
    return flatten(input, -count)


def ravel(input: Tensor) -> Tensor:
    """All elements along one axis."""
    return flatten(input.contiguous())


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one axis into several, one size of which may be -1."""
    shape, axis = input._array.shape, axis_of("unflatten", dim, input.ndim)
    return _reshape(input, resized(shape, axis, *_resolved("unflatten", integers("unflatten", sizes), shape[axis])))


def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    """Drop the axes of size 1: all of them, or those among `dim`."""
    dim = integers("squeeze", dims) if dims else dim
    axes = () if dim in ((), []) else axes_of("squeeze", dim, input.ndim)
    kept = [axis for axis, size in enumerate(input._array.shape) if size != 1 or axis not in axes]
    return _with_unit_axes(input, *(tuple(each[axis] for axis in kept) for each in (input.shape, strides_of(input))))


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert an axis of size 1."""
    shape, axis = input._array.shape, axis_of("unsqueeze", dim, input.ndim + 1)
    strides = strides_of(input)
    step = shape[axis] * strides[axis] if axis < len(shape) else 1
    return _with_unit_axes(input, (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], step, *strides[axis:]))


def _with_unit_axes(input: Tensor, shape: Shape, strides: Shape) -> Tensor:
    """No step is taken along an axis of size 1, yet its stride can decide whether a later result is channels-last."""
    result = _reshape(input, shape)
    if input._strides is not None:
        result._strides = unless_row_major(shape, strides)
    return result


def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Reorder the axes."""
    order = integers("permute", order if dims is None else dims)
    return _permute(input, tuple(axis_of("permute", dim, input.ndim) for dim in order))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two axes."""
    first, second = axis_of("transpose", dim0, input.ndim), axis_of("transpose", dim1, input.ndim)
    return _permute(input, tuple({first: second, second: first}.get(axis, axis) for axis in range(input.ndim)))


def t(input: Tensor) -> Tensor:
    """Swap the first two axes, if there are two."""
    return transpose(input, 0, 1 if input.ndim > 1 else 0)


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
        return _reshape(input, wanted)  # nothing repeats
    return _expand(input, wanted)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return expand(input, other.shape)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand`, as a function."""
    return expand(input, size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, expanded to their common shape."""
    if not all(map(is_tensor, tensors)):
        raise TypeError(f"broadcast_tensors needs Tensors, got {[type(each).__name__ for each in tensors]}")
    shape = broadcast("broadcast_tensors", *(each._array.shape for each in tensors))
    return tuple(expand(each, shape) for each in tensors)
