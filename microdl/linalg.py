"""Linear algebra under the names of `torch.linalg`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from microdl import _dtype
from microdl._errors import ShapeError, explain_missing_names
from microdl._kernels.mode import mode
from microdl._ops import factors as _factors
from microdl._ops import matmul as _products
from microdl._ops.copying import contiguous_format
from microdl._ops.linalg import LinAlgError, cholesky, det, pseudo_inverse
from microdl._ops.linalg import inverse as inv
from microdl._ops.linalg import symmetric_eigen as _symmetric_eigen
from microdl._ops.matmul import matmul
from microdl._ops.publishing import published
from microdl._size import Dims, axes_of, axis_of, broadcast
from microdl._tensor import Tensor

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "eigh", "inv", "lstsq", "matmul", "matrix_norm", "norm", "pinv", "qr",
    "solve", "solve_triangular", "svd", "svdvals", "vector_norm",
]  # fmt: skip
explain_missing_names(__name__)


class _SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class _QR(NamedTuple):
    Q: Tensor
    R: Tensor


class _Fit(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


class _Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def pinv(
    A: Tensor, rcond: float | None = None, hermitian: bool = False, *, atol: float | None = None,
    rtol: float | None = None,
) -> Tensor:  # fmt: skip
    """The pseudo-inverse, dropping singular values below max(atol, rtol * the largest). `rcond` means `rtol`.

    With `hermitian`, only the lower triangle is read.
    """
    if hermitian:  # as in PyTorch, both triangles get a gradient
        A = (A.tril() + A.tril(-1).mT).detach() + (A - A.detach())
    rtol = rcond if rtol is None else rtol
    if rtol is None:
        rtol = 0.0 if atol else _dtype.finfo(A.dtype).eps * max(A.shape[-2:], default=0)
    return pseudo_inverse(A, rtol, atol or 0.0)


def eigh(A: Tensor, UPLO: str = "L") -> _Eigen:
    """The rising eigenvalues, and eigenvectors as columns, of the symmetric matrices in A's "L" or "U" triangle."""
    if UPLO not in ("L", "U"):
        raise ShapeError(f"eigh needs UPLO to be 'L' or 'U', got {UPLO!r}")
    both = _symmetric_eigen(A if UPLO == "L" else A.mT)
    return _Eigen(both[..., 0, :].clone(), both[..., 1:, :].mT.clone(memory_format=contiguous_format).mT)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: _dtype.dtype | None = None
) -> Tensor:
    """The norm of order `ord` over `dim`, or over all elements."""
    return x.norm(ord, dim, keepdim, dtype=dtype)


def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: _dtype.dtype | None = None,
) -> Tensor:
    """`vector_norm` along one axis, or `matrix_norm` over two. With no `ord`, the 2-norm of the elements."""
    if ord is not None and (isinstance(ord, str) or len(axes_of("norm", dim, A.ndim)) != 1):
        return matrix_norm(A, ord, range(A.ndim) if dim is None else dim, keepdim, dtype=dtype)
    return A.norm(ord, dim, keepdim, dtype=dtype)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The vector product along `dim`."""
    return _products.cross(input, other, dim)


def matrix_norm(
    input: Tensor, ord: float | str = "fro", dim: Dims = (-2, -1), keepdim: bool = False, *,
    dtype: _dtype.dtype | None = None,
) -> Tensor:  # fmt: skip
    """The "fro" norm of the elements; or the sum ("nuc"), largest (2) or least (-2) of the singular values.

    1 and -1 give the largest and least absolute sum of a column, and inf and -inf of a row.
    """
    axes = [axis_of("matrix_norm", each, input.ndim) for each in (dim if isinstance(dim, Sequence) else ())]
    if len(set(axes)) != 2 or len(axes) != 2 or input.ndim < 2 or not input.is_floating_point():
        raise ShapeError(f"matrix_norm needs two axes of floats, got dim={dim} of {input.dtype} {tuple(input.shape)}")
    matrices = input.to(dtype or input.dtype).movedim(axes, (-2, -1))
    if ord == "fro":
        result = matrices.norm(2, (-2, -1))
    elif ord == "nuc":
        result = svdvals(matrices).sum(-1)
    elif isinstance(ord, str) or abs(ord) not in (1, 2, math.inf):
        raise ShapeError(f"matrix_norm needs an ord of 'fro', 'nuc', ±1, ±2 or ±inf, got {ord!r}")
    else:
        sizes = svdvals(matrices) if abs(ord) == 2 else matrices.abs().sum(-2 if abs(ord) == 1 else -1)
        result = sizes.amin(-1) if ord < 0 else sizes.amax(-1) if sizes.size(-1) else sizes.sum(-1)
    return result.unsqueeze(min(axes)).unsqueeze(max(axes)) if keepdim else result


def svd(A: Tensor, full_matrices: bool = True) -> _SVD:
    """The factors of A = U @ diag(S) @ Vh, with S falling. U and Vh are square if `full_matrices`."""
    return _SVD(*_factors.singular_factors(A, full_matrices))


def svdvals(A: Tensor) -> Tensor:
    """The singular values, falling."""
    return svd(A, full_matrices=False).S


def qr(A: Tensor, mode: str = "reduced") -> _QR:
    """The factors of A = Q @ R: orthonormal columns and an upper triangle. "complete" makes Q square, "r" empty."""
    if mode not in ("reduced", "complete", "r"):
        raise ShapeError(f"qr needs a mode of 'reduced', 'complete' or 'r', got {mode!r}")
    q, r = _factors.qr_factors(A, mode == "complete")
    return _QR(A.new_empty(0) if mode == "r" else q, r)


def _holds_vectors(name: str, A: Tensor, B: Tensor) -> bool:
    """Whether B has one right-hand side for each matrix, and no axis for more."""
    if A.ndim < 2 or not B.ndim:
        raise ShapeError(f"{name} needs matrices and vectors or matrices, got {tuple(A.shape)} and {tuple(B.shape)}")
    return B.ndim == 1 or B.shape == A.shape[:-1]


def _solve(A: Tensor, B: Tensor, left: bool) -> Tensor:
    if min(A.ndim, B.ndim) < 2:
        raise ShapeError(f"solve needs matrices, got {tuple(A.shape)} and {tuple(B.shape)}")
    batch = broadcast("solve", tuple(A.shape[:-2]), tuple(B.shape[:-2]))
    A, B = A.expand(*batch, -1, -1), B.expand(*batch, -1, -1)
    return _factors.solve(A, B) if left else _factors.solve(A.mT, B.mT).mT


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with A @ X = B, or if not `left` with X @ A = B."""
    return _solve(A, B[..., None], True)[..., 0] if left and _holds_vectors("solve", A, B) else _solve(A, B, left)


def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """`solve` for matrices B, reading only one triangle of A. With `unitriangular` its diagonal counts as ones."""
    triangle = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    return _solve(triangle + A.new_ones(A.size(-1)).diag() if unitriangular else triangle, B, left)


@mode.holding(precision="highest")
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> _Fit:
    """The shortest X that brings A @ X nearest to B, dropping singular values below `rcond` times the largest.

    As in LAPACK, `driver` says which other results are filled in, and "gels" takes A to have full rank.
    """
    if driver not in (None, "gelsy", "gels", "gelsd", "gelss"):
        raise ShapeError(f"lstsq needs a driver of 'gelsy', 'gels', 'gelsd' or 'gelss', got {driver!r}")
    is_vector = _holds_vectors("lstsq", A, B)
    sides, (rows, columns) = B.unsqueeze(-1) if is_vector else B, A.shape[-2:]
    if sides.ndim != A.ndim or sides.size(-2) != rows:
        raise ShapeError(f"lstsq needs shapes (..., m, n) and (..., m[, k]), got {tuple(A.shape)} and {tuple(B.shape)}")
    A = A.expand(*broadcast("lstsq", tuple(A.shape[:-2]), tuple(sides.shape[:-2])), -1, -1)
    cutoff = 0.0 if driver == "gels" else _dtype.finfo(A.dtype).eps * max(rows, columns) if rcond is None else rcond
    solution, values, nothing = pinv(A, cutoff) @ sides, svdvals(A.detach()), A.new_empty(0)
    rank = (values > cutoff * values[..., :1]).sum(-1)
    has_residuals = driver not in (None, "gelsy") and rows > columns and (rank == columns).all()
    return _Fit(
        solution.squeeze(-1) if is_vector else solution,
        (A @ solution - sides).square().sum(-2) if has_residuals else nothing,
        nothing.long() if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else nothing,
    )


globals().update(published(globals(), __name__))
