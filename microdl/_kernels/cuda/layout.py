"""Channels-last arrays, and how threads share them out."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import THREADS, ceil_div

BUSY_BLOCKS = 1024  # enough to fill a large GPU. A constant, so that the order of sums is the same on every card
MAX_SPLITS = 256  # of one sum, whose parts a single thread then adds up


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


def partition_of(rows: int, channels: int, most_splits: int = 4 * BUSY_BLOCKS) -> Partition:
    """Share out a matrix so that a warp reads adjacent channels, and a thread has a few rows."""
    lanes = min(32, 1 << (channels - 1).bit_length())
    wanted = min(ceil_div(rows * lanes, 4 * THREADS), 4 * BUSY_BLOCKS * lanes // max(channels, 1), most_splits)
    return Partition(rows, channels, lanes, max(wanted, 1))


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


def cat(axis: int, lengths: tuple[int, ...], *arrays: Array) -> Array:
    """Concatenate, keeping the channels last if any part has them so."""
    if not any(map(runs_along_channels, arrays)):
        return NotImplemented
    places = (0, arrays[0].ndim - 1, *range(1, arrays[0].ndim - 1))
    return to_second(cupy.concatenate([to_last(array) for array in arrays], places[axis]))
