"""Weight and spectral normalisation as parametrizations: the weight is up to date whenever it is read."""

from __future__ import annotations

import functools
from typing import Any

from microdl._engine import no_grad
from microdl._ops.sampling import randn
from microdl._size import axis_of
from microdl._tensor import Tensor
from microdl.nn.functional import normalize
from microdl.nn.modules.conv import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from microdl.nn.modules.module import Module
from microdl.nn.utils.parametrize import Layer, register_parametrization

__all__ = ["spectral_norm", "weight_norm"]


def as_rows(weight: Tensor, dim: int) -> Tensor:
    """The weight as a matrix with a row for each slice along `dim`."""
    return weight.movedim(dim, 0).unsqueeze(-1).flatten(1)


def lengths(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast; for None or -1, the norm of the whole."""
    if dim is None or dim == -1:
        return weight.norm()
    return as_rows(weight, dim).norm(dim=1).view(-1, *[1] * (weight.ndim - 1)).movedim(0, dim)


def spectral_axis(module: Module, weight: Tensor, n_power_iterations: int, dim: int | None) -> int:
    """Check the arguments of a spectral norm, and return the axis of the weight's outputs."""
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm needs n_power_iterations of at least 1, got {n_power_iterations}")
    is_transposed = isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d)
    return axis_of("spectral_norm", int(is_transposed) if dim is None else dim, weight.ndim)


@no_grad()
def iterate_power(matrix: Tensor, left: Tensor, right: Tensor, times: int, eps: float) -> None:
    """Improve, in place, a matrix's first singular vectors: the left one from the right, then the reverse."""
    for _ in range(times):
        normalize(matrix @ right, dim=0, eps=eps, out=left)
        normalize(left @ matrix, dim=0, eps=eps, out=right)


def largest_singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """It reads copies of the vectors, because a discriminator runs twice before one backward."""
    return left.clone() @ matrix @ right.clone()


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_v * (weight_g / lengths(weight_v, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths(weight, self.dim), weight


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = as_rows(weight.detach(), dim)
            for name, size in zip(("_u", "_v"), matrix.shape, strict=True):
                self.register_buffer(name, randn(size).to(weight))
            iterate_power(matrix, self._u, self._v, 15, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.eps)
        matrix = as_rows(weight, self.dim)
        iterate_power(matrix, self._u, self._v, self.n_power_iterations if self.training else 0, self.eps)
        return weight / largest_singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def _rename_older_keys(name: str, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    for old, new in (("g", "original0"), ("v", "original1")):
        if f"{prefix}{name}_{old}" in state_dict:
            state_dict[f"{prefix}parametrizations.{name}.{new}"] = state_dict.pop(f"{prefix}{name}_{old}")


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learn a weight as a length for each slice along `dim` (one in all, for None or -1) and a direction.

    The layer also loads what one with `nn.utils.weight_norm` saved.
    """
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_older_keys, name))
    return module


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divide a weight by its largest singular value, as a matrix with a row for each output.

    Each reading of the weight in training improves the estimate by power iteration.
    """
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {name!r} to parametrize")
    dim = spectral_axis(module, weight, n_power_iterations, dim)
    return register_parametrization(module, name, _SpectralNorm(weight, n_power_iterations, dim, eps))
