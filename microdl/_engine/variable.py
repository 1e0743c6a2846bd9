"""What the engine knows of a tensor. `Tensor` adds the methods."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard

from microdl._engine.state import state
from microdl._engine.strides import Spec, Strides, row_major

if TYPE_CHECKING:
    import numpy as np

    from microdl._engine.graph import Edge, Node
    from microdl._engine.op import Op
    from microdl._engine.saved import Saved
    from microdl._kernels.backend import Array, Backend
    from microdl._tensor import Tensor

Hooks = dict[object, Callable[..., Any]]


class Supplied:
    """What `_tensor.py` gives the engine, once it has been defined."""

    tensor_class: type[Tensor]
    read_window: Op  # the ops that tie a view to its base by their strides alone
    write_window: Op


class Storage:
    """The memory that a tensor shares with its views and detached aliases. `storage.py` works on it."""

    writes: int  # of any kind that microdl can see
    exposed: bool  # whether a pointer has left, so that there may be others
    borrower: weakref.ref[Saved] | None  # who must copy the values before they change
    # The rest is filled in when a second tensor first shares it.
    array: Array  # all of it, as the first tensor had it
    strides: Strides  # and that one's strides
    followers: dict[int, weakref.ref[Tensor]] | None  # while it lies in another order: the tensors over it

    def __init__(self) -> None:
        self.writes, self.exposed = 0, False
        self.borrower = self.array = self.followers = None


class Counter:
    """The writes that backward must know of. Views and `detach()` share one, and `.data` has its own."""

    def __init__(self) -> None:
        self.count = 0


class Variable:
    """An array, the strides that PyTorch would give it, and its place in the graph.

    The array always holds the current values, in whatever order the kernels found quickest.
    The fields are slots because a tensor's `__dict__` is its user's: libraries copy it, and replace it whole.
    """

    __slots__ = (
        "_array", "_backend", "_base", "_counter", "_grad", "_hooks", "_node", "_offset", "_output", "_requires_grad",
        "_seen", "_storage", "_strides", "_tangents",
    )  # fmt: skip

    _array: Array
    _backend: Backend
    _storage: Storage
    _counter: Counter
    _strides: Strides | None  # None if they are `row_major`
    _offset: int
    _base: Tensor | None  # for a view, the tensor at the start of its chain
    _seen: int | None  # the count at which a view's history was right; None if it was made under no_grad
    _requires_grad: bool
    _node: Node | None  # what made it; None for a leaf
    _output: int  # which of the node's outputs it is
    _grad: Tensor | None
    _hooks: Hooks | None  # a leaf's; any other tensor's are on its node
    _tangents: dict[int, Tensor] | None  # by forward-mode level

    def _refresh(self) -> None:
        """After a write, derive a view's history afresh from its base. Its values need nothing."""
        if self._seen is not None and self._seen != self._counter.count and (base := self._base) is not None:
            self._seen = self._counter.count
            is_leaf = self._requires_grad and self._node is None  # and stays one
            if not is_leaf and (base._requires_grad or base._tangents or self._node or self._tangents):
                Supplied.read_window.retell(self, (base, *window_in(base, self)))

    def _take_history(self, other: Variable, recording: bool = True) -> None:
        """Stand where `other` stands in the graph. If nothing is being recorded, only the tangents change."""
        self._tangents = other._tangents
        if not recording:
            return
        node, new_node = self._node, other._node
        if node is not None and node.retainers and self._output in node.retainers and new_node is not None:
            new_node.retainers = {**(new_node.retainers or {}), other._output: node.retainers.pop(self._output)}
        self._node, self._output, self._requires_grad = new_node, other._output, other._requires_grad


def blank(kind: type[Tensor]) -> Tensor:
    """A tensor with no history, and as yet no memory."""
    tensor = Variable.__new__(kind)
    tensor._base = tensor._seen = tensor._node = tensor._grad = tensor._hooks = tensor._tangents = None
    tensor._requires_grad, tensor._output = False, 0
    return tensor


def wrap(array: Array, backend: Backend, strides: Strides | None = None) -> Tensor:
    """A tensor over a new `array`, with no history. It counts as contiguous however the array lies."""
    tensor = blank(Supplied.tensor_class)
    tensor._array = array
    tensor._backend = backend
    tensor._storage = Storage()
    tensor._counter = Counter()
    tensor._strides = strides
    tensor._offset = 0
    return tensor


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether `obj` is a Tensor."""
    return isinstance(obj, Variable)


def strides_of(tensor: Variable) -> Strides:
    """The strides that users see."""
    return row_major(tensor._array.shape) if tensor._strides is None else tensor._strides


def spec_of(tensor: Tensor) -> Spec:
    """All but the values."""
    return Spec(tensor._array.shape, tensor.dtype, tensor.device, strides_of(tensor))


def window_in(base: Variable, view: Variable) -> tuple[Strides, tuple[int, ...], Strides, int]:
    """Where a view lies in its base: the base's strides, then the view's shape, strides and distance from it."""
    return strides_of(base), view._array.shape, strides_of(view), view._offset - base._offset


def edge_of(tensor: Tensor) -> Edge:
    """Where the tensor's gradient goes."""
    if tensor._base is not None:
        tensor._refresh()
    return tensor._node or tensor, tensor._output


def array_of(tensor: Tensor) -> Array:
    """The tensor's array, on its device and in any order. It is good until the tensor is next used."""
    return tensor._array


def values_of(tensor: Tensor) -> np.ndarray:
    """The tensor's values on the host, to be read outside the ops."""
    if state.observer is not None:
        state.observer.read(tensor)
    return tensor._backend.download(tensor._array)
