"""A draw from a categorical distribution that has a gradient."""

from __future__ import annotations

from microdl import _dtype
from microdl._ops.sampling import rand
from microdl._tensor import Tensor


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """softmax((logits + Gumbel noise) / tau). With `hard` it is one-hot, but keeps that gradient. `eps` is unused."""
    noise = -(-rand(logits.shape, dtype=_dtype.float64, device=logits.device).log()).log()
    soft = ((logits + noise.to(logits.dtype)) / tau).softmax(dim)
    if not hard:
        return soft
    return soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1) + (soft - soft.detach())
