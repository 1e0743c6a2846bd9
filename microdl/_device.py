"""Devices, and the one place where a device becomes a backend."""

from __future__ import annotations

import functools
import re
from contextvars import ContextVar

import numpy as np

from microdl._kernels import cpu, cuda
from microdl._kernels.backend import META, Backend

CPU = Backend("cpu", np, cpu.KERNELS, np.asarray, np.asarray)
entered: ContextVar[tuple[device, ...]] = ContextVar("entered", default=())  # the open `with device` blocks


class device:
    """Where a tensor lives: "cpu", "cuda", or "meta" for a shape with no data.

    Inside `with device("meta"):`, constructors that are given no device use that one, so layers take no memory.
    """

    __slots__ = ("index", "type")
    type: str
    index: int | None

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        text = f"cuda:{type}" if isinstance(type, int) else str(type)
        match = re.fullmatch(r"(cpu|cuda|meta|mps)(?::(\d+))?", text if index is None else f"{text}:{index}")
        if match is None:
            raise RuntimeError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'meta', got {type!r}")
        self.type, self.index = match[1], int(match[2]) if match[2] else None

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __enter__(self) -> device:
        if self.type not in ("cpu", "meta"):
            raise NotImplementedError(f"`with device` takes 'cpu' or 'meta', got '{self}': pass device=, or call .to()")
        entered.set((*entered.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        entered.set(entered.get()[:-1])


DeviceLike = device | str | int


@functools.cache
def device_of(backend: Backend) -> device:
    """The device that a backend serves."""
    return device(backend.name, backend.index)


def backend_of(where: DeviceLike | None) -> Backend:
    """The backend that serves a device; None means the CPU."""
    if where is None:
        return CPU
    where = where if isinstance(where, device) else device(where)
    if where.type == "cpu":
        return CPU
    if where.type == "meta":
        return META
    if where.type == "cuda":
        return cuda.gpu(where.index).backend
    raise RuntimeError(f"microdl cannot run on {where}; use 'cpu' or 'cuda'")
