"""NVIDIA GPUs. Everything that merely asks or tidies up is safe to call without one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._device import DeviceLike
from microdl._device import device as Device
from microdl._errors import OutOfMemoryError
from microdl._kernels import cuda as _cuda
from microdl._ops import random
from microdl._ops.legacy import TypedConstructor
from microdl.cuda import amp

if TYPE_CHECKING:
    from microdl._kernels.cuda.runtime import Gpu

__all__ = [
    "BoolTensor", "ByteTensor", "DoubleTensor", "Event", "FloatTensor", "HalfTensor", "IntTensor", "LongTensor",
    "OutOfMemoryError", "amp", "current_device", "device_count", "empty_cache", "get_device_capability",
    "get_device_name", "is_available", "is_bf16_supported", "manual_seed", "manual_seed_all", "max_memory_allocated",
    "memory_allocated", "memory_reserved", "reset_peak_memory_stats", "set_device", "synchronize",
]  # fmt: skip

BoolTensor, ByteTensor, IntTensor, LongTensor = (
    TypedConstructor(each, "cuda") for each in (_dtype.bool, _dtype.uint8, _dtype.int32, _dtype.int64)
)
HalfTensor, FloatTensor, DoubleTensor = (
    TypedConstructor(each, "cuda") for each in (_dtype.float16, _dtype.float32, _dtype.float64)
)


def device_count() -> int:
    """The number of GPUs that CuPy can reach. A process uses one of them."""
    try:
        return _cuda.find_cupy().cuda.runtime.getDeviceCount()
    except RuntimeError:
        return 0


def is_available() -> bool:
    """Whether tensors can be moved to "cuda"."""
    return device_count() > 0


def current_device() -> int:
    """The index of the GPU that "cuda" stands for."""
    if _cuda.in_use is None:
        _cuda.find_cupy()  # raises if there is none, but leaves the choice open
        return 0
    return _cuda.in_use.index


def is_bf16_supported() -> bool:
    """Whether there is a GPU: bfloat16 is only stored, so any will do."""
    return is_available()


def _index_of(name: str, device: DeviceLike | None) -> int:
    where = Device("cuda" if device is None else device)
    if where.type != "cuda":
        raise ValueError(f"{name} needs a CUDA device, got {where}")
    return current_device() if where.index is None else where.index


def set_device(device: DeviceLike) -> None:
    """Choose the GPU of this process, before any tensor is on one."""
    _cuda.gpu(_index_of("set_device", device))


def _properties(name: str, device: DeviceLike | None) -> dict[str, Any]:
    index = _index_of(name, device)
    return _cuda.find_cupy(index).cuda.runtime.getDeviceProperties(index)


def get_device_name(device: DeviceLike | None = None) -> str:
    """The model of the GPU."""
    return _properties("get_device_name", device)["name"].decode()


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    """The GPU's compute capability, as (major, minor)."""
    properties = _properties("get_device_capability", device)
    return properties["major"], properties["minor"]


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait until the GPU, if one is in use, has finished its work."""
    if _cuda.in_use is not None:
        _cuda.gpu(_index_of("synchronize", device)).backend.synchronize()


def _in_use(name: str, device: DeviceLike | None) -> Gpu | None:
    """That GPU, or None if this process has put nothing on it."""
    gpu = _cuda.in_use
    return gpu if gpu is not None and _index_of(name, device) == gpu.index else None


def memory_allocated(device: DeviceLike | None = None) -> int:
    """The bytes of GPU memory that tensors are using."""
    return gpu.pool.used_bytes() if (gpu := _in_use("memory_allocated", device)) else 0


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    """The highest that `memory_allocated` has been."""
    return gpu.peak_bytes if (gpu := _in_use("max_memory_allocated", device)) else 0


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Start `max_memory_allocated` afresh."""
    if gpu := _in_use("reset_peak_memory_stats", device):
        gpu.peak_bytes = gpu.pool.used_bytes()


def memory_reserved(device: DeviceLike | None = None) -> int:
    """The bytes of GPU memory that tensors are using or that are kept for later ones."""
    return gpu.pool.total_bytes() if (gpu := _in_use("memory_reserved", device)) else 0


def empty_cache() -> None:
    """Give the GPU back the memory that no tensor is using."""
    if _cuda.in_use is not None:
        _cuda.in_use.pool.free_all_blocks()


class Event:
    """A mark in the GPU's queue of work, to wait for or to time by."""

    def __init__(self, enable_timing: bool = False) -> None:
        self._api = _cuda.gpu().backend.xp.cuda
        self._event = self._api.Event(disable_timing=not enable_timing)

    def record(self) -> None:
        """Put the mark after the work so far."""
        self._event.record()

    def synchronize(self) -> None:
        """Wait until the GPU has reached the mark."""
        self._event.synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this mark to another, once the GPU has reached both."""
        return self._api.get_elapsed_time(self._event, end_event._event)


def manual_seed(seed: int) -> None:
    """With a GPU, `microdl.manual_seed`: one generator serves every device."""
    if is_available():
        random.manual_seed(seed)


manual_seed_all = manual_seed
