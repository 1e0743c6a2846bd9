"""Making `import torch` give microdl.

Each `torch.x` is a module of its own that shows the names of `microdl.x`, and beside them those that `names.py` lists.
So microdl's own modules stay as they are, and `torch.save` can differ from `microdl.save`.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from microdl import _dtype
from microdl._compat import names
from microdl._compat.advice import advice

_SOURCES = {"torch": "microdl", "torchvision": "microdl.vision"}
_ENTRANCES = Path(__file__).with_name("entrances")


def as_torch() -> None:
    """Make `import torch` give microdl, in this process and in those that it starts.

    Call it before anything imports PyTorch. `torchvision` is the installed one, or else `microdl.vision`.
    """
    if _Finder.packages:
        return
    if sys.modules.get("torch") is not None:
        raise RuntimeError(
            "microdl cannot stand in for PyTorch, because `torch` is already imported. Call microdl.as_torch() before "
            "anything imports it (in a notebook, restart the kernel first), or run `python -m microdl script.py`"
        )
    spec = importlib.util.find_spec("torchvision")
    for package in _SOURCES:  # None there would forbid the import
        if package in sys.modules and sys.modules[package] is None:
            del sys.modules[package]
    real = spec is not None and spec.origin is not None and not Path(spec.origin).is_relative_to(_ENTRANCES)
    _Finder.packages = ["torch"] if real else ["torch", "torchvision"]
    sys.meta_path.insert(0, _Finder)
    _dtype.prefix = "torch"

    # A child inherits one of these two paths, and finds on it a `torch` that calls this function.
    folders = [str(_ENTRANCES / package) for package in _Finder.packages]
    sys.path[1:1] = [folder for folder in folders if folder not in sys.path]
    inherited = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each and each not in folders]
    os.environ["PYTHONPATH"] = os.pathsep.join(folders + inherited)


def enter(package: str) -> None:
    """Put the alias in the place of the entrance that a child process is importing."""
    del sys.modules[package]
    as_torch()
    importlib.import_module(package)


def aliased_packages() -> dict[str, str]:
    """The packages that stand for one of microdl's, each with that one."""
    return {package: _SOURCES[package] for package in _Finder.packages}


def _source_of(path: str) -> str | None:
    """The name of the module of microdl that an alias shows, if there is one."""
    package, dot, rest = path.partition(".")
    source = _SOURCES[package] + dot + rest
    try:
        return source if importlib.util.find_spec(source) else None
    except ModuleNotFoundError:  # nor is there its parent
        return None


class Alias(ModuleType):
    """A module of `torch`."""

    __slots__ = ("_source",)
    _source: ModuleType | None

    def __getattr__(self, name: str) -> Any:
        path, source = self.__name__, self._source
        if name in names.REPLACED.get(path, ()):
            return vars(self).setdefault(name, names.provide(path, name))
        value = getattr(source, name, self) if source else self
        is_submodule = isinstance(value, ModuleType) and value.__name__ == _source_of(f"{path}.{name}")
        if value is not self and not is_submodule:
            return vars(self).setdefault(name, value) if callable(value) else value  # a plain value may yet change
        if name in names.listed(path):
            return vars(self).setdefault(name, names.provide(path, name))
        if not name.startswith("__") and _Finder.find_spec(f"{path}.{name}"):
            return importlib.import_module(f"{path}.{name}")
        if name == "__all__":
            return [each for each in names.listed(path) if not each.startswith("_")]
        hint = advice(source.__name__, name) if source else ""
        raise AttributeError(f"module {path!r} has no attribute {name!r} (it is microdl, standing in for it){hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._shows(name):
            if not (isinstance(value, Alias) and name in names.listed(self.__name__)):
                super().__setattr__(name, value)
        elif not isinstance(value, Alias):  # a switch, or a program's patch, which microdl's own calls must see too
            setattr(self._source, name, value)
            vars(self).pop(name, None)
            getattr(self, name)
        elif isinstance(getattr(self._source, name), ModuleType):  # but `weight_norm` stays the function
            super().__setattr__(name, value)

    def _shows(self, name: str) -> bool:
        replaced = name.startswith("__") or name in names.REPLACED.get(self.__name__, ())
        return not replaced and self._source is not None and hasattr(self._source, name)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *(dir(self._source) if self._source else ()), *names.listed(self.__name__)})


class _Finder:
    """Finds and makes the aliases. It is asked first, so an installed PyTorch is never reached."""

    packages: list[str] = []  # noqa: RUF012

    @classmethod
    def find_spec(cls, path: str, *args: object) -> importlib.machinery.ModuleSpec | None:
        if path.partition(".")[0] not in cls.packages or not (path in names.MODULES or _source_of(path)):
            return None
        return importlib.machinery.ModuleSpec(path, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> Alias:
        alias, source = Alias(spec.name), _source_of(spec.name)
        ModuleType.__setattr__(alias, "_source", source and importlib.import_module(source))
        return alias

    @staticmethod
    def exec_module(alias: Alias) -> None:
        if source := alias._source:  # programs also look names up in `__dict__`, as in `models.__dict__[name]`
            vars(alias).update(__doc__=source.__doc__, __file__=source.__file__)
            for name in [name for name, value in vars(source).items() if callable(value) and name[0] != "_"]:
                getattr(alias, name)

    @classmethod
    def find_distributions(cls, context: Any = None) -> Iterator[Any]:
        """Libraries ask `importlib.metadata` whether PyTorch is there. A listing, such as pip's, does not show it."""
        if (package := getattr(context, "name", None)) in cls.packages:
            from microdl._compat.version import Distribution

            yield Distribution(package)
