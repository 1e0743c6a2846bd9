"""Dropout of elements and of whole channels."""

from __future__ import annotations

import math

from microdl._errors import ShapeError
from microdl._ops.dropout import drop
from microdl._ops.random import default_generator
from microdl._tensor import Tensor
from microdl.nn.functional._variants import by_rank, check_rank

_SELU_FLOOR = -1.7580993408473766  # selu(-inf)


def check_probability(p: float) -> None:
    """Refuse a dropout probability outside [0, 1]."""
    if not 0 <= p <= 1:
        raise ShapeError(f"dropout probability has to be between 0 and 1, but got {p}")


def _drop(input: Tensor, p: float, training: bool, inplace: bool, mask_rank: int | None) -> Tensor:
    check_probability(p)
    if not (training and p):
        return input
    return drop(input, p, int(default_generator._numpy.bit_generator.random_raw()), mask_rank, inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 - p)."""
    return _drop(input, p, training, inplace, None)


def _channel_dropout(rank: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an input with `rank`-D space."""
    if rank == 1:
        check_rank("dropout1d", input, 2, 3)
    batched = rank == 2 or input.ndim == rank + 2  # as in PyTorch, dropout2d takes every input for a batch
    return _drop(input, p, training, inplace, 1 + batched)


dropout1d, dropout2d, dropout3d = by_rank("dropout", _channel_dropout)


def _alpha_drop(input: Tensor, p: float, training: bool, inplace: bool, mask_rank: int | None) -> Tensor:
    if not training or p in (0, 1):
        return _drop(input, p, training, inplace, mask_rank)
    # Dropping input - floor sends elements to the floor and keeps the mean. The factor restores the variance.
    dropped = _drop(input - _SELU_FLOOR, p, training, False, mask_rank) + _SELU_FLOOR
    result = dropped * math.sqrt((1 - p) / (1 + p * _SELU_FLOOR**2))
    return input.copy_(result) if inplace else result


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """The dropout for `selu` networks: it keeps a mean of 0 and a variance of 1."""
    return _alpha_drop(input, p, training, inplace, None)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels of input (N, C, ...)."""
    return _alpha_drop(input, p, training, inplace, 2)
