"""What the layers have in common."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from microdl._tensor import Tensor
from microdl.nn.modules.module import Module


def _ntuple(count: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * count


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))  # which layers written for PyTorch import


class _Wrapper(Module):
    """A function with its options kept as attributes: `class Tanh(_Layer, function=F.tanh)`."""

    _function: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function = staticmethod(function)

    def __init__(self) -> None:
        super().__init__()
        self._option_names: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_option_names" not in state:  # PyTorch pickled it: its attributes are named after the arguments
            ours = [vars(each) for each in type(self).__mro__ if each.__module__.startswith("microdl.")]
            arguments = [inspect.signature(each["__init__"]).parameters for each in ours if "__init__" in each]
            names = dict.fromkeys(name for each in [*arguments, ["weight"]] for name in each if name in vars(self))
            taken = inspect.signature(self._function).parameters if names and hasattr(self, "_function") else names
            self._option_names = tuple(name for name in names if name in taken)

    def _keep(self, **options: Any) -> None:
        self._option_names += tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._options().items() if value is not None)
        return ", ".join(each for each in shown if each not in ("inplace=False", "return_indices=False"))


class _Layer(_Wrapper):
    """A function of one input. Calling the layer calls it with the options' current values."""

    def forward(self, input: Tensor) -> Any:
        return self._function(input, **self._options())
