"""NVIDIA GPUs. Everything that merely asks or tidies up is safe to call without one."""

from __future__ import annotations

from microdl import _dtype, _random
from microdl._device import DeviceLike, backend_of
from microdl._legacy import TypedConstructor
from microdl.cuda import amp

__all__ = [
    "BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "HalfTensor", "IntTensor", "LongTensor",
    "OutOfMemoryError", "amp", "current_device", "device_count", "empty_cache", "is_available", "manual_seed",
    "manual_seed_all", "set_device", "synchronize",
]  # fmt: skip

BoolTensor, ByteTensor, IntTensor, LongTensor = (
    TypedConstructor(each, "cuda") for each in (_dtype.bool, _dtype.uint8, _dtype.int32, _dtype.int64)
)
HalfTensor, FloatTensor, DoubleTensor = (
    TypedConstructor(each, "cuda") for each in (_dtype.float16, _dtype.float32, _dtype.float64)
)


class OutOfMemoryError(RuntimeError):
    """The GPU has no room for a tensor."""


def is_available() -> bool:
    """Whether tensors can be moved to "cuda"."""
    try:
        backend_of("cuda")
    except RuntimeError:
        return False
    return True


def device_count() -> int:
    """The number of GPUs that can be used."""
    return backend_of("cuda").xp.cuda.runtime.getDeviceCount() if is_available() else 0


def current_device() -> int:
    """The index of the GPU that "cuda" stands for."""
    return backend_of("cuda").index or 0


def set_device(device: DeviceLike) -> None:
    """Choose the GPU that "cuda" stands for."""
    backend = backend_of(device)
    backend.xp.cuda.Device(backend.index).use()


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait until the GPU, if there is one, has finished its work."""
    if is_available():
        backend_of("cuda").xp.cuda.runtime.deviceSynchronize()


def empty_cache() -> None:
    """Give the GPU back the memory that no tensor is using."""
    if is_available():
        backend_of("cuda").xp.get_default_memory_pool().free_all_blocks()


def manual_seed(seed: int) -> None:
    """With a GPU, `microdl.manual_seed`: one generator serves every device."""
    if is_available():
        _random.manual_seed(seed)


manual_seed_all = manual_seed
