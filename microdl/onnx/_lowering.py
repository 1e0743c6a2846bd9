"""From traced graphs to ONNX nodes, with the batch size set free.

A graph holds fixed sizes, so the model is lowered at several batch sizes. The nodes must come out the same. A constant
that differs is then computed from the batch size: two sizes give the formula, and the third checks it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._engine import OPS, Fused, Op, values_of
from microdl._ops.creation import zeros
from microdl.ir import Graph, TensorSpec, trace
from microdl.onnx import _general, _layers
from microdl.onnx._builder import Builder, OnnxExporterError, Value

BATCH_SIZES = (2, 3, 5)  # not 1, at which broadcasting and squeezing behave differently
FORMS = _general.FORMS | _layers.FORMS
FIXED_ADVICE = "To export for the example's batch size alone, pass dynamic_axes={}"


def lower(graph: Graph, builder: Builder, inputs: Sequence[Value]) -> list[Value]:
    """Add the graph's ops to `builder`, and return its outputs."""
    values = {id: builder.constant(values_of(each)) for id, each in graph.constants.items()}
    values |= {spec.id: value for spec, value in zip(graph.inputs, inputs, strict=True)}
    used = {spec.id for specs in (graph.outputs, *(record.inputs for record in graph.ops)) for spec in specs}
    for record in graph.ops:
        op, fields = record._call()
        args = [values[each.id] if isinstance(each, TensorSpec) else each for each in fields]
        builder.origin = op.name
        # A user's op may share its name with a built-in one; and the forms give no extras.
        if OPS.get(op.name) is op and op.name in FORMS and used.isdisjoint(spec.id for spec in record.outputs[1:]):
            results = [FORMS[op.name](*_with_numbers_as_values(op, args))]
        elif isinstance(op, Fused):
            wanted = max(place for place, spec in enumerate(record.outputs, 1) if spec.id in used)
            results = _by_definition(op, fields, wanted, [each for each in args if isinstance(each, Value)])
        else:
            advice = "" if OPS.get(op.name) is op else "; give its Op a definition= in tensor operations"
            raise OnnxExporterError(f"the op {op.name} has no ONNX form{advice}")
        for spec, result in zip(record.outputs, results, strict=False):
            values[spec.id] = dataclasses.replace(result, shape=spec.shape, dtype=spec.dtype.numpy)
    return [values[spec.id] for spec in graph.outputs]


def _with_numbers_as_values(op: Op, args: list[Any]) -> list[Any]:
    if not op.elementwise:
        return args
    operands = [place for place, name in enumerate(op.parameters) if name in op.rules]
    model = next(args[place] for place in operands if isinstance(args[place], Value))
    return [model.like(arg) if place in operands else arg for place, arg in enumerate(args)]


def _by_definition(op: Fused, fields: Sequence[Any], wanted: int, inputs: Sequence[Value]) -> list[Value]:
    def definition(*tensors: Any) -> Any:
        given = iter(tensors)
        outputs = op.definition(*(next(given) if isinstance(each, TensorSpec) else each for each in fields))
        return outputs[:wanted] if op.extras else outputs

    examples = (zeros(each.shape, dtype=each.dtype) for each in fields if isinstance(each, TensorSpec))
    try:
        return lower(trace(definition, *examples), inputs[0].builder, inputs)
    except OnnxExporterError as error:
        raise OnnxExporterError(f"the op {op.name}, as it is used here, has no ONNX form") from error


def with_free_batch(builders: Sequence[Builder], batched_input: str) -> Builder:
    """One graph for every batch size, from those for `BATCH_SIZES`."""
    first, merged = builders[0], Builder("/batch")
    for other in builders[1:]:
        if other.nodes != first.nodes:
            pairs = zip(first.nodes, other.nodes, strict=False)
            origin = next((node.origin for node, twin in pairs if node != twin), "its end")
            raise OnnxExporterError(f"the model's ops depend on the batch size, from {origin} on. {FIXED_ADVICE}")
    batch = Value(merged, batched_input, np.dtype(np.int64))("Shape")("Gather", 0)
    stored = {}
    for name, array in first.constants.items():
        arrays = [each.constants[name] for each in builders]
        if all(each.shape == array.shape and each.tobytes() == array.tobytes() for each in arrays[1:]):
            stored[name] = array
        elif _following(batch, arrays) is not None:
            merged.nodes[-1].outputs[0] = name
        else:
            origin = next((node.origin for node in first.nodes if name in node.inputs), "the output")
            raise OnnxExporterError(
                f"a constant of shape {array.shape} that {origin} uses changes from call to call, and not in step "
                f"with the batch size. {FIXED_ADVICE}"
            )
    if len(stored) == len(first.constants):
        return first
    merged.nodes += first.nodes
    merged.constants |= stored
    return merged


def _following(batch: Value, arrays: Sequence[np.ndarray]) -> Value | None:
    """Nodes that give each of `arrays` at its batch size: an affine function of it, a fill, or a range."""
    first, second, third = arrays
    if first.shape == second.shape == third.shape:
        slope = second.astype(float) - first
        offset = first - BATCH_SIZES[0] * slope
        if first.dtype == bool or not np.array_equal(offset + BATCH_SIZES[2] * slope, third):
            return None
        return batch.cast(first.dtype) * slope.astype(first.dtype) + offset.astype(first.dtype)
    if not (first.size and first.ndim == second.ndim == third.ndim):
        return None
    if (shape := _following(batch, [np.array(each.shape, np.int64) for each in arrays])) is None:
        return None
    if all((each == first.flat[0]).all() for each in arrays):
        return batch.like(first.flat[0])("Expand", shape)
    if all(np.array_equal(each, np.arange(each.size)) for each in arrays):
        return batch.like(0)("Range", shape("Squeeze"), 1).cast(first.dtype)
    return None
