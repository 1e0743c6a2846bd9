"""Matrix products and what is built on them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from microdl._engine import bilinear, fused, relaid, widened
from microdl._engine.precision import unmixed
from microdl._errors import ShapeError
from microdl._kernels.backend import Array
from microdl._size import Shape, broadcast

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["addmm", "baddbmm", "bmm", "cross", "dot", "matmul", "mm", "mv", "outer"]


def _matmul_shape(input: Shape, other: Shape) -> Shape:
    if min(len(input), len(other)) < 2 or input[:-2] != other[:-2] or input[-1] != other[-2]:
        raise ShapeError(f"matmul needs shapes (..., n, k) and (..., k, m), got {input} and {other}")
    return (*input[:-1], other[-1])


def _linear_shape(input: Shape, weight: Shape, bias: Shape | None) -> Shape:
    if len(input) != 2 or len(weight) != 2 or input[1] != weight[1]:
        raise ShapeError(f"linear needs input (..., in) and weight (out, in), got input {input} and weight {weight}")
    if bias not in (None, weight[:1]):
        raise ShapeError(f"linear with weight {weight} needs a bias of shape {weight[:1]}, got {bias}")
    return input[0], weight[0]


def _linear_kernel(xp: Any, input: Array, weight: Array, bias: Array | None) -> Array:
    return input @ weight.T if bias is None else input @ weight.T + bias


_matmul = bilinear(
    "matmul", lambda xp, input, other: input @ other, _matmul_shape,
    input=lambda g, other: _matmul(g, other.mT),
    other=lambda g, input: _matmul(input.mT, g),
)  # fmt: skip
_linear = bilinear(
    "linear", _linear_kernel, _linear_shape,
    input=lambda g, weight: _matmul(g, weight),
    weight=lambda g, input: _matmul(g.mT, input),
    bias=lambda g: g.sum(0),
)  # fmt: skip


def _vector_shape(input: Shape, vector: Shape) -> Shape:
    if len(input) not in (1, 2) or input[-1:] != vector:
        raise ShapeError(f"matmul needs equal inner sizes, got {input} and {vector}")
    return input[:-1]


@fused(
    "mv", _vector_shape, input=lambda g, vector: g.unsqueeze(-1) * vector,
    vector=lambda g, input: g * input if input.ndim == 1 else _times_vector(input.mT, g),
)  # fmt: skip
def _times_vector(input: Tensor, vector: Tensor) -> Tensor:
    """An op, so that it saves the vectors themselves: hand-written spectral norms replace their `.data`."""
    return _matmul(_as_rows(input), vector.unsqueeze(1)).view(input.shape[:-1])


def _as_rows(input: Tensor) -> Tensor:
    return input.reshape(math.prod(input.shape[:-1]), input.size(-1))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, over the last axis of `input`."""
    try:
        rank = input._array.ndim
    except AttributeError:
        raise TypeError(f"linear needs a Tensor, got {type(input).__name__}") from None
    if rank == 2 or not rank or input.shape[-1:] != weight.shape[1:]:  # the op itself, or its error
        return _linear(input, weight, bias)
    return relaid(_linear(_as_rows(input), weight, bias).view(*input.shape[:-1], len(weight)))


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product. Leading axes broadcast; a vector counts as a row on the left and a column on the right."""
    if not input.ndim or not other.ndim or input.size(-1) != other.size(-min(other.ndim, 2)):
        raise ShapeError(f"matmul needs equal inner sizes, got {tuple(input.shape)} and {tuple(other.shape)}")
    if other.ndim == 1:
        input, other = unmixed(input, other) or (input, other)
        return _times_vector(input, other) if input.ndim < 3 else relaid(matmul(input, other.unsqueeze(1)).squeeze(-1))
    if input.ndim == 1:
        return relaid(matmul(input.unsqueeze(0), other).squeeze(-2))
    if input.shape[:-2] == other.shape[:-2]:
        return _matmul(input, other)
    if other.ndim == 2:  # one large product, not many small ones
        return relaid(_matmul(_as_rows(input), other).view(*input.shape[:-1], other.size(1)))
    batch = broadcast("matmul", input._array.shape[:-2], other._array.shape[:-2])
    return _matmul(input.expand(*batch, -1, -1), other.expand(*batch, -1, -1))


def _check_ranks(name: str, ranks: tuple[int, int], input: Tensor, other: Tensor) -> None:
    if (input.ndim, other.ndim) != ranks:
        raise ShapeError(f"{name} needs tensors of ranks {ranks}, got {tuple(input.shape)} and {tuple(other.shape)}")


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _check_ranks("mm", (2, 2), input, mat2)
    return _matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long stacks of matrices."""
    _check_ranks("bmm", (3, 3), input, mat2)
    return _matmul(input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _check_ranks("mv", (2, 1), input, vec)
    return matmul(input, vec)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    _check_ranks("dot", (1, 1), input, tensor)
    return matmul(input, tensor)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The outer product of two vectors."""
    _check_ranks("outer", (1, 1), input, vec2)
    return input.unsqueeze(1) * vec2


def _scaled_sum(input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    if not product.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    return (alpha * product).add(input if beta else 0, alpha=beta)


@widened
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """beta * input + alpha * mm(mat1, mat2). With beta=0, `input` is not read."""
    return _scaled_sum(input, mm(mat1, mat2), beta, alpha)


@widened
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """beta * input + alpha * bmm(batch1, batch2). With beta=0, `input` is not read."""
    return _scaled_sum(input, bmm(batch1, batch2), beta, alpha)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The vector product along `dim`; by default along the first axis of size 3."""
    if dim is None and 3 in input.shape:
        dim = input.shape.index(3)
    if dim is None or input.ndim != other.ndim or not input.size(dim) == other.size(dim) == 3:
        raise ShapeError(f"cross needs size 3 along its dim, got {tuple(input.shape)} and {tuple(other.shape)}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)
