"""Arithmetic on strides, counted in elements: which ones PyTorch gives a result, and what they allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from microdl._device import device
from microdl._dtype import dtype
from microdl._size import Shape

Strides = tuple[int, ...]


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    dtype: dtype
    device: device
    strides: Strides


def dense(shape: Shape, innermost_first: Iterable[int]) -> Strides:
    """The strides that leave no gaps, with the axes in that order."""
    strides, step = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Strides:
    """The strides of a contiguous tensor."""
    return dense(shape, reversed(range(len(shape))))


def pixel_major(shape: Shape) -> Strides:
    """The strides of (N, C, *space) when the channels are last."""
    return dense(shape, (1, *range(len(shape) - 1, 1, -1), 0))


def unless_row_major(shape: Shape, strides: Strides | None) -> Strides | None:
    """Strides as a tensor holds them: None for the usual ones, which nearly all are."""
    return None if strides == row_major(shape) else strides


def agree(shape: Shape, first: Strides, second: Strides) -> bool:
    """Whether both put every element in the same place. No step is ever taken along an axis of size 1."""
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def extent(shape: Shape, strides: Strides, offset: int = 0) -> range:
    """From the lowest position of any element to the highest."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return range(offset, offset) if 0 in shape else range(offset + low, offset + high + 1)


@functools.lru_cache(maxsize=1024)
def overlaps(shape: Shape, strides: Strides) -> bool:
    """Whether the axes interleave, so that two elements may be in the same place."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def is_dense(shape: Shape, strides: Strides) -> bool:
    """Whether the elements fill their memory, each once, in some order of the axes."""
    return agree(shape, strides, dense(shape, sorted(range(len(shape)), key=strides.__getitem__)))


@functools.lru_cache(maxsize=1024)
def regrouped(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """The strides that show the same elements under `new_shape`, if there are any."""
    if new_shape == shape or not shape or 0 in shape:
        return strides if new_shape == shape else row_major(new_shape)
    runs = [[1, strides[-1]]]  # [elements, step] of each stretch of evenly spaced elements, innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != math.prod(runs[-1]):
            runs.append([1, stride])
        runs[-1][0] *= size
    found: list[int] = []
    sizes = list(new_shape)
    for elements, step in runs:
        covered = 1
        while sizes and (covered < elements or sizes[-1] == 1):
            found.append(covered * step)
            covered *= sizes.pop()
        if covered != elements:
            return None
    return tuple(reversed(found))


# Rules for the strides of a result. Each gets its shape and the op's arguments, with a Spec for each tensor.


def following(shape: Shape, *args: Any) -> Strides:
    """For an elementwise op: order the axes as its operands do. The first that can tell two axes apart decides."""
    specs = [arg for arg in args if isinstance(arg, Spec)]
    if all(spec.strides == row_major(spec.shape) for spec in specs):
        return row_major(shape)
    if len(specs) == len(args) and all(spec.shape == shape for spec in specs):
        for usual in (row_major(shape), *([pixel_major(shape)] if len(shape) == 4 else []), specs[0].strides):
            if is_dense(shape, usual) and all(agree(shape, spec.strides, usual) for spec in specs):
                return usual
    return ordered(shape, [stretched(spec.shape, spec.strides, shape) for spec in specs])


def preserving(shape: Shape, input: Spec, *options: Any) -> Strides:
    """For a copy: the input's own strides, or else their order without the gaps."""
    return input.strides if is_dense(shape, input.strides) else ordered(shape, [input.strides])


def same_format(shape: Shape, *args: Any) -> Strides:
    """For an op on images or volumes: channels last if some operand has them so, and otherwise contiguous."""
    last = len(shape) in (4, 5) and any(isinstance(arg, Spec) and has_channels_last(arg) for arg in args)
    return pixel_major(shape) if last else row_major(shape)


def column_major(shape: Shape, *args: Any) -> Strides:
    """For a factorisation: each matrix as LAPACK leaves it."""
    return dense(shape, (len(shape) - 2, len(shape) - 1, *reversed(range(len(shape) - 2))))


def has_channels_last(spec: Spec, ranks: tuple[int, ...] = (4, 5)) -> bool:
    """Whether (N, C, *space) has its channels innermost and the other axes in order, gaps apart."""
    shape, strides = spec.shape, spec.strides
    if len(shape) not in ranks or 0 in shape or not strides[1]:
        return False
    reach = strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < reach:
            return False
        reach = strides[axis] * shape[axis]
    return strides[0] >= reach != strides[1]  # (N, 1, 1, 1) could be either, and counts as contiguous


def stretched(shape: Shape, strides: Strides, new_shape: Shape) -> Strides:
    """The strides that broadcast a tensor to `new_shape`."""
    added = len(new_shape) - len(shape)
    own = zip(shape, strides, new_shape[added:], strict=True)
    return (0,) * added + tuple(stride if old == new else 0 for old, stride, new in own)


def ordered(shape: Shape, operands: list[Strides]) -> Strides:
    """Dense strides that order the axes as these do, in which 0 says nothing."""

    def lies_outside(axis: int, other: int) -> bool | None:
        for strides in operands:
            step, other_step = abs(strides[axis]), abs(strides[other])
            if step and other_step and (step != other_step or shape[axis] > shape[other]):
                return step >= other_step
        return None

    # Some pairs of axes cannot be compared, so the outcome depends on the way of sorting: by insertion.
    axes = list(reversed(range(len(shape))))
    for moving in range(1, len(axes)):
        for earlier in reversed(range(moving)):
            if verdict := lies_outside(axes[earlier], axes[moving]):
                axes[earlier], axes[moving], moving = axes[moving], axes[earlier], earlier
            elif verdict is not None:
                break
    return dense(shape, axes)
