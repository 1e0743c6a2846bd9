"""The recorded graph: a node for each op whose result needs a gradient."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine.state import state, switched
from microdl._engine.variable import Hooks, Memory, Variable, wrap
from microdl._errors import ShapeError

if TYPE_CHECKING:
    from microdl._engine.plan import Plan
    from microdl._tensor import Tensor

_counter = itertools.count()


class Node:
    """One recorded step, known to users as `grad_fn`.

    `edges` leads to the node of each input that needs a gradient, or to the input itself if it is a leaf. A node never
    holds its own result, so graphs are freed without the cycle collector.
    """

    hooks: Hooks | None = None  # run on the result's gradient
    retainer: weakref.ref[Tensor] | None = None  # the result, if it keeps its gradient
    returns_new_tensors = False  # if so, backward may write into the gradients that this node returns
    gate: tuple[float, float] | None = None  # if it is a clamp of just what its edge's op computed: see `Op`

    def __init__(self, edges: list[Node | Tensor]) -> None:
        self.edges = edges
        self.order = next(_counter)  # always later than its inputs'

    def name(self) -> str:
        """What this node differentiates."""
        raise NotImplementedError

    def backward(self, gradient: Any, wanted: Sequence[bool] | None, expendable: bool) -> Sequence[Any]:
        """A gradient or None for each edge. `wanted` may rule some out; an `expendable` gradient may be overwritten."""
        raise NotImplementedError

    def release(self) -> None:
        """Let go of what was saved for backward."""

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """The nodes that this one passes gradients to, each paired with 0 as in PyTorch."""
        return tuple((edge if isinstance(edge, Node) else LeafNode(edge), 0) for edge in self.edges)

    def __repr__(self) -> str:
        return f"<{self.name()}>"


class LeafNode(Node):
    """How a leaf, `variable`, appears in `next_functions`."""

    def __init__(self, variable: Tensor) -> None:
        super().__init__([])
        self.variable = variable

    def name(self) -> str:
        return "AccumulateGrad"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LeafNode) and other.variable is self.variable

    def __hash__(self) -> int:
        return id(self.variable)


class OpNode(Node):
    """An applied Op, with just the values that its rules read. Making one attaches it to the result."""

    returns_new_tensors = True
    refill: Callable[[], None] | None = None  # if its values were dropped to save memory, what computes them again

    def __init__(self, plan: Plan, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        self.plan = plan
        self.sources, kept, dropped = plan.recipe(tuple([args[place]._requires_grad for place in plan.operands]))
        if not self.sources:
            return
        super().__init__([args[place]._node or args[place] for place in self.sources])
        values, result = [*args, *outputs], outputs[0]
        for place in dropped:
            values[place] = None
        if values[plan.arity] is not None:
            values[plan.arity] = _twin(result)
        self.values: list[Any] | None = values
        self.guards = [(place, values[place]._memory, values[place]._memory.version) for place in kept]
        if plan.gated_kernel is not None:
            self.writes = self.count_writes()
        if plan.op.gate is not None and not (args[0]._memory.writes or args[0]._generation):
            self.gate = plan.op.gate(*args[1:])
        result._node, result._requires_grad = self, True

    def name(self) -> str:
        return f"{self.plan.op.name.title().replace('_', '')}Backward"

    def release(self) -> None:
        if self.guards:
            self.values = None

    def count_writes(self) -> int:
        """How often what it saved has been written to, through `.data` too."""
        return sum([memory.writes for _, memory, _ in self.guards])

    def copy_result(self) -> None:
        """Keep a copy of the result, which is all that it saved, in place of the result itself."""
        place = self.plan.arity
        if self.values is not None and self.guards:
            with switched(grad_enabled=False):
                self.values[place], self.guards = self.saved()[place].clone(), [(place, Memory(), 0)]

    def refill_from(self, twin: OpNode) -> None:
        """Take the values that a repeat of this step saved. Those that both read must not have changed in between."""
        self.values, self.refill = twin.saved(), None
        self.guards = [old if old[1] is new[1] else new for old, new in zip(self.guards, twin.guards, strict=True)]
        self.writes = self.count_writes()

    def saved(self) -> list[Any]:
        """[*args, *outputs], with None for each tensor that no rule reads."""
        op = self.plan.op
        if self.refill is not None:
            self.refill()
        if self.values is None:
            raise freed_error(op.name)
        for place, memory, version in self.guards:
            if memory.version != version:
                role = op.parameter_at(place) if place < self.plan.arity else "result"
                raise modified_error(op.name, f"{role} {tuple(self.values[place].shape)}", memory, version)
        return self.values

    def backward(
        self, gradient: Tensor, wanted: Sequence[bool] | None, expendable: bool, kernel: Any = None
    ) -> Sequence[Tensor | None]:
        sources = self.sources if wanted is None else tuple(itertools.compress(self.sources, wanted))
        values, plan, array = self.saved(), self.plan, gradient._array
        if plan.shape is not None and (array.shape != plan.shape or array.dtype != plan.dtype.numpy):
            raise ShapeError(  # native kernels trust the plan
                f"backward through {plan.op.name} needs a gradient of {plan.dtype} {plan.shape}, got {gradient.dtype} "
                f"{array.shape}: was the .data of its result, or of the gradient, replaced?"
            )
        results: Any = NotImplemented
        if plan.backward_kernel is not None and not runs_rules():
            results = self._native(kernel or plan.backward_kernel, values, gradient, sources, expendable)
        if results is NotImplemented:
            results = self._by_rules(values, gradient, sources)
        if wanted is None:
            return results
        found = dict(zip(sources, results, strict=True))
        return [found.get(place) for place in self.sources]

    def backward_through(
        self, clamp: Any, gradient: Tensor, wanted: Sequence[bool] | None, expendable: bool
    ) -> Sequence[Tensor | None]:
        """Backward through a clamp of this node's result and then this node, with no pass over memory for the clamp.

        The kernel `<op>_gated_backward` also takes the clamp's `gate`, and recomputes the result. It cannot decline.
        """
        clamp.saved()  # raises if backward through the clamp alone would have
        return self.backward(gradient, wanted, expendable, functools.partial(self.plan.gated_kernel, gate=clamp.gate))

    def _native(
        self, kernel: Callable[..., Any], values: list[Any], gradient: Tensor, sources: Sequence[int], expendable: bool
    ) -> Any:
        """Call `kernel(g, *args, *outputs, needs=places, overwrite=bool)`, which gives an array for each operand."""
        arrays = [value._array if isinstance(value, Variable) else value for value in values]
        results = kernel(gradient._array, *arrays, needs=sources, overwrite=expendable)
        if results is NotImplemented:
            return results
        return [wrap(results[place], gradient._backend) for place in sources]

    def _by_rules(self, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> list[Tensor | None]:
        plan = self.plan
        if state.grad_enabled and values[plan.arity] is not None:  # a higher order flows through the result too
            values = list(values)
            result = values[plan.arity] = _twin(values[plan.arity])
            result._node, result._requires_grad = self, True
        results = plan.op.vjp(plan, values, gradient, sources)
        # Broadcasting is undone here, once for all ops.
        return [
            each if each is None or each._array.shape == shape else each.sum_to_size(shape)
            for each, shape in zip(results, [plan.specs[place].shape for place in sources], strict=True)
        ]


def runs_rules() -> bool:
    """Whether backward is being recorded, differentiated or traced, so that it must be made of ordinary ops."""
    return bool(state.grad_enabled or state.levels or (state.observer is not None and state.observer.plain))


def _twin(tensor: Tensor) -> Tensor:
    twin = wrap(tensor._array, tensor._backend, tensor._memory)
    twin._tangents = tensor._tangents
    return twin


def freed_error(name: str) -> RuntimeError:
    """The error for a second backward through a node."""
    return RuntimeError(
        f"backward through {name} a second time: the first pass freed what it had saved. "
        "Pass retain_graph=True to the first, or detach() values that carry over between steps"
    )


def modified_error(name: str, what: str, memory: Memory, version: int) -> RuntimeError:
    """The error for a saved value that has since been overwritten."""
    return RuntimeError(
        f"backward through {name} needs its {what}, which has been modified by an inplace operation or an optimizer "
        f"step (it is at version {memory.version}, and was saved at {version}). clone() it before changing it"
    )
