"""Shapes, and the checks on the sizes and axes that users pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, overload

from microdl import _dtype
from microdl._errors import ShapeError

Shape = tuple[int, ...]
Ints = int | Sequence[int]  # one for all axes, or one for each
Dims = Ints | None


class Size(tuple[int, ...]):
    """A tensor's shape: a tuple of ints."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements in a tensor of this shape."""
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item

    def __add__(self, other: tuple[Any, ...]) -> Size:
        return Size(super().__add__(other)) if isinstance(other, tuple) else NotImplemented  # an array adds itself

    def __repr__(self) -> str:
        return f"{_dtype.prefix}.Size({list(self)})"


def integers(name: str, values: Sequence[Any]) -> Shape:
    """Sizes or axes that were given one by one or as a single sequence."""
    if len(values) == 1 and (isinstance(values[0], (tuple, list, range)) or getattr(values[0], "ndim", 0) == 1):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} needs integers, got {tuple(values)!r}") from None


def per_axis(name: str, argument: str, value: int | Sequence[int], rank: int) -> Shape:
    """An option such as a stride, given once or for each of `rank` axes."""
    values = integers(f"{name} {argument}", (value,))
    if len(values) not in (1, rank):
        raise ShapeError(f"{name} needs one {argument}, or one for each of {rank} axes, got {value!r}")
    return values if len(values) == rank else values * rank


def axis_of(name: str, dim: int, rank: int) -> int:
    """`dim` as a non-negative axis. A 0-d tensor answers to 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= operator.index(dim) < rank:
        raise IndexError(f"{name} needs a dim in [{-rank}, {rank - 1}], got {dim}")
    return operator.index(dim) % rank


def axes_of(name: str, dims: Dims, rank: int) -> Shape:
    """`dims` as sorted non-negative axes; None or an empty sequence means all of them."""
    if dims is None:
        return tuple(range(rank))
    axes = [axis_of(name, dim, rank) for dim in integers(name, (dims,))]
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{name} needs distinct dims, got {dims}")
    return tuple(sorted(axes)) if axes and rank else tuple(range(rank))


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(name: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` stretch to."""
    rank = max(map(len, shapes), default=0)
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(each)) + each for each in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise ShapeError(f"{name} needs shapes that broadcast together, got {' and '.join(map(str, shapes))}")
    return tuple(sizes.pop() if sizes else 1 for sizes in columns)
