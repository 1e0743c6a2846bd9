"""The tensors that a Module keeps track of."""

from __future__ import annotations

from typing import Any, Self

from microdl._ops.creation import empty
from microdl._tensor import Tensor

__all__ = ["Buffer", "Parameter"]


def _sharing(cls: type[Tensor], data: Tensor | None) -> Any:
    """A new `cls` with the memory of `data`, but not its history."""
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"{cls.__name__} needs a Tensor, got {type(data).__name__}")
    tensor = object.__new__(cls)
    tensor._adopt(empty(0) if data is None else data)
    return tensor


class Parameter(Tensor):
    """A tensor to be learned. Assigned to an attribute of a Module, it joins that module's `parameters()`."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        return _sharing(cls, data).requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that is state but is not learned. Assigning it to an attribute of a Module calls `register_buffer`."""

    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        buffer = _sharing(cls, data)
        buffer.persistent = persistent
        return buffer
