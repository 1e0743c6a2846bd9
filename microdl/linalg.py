"""Linear algebra under the names of `torch.linalg`."""

from __future__ import annotations

from typing import NamedTuple

from microdl import _dtype
from microdl._errors import ShapeError, explain_missing_names
from microdl._ops import matmul as _products
from microdl._ops.conventions import public
from microdl._ops.linalg import LinAlgError, cholesky, det, pseudo_inverse
from microdl._ops.linalg import inverse as inv
from microdl._ops.linalg import symmetric_eigen as _symmetric_eigen
from microdl._ops.matmul import matmul
from microdl._size import Dims, axes_of
from microdl._tensor import Tensor

__all__ = ["LinAlgError", "cholesky", "cross", "det", "eigh", "inv", "matmul", "norm", "pinv", "vector_norm"]
explain_missing_names(__name__)


class _Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


@public
def pinv(A: Tensor, rcond: float | None = None, *, atol: float | None = None, rtol: float | None = None) -> Tensor:
    """The pseudo-inverse, dropping singular values below max(atol, rtol * the largest). `rcond` means `rtol`."""
    rtol = rcond if rtol is None else rtol
    if rtol is None:
        rtol = 0.0 if atol else _dtype.finfo(A.dtype).eps * max(A.shape[-2:], default=0)
    return pseudo_inverse(A, rtol, atol or 0.0)


@public
def eigh(A: Tensor, UPLO: str = "L") -> _Eigen:
    """The rising eigenvalues, and eigenvectors as columns, of the symmetric matrices in A's "L" or "U" triangle."""
    if UPLO not in ("L", "U"):
        raise ShapeError(f"eigh needs UPLO to be 'L' or 'U', got {UPLO!r}")
    both = _symmetric_eigen(A if UPLO == "L" else A.mT)
    return _Eigen(both[..., 0, :].clone(), both[..., 1:, :].clone())


@public
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: _dtype.dtype | None = None
) -> Tensor:
    """The norm of order `ord` over `dim`, or over all elements."""
    return x.norm(ord, dim, keepdim, dtype=dtype)


@public
def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: _dtype.dtype | None = None,
) -> Tensor:
    """Any norm of vectors, or the Frobenius norm of matrices."""
    if ord not in (None, "fro") and len(axes_of("norm", dim, A.ndim)) != 1:
        raise ShapeError(f"linalg.norm has no matrix norm of order {ord!r}; for the elements' norm use vector_norm")
    return A.norm(ord, dim, keepdim, dtype=dtype)


@public
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The vector product along `dim`."""
    return _products.cross(input, other, dim)
