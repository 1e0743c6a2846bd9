"""Orders of memory, and how threads share out an array."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import FLOAT32, THREADS, ceil_div, is_float

BUSY_BLOCKS = 1024  # enough to fill a large GPU. A constant, so that the order of sums is the same on every card
MAX_SPLITS = 256  # of one sum, whose parts a single thread then adds up
_MOST_SHARING_BLOCKS, _WARP = 4 * BUSY_BLOCKS, 32  # as in common.cuh
_MOST_AXES, _MOST_OPERANDS = 6, 3  # as in strided.cuh


class Partition(NamedTuple):
    """The struct of common.cuh."""

    rows: int
    channels: int
    lanes: int
    splits: int

    @property
    def blocks(self) -> int:
        """The size of the grid for each task."""
        return ceil_div(self.channels, self.lanes) * self.splits


def lanes_for(count: int, most: int) -> int:
    """The least power of two that covers `count`, or `most`."""
    return min(most, 1 << (count - 1).bit_length())


@functools.lru_cache(1024)
def partition_of(rows: int, channels: int, most_splits: int = _MOST_SHARING_BLOCKS, tasks: int = 1) -> Partition:
    """Share out a matrix so that a warp reads adjacent channels, and a thread has a few rows."""
    lanes = lanes_for(channels, _WARP)
    room = _MOST_SHARING_BLOCKS // max(ceil_div(channels, lanes) * tasks, 1)
    return Partition(rows, channels, lanes, max(min(ceil_div(rows * lanes, 4 * THREADS), room, most_splits), 1))


def partition_for_sums(rows: int, channels: int, tasks: int = 1) -> Partition:
    """The same, with no more parts than the last block can add up in a moment."""
    return partition_of(rows, channels, min(MAX_SPLITS * _WARP // lanes_for(channels, _WARP), BUSY_BLOCKS), tasks)


@functools.cache
def meeting() -> Array:
    """The memory of common.cuh's Meeting."""
    return cupy.zeros(_MOST_SHARING_BLOCKS * (2 * _WARP + 1), "float64")


def memory_order(array: Array) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def turned_back(array: Array, order: Sequence[int]) -> Array:
    """Undo `transpose(order)`."""
    return array.transpose(sorted(range(array.ndim), key=order.__getitem__))


def strided_over(shape: tuple[int, ...], *arrays: Array | None, order: Sequence[int] | None = None) -> Any:
    """The struct Strided that walks arrays broadcast to `shape`, the last axis of `order` fastest; or None."""
    operands = tuple([None if each is None else (each.shape, each.strides, each.itemsize) for each in arrays])
    return _strided(shape, operands, tuple(range(len(shape)) if order is None else order))


@functools.lru_cache(1024)
def _strided(shape: tuple[int, ...], operands: tuple[Any, ...], order: tuple[int, ...]) -> Any:
    steps = [[0] * _MOST_OPERANDS for _ in shape]
    for place, operand in enumerate(operands):
        for axis in range(-len(operand[0]), 0) if operand else ():
            steps[axis][place] = operand[1][axis] // operand[2] if operand[0][axis] > 1 else 0
    axes: list[list[int]] = []  # [size, *steps], from the innermost, and merged where they run on from one another
    for axis in reversed(order):
        if axes and steps[axis] == [step * axes[-1][0] for step in axes[-1][1:]]:
            axes[-1][0] *= shape[axis]
        elif shape[axis] > 1:
            axes.append([shape[axis], *steps[axis]])
    unused = [0] * (1 + _MOST_OPERANDS) * (_MOST_AXES - len(axes))
    return (len(axes), *(number for axis in axes for number in axis), *unused) if len(axes) <= _MOST_AXES else None


def pixels_in(shape: tuple[int, ...]) -> int:
    """The rows of (N, C, *space) when it is seen as (pixels, channels)."""
    return math.prod(shape[2:], start=shape[0])


def to_last(array: Array) -> Array:
    """A view of (N, C, *space) as (N, *space, C)."""
    return array.transpose(0, *range(2, array.ndim), 1)


def to_second(array: Array) -> Array:
    """A view of (N, *space, C) as (N, C, *space)."""
    return array.transpose(0, array.ndim - 1, *range(1, array.ndim - 1))


def packed(array: Array) -> Array:
    """(N, C, *space) as a dense (N, *space, C), copied only if need be."""
    return cupy.ascontiguousarray(to_last(array))


def dense(vector: Array | None) -> Array | None:
    """An optional vector without gaps."""
    return None if vector is None else cupy.ascontiguousarray(vector)


def empty_packed(shape: tuple[int, ...], dtype: Any) -> Array:
    """A dense (N, *space, C) for the logical shape (N, C, *space)."""
    return cupy.empty((shape[0], *shape[2:], shape[1]), dtype)


def runs_along_channels(array: Array) -> bool:
    """Whether neighbours in memory differ in their channel, as in a convolution's result or a slice of one."""
    return array.ndim > 2 and array.shape[1] > 1 and array.strides[1] == array.itemsize and not array.flags.c_contiguous


def elementwise(kernel: Callable[..., Array], xp: Any, *args: Any, **out: Array) -> Array:
    """Run an elementwise formula in its operands' memory order.

    CuPy always works in, and returns, C order. Left alone it would transpose every activation, and the next
    convolution would transpose it back.
    """
    arrays = [each for each in (*args, *out.values()) if isinstance(each, cupy.ndarray)]
    rank = max(array.ndim for array in arrays)
    if not any(array.ndim == rank and runs_along_channels(array) for array in arrays):
        return kernel(xp, *args, **out)
    turned = {id(array): to_last(array[(None,) * (rank - array.ndim) + (...,)]) for array in arrays}
    result = kernel(xp, *(turned.get(id(arg), arg) for arg in args), **{name: turned[id(out[name])] for name in out})
    return out["out"] if out else to_second(result)


def cast(input: Array, dtype: Any) -> Array:
    """Convert in the order of memory. CuPy would keep that order, but walk across it."""
    if input.itemsize == 2 and is_float(input.dtype) and dtype.numpy != FLOAT32:
        return NotImplemented  # the engine goes through float32
    order = memory_order(input)
    return turned_back(input.transpose(order).astype(dtype.numpy), order)


def clone(input: Array, order: str) -> Array:
    """Copy in the order of memory."""
    if order != "kept" or 0 in input.strides:
        return NotImplemented
    axes = memory_order(input)
    return turned_back(input.transpose(axes).copy("C"), axes)


def cat(axis: int, lengths: tuple[int, ...], *arrays: Array) -> Array:
    """Concatenate, keeping the channels last if any part has them so."""
    if not any(map(runs_along_channels, arrays)):
        return NotImplemented
    places = (0, arrays[0].ndim - 1, *range(1, arrays[0].ndim - 1))
    return to_second(cupy.concatenate([to_last(array) for array in arrays], places[axis]))
