"""Linear systems, and the factorisations of matrices of any shape. An op has one result, so it joins its factors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from microdl._engine import general, relaid
from microdl._engine.strides import column_major
from microdl._errors import ShapeError
from microdl._kernels.backend import Array, raising_linalg
from microdl._ops.join import cat
from microdl._ops.linalg import LinAlgError
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["svd"]


def _solve_shape(matrix: Shape, sides: Shape) -> Shape:
    if len(sides) < 2 or matrix != (*sides[:-1], sides[-2]):
        raise ShapeError(f"solve needs shapes (..., n, n) and (..., n, k), got {matrix} and {sides}")
    return sides


def _solve_kernel(xp: Any, matrix: Array, sides: Array) -> Array:
    try:
        with raising_linalg(xp):
            return xp.linalg.solve(matrix, sides)
    except np.linalg.LinAlgError:
        raise LinAlgError(f"solve: a matrix in the input of shape {matrix.shape} is singular") from None


solve: general = general(
    "solve", _solve_kernel, _solve_shape, floating=True, strides=column_major,
    matrix=lambda g, matrix, result: -solve(matrix.mT, g) @ result.mT, sides=lambda g, matrix: solve(matrix.mT, g),
)  # fmt: skip


def _factorisation(
    name: str, compute: Callable[..., Sequence[Array]], shapes_of: Callable[[int, int, bool], Sequence[Shape]],
    rule: Callable[..., Tensor],
) -> Callable[[Tensor, bool], list[Tensor]]:  # fmt: skip
    """Declare an op whose result holds each matrix's factors end to end, and return the function that parts them.

    With `full`, the orthogonal factors are square. `rule` takes the input, the factors and then their gradients.
    """

    def shape_rule(input: Shape, full: bool) -> Shape:
        if len(input) < 2:
            raise ShapeError(f"{name} needs matrices, got shape {input}")
        return (*input[:-2], sum(map(math.prod, shapes_of(input[-2], input[-1], full))))

    def kernel(xp: Any, input: Array, full: bool) -> Array:
        if name == "svd" and not xp.isfinite(input).all():  # LAPACK might never converge
            raise LinAlgError(f"{name}: a matrix in the input of shape {input.shape} is not finite")
        batch, factors = input.shape[:-2], compute(xp, input, full)
        return xp.concatenate([each.reshape(*batch, math.prod(each.shape[len(batch) :])) for each in factors], -1)

    def parted(joined: Tensor, input: Tensor, full: bool) -> list[Tensor]:
        shapes = shapes_of(input.size(-2), input.size(-1), full)
        parts = joined.split([math.prod(shape) for shape in shapes], -1)
        return [part.reshape(*input.shape[:-2], *shape) for part, shape in zip(parts, shapes, strict=True)]

    op = general(
        name, kernel, shape_rule, floating=True,
        input=lambda g, input, full, result: rule(input, *parted(result, input, full), *parted(g, input, full)),
    )  # fmt: skip

    def factors(input: Tensor, full: bool) -> list[Tensor]:
        parts = [part.clone() for part in parted(op(input, bool(full)), input, full)]
        return [relaid(part, column_major(part._array.shape) if part.ndim == input.ndim else None) for part in parts]

    return factors


def _quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """With 0 / 0 as 0: equal or vanishing singular values do no harm where no gradient depends on their vectors."""
    return top / bottom.where((bottom != 0) | (top != 0), 1)


def _svd_rule(input: Tensor, u: Tensor, s: Tensor, vh: Tensor, g_u: Tensor, g_s: Tensor, g_vh: Tensor) -> Tensor:
    # Townsend, 2016. The vectors beyond the first k are arbitrary, and pass no gradient.
    k, row = s.size(-1), s.unsqueeze(-2)
    u, g_u, v, g_v = u[..., :k], g_u[..., :k], vh[..., :k, :].mT, g_vh[..., :k, :].mT
    left, right = u.mT @ g_u, v.mT @ g_v
    turn = _quotient((left - left.mT) * row + row.mT * (right - right.mT), row.square() - row.mT.square())
    gradient = u @ (turn + g_s.diag_embed()) @ v.mT
    if input.size(-2) > k:
        return gradient + _quotient(g_u - u @ left, row) @ v.mT
    return gradient + u @ _quotient(g_v - v @ right, row).mT if input.size(-1) > k else gradient


def _qr_rule(input: Tensor, q: Tensor, r: Tensor, g_q: Tensor, g_r: Tensor) -> Tensor:
    # Liao et al., 2019. The first k columns settle Q, and the rest of R is Q.T times the other columns.
    if (k := q.size(-1)) > input.size(-1):
        raise RuntimeError("qr of a tall matrix has no derivative with mode='complete': use mode='reduced'")
    g_q, square = g_q + input[..., k:] @ g_r[..., k:].mT, r[..., :k]
    lower = (square @ g_r[..., :k].mT - g_q.mT @ q).tril()
    return cat([solve(square, (g_q + q @ (lower + lower.tril(-1).mT)).mT).mT, q @ g_r[..., k:]], -1)


singular_factors = _factorisation(
    "svd",
    lambda xp, input, full: xp.linalg.svd(input, full),
    lambda m, n, full: [(m, m if full else min(m, n)), (min(m, n),), (n if full else min(m, n), n)],
    _svd_rule,
)
qr_factors = _factorisation(
    "qr",
    lambda xp, input, full: xp.linalg.qr(input, "complete" if full else "reduced"),
    lambda m, n, full: [(m, m), (m, n)] if full else [(m, min(m, n)), (min(m, n), n)],
    _qr_rule,
)


class SingularFactors(NamedTuple):
    """The factors of U @ diag(S) @ V.T."""

    U: Tensor
    S: Tensor
    V: Tensor


def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SingularFactors:
    """The older form of `linalg.svd`. It gives V, not V.T; `some` is the opposite of `full_matrices`."""
    u, s, vh = singular_factors(input, not some)
    if compute_uv:
        return SingularFactors(u, s, vh.mT)
    u, v = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return SingularFactors(u, s, v)
