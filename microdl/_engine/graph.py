"""The recorded graph: a node for each step whose results need a gradient."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine.saved import Saved
from microdl._engine.state import state
from microdl._engine.variable import Hooks, array_of, edge_of, wrap
from microdl._errors import ShapeError
from microdl._kernels.mode import mode

if TYPE_CHECKING:
    from microdl._engine.call import Call
    from microdl._tensor import Tensor

Edge = tuple["Node | Tensor", int]  # a node and one of its outputs, or a leaf and 0

_counter = itertools.count()


class Node:
    """One recorded step, known to users as `grad_fn`.

    `edges` has an entry for each input that needs a gradient. A node never holds its own outputs, so graphs are freed
    without the cycle collector.
    """

    title: str  # what errors call it
    saved: Saved
    hooks: dict[int, Hooks] | None  # by output: run on its gradient
    retainers: dict[int, weakref.ref[Tensor]] | None  # the outputs that keep their gradients
    returns_new_tensors: bool  # if so, backward may write into the gradients that this node returns
    defers: bool  # whether backward should pass on a `Deferred` rather than run it

    def __init__(self, edges: list[Edge]) -> None:
        self.edges, self.hooks, self.retainers = edges, None, None
        self.returns_new_tensors = self.defers = False
        self.order = next(_counter)  # always later than its inputs'

    def name(self) -> str:
        """What this node differentiates."""
        return f"{self.title}Backward"

    def role_of(self, place: int) -> str:
        """What errors call a saved value."""
        return f"saved tensor {place}"

    def outline(self) -> tuple[Any, ...]:
        """What a repeat of this step must have in common with it."""
        raise NotImplementedError

    def adopt(self, tensor: Tensor, output: int) -> Tensor:
        """Make `tensor` one of this node's outputs."""
        tensor._node, tensor._output, tensor._requires_grad = self, output, True
        return tensor

    def takes(self, deferred: Deferred) -> bool:
        """Whether `backward` can work from this in place of a gradient. If so, its `kernel` is set."""
        return False

    def backward(self, gradients: dict[int, Any], wanted: Sequence[bool] | None, expendable: bool) -> Sequence[Any]:
        """From the gradients of some outputs, a gradient or None for each edge.

        `wanted` may rule some edges out. An `expendable` gradient may be overwritten.
        """
        raise NotImplementedError

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        """The nodes that this one passes gradients to, each with the number of its output."""
        return tuple((step if isinstance(step, Node) else LeafNode(step), output) for step, output in self.edges)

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


class Deferred:
    """A gradient that has yet to go through a node of one input, as whatever meets it next may know a cheaper way."""

    def __init__(self, node: OpNode, gradient: Tensor, expendable: bool) -> None:
        self.node, self.gradient, self.expendable = node, gradient, expendable
        self.kernel: Callable[..., Any] | None = None  # of the node that `takes` it

    @property
    def options(self) -> list[Any]:
        """The op's arguments after its input."""
        return self.node.saved.unpack(self.node)[1 : self.node.call.arity]


class OpNode(Node):
    """An applied Op, with just the values that its rules read."""

    call: Call
    sources: tuple[int, ...]  # the places of the operands that the edges lead to
    has_kernel: bool  # False where the native forward kernel declined, as the backward one does not check again
    precision: str | None  # of a product, when it was recorded
    notes: Any  # the op's own

    def name(self) -> str:
        return f"{self.title.title().replace('_', '')}Backward"

    def role_of(self, place: int) -> str:
        return self.call.op.parameter_at(place) if place < self.call.arity else "result"

    def outline(self) -> tuple[Any, ...]:
        return self.call.op, self.call.specs, self.sources

    def takes(self, deferred: Deferred) -> bool:
        deferred.kernel = self.call.op.kernel_after(self, deferred)
        return deferred.kernel is not None

    def backward(
        self, gradients: dict[int, Any], wanted: Sequence[bool] | None, expendable: bool
    ) -> Sequence[Tensor | None]:
        if self.precision is not None and self.precision != mode.precision:
            with mode.holding(precision=self.precision):
                return self.backward(gradients, wanted, expendable)
        if wanted is None:
            return self._differentiate(gradients[0], self.sources, expendable)
        sources = tuple(itertools.compress(self.sources, wanted))
        found = dict(zip(sources, self._differentiate(gradients[0], sources, expendable), strict=True))
        return [found.get(place) for place in self.sources]

    def _differentiate(self, gradient: Any, sources: tuple[int, ...], expendable: bool) -> list[Tensor | None]:
        values, call = self.saved.unpack(self), self.call
        kernel, deferred = call.backward_kernel, None
        if type(gradient) is Deferred:
            deferred = gradient
            kernel, gradient, expendable = deferred.kernel, deferred.gradient, deferred.expendable
        array = array_of(gradient)
        if call.shape is not None and (array.shape != call.shape or array.dtype != call.dtype.numpy):
            raise ShapeError(  # native kernels trust the shape rule
                f"backward through {self.title} needs a gradient of {call.dtype} {call.shape}, got {gradient.dtype} "
                f"{array.shape}: was the .data of its result, or of the gradient, replaced?"
            )
        computed: Any = NotImplemented
        if kernel is not None and self.has_kernel and not runs_rules():
            # kernel(g, *args, *outputs, needs=places, overwrite=bool) gives an array for each operand
            arrays = list(values)
            for place, _, _, _ in self.saved.stamps:
                arrays[place] = array_of(values[place])
            computed = kernel(array, *arrays, needs=sources, overwrite=expendable)
        if computed is not NotImplemented:
            return [wrap(computed[place], call.backend) for place in sources]
        if deferred is not None:
            gradient = deferred.node.backward({0: gradient}, None, False)[0]
        return self._by_rules(values, gradient, sources)

    def _by_rules(self, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> list[Tensor | None]:
        call = self.call
        results = list(call.op.vjp(call, values, gradient, sources))
        for at, result in enumerate(results):  # broadcasting is undone here, once for all ops
            if result is not None and result._array.shape != (shape := call.specs[sources[at]].shape):
                results[at] = result.sum_to_size(shape)
        return results


def runs_rules() -> bool:
    """Whether backward is being recorded, differentiated or traced, so that it must be made of ordinary ops."""
    return bool(state.grad_enabled or state.levels or (state.observer is not None and state.observer.plain))


def record(call: Call, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    """Make a node of this call, and give it to the result, unless no gradient can flow through it."""
    keeping = call.keeping(args)
    if not (sources := keeping.sources):
        return
    op, values, result = call.op, [*args, *outputs], outputs[0]
    node = OpNode([edge_of(args[place]) for place in sources])
    for place in keeping.dropped:
        values[place] = None
    node.title, node.call, node.sources = op.name, call, sources
    node.saved = Saved(values, keeping.kept, keeping.results)
    node.returns_new_tensors = node.has_kernel = True
    node.precision = mode.precision if op.multiplies else None
    if op.borrows_result:
        node.saved.borrow(result)
    if op.defers is not None:
        node.defers = op.defers(args[0], result)
    result._node, result._requires_grad = node, True
