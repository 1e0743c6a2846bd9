"""Enough of PyTorch's registry of C++ ops for torchvision to import. Its ops raise when they are called."""

import enum
import os
from pathlib import Path
from typing import Any

from microdl._compat.stand_ins import registers, unsupported

_native = unsupported("it cannot run an op that was compiled against PyTorch")


def load_library(path: str | os.PathLike[str]) -> None:
    """Load nothing. torchvision is not told so, because its own error would advise installing it again."""
    if Path(path).parent.name != "torchvision":
        raise OSError(f"microdl, which is standing in for PyTorch, cannot load the C++ extension {path}")


class _Namespace:
    """The ops of one of torchvision's extensions."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        op = _native(f"torch.ops.{self._name}.{name}")
        op.default = op
        return op

    def _cuda_version(self) -> int:
        return -1


torchvision, image = _Namespace("torchvision"), _Namespace("image")


class Library:
    """Takes further kernels for C++ ops, which never run. A new op cannot be defined."""

    define = _native("torch.library.Library.define")

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        self.ns = ns

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        """No effect."""


def custom_op(name: str, fn: Any = None, /, **options: Any) -> Any:
    """An op that raises when it is called, or a decorator that makes one. Libraries define these on import."""
    op: Any = unsupported("it cannot register new ops; write a torch.autograd.Function")(f"torch.ops.{name}")
    op.register_fake = op.register_autograd = registers("torch.library.register")
    return (lambda function: op) if fn is None else op


DispatchKey = enum.Flag("DispatchKey", ["AutocastCPU", "AutocastCUDA", "AutocastXPU"])
DispatchKeySet = DispatchKey  # flags are their own sets
