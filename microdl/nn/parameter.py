"""The tensors that a Module keeps track of."""

from __future__ import annotations

from typing import Self

from microdl._ops.creation import empty
from microdl._ops.publishing import no_override
from microdl._tensor import Tensor

__all__ = ["Buffer", "Parameter"]


class Parameter(Tensor):
    """A tensor to be learned. Assigned to an attribute of a Module, it joins that module's `parameters()`."""

    __torch_function__ = staticmethod(no_override)

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        return Tensor._make_subclass(cls, empty(0) if data is None else data, requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that is state but is not learned. Assigning it to an attribute of a Module calls `register_buffer`."""

    __torch_function__ = staticmethod(no_override)
    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        buffer = Tensor._make_subclass(cls, empty(0) if data is None else data)
        buffer.persistent = persistent
        return buffer
