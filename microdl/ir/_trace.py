"""Tracing: run a function eagerly, and write down each op as it is applied.

Values are known by the identity of their arrays. An in-place op returns its target's own array, which from then on
stands for the new value. That is put back into whatever the target is a view of, and other views are taken again when
they are next read; so the graph itself writes to nothing.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from microdl._engine import Fused, Mutation, Node, Observer, Op, ViewOp, is_tensor, reverse, state, switched, unrecorded
from microdl._engine.state import observing
from microdl._engine.storage import alias, settle
from microdl._engine.variable import Storage, wrap
from microdl._size import Shape
from microdl._tensor import Tensor
from microdl._tree import leaves_of
from microdl.ir._catalog import TRANSFER
from microdl.ir._convolutions import CONV_OPS, conv_record
from microdl.ir._graph import Graph, last_uses
from microdl.ir._put_back import put_back
from microdl.ir._record import Record, TensorSpec, TensorStatus, class_for


class _View(NamedTuple):
    parent: Tensor
    op: ViewOp
    options: tuple[Any, ...]


class _Value(NamedTuple):
    """What an array stands for."""

    array: weakref.ref[Any]
    spec: TensorSpec
    view: _View | None
    seen: int | None  # for a view, the id of the parent's value that it was taken of


class Tracer(Observer):
    """Builds one graph."""

    plain = True

    def __init__(self) -> None:
        self.ops: list[Record] = []
        self.constants: dict[int, Tensor] = {}
        self._ids = itertools.count()
        self._values: dict[int, _Value] = {}  # by the id of an array, while it lives
        self._written: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()  # the value last put there
        self._varying: set[int] = set()  # the values that depend on the inputs
        self._origins: weakref.WeakKeyDictionary[Node, Record] = weakref.WeakKeyDictionary()
        self._differentiated: Record | None = None  # the record whose gradients are being computed

    def spec_of(self, tensor: Tensor) -> TensorSpec:
        """The tensor's current value. One not seen before is captured as it is now."""
        value = self._known(tensor)
        if value is not None and value.view is not None:
            parent, op, options = value.view
            if self.spec_of(parent).id == value.seen:
                return value.spec
            with unrecorded():
                return self._bind(tensor, self.spec_of(op(parent, *options)), value.view)
        if tensor._storage in self._written and (value is None or value.spec.id != self._written[tensor._storage]):
            raise RuntimeError(
                f"a tensor of shape {tuple(tensor.shape)} was changed while tracing through another that shared its "
                "memory beforehand, which the graph cannot follow; take the view inside the traced function"
            )
        if value is not None:
            return value.spec
        spec = self._bind(tensor, self._new_spec(tensor, varying=False))
        with switched(observer=None), unrecorded():
            self.constants[spec.id] = tensor.clone()
        return spec

    def _known(self, tensor: Tensor) -> _Value | None:
        value = self._values.get(id(tensor._array))
        if value is None or value.array() is not tensor._array:
            return None
        self._remember(tensor, value.spec, value.view, value.seen)
        return value

    def _remember(self, tensor: Tensor, *fields: Any) -> None:
        settle(tensor)  # now, as that gives it another array
        self._values[id(tensor._array)] = _Value(weakref.ref(tensor._array), *fields)

    def _new_spec(self, tensor: Tensor, varying: bool) -> TensorSpec:
        spec = TensorSpec(next(self._ids), tensor.shape, tensor.dtype)
        if varying:
            self._varying.add(spec.id)
        return spec

    def _bind(self, tensor: Tensor, spec: TensorSpec, view: _View | None = None) -> TensorSpec:
        self._remember(tensor, spec, view, None if view is None else self.spec_of(view.parent).id)
        return spec

    def _write(self, tensor: Tensor, spec: TensorSpec) -> None:
        """Make `spec` the value of a tensor that had another."""
        view = value.view if (value := self._known(tensor)) else None
        if view is None:
            self._written[tensor._storage] = spec.id
        else:
            written = wrap(tensor._array[...], tensor._backend)  # a value apart, which its parent's change leaves alone
            self._bind(written, spec)
            with unrecorded():
                self._write(view.parent, self.spec_of(put_back(view.op, view.parent, written, view.options)))
        self._bind(tensor, spec, view)

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        if isinstance(op, Mutation):
            with unrecorded():
                op.definition(*args)
            return ()
        if (fused := isinstance(op, Fused)) and state.levels:
            return proceed()  # forward mode goes through its definition, whose ops are recorded instead
        fields = [self.spec_of(arg) if is_tensor(arg) else _plain(arg) for arg in args]
        call, _, _, tracked = op.prepare(args)
        # History is attached afterwards where making it here would refer to values that are not in the graph:
        # those inside a definition, or a result that tangents read before it has been recorded.
        with switched(observer=None, levels=(), grad_enabled=state.grad_enabled and not fused):
            outputs = proceed()
        if op is TRANSFER:
            self._bind(outputs[0], fields[0])
        else:
            self.ops.append(record := self._record(op, fields, outputs))
            first, *extras = (_with(spec, TensorStatus.ReadOnly) for spec in record.outputs)
            if isinstance(op, ViewOp):
                self._bind(outputs[0], first, _View(alias(args[0]), op, args[1:]))
            elif outputs[0]._storage.writes and not fused:
                self._write(outputs[0], first)
            else:
                for output, spec in zip(outputs, (first, *extras), strict=True):
                    self._bind(output, spec)
        if fused or state.levels:
            outputs = op.finish(call, args, outputs, tracked and call.differentiable and state.grad_enabled)
        if op in CONV_OPS and outputs[0]._node is not None:
            self._origins[outputs[0]._node] = record
        return outputs

    def _record(self, op: Op, fields: list[Any], outputs: Sequence[Tensor]) -> Record:
        varying = any(isinstance(each, TensorSpec) and each.id in self._varying for each in fields)
        specs = [_with(self._new_spec(each, varying), TensorStatus.NotInit) for each in outputs]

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
        is_traced = self._known(tensor) or tensor._storage in self._written
        if is_traced and (spec := self.spec_of(tensor)).id in self._varying:
            raise RuntimeError(
                f"a tensor of shape {spec.shape} was read while tracing, by item(), numpy(), an `if`, a boolean mask "
                "or the like. Its values depend on the inputs, so the graph would be right only for this example"
            )

    def graph(self, fn: Callable[..., Any], examples: Sequence[Tensor], backward: bool) -> Graph:
        """Trace one call."""
        leaves = [each.detach().requires_grad_(backward and each.is_floating_point()) for each in examples]
        with switched(grad_enabled=True, levels=()):
            copies = [each.clone() for each in leaves]  # distinct from one another, and free to be written to
        inputs = tuple(self._bind(each, self._new_spec(each, varying=True)) for each in copies)
        with observing(self), switched(grad_enabled=backward, levels=()):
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
