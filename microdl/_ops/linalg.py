"""Factorisations of matrices, or of stacks of them. LAPACK does the work, through the array module and SciPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._engine import general
from microdl._engine.strides import column_major
from microdl._errors import ShapeError
from microdl._kernels.backend import Array, raising_linalg, scipy_for
from microdl._ops.creation import eye
from microdl._size import Shape, broadcast

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["cholesky", "cholesky_solve", "det", "inverse", "logdet", "pinverse"]


class LinAlgError(RuntimeError):
    """A matrix is singular, or not positive definite, where it must not be."""


def _matrix_op(name: str, kernel: Callable[..., Array], shape: Callable[[Shape], Shape], **rules: Any) -> general:
    """An op on square matrices whose kernel reports failure by an exception or by NaN."""

    def shape_rule(input: Shape) -> Shape:
        if len(input) < 2 or input[-1] != input[-2]:
            raise ShapeError(f"{name} needs square matrices, got shape {input}")
        return shape(input)

    def checked(xp: Any, input: Array) -> Array:
        problem = "is not positive definite" if name == "cholesky" else "is singular or not finite"
        try:
            with raising_linalg(xp):
                result = kernel(xp, input)
            if name != "logdet" and xp.isnan(result).any() and xp.isfinite(input).all():
                raise np.linalg.LinAlgError
        except np.linalg.LinAlgError:
            raise LinAlgError(f"{name}: a matrix in the input of shape {input.shape} {problem}") from None
        return result

    return general(name, checked, shape_rule, floating=True, **rules)


def _logdet_kernel(xp: Any, input: Array) -> Array:
    sign, logarithm = xp.linalg.slogdet(input)
    return xp.where(sign < 0, math.nan, logarithm)


def _cholesky_rule(g: Tensor, result: Tensor) -> Tensor:
    lower = (result.mT @ g).tril()
    symmetric = (lower + lower.tril(-1).mT) / 2
    undo = _inverse(result)
    return undo.mT @ symmetric @ undo


def _pinverse_shape(input: Shape, rtol: float, atol: float) -> Shape:
    if len(input) < 2:
        raise ShapeError(f"pinv needs matrices, got shape {input}")
    return (*input[:-2], input[-1], input[-2])


def _pinverse_kernel(xp: Any, input: Array, rtol: float, atol: float) -> Array:
    if not xp.isfinite(input).all():
        raise LinAlgError(f"pinv: a matrix in the input of shape {input.shape} is not finite")
    left, values, right = xp.linalg.svd(input, full_matrices=False)
    inverted = xp.where(values > xp.maximum(atol, rtol * values[..., :1]), 1 / values, 0)
    return (left * inverted[..., None, :] @ right).swapaxes(-1, -2)


def _pinverse_rule(g: Tensor, input: Tensor, result: Tensor) -> Tensor:
    # The rule of the inverse, plus a term for each null space (Golub and Pereyra, 1973).
    rows, columns = (eye(size, dtype=g.dtype, device=g.device) for size in input.shape[-2:])
    return (
        -result.mT @ g @ result.mT
        + (rows - input @ result) @ g.mT @ result @ result.mT
        + result.mT @ result @ g.mT @ (columns - result @ input)
    )


def _solve_shape(input: Shape, factor: Shape) -> Shape:
    if len(input) < 2 or factor != (*input[:-1], input[-2]):
        raise ShapeError(f"cholesky_solve needs shapes (..., n, k) and (..., n, n), got {input} and {factor}")
    return input


def _solve_kernel(xp: Any, input: Array, factor: Array) -> Array:
    if not factor.diagonal(0, -2, -1).all():
        raise LinAlgError(f"cholesky_solve: a factor of shape {factor.shape} is singular")
    solve, result = scipy_for(xp, "linalg").solve_triangular, xp.empty_like(input)
    for at in np.ndindex(input.shape[:-2]):
        half = solve(factor[at], input[at], lower=True, check_finite=False)
        result[at] = solve(factor[at].T, half, lower=False, check_finite=False)
    return result


def _factor_rule(g: Tensor, factor: Tensor, result: Tensor) -> Tensor:
    outer = _cholesky_solve(g, factor) @ result.mT
    return -(outer + outer.mT) @ factor


def _eigen_kernel(xp: Any, input: Array) -> Array:
    values, vectors = xp.linalg.eigh(input)
    return xp.concatenate([values[..., None, :], vectors], -2)  # (..., 1 + n, n): the values above their vectors


def _eigen_rule(g: Tensor, result: Tensor) -> Tensor:
    values, vectors = result[..., :1, :], result[..., 1:, :]
    turn = vectors.mT @ g[..., 1:, :]
    gaps = (values - values.mT).masked_fill(
        (values == values.mT) & (turn == turn.mT), 1
    )  # equal eigenvalues do no harm if nothing turns
    return vectors @ ((turn - turn.mT) / (2 * gaps) + g[..., 0, :].diag_embed()) @ vectors.mT


symmetric_eigen = _matrix_op(
    "eigh", _eigen_kernel, lambda shape: (*shape[:-2], shape[-1] + 1, shape[-1]), input=_eigen_rule
)
_inverse = _matrix_op(
    "inverse", lambda xp, input: xp.linalg.inv(input), lambda shape: shape, strides=column_major,
    input=lambda g, result: -result.mT @ g @ result.mT,
)  # fmt: skip
_logdet = _matrix_op(
    "logdet", _logdet_kernel, lambda shape: shape[:-2], input=lambda g, input: g[..., None, None] * _inverse(input).mT
)
_det = _matrix_op(
    "det", lambda xp, input: xp.linalg.det(input), lambda shape: shape[:-2],
    input=lambda g, input, result: (g * result)[..., None, None] * _inverse(input).mT,
)  # fmt: skip
_cholesky = _matrix_op(
    "cholesky",
    lambda xp, input: xp.linalg.cholesky(input),
    lambda shape: shape,
    strides=column_major,
    input=_cholesky_rule,
)  # fmt: skip
pseudo_inverse = general("pinv", _pinverse_kernel, _pinverse_shape, floating=True, input=_pinverse_rule)
_cholesky_solve = general(
    "cholesky_solve", _solve_kernel, _solve_shape, floating=True, strides=column_major,
    input=lambda g, factor: _cholesky_solve(g, factor), factor=_factor_rule,
)  # fmt: skip


def inverse(input: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return _inverse(input)


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """The pseudo-inverse, dropping singular values below `rcond` times the largest."""
    return pseudo_inverse(input, rcond, 0.0)


def det(input: Tensor) -> Tensor:
    """The determinant of each matrix."""
    return _det(input)


def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant: NaN if that is negative, -inf if it is 0."""
    return _logdet(input)


def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """The lower triangle L with input = L @ L.T, or with `upper` its transpose."""
    return _cholesky(input.mT).mT if upper else _cholesky(input)


def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """Solve A @ result = input, given A's Cholesky factor `input2`."""
    if min(input.ndim, input2.ndim) < 2:
        raise ShapeError(f"cholesky_solve needs matrices, got {tuple(input.shape)} and {tuple(input2.shape)}")
    batch = broadcast("cholesky_solve", input._array.shape[:-2], input2._array.shape[:-2])
    return _cholesky_solve(input.expand(*batch, -1, -1), (input2.mT if upper else input2).expand(*batch, -1, -1))
