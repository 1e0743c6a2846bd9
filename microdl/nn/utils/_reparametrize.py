"""Weight and spectral normalisation: a layer's weight is computed from other parameters before each `forward`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from microdl._engine import no_grad
from microdl._ops.reduce import norm
from microdl._ops.sampling import randn
from microdl._size import axis_of
from microdl._tensor import Tensor
from microdl.nn.functional import normalize
from microdl.nn.modules.conv import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from microdl.nn.modules.module import Module
from microdl.nn.parameter import Parameter

Layer = TypeVar("Layer", bound=Module)


@dataclass
class _WeightNorm:
    name: str
    dim: int | None

    def lengths(self, weight: Tensor) -> Tensor:
        if self.dim is None:
            return norm(weight)
        rows = weight.movedim(self.dim, 0).unsqueeze(-1).flatten(1)
        return norm(rows, dim=1).view(-1, *[1] * (weight.ndim - 1)).movedim(0, self.dim)

    def __call__(self, module: Module, args: Any = ()) -> None:
        length, direction = getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v")
        setattr(module, self.name, direction * (length / self.lengths(direction)))


@dataclass
class _SpectralNorm:
    name: str
    dim: int
    iterations: int
    eps: float

    def __call__(self, module: Module, args: Any) -> None:
        weight, left, right = (getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v"))
        matrix = weight.movedim(self.dim, 0).reshape(len(left), len(right))
        with no_grad():
            for _ in range(self.iterations if module.training else 0):
                normalize(left @ matrix, dim=0, eps=self.eps, out=right)
                normalize(matrix @ right, dim=0, eps=self.eps, out=left)
        # Copies, because a discriminator runs twice before one backward.
        setattr(module, self.name, weight / (left.clone() @ matrix @ right.clone()))


def _weight(function: str, module: Module, name: str) -> Parameter:
    if (weight := module._parameters.get(name)) is None:
        found = [each for each, _ in module.named_parameters(recurse=False)]
        raise ValueError(f"{function} needs a parameter named {name!r}, but {type(module).__name__} has {found}")
    return weight


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learn a weight as a length, `weight_g`, for each slice along `dim`, and a direction, `weight_v`.

    With a `dim` of None or -1, the whole weight has one length.
    """
    weight = _weight("weight_norm", module, name)
    hook = _WeightNorm(name, None if dim is None or dim == -1 else axis_of("weight_norm", dim, weight.ndim))
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(hook.lengths(weight.detach())))
    module.register_parameter(f"{name}_v", Parameter(weight))
    module.register_forward_pre_hook(hook)
    with no_grad():  # so that the module can be deep-copied
        hook(module)
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `weight_norm`, leaving a plain parameter with the weight's present value."""
    for handle, entry in module._forward_pre_hooks.items():
        hook = getattr(entry, "function", entry)
        if isinstance(hook, _WeightNorm) and hook.name == name:
            hook(module)
            del module._forward_pre_hooks[handle], module._parameters[f"{name}_g"], module._parameters[f"{name}_v"]
            setattr(module, name, Parameter(getattr(module, name)))
            return module
    raise ValueError(f"remove_weight_norm found no weight_norm of {name!r} in {type(module).__name__}")


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Learn `weight_orig`, and use it divided by its largest singular value, as a matrix with a row for each output.

    Each `forward` in training improves the singular vectors, `weight_u` and `weight_v`, by power iteration.
    """
    weight = _weight("spectral_norm", module, name)
    if n_power_iterations < 1:
        raise ValueError(f"spectral_norm needs n_power_iterations of at least 1, got {n_power_iterations}")
    if dim is None:
        dim = int(isinstance(module, (ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)))
    sizes = list(weight.shape)
    rows = sizes.pop(axis_of("spectral_norm", dim, weight.ndim))
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.data)  # so that initialising `module.weight` still works
    for part, size in (("u", rows), ("v", math.prod(sizes))):
        module.register_buffer(f"{name}_{part}", normalize(randn(size).to(weight), dim=0, eps=eps))
    module.register_forward_pre_hook(_SpectralNorm(name, dim, n_power_iterations, eps))
    return module
