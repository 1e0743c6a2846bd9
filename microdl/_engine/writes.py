"""Writing in place, and the aliases through which a write is seen.

An in-place op is the ordinary op given an output buffer. A write to a view is then carried up to each of its parents,
in values where the view is a copy and in the graph where gradients flow. Other views notice that they are stale when
they are next read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from microdl._dtype import can_cast
from microdl._engine.graph import OpNode
from microdl._engine.state import state
from microdl._engine.variable import View, array_of, is_tensor, wrap
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import META

if TYPE_CHECKING:
    from microdl._engine.op import Op
    from microdl._engine.plan import Plan
    from microdl._tensor import Tensor


def write(target: Tensor, op: Op, args: tuple[Any, ...]) -> Tensor:
    """Make `target` the result of `op(*args)`."""
    if not is_tensor(target):
        raise TypeError(f"{op.name} needs a Tensor to write into, got {type(target).__name__}")
    array, memory = array_of(target), target._memory
    plan, args, arrays, tracked = op.prepare(args)
    if plan.shape != array.shape:
        if not array.size and not any(arg is target for arg in args):  # an empty `out=` takes any shape
            return write(target.resize_(plan.shape), op, args)
        raise ShapeError(f"{op.name} gives shape {plan.shape}, which cannot be written into {array.shape}")
    if plan.dtype.numpy != array.dtype or plan.backend is not target._backend:
        if not can_cast(plan.dtype, target.dtype):
            raise DTypeError(f"{op.name} gives {plan.dtype}, which cannot be written into a tensor of {target.dtype}")
        return target.copy_(op(*args))
    chain = [] if target._view is None else lineage(target)
    _check_writable(op.name, target, chain, tracked)
    followed = bool(state.levels) or (state.grad_enabled and (tracked or target._requires_grad))

    node = (chain[-1][1].parent if chain else target)._node
    if type(node) is OpNode and node.plan.op.spares_result:
        node.copy_result()
    memory.version += target._versioned  # before the op, which may save its result
    _store(target, op, plan, args, arrays, tracked)
    for child, view in chain:
        if followed or state.observer is not None or not _shares_memory(child):
            back, back_args = view.op.put_back(view.parent, child, *view.options)  # type: ignore[misc]
            _store(view.parent, back, *back.prepare(back_args))
    memory.writes += 1
    for _, view in chain:
        view.seen = memory.writes
    return target


def _store(target: Tensor, op: Op, plan: Plan, args: tuple[Any, ...], arrays: list[Any], tracked: bool) -> None:
    """Run a prepared call into `target`. Copy first the arguments that alias it, and itself if a rule reads it."""
    grad_enabled, levels = state.grad_enabled, state.levels
    read: tuple[int, ...] = ()
    if levels or (tracked and grad_enabled):
        read = plan.recipe(tuple([bool(levels) or args[place]._requires_grad for place in plan.operands])).kept
    for place in plan.specs:
        if args[place]._memory is target._memory and (args[place] is not target or place in read):
            args = (*args[:place], args[place].clone(), *args[place + 1 :])
            arrays[place] = args[place]._array
    result = op.run(plan, args, arrays, tracked, target)[0]
    if grad_enabled:
        target._take_history(result)
    elif levels:
        target._tangents = result._tangents


def count_write(tensor: Tensor) -> None:
    """Note that something other than an op has changed the tensor's values."""
    memory = tensor._memory
    memory.version += tensor._versioned
    memory.writes += 1


def lineage(tensor: Tensor) -> list[tuple[Tensor, View]]:
    """The tensor and each ancestor that is a view, with its record."""
    chain = []
    while (view := tensor._view) is not None and view.generation == view.parent._generation:
        chain.append((tensor, view))
        tensor = view.parent
    return chain


def _shares_memory(tensor: Tensor) -> bool:
    assert tensor._view is not None
    return bool(tensor._backend.xp.may_share_memory(tensor._array, tensor._view.parent._array))


def _check_writable(name: str, target: Tensor, chain: list[tuple[Tensor, View]], tracked: bool) -> None:
    recording, leaf = state.grad_enabled, target._requires_grad and target._node is None
    for _, view in chain:
        parent = view.parent
        if view.op.put_back is None:
            raise RuntimeError(f"in-place {name} on the result of {view.op.name}, whose elements repeat; clone() it")
        leaf = leaf or (parent._requires_grad and parent._node is None)
        if recording and not view.recorded and (tracked or parent._requires_grad):
            raise RuntimeError(f"in-place {name} needs gradients, but writes to a view that was made under no_grad()")
    if not getattr(target._array.flags, "writeable", True) and target._backend is not META:
        raise RuntimeError(f"in-place {name} on a tensor whose memory is read-only; clone() it first")
    if recording and leaf:
        raise RuntimeError(
            f"a leaf Variable that requires grad, or a view of one, is being used in an in-place operation ({name}); "
            "do it under no_grad(), or on a clone()"
        )


def detached(tensor: Tensor, versioned: bool = True) -> Tensor:
    """An alias of `tensor` outside the graph.

    A view's ancestors hold the graph, so the alias gets detached ancestors of its own.
    """

    def alias(original: Tensor) -> Tensor:
        result = wrap(array_of(original), original._backend, original._memory)
        result._versioned = versioned and original._versioned
        return result

    first = current = alias(tensor)
    for _, view in lineage(tensor):
        parent = alias(view.parent)
        current._view, current = View(parent, view.op, view.options, True, view.seen, 0), parent
    return first


def rearrange(tensor: Tensor, view_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Make `tensor` a view of its former self, as `unsqueeze_` does."""
    if state.grad_enabled and tensor.requires_grad and tensor._node is None:
        raise RuntimeError("a leaf Variable that requires grad cannot change shape in place; do it under no_grad()")
    former = wrap(array_of(tensor), tensor._backend)
    vars(former).update(vars(tensor))
    result = view_of(former)
    tensor._memory.version += 1  # nodes that saved it were planned for the old shape
    tensor._generation += 1
    tensor._array, tensor._view = result._array, result._view
    if state.grad_enabled:
        tensor._take_history(result)
    return tensor


def replace_data(tensor: Tensor, source: Tensor) -> None:
    """Make `tensor` hold the array of `source`, keeping its place in the graph: `tensor.data = source`."""
    old, new = array_of(tensor), array_of(source)
    if old is new:
        return
    if (old.shape, old.dtype, tensor._backend) != (new.shape, new.dtype, source._backend):
        tensor._memory.version += 1  # nodes that saved it were planned for the old array
    tensor._generation += 1
    tensor._memory.writes += 1
    tensor._array, tensor._backend, tensor._view = new, source._backend, None
