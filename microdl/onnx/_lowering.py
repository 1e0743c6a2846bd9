"""From a program to ONNX nodes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._engine import OPS, Fused, Op
from microdl._ops.creation import zeros
from microdl._tree import leaves_of
from microdl.ir import TensorSpec, trace
from microdl.onnx import _elementwise, _general, _layers
from microdl.onnx._builder import Builder, OnnxExporterError, Value
from microdl.onnx._merging import Program, Slot, Step, Trace
from microdl.onnx._recurrent import RECURRENCE, recurrence_form
from microdl.onnx._sizes import is_free, number

FORMS = _elementwise.FORMS | _general.FORMS | _layers.FORMS
_MOST_LISTED = 16  # elements of a constant that are explained one by one


def lower(program: Program, builder: Builder, inputs: Sequence[Value]) -> list[Value]:
    """Add the program's steps to `builder`, and return its outputs."""
    values = dict(zip(program.inputs, inputs, strict=True))
    used = {*program.outputs, *(arg for step in program.steps for arg in step.args if isinstance(arg, Slot))}

    def arguments(args: Sequence[Any]) -> list[Any]:
        slots = [arg for arg in args if isinstance(arg, Slot)]
        for slot in reversed(slots):
            if slot in values:
                values[slot].publish_sizes()
        for slot in slots:
            if slot not in values:
                if is_free(slot.shape):  # its sizes may be products of the op's options, as in arange(h * w).view(h, w)
                    for size in filter(is_free, leaves_of(args)):
                        builder.formulas.explain(size)
                values[slot] = _described(_constant(builder, slot), slot)
        return [values[arg] if isinstance(arg, Slot) else arg for arg in args]

    for value in inputs:
        value.publish_sizes()
    for step in program.steps:
        op, builder.origin = step.op, step.op.name
        built_in = OPS.get(op.name) is op  # a user's op may have the name of one
        args = arguments(step.args)
        if built_in and op.name in FORMS and used.isdisjoint(step.outputs[1:]):  # the forms give no extras
            results = [FORMS[op.name](*_with_numbers_as_values(op, args))]
        elif op.name == RECURRENCE:
            results = [recurrence_form(*args)]
        elif isinstance(op, Fused):
            wanted = max(place for place, slot in enumerate(step.outputs, 1) if slot in used)
            results = _by_definition(step, wanted, [each for each in args if isinstance(each, Value)])
        else:
            advice = "" if built_in else "; give its Op a definition= in tensor operations"
            raise OnnxExporterError(f"the op {op.name} has no ONNX form{advice}")
        for slot, result in zip(step.outputs, results, strict=False):
            values[slot] = _described(result, slot)
            values[slot].publish_sizes()
    builder.origin = "the output"
    return arguments(program.outputs)


def _described(value: Value, slot: Slot) -> Value:
    return dataclasses.replace(value, shape=slot.shape, dtype=slot.dtype)


def _with_numbers_as_values(op: Op, args: list[Any]) -> list[Any]:
    if not op.elementwise:
        return args
    operands = [place for place, name in enumerate(op.parameters) if name in op.rules]
    model = next(args[place] for place in operands if isinstance(args[place], Value))
    return [model.like(arg) if place in operands else arg for place, arg in enumerate(args)]


def _by_definition(step: Step, wanted: int, inputs: Sequence[Value]) -> list[Value]:
    op, shared = step.op, dict[Any, Any]()

    @functools.cache
    def traced(*fields: Any) -> Trace:
        def definition(*tensors: Any) -> Any:
            given = iter(tensors)
            outputs = op.definition(*(next(given) if isinstance(each, TensorSpec) else each for each in fields))
            return outputs[:wanted] if op.extras else outputs

        examples = (zeros(each.shape, dtype=each.dtype) for each in fields if isinstance(each, TensorSpec))
        return Trace(trace(definition, *examples), shared)

    try:
        return lower(Program([traced(*call.args) for call in step.calls]), inputs[0].builder, inputs)
    except OnnxExporterError as error:
        raise OnnxExporterError(f"the op {op.name}, as it is used here, has no ONNX form") from error


def _constant(builder: Builder, slot: Slot) -> Value:
    """A weight; or, made from the sizes, a fill, a short list of numbers, a range or an identity matrix."""
    arrays, shape = slot.arrays or [], slot.shape
    if all(each is arrays[0] for each in arrays):
        return builder.constant(arrays[0])
    if all(each.size for each in arrays):
        first, last = (number([each.flat[place] for each in arrays]) for place in (0, -1))
        if all((each == each.flat[0]).all() for each in arrays):
            return builder.computed(first, slot.dtype)("Expand", shape)
        if not is_free(shape) and arrays[0].size <= _MOST_LISTED:
            numbers = map(number, zip(*(each.flat for each in arrays), strict=True))
            return builder.computed(list(numbers), slot.dtype).reshape(*shape)
        if len(shape) == 2 and all(np.array_equal(each, np.eye(*each.shape)) for each in arrays):
            return builder.range(shape[0])("Unsqueeze", [1])("Equal", builder.range(shape[1])).cast(slot.dtype)
        if len(shape) == 1 and all(map(_is_evenly_spaced, arrays)):
            steps = [float(each[1]) - float(each[0]) for each in arrays if len(each) > 1]
            start, places = builder.computed(first, np.float64), builder.range(shape[0], np.float64)
            if len(set(steps)) == 1:
                return (places * steps[0] + start).cast(slot.dtype)
            gaps = builder.computed(shape[0] - 1, np.float64)("Max", 1)
            return (places * (builder.computed(last, np.float64) - start) / gaps + start).cast(slot.dtype)
    raise OnnxExporterError(
        f"a constant of shape {arrays[0].shape} that {builder.origin} uses changes from call to call, and not in step "
        "with the free sizes; build it from arange, with tensor operations"
    )


def _is_evenly_spaced(array: np.ndarray) -> bool:
    line = np.linspace(float(array[0]), float(array[-1]), len(array))
    return bool(abs(line - array).max() <= 2e-7 * abs(line).max())
