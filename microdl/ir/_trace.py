"""Tracing: run a function eagerly, and write down each op as it is applied.

Values are known by the identity of their arrays. Detached aliases share an array, and so a value. An in-place op
returns its target's own array, which from then on stands for the new value; so the graph itself writes to nothing.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from microdl._engine import Fused, Mutation, Node, Observer, Op, array_of, is_tensor, reverse, state, switched, wrap
from microdl._size import Shape
from microdl._tensor import Tensor
from microdl._tree import leaves_of
from microdl.ir._catalog import TRANSFER
from microdl.ir._convolutions import CONV_OPS, conv_record
from microdl.ir._graph import Graph, last_uses
from microdl.ir._record import Record, TensorSpec, TensorStatus, class_for


class Tracer(Observer):
    """Builds one graph."""

    plain = True

    def __init__(self) -> None:
        self.ops: list[Record] = []
        self.constants: dict[int, Tensor] = {}
        self._ids = itertools.count()
        self._specs: dict[int, tuple[weakref.ref[Any], TensorSpec]] = {}  # by the id of an array, while it lives
        self._varying: set[int] = set()  # the values that depend on the inputs
        self._origins: weakref.WeakKeyDictionary[Node, Record] = weakref.WeakKeyDictionary()
        self._differentiated: Record | None = None  # the record whose gradients are being computed

    def spec_of(self, tensor: Tensor) -> TensorSpec:
        """The tensor's current value. One not seen before is captured as it is now."""
        if (spec := self._known(tensor)) is None:
            spec = self._bind(tensor)
            with switched(observer=None, grad_enabled=False, levels=()):
                self.constants[spec.id] = tensor.clone()
        return spec

    def _known(self, tensor: Tensor) -> TensorSpec | None:
        array = array_of(tensor)
        entry = self._specs.get(id(array))
        return entry[1] if entry is not None and entry[0]() is array else None

    def _bind(self, tensor: Tensor, spec: TensorSpec | None = None, varying: bool = False) -> TensorSpec:
        spec = spec or TensorSpec(next(self._ids), tensor.shape, tensor.dtype)
        self._specs[id(tensor._array)] = weakref.ref(tensor._array), spec
        if varying:
            self._varying.add(spec.id)
        return spec

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        if isinstance(op, Mutation):
            with switched(grad_enabled=False, levels=()):
                op.definition(*args)
            return ()
        if (fused := isinstance(op, Fused)) and state.levels:
            return proceed()  # forward mode goes through its definition, whose ops are recorded instead
        fields = [self.spec_of(arg) if is_tensor(arg) else _plain(arg) for arg in args]
        plan, _, _, tracked = op.prepare(args)
        # History is attached afterwards where making it here would refer to values that are not in the graph:
        # those inside a definition, or a result that tangents read before it has been recorded.
        with switched(observer=None, levels=(), grad_enabled=state.grad_enabled and not fused):
            outputs = proceed()
            if fused:
                outputs = tuple(wrap(array_of(each), each._backend) for each in outputs)
        if op is TRANSFER:
            self._bind(outputs[0], fields[0])
        else:
            self.ops.append(record := self._record(op, fields, outputs))
        if fused or state.levels:
            outputs = op.finish(plan, args, outputs, tracked and plan.differentiable and state.grad_enabled)
        if op in CONV_OPS and outputs[0]._node is not None:
            self._origins[outputs[0]._node] = record
        return outputs

    def _record(self, op: Op, fields: list[Any], outputs: Sequence[Tensor]) -> Record:
        varying = any(isinstance(each, TensorSpec) and each.id in self._varying for each in fields)
        specs = [_with(self._bind(each, varying=varying), TensorStatus.NotInit) for each in outputs]

        def unread(field: str, shape: Shape) -> TensorSpec:
            spec = getattr(self._differentiated, field, None)
            if spec is not None and spec.shape == shape:
                return spec
            return TensorSpec(next(self._ids), shape, specs[0].dtype, TensorStatus.NotInit)

        if op in CONV_OPS:
            return conv_record(op, fields, specs[0], unread)
        if op.variadic:
            fields[len(op.parameters) - 1 :] = [tuple(fields[len(op.parameters) - 1 :])]
        return class_for(op)(*fields, *specs)

    def node(self, node: Node, proceed: Callable[[], Any]) -> Any:
        outer, self._differentiated = self._differentiated, self._origins.get(node)
        try:
            return proceed()
        finally:
            self._differentiated = outer

    def read(self, tensor: Tensor) -> None:
        if (spec := self._known(tensor)) is not None and spec.id in self._varying:
            raise RuntimeError(
                f"a tensor of shape {spec.shape} was read while tracing, by item(), numpy(), an `if`, a boolean mask "
                "or the like. Its values depend on the inputs, so the graph would be right only for this example"
            )

    def graph(self, fn: Callable[..., Any], examples: Sequence[Tensor], backward: bool) -> Graph:
        """Trace one call."""
        leaves = [each.detach().requires_grad_(backward and each.is_floating_point()) for each in examples]
        with switched(grad_enabled=True, levels=()):
            copies = [each.clone() for each in leaves]  # distinct from one another, and free to be written to
        inputs = tuple(self._bind(each, varying=True) for each in copies)
        with switched(observer=self, grad_enabled=backward, levels=()):
            results = leaves_of(fn(*copies))
            if not results or not all(map(is_tensor, results)):
                raise TypeError(
                    f"trace needs its function to return Tensors, got {[type(x).__name__ for x in results]}"
                )
            if backward:
                results += self._gradients(results, [each for each in leaves if each.requires_grad])
            outputs = tuple(map(self.spec_of, results))
        return self._pruned(inputs, outputs)

    def _gradients(self, results: Sequence[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        seeds = [(each, each.new_ones(each.shape)) for each in results if each.requires_grad]
        if not seeds:
            raise RuntimeError("trace with backward=True needs an output that depends on a floating-point tensor")
        reached = {id(step): step for output, _ in seeds for step in reverse.tape(output) if is_tensor(step)}
        captured = [leaf for key, leaf in reached.items() if key not in set(map(id, inputs))]
        targets = inputs + sorted(captured, key=lambda leaf: self.spec_of(leaf).id)
        found = reverse.gradients(seeds, targets, retain_graph=True, create_graph=False)
        return [like.new_zeros(like.shape) if each is None else each for each, like in zip(found, targets, strict=True)]

    def _pruned(self, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> Graph:
        """The graph of just what the outputs need, with each value's last use marked."""
        needed, ops = {spec.id for spec in outputs}, []
        for record in reversed(self.ops):
            if any(spec.id in needed for spec in record.outputs):
                needed.update(spec.id for spec in record.inputs)
                ops.append(record)
        ops.reverse()
        last = last_uses(ops, {spec.id for spec in outputs})

        def marked(position: int, record: Record) -> Record:
            return record._mapped(lambda x: _with(x, TensorStatus.ReadWrite) if last.get(x.id) == position else x)

        constants = {id: tensor for id, tensor in self.constants.items() if id in needed}
        return Graph(inputs, constants, tuple(itertools.starmap(marked, enumerate(ops))), outputs)


def _with(spec: TensorSpec, status: TensorStatus) -> TensorSpec:
    return dataclasses.replace(spec, status=status)


def _plain(option: Any) -> Any:
    if isinstance(option, tuple):
        return tuple(map(_plain, option))
    return option.item() if isinstance(option, np.generic) else option


def trace(fn: Callable[..., Any], *examples: Tensor, backward: bool = False) -> Graph:
    """Call `fn(*examples)` once, and return the graph of the ops that led to its outputs.

    Other tensors that it uses, such as parameters and random draws, become constants. With `backward`, the outputs are
    followed by the gradients of their sum: for each floating-point example, then for each captured tensor that requires
    grad, in order of first use.
    """
    if not all(map(is_tensor, examples)):
        raise TypeError(f"trace needs Tensors as examples, got {[type(each).__name__ for each in examples]}")
    return Tracer().graph(fn, examples, backward)
