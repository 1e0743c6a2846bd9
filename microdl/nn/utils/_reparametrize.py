"""The older weight and spectral normalisation, in which a hook computes a layer's weight before each `forward`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from microdl._engine import no_grad
from microdl._ops.sampling import randn
from microdl._size import axis_of
from microdl._tensor import Tensor
from microdl.nn.functional import normalize
from microdl.nn.modules.module import Module
from microdl.nn.parameter import Parameter
from microdl.nn.utils.parametrizations import as_rows, iterate_power, largest_singular_value, lengths, spectral_axis
from microdl.nn.utils.parametrize import Layer


class _Recomputed(Tensor):
    """A weight that the next `forward` replaces. So a copy of the layer does without its history."""

    __torch_function__ = getattr(Parameter, "__torch_function__", None)  # what is computed from it is a plain Tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


@dataclass
class _Norm:
    name: str
    parts: ClassVar[tuple[str, ...]]  # the weight is computed from the members `<name>_<part>`

    def weight(self, *parts: Any, training: bool) -> Tensor:
        raise NotImplementedError

    def _current(self, module: Module, training: bool) -> Tensor:
        return self.weight(*(getattr(module, f"{self.name}_{part}") for part in self.parts), training=training)

    def __call__(self, module: Module, args: Any = ()) -> None:
        weight = self._current(module, module.training)
        weight.__class__ = _Recomputed
        setattr(module, self.name, weight)

    @classmethod
    def remove(cls, function: str, module: Layer, name: str) -> Layer:
        for handle, hook in module._forward_pre_hooks.items():
            if isinstance(hook, cls) and hook.name == name:
                weight = Parameter(hook._current(module, training=False))
                del module._forward_pre_hooks[handle]
                for part in cls.parts:
                    delattr(module, f"{name}_{part}")
                setattr(module, name, weight)
                return module
        raise ValueError(f"remove_{function} found no {function} of {name!r} in {type(module).__name__}")


@dataclass
class _WeightNorm(_Norm):
    dim: int | None
    parts = "g", "v"

    def weight(self, *parts: Tensor, training: bool) -> Tensor:
        length, direction = parts
        return direction * (length / lengths(direction, self.dim))


@dataclass
class _SpectralNorm(_Norm):
    dim: int
    iterations: int
    eps: float
    parts = "orig", "u", "v"

    def weight(self, *parts: Tensor, training: bool) -> Tensor:
        weight, left, right = parts
        matrix = as_rows(weight, self.dim)
        iterate_power(matrix.t(), right, left, self.iterations if training else 0, self.eps)
        return weight / largest_singular_value(matrix, left, right)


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
    module.register_parameter(f"{name}_g", Parameter(lengths(weight.detach(), hook.dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    module.register_forward_pre_hook(hook)
    with no_grad():  # so that initialising `module.weight` raises no error
        hook(module)
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `weight_norm`, leaving a plain parameter with the weight's present value."""
    return _WeightNorm.remove("weight_norm", module, name)


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Learn `weight_orig`, and use it divided by its largest singular value, as a matrix with a row for each output.

    Each `forward` in training improves the singular vectors, `weight_u` and `weight_v`, by power iteration.
    """
    weight = _weight("spectral_norm", module, name)
    dim = spectral_axis(module, weight, n_power_iterations, dim)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.data)  # so that initialising `module.weight` still works
    for part, size in zip("uv", as_rows(weight.detach(), dim).shape, strict=True):
        module.register_buffer(f"{name}_{part}", normalize(randn(size).to(weight), dim=0, eps=eps))
    module.register_forward_pre_hook(_SpectralNorm(name, dim, n_power_iterations, eps))
    return module


def remove_spectral_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `spectral_norm`, leaving a plain parameter with the weight's present value."""
    return _SpectralNorm.remove("spectral_norm", module, name)
