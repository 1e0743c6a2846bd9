"""Keeping the channels-last order of convolution results out of sight.

Whether `reshape` or `contiguous` copies decides whether a later write reaches the original. So that such code means
what it does in PyTorch, these questions are put to a stand-in with the strides that PyTorch's tensor would have.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from microdl._engine import array_of
from microdl._engine.writes import lineage
from microdl._kernels.backend import META, Array
from microdl._ops.copying import contiguous_format, memory_format, order_of
from microdl._size import Shape, axis_of

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def is_channels_last(array: Array) -> bool:
    """Whether (N, C, *space) lies densely in memory as (N, *space, C)."""
    return array.ndim > 2 and array.transpose(0, *range(2, array.ndim), 1).flags.c_contiguous


def _looks_contiguous(tensor: Tensor) -> bool:
    array = tensor._array
    return tensor._view is None and (array.flags.c_contiguous or is_channels_last(array) or tensor._backend is META)


def _stand_in(tensor: Tensor) -> np.ndarray:
    """One untouched byte for each element, laid out as in PyTorch."""
    chain = lineage(tensor)
    root = chain[-1][1].parent if chain else tensor
    shape = array_of(root).shape
    if _looks_contiguous(root):
        array = np.empty(shape, np.uint8)
    else:
        steps = [abs(stride) // root._array.itemsize for stride in root._array.strides]
        span = 1 + sum(size * step for size, step in zip(shape, steps, strict=True))
        array = np.ndarray(shape, np.uint8, np.empty(span, np.uint8), strides=steps)
    for _, view in reversed(chain):
        array = view.op.kernel(np, array, *view.options)  # type: ignore[misc]
    return array


def can_alias(tensor: Tensor, shape: Shape) -> bool:
    """Whether PyTorch could reshape this tensor without a copy."""
    try:
        return _looks_contiguous(tensor) or _stand_in(tensor).reshape(shape, copy=False) is not None
    except ValueError:
        return False


def is_contiguous(input: Tensor, memory_format: memory_format = contiguous_format) -> bool:
    """Whether the elements have that order. A convolution's result counts as contiguous, as it is in PyTorch."""
    if memory_format is contiguous_format:
        return _looks_contiguous(input) or _stand_in(input).flags.c_contiguous
    return order_of("is_contiguous", input, memory_format) == "pixels" and is_channels_last(array_of(input))


def stride(input: Tensor, dim: int | None = None) -> Shape | int:
    """The step, in elements, along each axis or along one, as PyTorch would have it."""
    strides = _stand_in(input).strides
    return strides if dim is None else strides[axis_of("stride", dim, input.ndim)]
