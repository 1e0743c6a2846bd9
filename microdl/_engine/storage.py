"""Sharing memory between tensors, and settling it.

A kernel may leave its result in another order than its strides say. Nobody can tell until a view cannot be taken of the
array, or a pointer leaves. Then the storage *settles*: it is copied into the stated order, once, and every tensor
over it gets a new array.
"""

from __future__ import annotations

import math
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

from microdl._engine.state import new_lock, state
from microdl._engine.strides import Strides, agree, extent, row_major, unless_row_major
from microdl._engine.variable import Storage, Supplied, blank, strides_of, wrap
from microdl._errors import ShapeError
from microdl._kernels.backend import META, Array, Backend, hollow
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

lock = new_lock()  # held from reading a tensor's array to registering the alias that was made of it


def opened(tensor: Tensor) -> Storage:
    """The tensor's storage, ready to be shared. Hold the lock."""
    storage, array = tensor._storage, tensor._array
    if storage.array is None:
        storage.array, storage.strides = array, strides_of(tensor)
        if tensor._strides is None:
            in_order = array.flags.c_contiguous
        else:
            in_order = agree(array.shape, array.strides, tuple([step * array.itemsize for step in tensor._strides]))
        if not in_order and tensor._backend is not META:
            storage.followers = {id(tensor): weakref.ref(tensor)}
    return storage


def alias(tensor: Tensor, kind: type[Tensor] | None = None) -> Any:
    """The same elements in the same memory, with no history."""
    twin = blank(kind or Supplied.tensor_class)
    with lock:
        share(twin, tensor)
    twin._counter = tensor._counter
    return twin


def without_node(tensor: Tensor) -> Tensor:
    """An alias that reverse mode cannot pass through, though forward mode can."""
    twin = alias(tensor)
    twin._tangents = tensor._tangents
    return twin


def share(tensor: Tensor, source: Tensor) -> None:
    """Make `tensor` show what `source` shows. Hold the lock."""
    storage = opened(source)
    tensor._array = source._array
    tensor._backend = source._backend
    tensor._storage = storage
    tensor._strides = source._strides
    tensor._offset = source._offset
    if storage.followers is not None:
        storage.followers[id(tensor)] = weakref.ref(tensor)


def as_it_lies(array: Array, backend: Backend) -> Tensor:
    """A tensor whose strides are the array's own."""
    tensor = wrap(array, backend)
    if not array.flags.c_contiguous:
        strides = tuple(step // array.itemsize for step in array.strides)
        tensor._strides, tensor._offset = strides, -extent(array.shape, strides).start
    return tensor


def foreign(array: Array, backend: Backend) -> Tensor:
    """A tensor over an array that other code may keep and write to."""
    if any(step % array.itemsize for step in array.strides):
        raise ShapeError(f"a tensor needs strides that are whole elements, got {array.strides} bytes; copy the array")
    tensor = as_it_lies(array, backend)
    tensor._storage.exposed = True
    return tensor


def relaid(result: Tensor, strides: Strides | None = None) -> Tensor:
    """Give a formula's new result these dense strides, and make it a view of nothing. No element moves."""
    if result._storage.array is not None:
        result._refresh()
        result._storage, result._base, result._offset = Storage(), None, 0
    result._strides = strides and unless_row_major(result._array.shape, strides)
    return result


def settle(tensor: Tensor) -> Storage:
    """Put the tensor's storage in the order that the strides say."""
    with lock:
        storage, backend = opened(tensor), tensor._backend
        if storage.followers is not None:
            outermost_first = sorted(range(len(storage.strides)), key=storage.strides.__getitem__, reverse=True)
            memory = _packed(backend, storage.array.transpose(outermost_first)).reshape(-1)
            moved: dict[int, Array] = {}  # tensors that had one array still do: that is how a tracer knows them
            for each in [follower() for follower in storage.followers.values()]:
                if each is not None and each._storage is storage:
                    array = strided(backend.xp, memory, each._array.shape, strides_of(each), each._offset)
                    each._array = moved.setdefault(id(each._array), array)
            storage.array, storage.strides, storage.followers = memory, (1,), None
    return storage


def _packed(backend: Backend, array: Array) -> Array:
    packed = backend.kernels["clone"](array, "rows") if "clone" in backend.kernels else NotImplemented
    return array.copy("C") if packed is NotImplemented else packed


def memory_of(tensor: Tensor) -> Array:
    """The whole of the tensor's storage, settled, as a vector."""
    storage = settle(tensor)
    array, length = storage.array, len(extent(storage.array.shape, storage.strides))
    if tensor._backend is META:
        return hollow((length,), array.dtype)
    lowest = array[(*(slice(None, None, -1 if step < 0 else 1) for step in storage.strides), ...)]
    return tensor._backend.xp.lib.stride_tricks.as_strided(lowest, (length,), (array.itemsize,))


def strided(xp: ModuleType, memory: Array, shape: Shape, strides: Strides, offset: int) -> Array:
    """A window onto a vector."""
    if strides == row_major(shape) and 0 <= offset <= len(memory) - (size := math.prod(shape)):
        return memory[offset : offset + size].reshape(shape)
    reach = extent(shape, strides, offset)
    if reach and (reach.start < 0 or reach.stop > len(memory)):
        raise ShapeError(
            f"shape {shape} with strides {strides} and offset {offset} "
            f"is out of bounds for a storage of {len(memory)} elements"
        )
    steps = tuple(step * memory.strides[0] for step in strides)
    return xp.lib.stride_tricks.as_strided(memory[offset:], shape, steps)


def expose(tensor: Tensor) -> Array:
    """The tensor's array, for code that may keep it and write to it unseen."""
    if state.observer is not None:
        state.observer.read(tensor)
    storage = settle(tensor)
    storage.exposed, storage.writes = True, storage.writes + 1
    warn_borrower(storage)
    return tensor._array


def warn_borrower(storage: Storage) -> None:
    """Call this before the values change."""
    borrower, storage.borrower = storage.borrower, None
    if borrower is not None and (saved := borrower()) is not None:
        saved.copy_values()
