"""The tensors that a Module keeps track of."""

from __future__ import annotations

from typing import Any, Self

from microdl._creation import empty
from microdl._tensor import Tensor

__all__ = ["Buffer", "Parameter"]


class _Member(Tensor):
    """A tensor that shares the data of another, but not its history."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(cls)

    def __init__(self, data: Tensor | None) -> None:
        if data is not None and not isinstance(data, Tensor):
            raise TypeError(f"{type(self).__name__} needs a Tensor, got {type(data).__name__}")
        self._adopt(empty(0) if data is None else data)


class Parameter(_Member):
    """A tensor to be learned. Assigned to an attribute of a Module, it joins that module's `parameters()`."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        super().__init__(data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(_Member):
    """A tensor that is state but is not learned. Assigning it to an attribute of a Module calls `register_buffer`."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        super().__init__(data)
        self.persistent = persistent
