"""What the engine knows of a tensor. `Tensor` adds the methods."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from microdl._engine.state import state, switched

if TYPE_CHECKING:
    import numpy as np

    from microdl._engine.graph import Node
    from microdl._engine.kinds import ViewOp
    from microdl._kernels.backend import Array, Backend
    from microdl._tensor import Tensor

Hooks = dict[object, Callable[..., Any]]


class Memory:
    """The write counts shared by a tensor, its views and its detached aliases."""

    version = 0  # writes that spoil a value saved for backward
    writes = 0  # all writes, those through `.data` too: they make views stale


@dataclass(slots=True)
class View:
    """How a tensor derives from its parent, so that it can be derived again after a write."""

    parent: Tensor
    op: ViewOp
    options: tuple[Any, ...]
    recorded: bool  # whether grad mode was on
    seen: int  # the memory's `writes` when it was last derived
    generation: int  # the parent's; once that moves on, the tie is cut


class Variable:
    """An array with its place in the graph. Most tensors leave the rarer fields at their class defaults."""

    tensor_class: ClassVar[type[Tensor]]

    _array: Array
    _backend: Backend
    _memory: Memory
    _view: View | None
    _requires_grad: bool
    _node: Node | None = None  # what made it; None for a leaf
    _grad: Tensor | None = None
    _hooks: Hooks | None = None  # a leaf's; any other tensor's are on its node
    _tangents: dict[int, Tensor] | None = None  # by forward-mode level
    _generation = 0  # how often it has been given other data or another shape
    _versioned = True  # False for `.data`, whose writes backward does not see

    def _refresh(self) -> None:
        """Bring a view's values and graph node up to date with writes made through other tensors."""
        stale = []
        tensor = self
        while (view := tensor._view) is not None and view.seen != tensor._memory.writes:
            if view.generation != view.parent._generation:
                tensor._view = None
                break
            stale.append((tensor, view))
            tensor = view.parent
        for tensor, view in reversed(stale):
            with switched(grad_enabled=view.recorded):
                fresh = view.op(view.parent, *view.options)
            tensor._array, view.seen = fresh._array, tensor._memory.writes
            if tensor._node is not None and fresh._node is not None and tensor._node.edges[0] is fresh._node.edges[0]:
                tensor._tangents = fresh._tangents  # only values changed, so its node and that node's hooks stand
            elif tensor._node is not None or not tensor._requires_grad:  # a leaf stays a leaf
                tensor._take_history(fresh)

    def _take_history(self, other: Variable) -> None:
        """Stand where `other` stands in the graph."""
        if self._node is not None and other._node is not None and self._node.retainer is not None:
            other._node.retainer, self._node.retainer = self._node.retainer, None
        self._node, self._requires_grad, self._tangents = other._node, other._requires_grad, other._tangents


def wrap(array: Array, backend: Backend, memory: Memory | None = None) -> Tensor:
    """A tensor over `array`, with no history."""
    tensor = object.__new__(Variable.tensor_class)
    tensor._array = array
    tensor._backend = backend
    tensor._memory = memory or Memory()
    tensor._view = None
    tensor._requires_grad = False
    return tensor


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether `obj` is a Tensor."""
    return isinstance(obj, Variable)


def array_of(tensor: Tensor) -> Array:
    """The tensor's current array."""
    if tensor._view is not None:
        tensor._refresh()
    return tensor._array


def values_of(tensor: Tensor) -> np.ndarray:
    """The tensor's values on the host, for use outside the ops."""
    if state.observer is not None:
        state.observer.read(tensor)
    return tensor._backend.download(array_of(tensor))
