"""Reverse mode: walk the graph from the latest node to the earliest, freeing it on the way."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine.graph import Node, OpNode, runs_rules
from microdl._engine.state import state, switched
from microdl._engine.variable import Hooks, Variable, array_of, is_tensor, wrap
from microdl._errors import DTypeError, ShapeError

if TYPE_CHECKING:
    from microdl._tensor import Tensor

Seeds = Sequence[tuple["Tensor", "Tensor"]]  # (output, its gradient)


class _Walk:
    """One backward pass. A gradient is `owned` when nothing else can see it, so that it may be written into."""

    def __init__(self, seeds: Seeds, targets: Sequence[Tensor] | None) -> None:
        self.queue: list[tuple[int, Node]] = []
        self.pending: dict[int, tuple[Any, bool]] = {}  # id of a node or leaf -> (gradient so far, owned)
        self.leaves: list[Tensor] = []
        self.targets = None if targets is None else {id(_edge_of(target)) for target in targets}
        self.needed = None if self.targets is None else _leading_to(self.targets, [_edge_of(y) for y, _ in seeds])
        self.found: dict[int, Tensor] = {}  # the gradients of the targets
        self.may_own = not (state.grad_enabled or state.levels)
        for output, gradient in seeds:
            self._send(_edge_of(output), gradient, owned=False)

    def run(self, retain_graph: bool) -> None:
        while self.queue:
            self._visit(heapq.heappop(self.queue)[1], retain_graph)
        for leaf in self.leaves:
            gradient, owned = self.pending.pop(id(leaf))
            if leaf._hooks:
                gradient, owned = _run_hooks(leaf._hooks, gradient), False
            if self.targets is not None:
                self.found[id(leaf)] = gradient
            elif leaf._requires_grad:
                accumulate(leaf, gradient, owned)

    def _visit(self, node: Node, retain_graph: bool) -> None:
        gradient, owned = self.pending.pop(id(node))
        if node.hooks:
            gradient, owned = _run_hooks(node.hooks, gradient), False
        if node.retainer is not None and self.targets is None and (retainer := node.retainer()) is not None:
            accumulate(retainer, gradient, owned=False)
        if self.targets is not None and id(node) in self.targets:
            self.found[id(node)], owned = gradient, False
        if type(node) is OpNode and node.plan.op.put_back is not None and self._add_to_part(node, gradient):
            return
        clamp, step, wanted = None, node.backward, None
        if node.gate is not None and (maker := self._fusable_edge(node)) is not None:
            clamp, node, step = node, maker, functools.partial(maker.backward_through, node)
        if self.needed is not None:
            wanted = [id(edge) in self.needed for edge in node.edges]
            if not any(wanted):
                return
        if state.observer is None:
            results = step(gradient, wanted, owned)
        else:
            results = state.observer.node(node, functools.partial(step, gradient, wanted, owned))
        if not retain_graph:
            node.release()
            if clamp is not None:
                clamp.release()
        trusted, handed_on = self.may_own and node.returns_new_tensors, owned and len(node.edges) == 1
        for edge, result in zip(node.edges, results, strict=True):
            if result is not None:
                new = trusted and (handed_on or result._memory is not gradient._memory)
                self._send(edge, result, owned=new and 0 not in result._array.strides)

    def _add_to_part(self, view: OpNode, gradient: Tensor) -> bool:
        """Add a slice's gradient straight into its parent's, if that is owned, to spare a pass over the whole."""
        plan, (total, owned) = view.plan, self.pending.get(id(view.edges[0]), (gradient, False))
        if not owned or state.observer is not None or gradient.shape != plan.shape or gradient.numel() == total.numel():
            return False
        plan.op(total, *view.saved()[1 : plan.arity]).add_(gradient)
        return True

    def _fusable_edge(self, clamp: Node) -> OpNode | None:
        """The node before a clamp, if one kernel can do both and nothing else adds to or reads the gradient between.

        That kernel recomputes what was clamped, so the values that it came from must be untouched.
        """
        node = clamp.edges[0]
        if not isinstance(node, OpNode) or node.plan.gated_kernel is None or runs_rules():
            return None
        shared = id(node) in self.pending or (self.queue and self.queue[0][1].order > node.order)
        watched = node.hooks or node.retainer is not None or id(node) in (self.targets or ())
        return None if shared or watched or node.count_writes() != node.writes else node

    def _send(self, edge: Node | Tensor, gradient: Any, owned: bool) -> None:
        if self.needed is not None and id(edge) not in self.needed:
            return
        if owned and gradient._view is not None:
            gradient = wrap(gradient._array, gradient._backend)  # cut loose, so that writes stop here
        if id(edge) in self.pending:
            earlier, earlier_owned = self.pending[id(edge)]
            if earlier_owned or owned:
                gradient, owned = earlier.add_(gradient) if earlier_owned else gradient.add_(earlier), True
            else:
                gradient = earlier + gradient
                owned = self.may_own and isinstance(gradient, Variable)
        elif isinstance(edge, Node):
            heapq.heappush(self.queue, (-edge.order, edge))
        else:
            self.leaves.append(edge)
        self.pending[id(edge)] = gradient, owned


def backward(seeds: Seeds, retain_graph: bool, create_graph: bool, inputs: Sequence[Tensor] | None = None) -> None:
    """Add to the `.grad` of each of `inputs`; by default, of every leaf that the seeds reach."""
    with switched(grad_enabled=create_graph, after_backward=[]):
        if inputs is None:
            _Walk(seeds, None).run(retain_graph)
        else:
            distinct = list({id(each): each for each in inputs}.values())
            if not distinct or not all(each.requires_grad for each in distinct):
                raise RuntimeError("backward needs `inputs` to hold at least one tensor, each requiring grad")
            for tensor, gradient in zip(distinct, gradients(seeds, distinct, retain_graph, create_graph), strict=True):
                if gradient is not None:
                    accumulate(tensor, gradient, owned=False)
        for callback in state.after_backward:
            callback()


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a hook: run `callback` when this backward pass has set every `.grad`."""
    state.after_backward.append(callback)


def gradients(seeds: Seeds, inputs: Sequence[Tensor], retain_graph: bool, create_graph: bool) -> list[Tensor | None]:
    """The gradient of each of `inputs`, or None where the seeds do not reach it. No `.grad` changes."""
    with switched(grad_enabled=create_graph):
        walk = _Walk(seeds, inputs)
        walk.run(retain_graph)
    return [walk.found.get(id(_edge_of(each))) for each in inputs]


def seed_for(output: Tensor, gradient: Tensor | None) -> tuple[Tensor, Tensor]:
    """Check the gradient that a user gave for `output`; a single number needs none."""
    if not output.requires_grad:
        raise RuntimeError(
            "backward needs a tensor that requires grad, but this one has no grad_fn: "
            "was it computed under no_grad, or from tensors that do not require grad?"
        )
    shape = output._array.shape
    if gradient is None:
        if output._array.size != 1:
            raise ShapeError(f"backward needs a scalar output or an explicit gradient, got an output of shape {shape}")
        return output, wrap(output._backend.xp.ones(shape, output._array.dtype), output._backend)
    if not is_tensor(gradient):
        raise TypeError(f"backward needs a Tensor as the gradient, got {type(gradient).__name__}")
    if array_of(gradient).shape != shape or gradient._backend is not output._backend:
        raise ShapeError(
            f"backward needs a gradient of shape {shape} on {output.device}, "
            f"got {gradient._array.shape} on {gradient.device}"
        )
    return output, gradient if gradient._array.dtype == output._array.dtype else gradient.to(output.dtype)


def accumulate(tensor: Tensor, gradient: Tensor, owned: bool) -> None:
    """Add to `tensor.grad`, which no other tensor shares, and which is C-contiguous if the tensor is."""
    array, change = tensor._array, gradient._array
    if change.shape != array.shape or change.dtype != array.dtype:
        raise ShapeError(f"a tensor of {array.dtype} {array.shape} got a gradient of {change.dtype} {change.shape}")
    if tensor._grad is not None:
        tensor._grad = tensor._grad + gradient if state.grad_enabled else tensor._grad.add_(gradient)
    elif owned and (change.flags.c_contiguous or not array.flags.c_contiguous):
        tensor._grad = gradient
    else:
        tensor._grad = gradient._packed_copy() if array.flags.c_contiguous else gradient.clone()


def tape(root: Tensor) -> list[Node | Tensor]:
    """Every node and leaf that `root` depends on, once each, each before its inputs."""
    reached = _reachable([_edge_of(root)])
    return sorted(reached, key=lambda edge: -edge.order if isinstance(edge, Node) else 1)


def _edge_of(tensor: Tensor) -> Node | Tensor:
    if tensor._view is not None:
        tensor._refresh()
    return tensor._node or tensor


def _reachable(roots: Iterable[Node | Tensor]) -> list[Node | Tensor]:
    reached = {id(root): root for root in roots}
    stack = list(reached.values())
    while stack:
        node = stack.pop()
        if isinstance(node, Node):
            fresh = {id(edge): edge for edge in node.edges if id(edge) not in reached}
            reached.update(fresh)
            stack.extend(fresh.values())
    return list(reached.values())


def _leading_to(targets: set[int], roots: Iterable[Node | Tensor]) -> set[int]:
    """The ids of the targets and of every node on a path from the roots to one of them."""
    needed = set(targets)
    for node in sorted((each for each in _reachable(roots) if isinstance(each, Node)), key=lambda each: each.order):
        if any(id(edge) in needed for edge in node.edges):
            needed.add(id(node))
    return needed


def _run_hooks(hooks: Hooks, gradient: Tensor) -> Tensor:
    if 0 in gradient._array.strides:  # the gradient of a mean repeats its elements, and a hook may write to them
        gradient = gradient.clone()
    for hook in list(hooks.values()):
        changed = hook(gradient)
        if changed is None:
            continue
        if not is_tensor(changed) or changed.dtype is not gradient.dtype or changed.device != gradient.device:
            raise DTypeError(f"a hook must return None or a {gradient.dtype} Tensor on {gradient.device}: {hook!r}")
        if changed.shape != gradient.shape:
            raise ShapeError(f"a hook was given a gradient of shape {gradient.shape} and returned {changed.shape}")
        gradient = changed
    return gradient
