"""A graph: records in order, with the inputs and constants that they start from."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import reprlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from microdl._device import CPU
from microdl._engine import is_tensor, values_of, wrap
from microdl._errors import DTypeError, ShapeError
from microdl._tensor import Tensor
from microdl.ir._record import Record, TensorSpec
from microdl.serialization._files import FileFormatError

FORMAT, VERSION = "microdl-graph", 2


def last_uses(ops: Sequence[Record], kept: Set[int]) -> dict[int, int]:
    """For each tensor that the ops make, but for those `kept`, the position of the last op that needs it."""
    last = {spec.id: position for position, record in enumerate(ops) for spec in record.outputs}
    last |= {spec.id: position for position, record in enumerate(ops) for spec in record.inputs if spec.id in last}
    return {id: position for id, position in last.items() if id not in kept}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A computation at fixed shapes, as `ir.trace` records it. `constants` holds the captured tensors, by id."""

    inputs: tuple[TensorSpec, ...]
    constants: Mapping[int, Tensor]
    ops: tuple[Record, ...]
    outputs: tuple[TensorSpec, ...]

    def __post_init__(self) -> None:
        known: dict[int, tuple[Any, ...]] = {}
        steps: list[Any] = [("the inputs and constants", (), (*self.inputs, *self._constant_specs()))]
        steps += [(f"op {at} ({type(op).__name__})", op.inputs, op.outputs) for at, op in enumerate(self.ops)]
        for where, reads, writes in (*steps, ("the outputs", self.outputs, ())):
            for spec in reads:
                if known.get(spec.id) != (spec.shape, spec.dtype):
                    raise ValueError(f"{spec} is used by {where}, but nothing before gives that")
            for spec in writes:
                if spec.id in known:
                    raise ValueError(f"tensor {spec.id} is given a second time by {where}")
                known[spec.id] = spec.shape, spec.dtype

    def _constant_specs(self) -> list[TensorSpec]:
        return [TensorSpec(id, each.shape, each.dtype) for id, each in self.constants.items()]

    def run(self, *inputs: Tensor) -> Any:
        """The outputs for new inputs of the traced shapes: a tensor, or a tuple if there are several."""
        if len(inputs) != len(self.inputs) or not all(map(is_tensor, inputs)):
            raise TypeError(f"the graph needs {len(self.inputs)} Tensors, got {[type(x).__name__ for x in inputs]}")
        for place, (spec, input) in enumerate(zip(self.inputs, inputs, strict=True)):
            if input.shape != spec.shape:
                raise ShapeError(
                    f"the graph's input {place} was traced at shape {spec.shape}, got {tuple(input.shape)}"
                )
            if input.dtype is not spec.dtype:
                raise DTypeError(f"the graph's input {place} was traced as {spec.dtype}, got {input.dtype}")
        values = {id: each.to(inputs[0].device) if inputs else each for id, each in self.constants.items()}
        values |= {spec.id: input for spec, input in zip(self.inputs, inputs, strict=True)}
        last = last_uses(self.ops, {spec.id for spec in self.outputs})
        for position, record in enumerate(self.ops):
            op, args = record._call()
            results = op.apply(tuple(values[arg.id] if isinstance(arg, TensorSpec) else arg for arg in args))
            values |= {spec.id: result for spec, result in zip(record.outputs, results, strict=True)}
            for spec in (*record.inputs, *record.outputs):
                if last.get(spec.id) == position:
                    values.pop(spec.id, None)
        own = {each._storage for each in self.constants.values()}  # which a caller's write must not reach
        outputs = [each.clone() if (each := values[spec.id])._storage in own else each for spec in self.outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def to_json(self) -> str:
        """The whole graph, constants included, as versioned JSON with one line for each op."""
        constants = [
            {"tensor": spec.to_dict(), "data": base64.b64encode(values_of(self.constants[spec.id]).tobytes()).decode()}
            for spec in self._constant_specs()
        ]
        sections = {name: [each.to_dict() for each in getattr(self, name)] for name in ("inputs", "outputs", "ops")}
        lines = (
            f'"{name}": [\n  ' + ",\n  ".join(map(json.dumps, entries)) + "\n]"
            for name, entries in (sections | {"constants": constants}).items()
        )
        return f'{{"format": "{FORMAT}", "version": {VERSION},\n' + ",\n".join(lines) + "}\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Graph:
        """Read what `to_json` wrote, checking every record against its op's shape rule. No code comes from the text."""
        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except RecursionError:
            raise FileFormatError("graph JSON is nested too deeply") from None
        except ValueError as error:
            raise FileFormatError(f"graph JSON is malformed: {error}") from None
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise FileFormatError(f'this JSON is not a graph: it has no "format": "{FORMAT}"')
        if (version := data.get("version")) not in range(1, VERSION + 1):
            advice = "; it is from a newer microdl" if isinstance(version, int) and version > VERSION else ""
            raise FileFormatError(
                f"graph JSON has version {reprlib.repr(version)}, and only 1 to {VERSION} are known{advice}"
            )
        inputs, outputs = (_section(data, name, TensorSpec.from_dict) for name in ("inputs", "outputs"))
        constants, ops = _section(data, "constants", _constant), _section(data, "ops", Record.from_dict)
        try:
            if len(dict(constants)) < len(constants):
                raise ValueError("two constants have the same id")
            return cls(inputs, dict(constants), ops, outputs)
        except ValueError as error:
            raise FileFormatError(f"graph JSON is inconsistent: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash((self.inputs, self.ops, self.outputs))

    def _contents(self) -> tuple[Any, ...]:
        constants = {id: (each.shape, each.dtype, values_of(each).tobytes()) for id, each in self.constants.items()}
        return self.inputs, constants, self.ops, self.outputs

    def __repr__(self) -> str:
        def typed(specs: Sequence[TensorSpec]) -> str:
            return ", ".join(f"%{spec.id}: {spec.dtype.name}{list(spec.shape)}" for spec in specs)

        def brief(value: Any) -> str:
            if isinstance(value, tuple) and any(isinstance(each, TensorSpec) for each in value):
                return f"[{', '.join(map(brief, value))}]"
            return f"%{value.id}" if isinstance(value, TensorSpec) else repr(value)

        lines = [f"graph({typed(self.inputs)}):", *(f"{typed([spec])} = constant" for spec in self._constant_specs())]
        for record in self.ops:
            arguments = ", ".join(brief(getattr(record, name)) for name in record._arguments)
            lines.append(f"{typed(record.outputs)} = {type(record).__name__}({arguments})")
        return "\n  ".join([*lines, f"return {', '.join(map(brief, self.outputs))}"])


def _section(data: dict[str, Any], name: str, read: Any) -> tuple[Any, ...]:
    if not isinstance(data.get(name), list):
        raise FileFormatError(f'graph JSON needs a list under "{name}"')
    entries = []
    for place, entry in enumerate(data[name]):
        try:
            entries.append(read(entry))
        except Exception as error:  # a shape rule may fail in any way on values of the wrong type
            raise FileFormatError(f"graph JSON has a bad entry at {name}[{place}]: {error}") from error
    return tuple(entries)


def _constant(entry: Any) -> tuple[int, Tensor]:
    if not isinstance(entry, dict) or entry.keys() != {"tensor", "data"}:
        raise ValueError('a constant needs the fields "tensor" and "data"')
    spec, data = TensorSpec.from_dict(entry["tensor"]), bytearray(base64.b64decode(entry["data"], validate=True))
    if len(data) != (size := math.prod(spec.shape) * spec.dtype.itemsize):
        raise ValueError(f"{spec} needs {size} bytes of data, got {len(data)}")
    return spec.id, wrap(np.frombuffer(data, spec.dtype.numpy).reshape(spec.shape), CPU)
