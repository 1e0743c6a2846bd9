"""Lengths of vectors, and distances between them."""

from __future__ import annotations

from microdl._engine import widened
from microdl._ops.arithmetic import div
from microdl._size import Dims, axis_of, broadcast, resized
from microdl._tensor import Tensor


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    """input divided by its p-norm along `dim`, or by `eps` if that is larger."""
    return div(input, input.norm(p, dim, keepdim=True).clamp_min(eps), out=out)


@widened
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    shape = broadcast("cosine_similarity", x1.shape, x2.shape)
    axis = axis_of("cosine_similarity", dim, len(shape))

    def unit(x: Tensor) -> Tensor:  # stretched along `dim` alone, so that no length is worked out twice
        sizes = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
        return normalize(x.expand(resized(sizes, axis, shape[axis]) if shape else ()), 2, dim, eps)

    return (unit(x1) * unit(x2)).sum(dim)


@widened
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of x1 - x2 + eps along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim=keepdim)
