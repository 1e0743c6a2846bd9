"""Dropout. The mask is a hash of the seed and each element's index, so backward redraws it and nothing is saved."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from microdl._engine import pointwise
from microdl._kernels.backend import Array

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def _hash(xp: Any, index: Array, seed: int) -> Array:
    """Scramble uint32 counters. Native kernels repeat this exactly, so every layout and device draws the same mask."""
    bits = index * xp.uint32(0x9E3779B1) + xp.uint32(seed & 0xFFFFFFFF)
    bits = (bits ^ (bits >> 16)) * xp.uint32(0x85EBCA6B) + xp.uint32(seed >> 32)
    bits = (bits ^ (bits >> 13)) * xp.uint32(0xC2B2AE35)
    return (bits ^ (bits >> 16)) >> 8  # 24 bits, which a float32 holds exactly


def _dropout_kernel(xp: Any, input: Array, p: float, seed: int, rank: int) -> Array:
    shape = input.shape[:rank] + (1,) * (input.ndim - rank)
    kept = _hash(xp, xp.arange(math.prod(shape), dtype="uint32"), seed) >= int(p * 2**24)
    return input * (kept.reshape(shape) * input.dtype.type(1 / (1 - p) if p < 1 else 0))


_dropout: pointwise = pointwise(
    "dropout", _dropout_kernel, floating=True, input=lambda g, p, seed, rank: _dropout(g, p, seed, rank)
)


def drop(input: Tensor, p: float, seed: int, rank: int | None = None, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by 1 / (1 - p). `seed` is 64 random bits.

    With a `rank`, only that many leading axes vary the mask: 2 drops whole channels of (N, C, ...).
    """
    rank = input.ndim if rank is None else min(rank, input.ndim)
    seed = seed * 0x9E3779B97F4A7C15 % 2**64  # so that seeds which are alike differ in both halves
    return _dropout(input, float(p), seed ^ (seed >> 32), rank, out=input if inplace else None)
