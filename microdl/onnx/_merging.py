"""One program from the traces of a model at many sizes. They must have the same ops; their numbers may differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from microdl._engine import OPS, values_of
from microdl._size import Shape
from microdl.ir import Graph, TensorSpec
from microdl.onnx._builder import OnnxExporterError
from microdl.onnx._sizes import number

_COPIES = ("clone", "detach")


def _whole(shape: Shape) -> tuple[tuple[int, int, int], ...]:
    return tuple((0, size, 1) for size in shape)


def _unchanged(axis: Any, size: int) -> Any:
    neutral = {"size": size, "length": size, "step": 1.0, "before": 0}
    return dataclasses.replace(axis, **{name: value for name, value in neutral.items() if hasattr(axis, name)})


# A model may skip one of these where it would change nothing, as in `if x.shape != skip.shape: x = F.pad(...)`.
# Each gives the options that change nothing in a tensor of that shape, given those of another trace.
_NEUTRAL_OPTIONS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "slice": lambda shape, bounds: (_whole(shape)[: len(bounds)],),
    "embed": lambda shape, _, bounds: (shape, _whole(shape)[: len(bounds)]),
    "resample": lambda shape, axes, transposed: (tuple(map(_unchanged, axes, shape[2:])), transposed),
    "expand": lambda shape, _: (shape,),
    "reshape": lambda shape, _: (shape,),
}


class Call(NamedTuple):
    """One op in one trace."""

    op: Any
    args: tuple[Any, ...]
    outputs: tuple[TensorSpec, ...]


class Trace:
    """A graph, with its constants as arrays. Traces that are given one `shared` dict hold one copy of the weights."""

    def __init__(self, graph: Graph, shared: dict[Any, list[np.ndarray]]) -> None:
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.calls = [Call(*record._call(), record.outputs) for record in graph.ops]
        self.constants = {}
        for id, tensor in graph.constants.items():
            array = values_of(tensor)
            alike = shared.setdefault((array.dtype, array.shape, array.flat[:64].tobytes()), [])
            bits = f"u{array.itemsize}"
            if (same := next((x for x in alike if np.array_equal(x.view(bits), array.view(bits))), None)) is None:
                alike.append(same := array)
            self.constants[id] = same


@dataclasses.dataclass(eq=False)
class Slot:
    """A tensor of the program. Each list has an item for each trace."""

    shapes: list[Shape]
    dtype: np.dtype[Any]
    equals: list[list[Slot]]  # the slots that hold the same tensor there, itself included
    arrays: list[np.ndarray] | None = None  # of a constant

    @property
    def shape(self) -> tuple[Any, ...]:
        """With a Free for each size that differs."""
        return tuple(map(number, zip(*self.shapes, strict=True)))


class Step(NamedTuple):
    """One op in all traces. Its `args` have a Slot for each tensor, and a Free for each number that differs."""

    op: Any
    args: tuple[Any, ...]
    outputs: list[Slot]
    calls: Sequence[Call]


class _MismatchError(Exception):
    pass


class Program:
    """The `inputs`, `steps` and `outputs` that the traces share."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces, self.steps = traces, list[Step]()
        self._slots: list[dict[int, list[Slot]]] = [{} for _ in traces]  # in each trace, by the tensor's id
        self.inputs = [self._new(specs) for specs in zip(*(each.inputs for each in traces), strict=True)]
        self._waiting = [each.calls[::-1] for each in traces]
        try:
            while any(heads := list(map(self._head, range(len(traces))))):
                origin = next(head.op.name for head in heads if head)
                try:
                    self._add(heads)
                except _MismatchError:
                    self._add_skipped(heads)
            origin = "its end"
            self.outputs: tuple[Slot, ...] = self._merged([each.outputs for each in traces])
        except _MismatchError:
            raise OnnxExporterError(f"the model's ops depend on the free sizes, from {origin} on") from None

    def _head(self, trace: int) -> Call | None:
        """A trace's next op. Whether a tensor is copied can depend on its sizes, and makes no difference."""
        waiting, slots = self._waiting[trace], self._slots[trace]
        while waiting and waiting[-1].op in map(OPS.get, _COPIES):
            call = waiting.pop()
            if (source := call.args[0].id) in slots:
                slots[call.outputs[0].id] = slots[source]
            else:
                self._traces[trace].constants[call.outputs[0].id] = self._traces[trace].constants[source]
        return waiting[-1] if waiting else None

    def _add(self, calls: Sequence[Any]) -> None:
        if None in calls or any(call.op is not calls[0].op for call in calls):
            raise _MismatchError
        args = self._merged([call.args for call in calls])
        outputs = [self._new(specs) for specs in zip(*(call.outputs for call in calls), strict=True)]
        self.steps.append(Step(calls[0].op, args, outputs, calls))
        for waiting in self._waiting:
            waiting.pop()

    def _add_skipped(self, heads: Sequence[Any]) -> None:
        """Add an op that some traces lack. There it takes the options that change nothing."""
        skippable = [at for at, head in enumerate(heads) if head and head.op in map(OPS.get, _NEUTRAL_OPTIONS)]
        for leader in sorted(skippable, key=lambda at: -len(self._waiting[at])):
            op, (tensor, *options), (result,) = heads[leader]
            if not (sources := self._slots[leader].get(tensor.id)) or len(result.shape) != len(tensor.shape):
                continue
            present = [at for at in skippable if heads[at].op is op and self._reads(at, heads[at], sources)]
            source = next((x for x in sources[::-1] if all(self._reads(at, heads[at], [x]) for at in present)), None)
            if source is None:
                continue
            neutral = (_NEUTRAL_OPTIONS[op.name](shape, *options) for shape in source.shapes)
            args = self._merged([heads[at].args[1:] if at in present else each for at, each in enumerate(neutral)])
            slot = Slot(source.shapes[:], source.dtype, source.equals[:])
            for at in present:
                (result,) = self._waiting[at].pop().outputs
                slot.shapes[at], slot.equals[at] = result.shape, self._slots[at].setdefault(result.id, [])
            for equals in slot.equals:
                equals.append(slot)
            return self.steps.append(Step(op, (source, *args), [slot], ()))
        raise _MismatchError

    def _reads(self, trace: int, call: Call, slots: Sequence[Slot]) -> bool:
        return any(slot in slots for slot in self._slots[trace].get(call.args[0].id, ()))

    def _new(self, specs: Sequence[TensorSpec]) -> Slot:
        if len({len(spec.shape) for spec in specs}) > 1:
            raise _MismatchError
        equals = [slots.setdefault(spec.id, []) for slots, spec in zip(self._slots, specs, strict=True)]
        slot = Slot([spec.shape for spec in specs], specs[0].dtype.numpy, equals)
        for each in equals:
            each.append(slot)
        return slot

    def _slot(self, specs: Sequence[TensorSpec]) -> Slot:
        candidates = [slots.get(spec.id, []) for slots, spec in zip(self._slots, specs, strict=True)]
        for slot in reversed(candidates[0]):
            if all(slot in each for each in candidates):
                return slot
        if not all(spec.id in trace.constants for trace, spec in zip(self._traces, specs, strict=True)):
            raise _MismatchError
        slot = self._new(specs)
        slot.arrays = [trace.constants[spec.id] for trace, spec in zip(self._traces, specs, strict=True)]
        return slot

    def _merged(self, values: Sequence[Any]) -> Any:
        first, kinds = values[0], set(map(type, values))
        if kinds <= {int, float}:
            return number(values)
        if len(kinds) > 1:
            raise _MismatchError
        if isinstance(first, TensorSpec):
            return self._slot(values)
        if isinstance(first, tuple) and len(set(map(len, values))) == 1:
            return tuple(map(self._merged, zip(*values, strict=True)))
        if all(each is first or each == first for each in values):
            return first
        if dataclasses.is_dataclass(first) and hasattr(first, "__dict__"):
            merged = object.__new__(type(first))  # its checks are for plain numbers
            vars(merged).update({name: self._merged([vars(each)[name] for each in values]) for name in vars(first)})
            return merged
        raise _MismatchError
