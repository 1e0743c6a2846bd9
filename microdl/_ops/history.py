"""A tensor's part in the graph: starting backward, hooks, detaching, and looking at the tape."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from microdl._engine import Node, ViewOp, is_tensor, reverse, state, storage, writes
from microdl._engine.variable import Counter, Hooks
from microdl._errors import DTypeError, ShapeError
from microdl._ops.conventions import same_shape, same_strides

if TYPE_CHECKING:
    from microdl._tensor import Tensor

Kind = TypeVar("Kind", bound="Tensor")
_LARGE_GRADIENT = 1e6

_detach = ViewOp("detach", lambda xp, input: input[...], same_shape, strides=same_strides, input=None)


class RemovableHandle:
    """A registered hook. `remove()`, or leaving a `with` block, unregisters it."""

    def __init__(self, hooks: Hooks, hook: Callable[..., Any]) -> None:
        self._hooks = hooks
        hooks[self] = hook

    def remove(self) -> None:
        """Unregister the hook."""
        self._hooks.pop(self, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class TapeEntry(NamedTuple):
    """One step of a Wengert list."""

    id: int
    name: str
    inputs: tuple[int, ...]  # the ids of the steps that it was computed from
    node: Node | Tensor  # a grad_fn, or the leaf itself


def backward(
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add this tensor's gradient with respect to each leaf, or each of `inputs`, to that one's `.grad`."""
    targets = None if inputs is None else [inputs] if is_tensor(inputs) else list(inputs)
    keep = create_graph if retain_graph is None else retain_graph
    reverse.backward([reverse.seed_for(input, gradient)], keep, create_graph, targets)


def requires_grad_(input: Kind, requires_grad: bool = True) -> Kind:
    """Choose whether operations on this leaf are recorded."""
    if input.grad_fn is not None and not requires_grad:
        raise RuntimeError("only a leaf can stop requiring grad; use detach() on a computed tensor")
    if requires_grad and not input.is_floating_point():
        raise DTypeError(f"only floating-point tensors can require grad, got {input.dtype}")
    input._requires_grad = bool(requires_grad)
    return input


def set_grad(input: Tensor, gradient: Tensor | None) -> None:
    """`input.grad = gradient`."""
    if gradient is not None:
        if not is_tensor(gradient) or gradient.dtype is not input.dtype or gradient._backend is not input._backend:
            found = f"{gradient.dtype} on {gradient.device}" if is_tensor(gradient) else type(gradient).__name__
            raise DTypeError(f"grad must be None or a Tensor of {input.dtype} on {input.device}, got {found}")
        if gradient.shape != input.shape:
            raise ShapeError(f"grad must have its tensor's shape, {tuple(input.shape)}, got {tuple(gradient.shape)}")
    input._grad = gradient


def set_data(input: Tensor, data: Tensor) -> None:
    """`input.data = data`."""
    if not is_tensor(data) or (input.requires_grad and not data.is_floating_point()):
        raise DTypeError(f"data must be a Tensor that suits requires_grad, got {getattr(data, 'dtype', type(data))}")
    writes.replace_data(input, data)


def detach(input: Tensor) -> Tensor:
    """The same memory, outside the graph."""
    return storage.alias(input) if state.observer is None else _detach(input)  # only observers need an op


def unwatched(input: Tensor) -> Tensor:
    """`input.data`: like `detach()`, but backward does not notice writes made through it."""
    data = input.detach()
    data._counter = Counter()
    return data


def detach_(input: Tensor) -> Tensor:
    """Take this tensor out of the graph."""
    alone = detach(input)
    with storage.lock:
        storage.share(input, alone)
    input._base = None
    input._take_history(alone)
    return input


def with_grad(input: Tensor) -> Tensor:
    """A new leaf over the same memory that requires grad, with a gradient of zeros."""
    leaf = detach(input).requires_grad_()
    leaf._grad = leaf.new_zeros(leaf.shape)
    return leaf


def zero_grad(input: Tensor) -> None:
    """Set this tensor's own gradient to zeros, if it has one."""
    if input._grad is not None:
        input._grad.detach_().zero_()


def _check_tracked(name: str, input: Tensor) -> None:
    if not input.requires_grad:
        raise RuntimeError(f"{name} needs a tensor that requires grad")


def retain_grad(input: Tensor) -> None:
    """Have backward fill this tensor's `.grad` although it is not a leaf."""
    _check_tracked("retain_grad", input)
    if input._node is not None:
        input._node.retainers = {**(input._node.retainers or {}), input._output: weakref.ref(input)}


def register_hook(input: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(gradient)` in backward. A tensor that it returns replaces the gradient."""
    _check_tracked("register_hook", input)
    if input._node is None:
        input._hooks = hooks = {} if input._hooks is None else input._hooks
    else:
        input._node.hooks = input._node.hooks or {}
        hooks = input._node.hooks.setdefault(input._output, {})
    return RemovableHandle(hooks, hook)


def debug(input: Tensor, report: Callable[[Tensor, bool, bool], Any]) -> Tensor:
    """The same values. Backward calls `report(gradient, whether it has a NaN, whether it reaches 1e6)`."""

    def hook(gradient: Tensor) -> None:
        report(gradient, bool(gradient.isnan().any()), bool((gradient >= _LARGE_GRADIENT).any()))

    result = input.clone()
    if result.requires_grad:
        result.register_hook(hook)
    return result


def tape(input: Tensor) -> list[TapeEntry]:
    """The Wengert list: each recorded step and leaf once, this tensor's first, and every step before its inputs."""
    return [
        TapeEntry(id(step), step.name(), tuple(id(each) for each, _ in step.edges), step)
        if isinstance(step, Node)
        else TapeEntry(id(step), "leaf", (), step)
        for step in reverse.tape(input)
    ]
