"""The accelerator, whatever its kind. The only kind that microdl knows is "cuda"."""

from __future__ import annotations

from microdl._device import device
from microdl.cuda import current_device as current_device_index
from microdl.cuda import device_count, empty_cache, is_available, synchronize
from microdl.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator", "current_device_index", "device_count", "empty_cache", "is_available", "set_device_index",
    "synchronize",
]  # fmt: skip


def current_accelerator(check_available: bool = False) -> device | None:
    """`device("cuda")` if there is a GPU to use, and otherwise None."""
    return device("cuda") if is_available() else None
