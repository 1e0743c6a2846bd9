"""The few kinds of thing that stand for a name of PyTorch's that has no counterpart. Each is made from its path."""

import contextlib
import enum
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

Maker = Callable[[str], Any]


def constant(value: Any) -> Maker:
    """The value itself."""
    return lambda path: value


def choices(names: str) -> Maker:
    """An enumeration, whose members equal their names in lower case."""
    return lambda path: _named(path, enum.StrEnum("Choices", names))


def answers(value: Any) -> Maker:
    """A function that gives the same answer, whatever it is asked."""
    return lambda path: _named(path, lambda *args, **kwargs: value)


no_effect = answers(None)


def passes_through(path: str) -> Callable[..., Any]:
    """A function or decorator that returns what it would have compiled or marked. It may be given options first."""

    def function(*args: Any, **options: Any) -> Any:
        subjects = [*args[:1], *(options[name] for name in ("obj", "func", "fn", "mod", "fwd") if name in options)]
        return subjects[0] if subjects and not isinstance(subjects[0], (bool, type(None))) else function

    return _named(path, function)


def registers(path: str) -> Callable[..., Any]:
    """A decorator with arguments, which would have told a compiler about the function."""
    return _named(path, lambda *args, **kwargs: lambda function: function)


class _Block(contextlib.nullcontext[None], contextlib.ContextDecorator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def empty_block(path: str) -> type:
    """A context manager and decorator with no effect."""
    return _named(path, type("Block", (_Block,), {}))


def unsupported(reason: str) -> Maker:
    """A class that can be imported, subclassed and tested for. Calling it raises, with the reason."""

    def make(path: str) -> type:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"microdl, which is standing in for PyTorch, has no {path}: {reason}")

        namespace = {"__new__": refuse, "__class_getitem__": lambda cls, item: cls}
        return _named(path, type("Unsupported", (), namespace))

    return make


class AbsentType:
    """An element type that microdl lacks. It can be compared and put in a table; every op refuses it."""

    def __init__(self, path: str) -> None:
        self._path, self.name = path, path.rpartition(".")[2]

    @property
    def numpy(self) -> np.dtype[Any]:
        """The same type in NumPy, from which `finfo` and `iinfo` read its limits."""
        importlib.import_module("ml_dtypes")  # teaches NumPy the names of the 8-bit floats
        return np.dtype(self.name)

    def __repr__(self) -> str:
        return f"{self._path} (which microdl does not have)"


def _named(path: str, value: Any) -> Any:
    value.__module__, _, value.__name__ = path.rpartition(".")
    value.__qualname__ = value.__name__
    return value
