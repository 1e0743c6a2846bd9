"""Reverse mode: walk the graph from the latest node to the earliest, freeing it on the way."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._device import CPU
from microdl._engine.graph import Deferred, Edge, Node, OpNode, runs_rules
from microdl._engine.state import new_lock, state, switched
from microdl._engine.storage import relaid
from microdl._engine.strides import overlaps, preserving
from microdl._engine.variable import Hooks, Variable, edge_of, is_tensor, spec_of, wrap
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import Array
from microdl._kernels.cpu.pointwise import add_each

if TYPE_CHECKING:
    from microdl._tensor import Tensor

Seeds = Sequence[tuple["Tensor", "Tensor"]]  # (output, its gradient)


_accumulating = new_lock()


class _Walk:
    """One backward pass. A gradient is `owned` when nothing else can see it, so that it may be written into."""

    def __init__(self, seeds: Seeds, targets: Sequence[Tensor] | None, retain_graph: bool) -> None:
        self.queue: list[tuple[int, Node]] = []
        self.pending: dict[Node, dict[int, tuple[Any, bool]]] = {}  # for each output: (gradient so far, owned)
        self.leaves: dict[int, tuple[Tensor, Any, bool]] = {}  # by id: (leaf, gradient so far, owned)
        self.targets = set() if targets is None else {id(edge_of(target)[0]) for target in targets}
        self.needed = None if targets is None else _leading_to(self.targets, [output for output, _ in seeds])
        self.found: dict[tuple[int, int], Tensor] = {}  # the gradients of the targets
        self.additions: list[tuple[Array, Array]] = []  # (total, gradient)
        self.retain_graph = retain_graph
        self.may_own, self.may_defer = not (state.grad_enabled or state.levels), not runs_rules()
        for output, gradient in seeds:
            self._send(edge_of(output), gradient, owned=False)

    def run(self) -> None:
        self._add_up()
        while self.queue:
            self._visit(heapq.heappop(self.queue)[1])
            self._add_up()
        for key in list(self.leaves):
            leaf, gradient, owned = self.leaves.pop(key)
            if type(gradient) is Deferred:
                gradient, owned = self._dense(gradient, owned)
            if gradient._backend is CPU and getattr(gradient._array.base, "nbytes", 0) > 2 * gradient._array.nbytes:
                gradient, owned = gradient.clone(), self.may_own  # a piece, as from `cat`, would keep the whole alive
            if leaf._hooks:
                gradient, owned = _run_hooks(leaf._hooks, gradient), False
            if self.needed is not None:
                self.found[id(leaf), 0] = gradient
            elif leaf._requires_grad:
                accumulate(leaf, gradient, owned)

    def _visit(self, node: Node) -> None:
        gradients = {}
        watched = node.hooks or node.retainers or (self.targets and id(node) in self.targets)
        for output, (gradient, owned) in self.pending.pop(node).items():
            if type(gradient) is Deferred and (watched or not node.takes(gradient)):
                gradient, owned = self._dense(gradient, owned)
            if watched:
                gradient, owned = self._show(node, output, gradient), False
            gradients[output] = gradient
        wanted = None if self.needed is None else [id(step) in self.needed for step, _ in node.edges]
        if wanted is not None and not any(wanted):
            return
        if node.defers and self.may_defer and isinstance(node, OpNode):
            self._send(node.edges[0], Deferred(node, gradient, owned), owned=False)
            return
        for edge, result, is_owned in self._through(node, gradients, wanted, owned):
            self._send(edge, result, is_owned)

    def _show(self, node: Node, output: int, gradient: Tensor) -> Tensor:
        """Let hooks, `retain_grad` and the caller see the gradient of one output."""
        if node.hooks and (hooks := node.hooks.get(output)):
            gradient = _run_hooks(hooks, gradient)
        if self.needed is not None:
            self.found[id(node), output] = gradient
        elif node.retainers and output in node.retainers and (retainer := node.retainers[output]()) is not None:
            accumulate(retainer, gradient, owned=False)
        return gradient

    def _through(self, node: Node, gradients: dict[int, Any], wanted: Any, owned: bool) -> list[tuple[Edge, Any, bool]]:
        """Run a node. Each gradient that it gives comes with its edge, and with whether it is owned."""
        if state.observer is None:
            results = node.backward(gradients, wanted, owned)
        else:
            results = state.observer.node(node, functools.partial(node.backward, gradients, wanted, owned))
        gradient: Any = gradients.get(0)
        if type(gradient) is Deferred:
            self._release(gradient.node)
            gradient, owned = gradient.gradient, gradient.expendable
        self._release(node)
        trusted, handed_on, found = self.may_own and node.returns_new_tensors, owned and len(results) == 1, []
        for place, result in enumerate(results):
            if result is not None:
                owned = trusted and (handed_on or result._counter is not gradient._counter)
                if owned and result._strides is not None:
                    owned = not overlaps(result._array.shape, result._strides)
                found.append((node.edges[place], result, owned))
        return found

    def _release(self, node: Node) -> None:
        if not self.retain_graph:
            node.saved.release()

    def _dense(self, gradient: Any, owned: bool) -> tuple[Tensor, bool]:
        if type(gradient) is not Deferred:
            return gradient, owned
        return self._through(gradient.node, {0: gradient.gradient}, None, gradient.expendable)[0][1:]

    def _send(self, edge: Edge, gradient: Any, owned: bool) -> None:
        step, output = edge
        if self.needed is not None and id(step) not in self.needed:
            return
        if isinstance(step, Variable):
            if (key := id(step)) in self.leaves:
                gradient, owned = self._sum(self.leaves[key][1:], (gradient, owned))
            self.leaves[key] = step, gradient, owned
        elif (arrived := self.pending.get(step)) is not None:
            arrived[output] = self._sum(arrived[output], (gradient, owned)) if output in arrived else (gradient, owned)
        else:
            self.pending[step] = {output: (gradient, owned)}
            heapq.heappush(self.queue, (-step.order, step))

    def _sum(self, earlier: tuple[Any, bool], later: tuple[Any, bool]) -> tuple[Tensor, bool]:
        (first, first_owned), (second, second_owned) = earlier, later
        if type(first) is Deferred and type(second) is not Deferred:
            return self._sum(later, earlier)
        first, first_owned = self._dense(first, first_owned)
        if first_owned and type(second) is Deferred and second.node.call.op.add_gradient(first, second):
            self._release(second.node)
            return first, True
        second, second_owned = self._dense(second, second_owned)
        if first_owned or second_owned:
            return self._add_into(first, second) if first_owned else self._add_into(second, first), True
        return first + second, self.may_own

    def _add_into(self, total: Tensor, gradient: Tensor) -> Tensor:
        """`total.add_(gradient)`. Nothing else can see `total`, so on the CPU it waits for the node's other sums."""
        array, other = total._array, gradient._array
        matches = array.shape == other.shape and array.dtype == other.dtype
        if not (matches and total._backend is CPU is gradient._backend and state.observer is None):
            return total.add_(gradient)
        self.additions.append((array, other))
        return total

    def _add_up(self) -> None:
        if self.additions:
            add_each(self.additions)
            self.additions.clear()


def backward(seeds: Seeds, retain_graph: bool, create_graph: bool, inputs: Sequence[Tensor] | None = None) -> None:
    """Add to the `.grad` of each of `inputs`; by default, of every leaf that the seeds reach."""
    with switched(grad_enabled=create_graph, overridable=False, after_backward=[]):
        if inputs is None:
            _Walk(seeds, None, retain_graph).run()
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
    with switched(grad_enabled=create_graph, overridable=False):
        walk = _Walk(seeds, inputs, retain_graph)
        walk.run()
    return [walk.found.get((id(step), output)) for step, output in map(edge_of, inputs)]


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
        (one := output._backend.xp.empty(shape, output._array.dtype)).fill(1)  # a third of the time of `ones`
        return output, wrap(one, output._backend)
    if not is_tensor(gradient):
        raise TypeError(f"backward needs a Tensor as the gradient, got {type(gradient).__name__}")
    if gradient._array.shape != shape or gradient._backend is not output._backend:
        raise ShapeError(
            f"backward needs a gradient of shape {shape} on {output.device}, "
            f"got {gradient._array.shape} on {gradient.device}"
        )
    return output, gradient if gradient._array.dtype == output._array.dtype else gradient.to(output.dtype)


def accumulate(tensor: Tensor, gradient: Tensor, owned: bool) -> None:
    """Add to `tensor.grad`, which no other tensor shares, and which has the strides of the tensor."""
    array, change = tensor._array, gradient._array
    if change.shape != array.shape or change.dtype != array.dtype:
        raise ShapeError(f"a tensor of {array.dtype} {array.shape} got a gradient of {change.dtype} {change.shape}")
    with _accumulating:
        if tensor._grad is not None and not state.grad_enabled:
            tensor._grad.add_(gradient)
            return
        if tensor._grad is not None:
            gradient = tensor._grad + gradient
        elif array.flags.c_contiguous and not (owned and change.flags.c_contiguous):  # as optimizers like it
            gradient = gradient._packed_copy()
        elif not owned:
            gradient = gradient.clone()
        if gradient._storage.array is not None or gradient._strides or tensor._strides:
            gradient = relaid(gradient, tensor._strides and preserving(array.shape, spec_of(tensor)))
        tensor._grad = gradient


def for_users(gradient: Tensor) -> Tensor:
    """The gradient as a contiguous tensor, so that users' code can `view` it and write to it."""
    return gradient if gradient._strides is None else relaid(gradient.clone())


def tape(root: Tensor) -> list[Node | Tensor]:
    """Every node and leaf that `root` depends on, once each, each before its inputs."""
    return sorted(_reachable([root]), key=lambda step: -step.order if isinstance(step, Node) else 1)


def _reachable(roots: Iterable[Tensor]) -> list[Node | Tensor]:
    reached = {id(step): step for step, _ in map(edge_of, roots)}
    stack = list(reached.values())
    while stack:
        node = stack.pop()
        if isinstance(node, Node):
            fresh = {id(step): step for step, _ in node.edges if id(step) not in reached}
            reached.update(fresh)
            stack.extend(fresh.values())
    return list(reached.values())


def _leading_to(targets: set[int], roots: Iterable[Tensor]) -> set[int]:
    """The ids of the targets and of every node on a path from the roots to one of them."""
    needed = set(targets)
    for node in sorted((each for each in _reachable(roots) if isinstance(each, Node)), key=lambda each: each.order):
        if any(id(step) in needed for step, _ in node.edges):
            needed.add(id(node))
    return needed


def _run_hooks(hooks: Hooks, gradient: Tensor) -> Tensor:
    for hook in list(hooks.values()):
        changed = hook(gradient := for_users(gradient))
        if changed is None:
            continue
        if not is_tensor(changed) or changed.dtype is not gradient.dtype or changed.device != gradient.device:
            raise DTypeError(f"a hook must return None or a {gradient.dtype} Tensor on {gradient.device}: {hook!r}")
        if changed.shape != gradient.shape:
            raise ShapeError(f"a hook was given a gradient of shape {gradient.shape} and returned {changed.shape}")
        gradient = changed
    return gradient
