"""The oldest names of `interpolate`."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._ops.resample import interpolate
from microdl._size import Ints
from microdl._tensor import Tensor

Factors = float | Sequence[float] | None


def upsample_nearest(input: Tensor, size: Ints | None = None, scale_factor: Factors = None) -> Tensor:
    """`interpolate` with mode="nearest"."""
    return interpolate(input, size, scale_factor, "nearest")


def upsample_bilinear(input: Tensor, size: Ints | None = None, scale_factor: Factors = None) -> Tensor:
    """`interpolate` with mode="bilinear" and align_corners=True."""
    return interpolate(input, size, scale_factor, "bilinear", True)
