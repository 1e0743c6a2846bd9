"""Tracing a model, and writing the result as an ONNX file."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from microdl._engine import is_tensor
from microdl._ops.compare import equal
from microdl._ops.creation import arange
from microdl._ops.random import get_rng_state
from microdl._tensor import Tensor
from microdl._tree import leaves_of, rebuilt
from microdl.ir import trace
from microdl.ir._summary import evaluating
from microdl.onnx._builder import Builder, Node, OnnxExporterError, Value
from microdl.onnx._lowering import lower
from microdl.onnx._merging import Program, Slot, Trace
from microdl.onnx._probing import Sizes, traces_of
from microdl.onnx._recurrent import whole_recurrences
from microdl.onnx._sizes import is_free
from microdl.serialization._files import atomic_write

Destination = str | os.PathLike[str] | BinaryIO
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
Labels = dict[str, dict[int, str]]  # for each input or output, the names of its free axes

OPSET, FIRST_OPSET = 13, 7  # 13 is old enough for any runtime, and has all that most models need


def export(
    model: Callable[..., Any],
    args: Any = (),
    path: Destination | None = None,
    *,
    f: Destination | None = None,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset_version: int | None = None,
    export_params: bool = True,
    do_constant_folding: bool = True,
    verbose: bool | None = False,
) -> None:
    """Write `model(*args, **kwargs)`, in evaluation mode, to `path` (or `f`) as an ONNX model with its weights.

    `dynamic_axes` names the axes that are left free, as in `{"input": {0: "batch", 2: "height", 3: "width"}}`. By
    default that is the first axis of the first input, and of every input where it has the same size.
    Constants are left for the runtime to fold. If the export fails, `path` is left as it was.
    """
    if (destination := f if path is None else path) is None or not export_params:
        raise ValueError("export needs a path to write to, and always includes the parameters")
    try:
        onnx = importlib.import_module("onnx")
    except ImportError as error:
        raise ImportError("ONNX export needs the onnx package: pip install onnx") from error
    call = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
    examples = [leaf for leaf in leaves_of(call) if is_tensor(leaf)]
    inputs = _names("input", input_names, len(examples))
    named = dict(zip(inputs, examples, strict=True))
    opset = OPSET if opset_version is None else opset_version
    if not FIRST_OPSET <= opset <= (last := onnx.defs.onnx_opset_version()):
        raise ValueError(f"export needs an opset from {FIRST_OPSET} to {last}, got opset {opset}")

    def flat(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        positional, keywords = rebuilt(call, (next(given) if is_tensor(leaf) else leaf for leaf in leaves_of(call)))
        return [leaf for leaf in leaves_of(model(*positional, **keywords)) if leaf is not None]

    def built(axes: DynamicAxes) -> Any:
        labels = _labels(named, axes)
        program = Program(_traces(flat, named, labels))
        outputs = _names("output", output_names, len(program.outputs))
        if len({*inputs, *outputs}) < len(inputs) + len(outputs):
            raise ValueError(f"export needs distinct names, got inputs {inputs} and outputs {outputs}")
        if unknown := set(axes) - {*inputs, *outputs}:
            raise ValueError(f"dynamic_axes names {sorted(unknown)}, but the model has {inputs} and {outputs}")
        return _checked(onnx, _model(onnx, program, inputs, outputs, labels, opset), opset)

    with evaluating(model), whole_recurrences(model):
        try:
            result = built(_batch_axes(named) if dynamic_axes is None else dynamic_axes)
        except OnnxExporterError as error:
            if dynamic_axes is not None:
                raise
            result = built({})
            warnings.warn(f"the exported model takes only the example's batch size: {error}", stacklevel=2)
    if verbose:
        print(onnx.printer.to_text(result.graph))
    data = result.SerializeToString()
    if isinstance(destination, (str, os.PathLike)):
        with atomic_write(destination) as file:
            file.write(data)
    else:
        destination.write(data)


def _names(kind: str, given: Sequence[str] | None, count: int) -> list[str]:
    if isinstance(given, str) or len(given or ()) > count:
        raise ValueError(f"export needs a list of at most {count} {kind}_names, got {given!r}")
    usual = [kind] if count == 1 else [f"{kind}_{place}" for place in range(count)]
    return [*(given or ()), *usual[len(given or ()) :]]


def _batch_axes(inputs: dict[str, Tensor]) -> DynamicAxes:
    sizes = {name: len(each) for name, each in inputs.items() if each.ndim}
    return {name: [0] for name, size in sizes.items() if size == next(iter(sizes.values()))}


def _labels(inputs: dict[str, Tensor], dynamic_axes: DynamicAxes) -> Labels:
    labels: Labels = {}
    for name, axes in dynamic_axes.items():
        rank = inputs[name].ndim if name in inputs else None
        if rank is not None and not all(-rank <= axis < rank for axis in axes):
            raise ValueError(f"dynamic_axes has the axes {list(axes)} for {name!r}, which has only {rank}")
        given = axes if isinstance(axes, Mapping) else {axis: f"{name}_{axis}" if axis else "batch" for axis in axes}
        labels[name] = {axis % rank if rank else axis: label for axis, label in given.items()}
    return labels


def _traces(function: Callable[..., Any], inputs: dict[str, Tensor], labels: Labels) -> list[Trace]:
    free = [(name, axis, label) for name in inputs for axis, label in labels.get(name, {}).items()]
    example = {label: inputs[name].shape[axis] for name, axis, label in free}
    for name, axis, label in free:
        if (size := inputs[name].shape[axis]) != example[label] or not size:
            raise ValueError(f"the axes called {label!r} need one size above 0, got {size} and {example[label]}")
    shared, random_state = dict[Any, Any](), get_rng_state()

    def trace_at(sizes: Sizes) -> Trace:
        resized = dict(inputs)
        for name, axis, label in free:
            x = resized[name]
            resized[name] = x.index_select(axis, arange(sizes[label], device=x.device) % x.shape[axis])
        graph = trace(function, *resized.values())
        if not equal(random_state, get_rng_state()):
            raise OnnxExporterError("the model draws random numbers, which have no ONNX form; pass them in as inputs")
        return Trace(graph, shared)

    batches = [label for name, axis, label in free if axis == 0 and _is_costly(inputs[name])]
    return traces_of(trace_at, example, {label: axis for _, axis, label in free}, batches[0] if batches else None)


def _is_costly(batch: Tensor) -> bool:
    return batch.ndim > 3 or batch.numel() > 4096 * len(batch)


def _model(onnx: Any, program: Program, inputs: list[str], outputs: list[str], labels: Labels, opset: int) -> Any:
    helper, builder = onnx.helper, Builder(opset)
    slots = dict(zip([*inputs, *outputs], [*program.inputs, *program.outputs], strict=True))
    values = [Value(builder, name, slots[name].dtype, slots[name].shape) for name in inputs]
    for name, value in zip(outputs, lower(program, builder, values), strict=True):
        builder.nodes.append(Node("Identity", [value.name], [name], {}, "the output"))

    used, nodes = set(outputs), []
    for place, node in reversed(list(enumerate(builder.nodes))):
        if not used.isdisjoint(node.outputs):
            used.update(node.inputs)
            attributes = {
                name: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
                for name, value in node.attributes.items()
            }
            given = node.inputs[:-1] if node.inputs[-1] == "" else node.inputs
            nodes.append(helper.make_node(node.type, given, node.outputs, f"{node.origin}_{place}", **attributes))
    constants = [onnx.numpy_helper.from_array(each, name) for name, each in builder.constants.items() if name in used]

    # A runtime takes axes of one name to be of one size, so an output's gets an input's name only if that is so.
    named = {slots[name].shape[axis]: label for name in inputs for axis, label in labels.get(name, {}).items()}

    def declared(name: str, slot: Slot) -> Any:
        own = {at: label for at, label in labels.get(name, {}).items() if name in inputs or label not in named.values()}
        shape = [own.get(axis, named.get(size)) if is_free(size) else size for axis, size in enumerate(slot.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(slot.dtype), shape)

    sides = ([declared(name, slots[name]) for name in names] for names in (inputs, outputs))
    graph = helper.make_graph(nodes[::-1], "microdl", *sides, constants)
    opsets = [helper.make_opsetid("", opset)]
    version = max(4, helper.find_min_ir_version_for(opsets))  # 4 allows plain constants
    return helper.make_model(graph, producer_name="microdl", opset_imports=opsets, ir_version=version)


def _checked(onnx: Any, model: Any, opset: int) -> Any:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError) as error:
        raise OnnxExporterError(
            f"the model has no valid form in ONNX opset {opset}; a later one may do: {error}"
        ) from error
    return model
