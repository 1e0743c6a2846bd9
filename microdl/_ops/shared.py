"""Tensors in memory that processes share. A forked child has them already; `multiprocessing` sends them by handle."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._ops.creation import from_numpy

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_ALIGNMENT = 64
_blocks: weakref.WeakSet[_Block] = weakref.WeakSet()


class _Block(mmap.mmap):
    """A file with no name, mapped into memory. It lasts for as long as an array lies in it."""

    descriptor: int
    address: int


def _mapped(descriptor: Any, kinds: set[type]) -> _Block:
    """The block of an open file, or of one that `multiprocessing` has brought."""
    from multiprocessing.reduction import DupFd, ForkingPickler

    descriptor = descriptor if isinstance(descriptor, int) else descriptor.detach()
    block = _Block(descriptor, 0)
    block.descriptor, block.address = descriptor, np.frombuffer(block, np.uint8).ctypes.data
    weakref.finalize(block, os.close, descriptor)
    _blocks.add(block)
    ForkingPickler.register(_Block, lambda block: (_mapped, (DupFd(block.descriptor), kinds)))
    for kind in kinds:
        ForkingPickler.register(kind, _reduce)
    return block


def _block_of(tensor: Tensor) -> _Block | None:
    address = tensor.data_ptr() if tensor.is_cpu and _blocks else -1
    return next((block for block in _blocks if 0 <= address - block.address < len(block)), None)


def _view(block: _Block, offset: int, dtype: Any, shape: Any, strides: Any = None) -> Tensor:
    strides = strides and [step * dtype.itemsize for step in strides]
    return from_numpy(np.ndarray(shape, dtype.numpy, np.frombuffer(block, np.uint8), offset, strides))


def _reduce(tensor: Tensor) -> Any:
    usual = tensor.__reduce_ex__(4)
    if (block := _block_of(tensor)) is None:
        return usual
    place = block, tensor.data_ptr() - block.address, tensor.dtype, tuple(tensor.shape), tensor.stride()
    return (_rebuild, (type(tensor), tensor.requires_grad, *place), *usual[2:])


def _rebuild(kind: type[Tensor], requires_grad: bool, *place: Any) -> Tensor:
    return kind(_view(*place)).detach_().requires_grad_(requires_grad)


def share(tensors: Sequence[Tensor]) -> None:
    """Move tensors into one new block, since each block costs open files."""
    import tempfile

    if elsewhere := [each.device for each in tensors if not each.is_cpu]:
        raise NotImplementedError(f"only tensors on the CPU can be shared between processes, got one on {elsewhere[0]}")
    if not (tensors := [each for each in tensors if not is_shared(each)]):
        return
    offsets = np.cumsum([0, *(each.nbytes // _ALIGNMENT + 1 for each in tensors)]) * _ALIGNMENT
    # A memfd, because the /dev/shm of a container is small.
    with open(os.memfd_create("microdl"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.truncate(int(offsets[-1]))
        block = _mapped(os.dup(file.fileno()), {type(each) for tensor in tensors for each in (tensor, tensor.data)})
    for tensor, offset in zip(tensors, offsets.tolist(), strict=False):
        tensor.data = _view(block, offset, tensor.dtype, tuple(tensor.shape)).copy_(tensor.data)


def share_memory_(input: Tensor) -> Tensor:
    """Move the elements to memory that child processes share. Views that were taken earlier stay behind."""
    share([input])
    return input


def is_shared(input: Tensor) -> bool:
    """Whether the elements are in memory that child processes share."""
    return _block_of(input) is not None
