"""Slices, their transposes, and the ways to cut a tensor into pieces. All the pieces are views."""

from __future__ import annotations

import builtins
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine import ViewOp, linear
from microdl._engine.strides import Spec, Strides
from microdl._engine.variable import strides_of
from microdl._errors import ShapeError
from microdl._kernels.backend import Array
from microdl._size import Ints, Shape, axis_of, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["chunk", "narrow", "select", "split", "tensor_split", "unbind"]

# For each leading axis: an index, which drops the axis, or (start, stop, step). Later axes are taken whole.
Bounds = tuple[int | tuple[int, int, int], ...]


def _subscript(bounds: Bounds) -> tuple[Any, ...]:
    return (*(bound if isinstance(bound, int) else builtins.slice(*bound) for bound in bounds), ...)


def _out_of_range(bound: Any, axis: int, shape: Shape) -> IndexError:
    return IndexError(f"index {bound} is out of range for axis {axis} of shape {shape}")


def _slice_shape(input: Shape, bounds: Bounds) -> Shape:
    sizes = []
    for axis, (size, bound) in enumerate(zip(input[: len(bounds)], bounds, strict=True)):
        if not (
            -size <= bound < size if isinstance(bound, int) else 0 <= bound[0] <= bound[1] <= size and bound[2] > 0
        ):
            raise _out_of_range(bound, axis, input)
        if not isinstance(bound, int):
            sizes.append(len(range(*bound)))
    return (*sizes, *input[len(bounds) :])


def _slice_strides(shape: Shape, input: Spec, bounds: Bounds) -> Strides:
    kept = (stride * bound[2] for stride, bound in zip(input.strides, bounds, strict=False) if type(bound) is tuple)
    return (*kept, *input.strides[len(bounds) :])


def _slice_shift(input: Tensor, bounds: Bounds) -> int:
    shape, strides, shift = input._array.shape, strides_of(input), 0
    for axis, bound in enumerate(bounds):
        if not isinstance(bound, int):
            shift += bound[0] * strides[axis]
        elif -shape[axis] <= bound < shape[axis]:  # checked on every call, as no outline holds it
            shift += bound % shape[axis] * strides[axis]
        else:
            raise _out_of_range(bound, axis, shape)
    return shift


def _outline(bounds: Bounds) -> tuple[Any, ...]:
    """All but where the slice starts, so that `x[i]` is one `Call` for every `i`."""
    return tuple([None if isinstance(bound, int) else (bound[1] - bound[0], bound[2]) for bound in bounds])


def _embed_shape(input: Shape, shape: Shape, bounds: Bounds) -> Shape:
    if _slice_shape(shape, bounds) != input:
        raise ShapeError(f"a slice of shape {_slice_shape(shape, bounds)} cannot be filled from shape {input}")
    return shape


def _embed_kernel(xp: Any, input: Array, shape: Shape, bounds: Bounds) -> Array:
    result = xp.zeros_like(input, shape=shape)  # in the input's memory order
    result[_subscript(bounds)] = input
    return result


def _scatter_kernel(xp: Any, input: Array, source: Array, bounds: Bounds, *, out: Array = None) -> Array:
    result = input if out is input else input.copy("K")
    result[_subscript(bounds)] = source
    return result


take_slice = ViewOp(
    "slice", lambda xp, input, bounds: input[_subscript(bounds)], _slice_shape,
    strides=_slice_strides, shift=_slice_shift, outline=_outline, defers=lambda input, result: True,
    input=lambda g, source, bounds: g if g._array.shape == source.shape else embed(g, source.shape, bounds),
)  # fmt: skip
embed = linear("embed", _embed_kernel, _embed_shape, input=lambda g, bounds: take_slice(g, bounds))
slice_scatter = linear(
    "slice_scatter", _scatter_kernel, lambda input, source, bounds: _embed_shape(source, input, bounds),
    input=lambda g, bounds: slice_scatter(g, g.new_zeros(_slice_shape(g._array.shape, bounds)), bounds),
    source=lambda g, bounds: take_slice(g, bounds),
)  # fmt: skip


def bound_of(item: builtins.slice, size: int) -> tuple[int, int, int]:
    """A Python slice as (start, stop, step) within an axis of `size`."""
    start, stop, step = item.indices(size)
    if step < 0:
        raise ShapeError(f"a slice needs a positive step, got {step}; use flip() to reverse an axis")
    return start, max(start, stop), step


def _along(name: str, input: Tensor, dim: int) -> tuple[Bounds, int]:
    """Bounds that take the axes before `dim` whole, and the size of `dim`."""
    if not input.ndim:
        raise ShapeError(f"{name} needs a tensor with at least one axis, got a 0-d one")
    shape, axis = input._array.shape, axis_of(name, dim, input.ndim)
    return tuple((0, size, 1) for size in shape[:axis]), shape[axis]


def slice(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    """`start:end:step` along one axis."""
    whole, size = _along("slice", input, dim)
    return take_slice(input, (*whole, bound_of(builtins.slice(start, end, step), size)))


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """One position along an axis, which is dropped."""
    return take_slice(input, (*_along("select", input, dim)[0], operator.index(index)))


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` positions along an axis, from `start`."""
    whole, size = _along("narrow", input, dim)
    first, length = operator.index(start + size if start < 0 else start), operator.index(length)
    if not 0 <= first <= first + length <= size:
        raise ShapeError(f"narrow needs a range within the {size} positions of dim {dim}, got {length} from {start}")
    return take_slice(input, (*whole, (first, first + length, 1)))


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Each position along an axis, which is dropped."""
    whole, size = _along("unbind", input, dim)
    return tuple(take_slice(input, (*whole, index)) for index in range(size))


def _pieces(input: Tensor, dim: int, cuts: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(slice(input, dim, start, stop) for start, stop in itertools.pairwise((None, *cuts, None)))


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Pieces of one length (the last may be shorter), or of the listed lengths."""
    size, lengths = _along("split", tensor, dim)[1], split_size_or_sections
    if isinstance(lengths, Sequence):
        if sum(lengths := integers("split", lengths)) != size or min(lengths, default=-1) < 0:
            raise ShapeError(f"split needs lengths that add up to {size}, got {lengths}")
        return _pieces(tensor, dim, list(itertools.accumulate(lengths[:-1])))
    if lengths < min(size, 1):
        raise ShapeError(f"split needs a positive length, got {lengths}")
    return _pieces(tensor, dim, range(lengths, size, max(lengths, 1)))


def split_method(input: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of one length along `dim` (the last may be shorter), or of the listed lengths."""
    return split(input, split_size, dim)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` pieces of one length; the last may be shorter."""
    if chunks < 1:
        raise ShapeError(f"chunk needs a positive number of chunks, got {chunks}")
    size = _along("chunk", input, dim)[1]
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


def tensor_split(input: Tensor, indices_or_sections: Tensor | Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Exactly that many pieces, as even as can be, or the pieces between the listed positions."""
    count: Any = indices_or_sections.tolist() if hasattr(indices_or_sections, "tolist") else indices_or_sections
    if not isinstance(count, int):
        return _pieces(input, dim, integers("tensor_split", list(count)))
    if count < 1:
        raise ShapeError(f"tensor_split needs a positive number of sections, got {count}")
    length, longer = divmod(_along("tensor_split", input, dim)[1], count)
    return _pieces(input, dim, [piece * length + min(piece, longer) for piece in range(1, count)])
