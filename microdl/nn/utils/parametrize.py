"""Computing a layer's tensor from other parameters each time it is read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from microdl._engine import no_grad
from microdl._tensor import Tensor
from microdl.nn.modules.container import ModuleDict, ModuleList
from microdl.nn.modules.module import Module
from microdl.nn.parameter import Parameter

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "type_before_parametrizations",
]  # fmt: skip

Layer = TypeVar("Layer", bound=Module)

_cache: ContextVar[dict[Module, Tensor] | None] = ContextVar("cache", default=None)


class ParametrizationList(ModuleList):
    """The modules that compute one tensor, and what they start from: `original`, or `original0`, `original1`..."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        self.unsafe, before = unsafe, original.detach()
        sources = self._inverse(before)
        self.is_tensor, self.ntensors = isinstance(sources, Tensor), len(_listed(sources))
        for name, source in zip(self._names(), _listed(sources), strict=True):
            if isinstance(original, Parameter):
                self.register_parameter(name, Parameter(source, original.requires_grad))
            else:
                self.register_buffer(name, source)
        if not unsafe:
            _check_alike(self(), before)
        if self.is_tensor:  # it stays the object that an optimizer or another layer may hold
            original.data, self.original = sources, original

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{number}" for number in range(self.ntensors)]

    @no_grad()
    def _inverse(self, value: Any) -> Any:
        for module in reversed(list(self)):
            if hasattr(module, "right_inverse"):
                with contextlib.suppress(NotImplementedError):
                    value = module.right_inverse(value)
        return value

    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that `value` is computed. Every module needs a `right_inverse` for that."""
        if lacking := [type(module).__name__ for module in self if not hasattr(module, "right_inverse")]:
            raise RuntimeError(f"a parametrized tensor cannot be assigned, as {lacking[0]} has no right_inverse")
        for name, source in zip(self._names(), _listed(self._inverse(value)), strict=True):
            getattr(self, name).data = source

    def forward(self) -> Tensor:
        values = [getattr(self, name) for name in self._names()]
        for module in self:
            values = [module(*values)]
        return values[0]


def _listed(sources: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [sources] if isinstance(sources, Tensor) else sources


def _check_alike(new: Tensor, old: Tensor) -> None:
    found, expected = (f"{each.dtype} {tuple(each.shape)}" for each in (new, old))
    if found != expected:
        raise ValueError(f"unless unsafe=True, a parametrization must give {expected} as before, got {found}")


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Inside, each parametrized tensor is computed once, however often it is read."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


def _computed(name: str) -> property:
    def read(module: Module) -> Tensor:
        compute, cache = module.parametrizations[name], _cache.get()
        if cache is None:
            return compute()
        return cache[compute] if compute in cache else cache.setdefault(compute, compute())

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


@functools.cache
def _class_with(base: type, names: tuple[str, ...]) -> Any:
    """The subclass in which `names` are properties. It never changes, so copies of a layer can share it."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, names), module.__getstate__()

    members = {"__reduce_ex__": reduce, **{name: _computed(name) for name in names}}
    return type(f"Parametrized{base.__name__}", (base,), members) if names else base


def _blank(base: type, names: tuple[str, ...]) -> Module:
    """For unpickling, which cannot find the class by name."""
    return object.__new__(_class_with(base, names))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of the module, or else any, has a parametrization."""
    registered = getattr(module, "parametrizations", None)
    return isinstance(registered, ModuleDict) and (tensor_name in registered if tensor_name else len(registered) > 0)


def type_before_parametrizations(module: Module) -> type:
    """The class that the module had. While it has parametrizations, it belongs to a subclass of that."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(
    module: Layer, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Layer:
    """Make a parameter or buffer `parametrization(original)`. The original moves to `module.parametrizations`.

    If the parametrization has a `right_inverse`, the original starts as that of the present value, and the tensor can
    be assigned. A second parametrization of the same tensor follows the first.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            _check_alike(parametrization(before := getattr(module, tensor_name)), before)
        module.parametrizations[tensor_name].append(parametrization)
        return module
    if (original := module._parameters.get(tensor_name, module._buffers.get(tensor_name))) is None:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r} to parametrize")
    base, steps = type_before_parametrizations(module), ParametrizationList([parametrization], original, unsafe)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    module.__class__ = _class_with(base, tuple(module.parametrizations))
    return module


@no_grad()
def remove_parametrizations(module: Layer, tensor_name: str, leave_parametrized: bool = True) -> Layer:
    """Make the tensor a plain one again, with the value that is computed now or else with the original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization of {tensor_name!r}")
    base, steps = type_before_parametrizations(module), module.parametrizations[tensor_name]
    if steps.is_tensor:
        plain = steps.original
        plain.data = steps() if leave_parametrized else plain
    elif leave_parametrized:
        first = steps.original0
        plain = Parameter(steps(), first.requires_grad) if isinstance(first, Parameter) else steps()
    else:
        raise ValueError(f"{tensor_name!r} has {steps.ntensors} originals, so it needs leave_parametrized=True")
    del module.parametrizations[tensor_name]
    module.__class__ = _class_with(base, tuple(module.parametrizations))
    if not module.parametrizations:
        del module.parametrizations
    (module.register_parameter if isinstance(plain, Parameter) else module.register_buffer)(tensor_name, plain)
    return module
