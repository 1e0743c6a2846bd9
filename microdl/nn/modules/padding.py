"""Padding layers. `padding` is one amount for all sides, or (before, after) for each axis from the last."""

from __future__ import annotations

from typing import Any, ClassVar

from microdl._size import Ints
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.modules.module import Module
from microdl.nn.modules.utils import _ntuple


class _PadNd(Module):
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value = 0.0

    def __init_subclass__(cls, rank: int | None = None, mode: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if rank is not None:
            cls._rank, cls._mode = rank, mode or cls._mode

    def __init__(self, padding: Ints) -> None:
        super().__init__()
        self.padding = _ntuple(2 * self._rank)(padding)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return f"{self.padding}, value={self.value}" if self.value else str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Ints, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_PadNd, rank=1):
    """Pad the last axis with zeros."""


class ZeroPad2d(_PadNd, rank=2):
    """Pad the last two axes with zeros."""


class ZeroPad3d(_PadNd, rank=3):
    """Pad the last three axes with zeros."""


class ConstantPad1d(_ConstantPadNd, rank=1):
    """Pad the last axis with `value`."""


class ConstantPad2d(_ConstantPadNd, rank=2):
    """Pad the last two axes with `value`."""


class ConstantPad3d(_ConstantPadNd, rank=3):
    """Pad the last three axes with `value`."""


class ReflectionPad1d(_PadNd, rank=1, mode="reflect"):
    """Pad the last axis with a mirror image."""


class ReflectionPad2d(_PadNd, rank=2, mode="reflect"):
    """Pad the last two axes with a mirror image."""


class ReflectionPad3d(_PadNd, rank=3, mode="reflect"):
    """Pad the last three axes with a mirror image."""


class ReplicationPad1d(_PadNd, rank=1, mode="replicate"):
    """Pad the last axis by repeating the edge."""


class ReplicationPad2d(_PadNd, rank=2, mode="replicate"):
    """Pad the last two axes by repeating the edge."""


class ReplicationPad3d(_PadNd, rank=3, mode="replicate"):
    """Pad the last three axes by repeating the edge."""


class CircularPad1d(_PadNd, rank=1, mode="circular"):
    """Pad the last axis by wrapping around."""


class CircularPad2d(_PadNd, rank=2, mode="circular"):
    """Pad the last two axes by wrapping around."""


class CircularPad3d(_PadNd, rank=3, mode="circular"):
    """Pad the last three axes by wrapping around."""
