"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from microdl import _dtype
from microdl._engine import Fused, derived, state
from microdl._engine.call import Call
from microdl._errors import ShapeError
from microdl._kernels.mode import mode
from microdl._ops.compare import where
from microdl._ops.join import cat
from microdl._size import Shape, broadcast

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def _attention_shape(query: Shape, key: Shape, value: Shape, mask: Shape | None, causal: bool, scale: float) -> Shape:
    if not _match(query, key, value, mask):
        raise ShapeError(
            "attention needs a query (..., L, E), a key (..., S, E), a value (..., S, V) and a mask that broadcasts to "
            f"(..., L, S), got {query}, {key}, {value} and {mask}"
        )
    return *query[:-1], value[-1]


def _match(query: Shape, key: Shape, value: Shape, mask: Shape | None) -> bool:
    if len(query) < 2 or len(key) != len(query) or key != (*query[:-2], *value[-2:-1], query[-1]):
        return False
    scores = *query[:-1], key[-2]
    return key[:-1] == value[:-1] and broadcast("attention", scores, mask or ()) == scores


def _penalty(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """What to add to the scores. It is often far smaller than they are."""
    if mask is not None and mask.dtype is _dtype.bool:
        mask = where(mask, query.new_zeros(()), -math.inf)
    if not causal:
        return mask
    future = query.new_full((query.size(-2), key.size(-2)), -math.inf).triu(1)
    return future if mask is None else mask + future


@contextmanager
def finely() -> Iterator[None]:
    """The exponential magnifies errors, so attention's products never take the coarsest precision."""
    with mode.holding(autocast=mode.autocast, precision="high" if mode.precision == "medium" else mode.precision):
        yield


@finely()
def attend_plainly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float,
    drop: Callable[[Tensor], Tensor] = lambda shares: shares,
) -> Tensor:  # fmt: skip
    """The values mixed by each query's shares of the keys, (..., L, S). One that sees none takes nothing."""
    scores, penalty = query * scale @ key.mT, _penalty(query, key, mask, causal)
    if mask is None or penalty is None:
        return drop((scores if penalty is None else scores + penalty).softmax(-1)) @ value
    blind = (penalty == -math.inf).all(-1, True)
    return (drop((scores + penalty.masked_fill(blind, 0)).softmax(-1)) @ value).masked_fill(blind, 0)


def _definition(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The same, and as statistics each query's highest score and its sum of exponentials."""
    with finely():
        scores, penalty = query @ key.mT * scale, _penalty(query, key, mask, causal)
        scores = scores if penalty is None else scores + penalty
        peak = scores.detach().amax(-1, True)
        powers = (scores - where(peak == -math.inf, 0, peak)).exp()
        total = powers.sum(-1, True)
        return powers @ value / where(total == 0, 1, total), cat([peak, total.detach()], -1)


class _Attention(Fused):
    multiplies = True

    def saves(self, call: Call, sources: Sequence[int]) -> set[int]:
        return super().saves(call, sources) | {call.arity}  # the backward kernel reads the result too


_attention = _Attention(
    "attention", _definition, _attention_shape, floating=True, extras=("statistics",),
    query=derived, key=derived, value=derived, mask=derived,
)  # fmt: skip


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """By the tiled kernel where there is one. A traced graph gets the plain formula."""
    shapes = query._array.shape, key._array.shape, value._array.shape, None if mask is None else mask._array.shape
    is_tiled = "attention" in query._backend.kernels and not (state.observer and state.observer.plain)
    is_tiled = is_tiled and query.dtype is key.dtype is value.dtype is _dtype.float32 and key.numel() > 0
    if mask is not None:  # its gradient would be as large as the scores
        is_tiled = is_tiled and mask.dtype in (_dtype.bool, _dtype.float32) and not mask.requires_grad
    if not is_tiled or not _match(*shapes):
        return attend_plainly(query, key, value, mask, causal, scale)
    result = _attention(query, key, value, _penalty(query, key, mask, False), bool(causal), float(scale))
    return result.clone() if result.requires_grad and result.ndim != 4 else result  # PyTorch lets those be written to
