"""Tracing a model, and writing the result as an ONNX file."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from microdl._engine import is_tensor
from microdl._errors import ShapeError
from microdl._ops.compare import equal
from microdl._ops.creation import arange
from microdl._ops.random import get_rng_state
from microdl._summary import evaluating
from microdl._tensor import Tensor
from microdl._tree import leaves_of, rebuilt
from microdl.ir import Graph, trace
from microdl.onnx._builder import OPSET, Builder, Node, OnnxExporterError, Value
from microdl.onnx._lowering import BATCH_SIZES, FIXED_ADVICE, lower, with_free_batch
from microdl.serialization._files import atomic_write

Destination = str | os.PathLike[str] | BinaryIO
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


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

    The first axis of the first input is the batch, and is left free there and in every input where it has the same
    size. `dynamic_axes` may name those inputs instead, as in `{"input": {0: "batch"}}`; `{}` fixes all sizes.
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
    free, batch_name = _batched(dict(zip(inputs, examples, strict=True)), dynamic_axes)

    def flat(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        positional, named = rebuilt(call, (next(given) if is_tensor(leaf) else leaf for leaf in leaves_of(call)))
        return [leaf for leaf in leaves_of(model(*positional, **named)) if leaf is not None]

    with evaluating(model):
        graphs = _traces(flat, examples, [name in free for name in inputs])
    outputs = _names("output", output_names, len(graphs[0].outputs))
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise ValueError(f"export needs distinct names, got inputs {inputs} and outputs {outputs}")
    if unknown := set(dynamic_axes or ()) - {*inputs, *outputs}:
        raise ValueError(f"dynamic_axes names {sorted(unknown)}, but the model has {inputs} and {outputs}")
    if verbose:
        print(graphs[0])

    builders = [_lowered(graph, inputs, outputs) for graph in graphs]
    builder = with_free_batch(builders, free[0]) if free else builders[0]
    signatures = (
        [_declared(onnx, name, specs, batch_name) for name, *specs in zip(names, *sides, strict=True)]
        for names, sides in ((inputs, [each.inputs for each in graphs]), (outputs, [each.outputs for each in graphs]))
    )
    data = _checked(onnx, _model(onnx, builder, *signatures), opset_version or OPSET).SerializeToString()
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


def _batched(inputs: dict[str, Tensor], dynamic_axes: DynamicAxes | None) -> tuple[list[str], str]:
    """The inputs whose first axis is the batch, and what to call that axis."""
    if dynamic_axes is None:
        sizes = {name: len(each) for name, each in inputs.items() if each.ndim}
        return [name for name, size in sizes.items() if size == next(iter(sizes.values()))], "batch"
    if others := {name: list(axes) for name, axes in dynamic_axes.items() if set(axes) - {0}}:
        raise ValueError(f"export can leave only axis 0, the batch, free; dynamic_axes has {others}")
    labels = [axes[0] for axes in dynamic_axes.values() if axes and isinstance(axes, Mapping)]
    return [name for name in inputs if dynamic_axes.get(name)], labels[0] if labels else "batch"


def _traces(function: Callable[..., Any], examples: Sequence[Tensor], free: Sequence[bool]) -> list[Graph]:
    graphs, random_state = [], get_rng_state()
    for size in BATCH_SIZES if any(free) else BATCH_SIZES[:1]:
        resized = (x[arange(size) % len(x)] if batched else x for x, batched in zip(examples, free, strict=True))
        try:
            graphs.append(trace(function, *resized))
        except ShapeError as error:
            if any(free):
                error.add_note(f"This was at a batch size of {size}, to find the sizes that follow it. {FIXED_ADVICE}")
            raise
        if not equal(random_state, get_rng_state()):
            raise OnnxExporterError("the model draws random numbers, which have no ONNX form; pass them in as inputs")
    return graphs


def _lowered(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Builder:
    builder = Builder()
    values = [Value(builder, name, x.dtype.numpy, x.shape) for name, x in zip(inputs, graph.inputs, strict=True)]
    for name, value in zip(outputs, lower(graph, builder, values), strict=True):
        builder.nodes.append(Node("Identity", [value.name], [name], {}, "the output"))
    return builder


def _declared(onnx: Any, name: str, specs: Sequence[Any], batch_name: str) -> Any:
    """An input or output, from its TensorSpec at each batch size."""
    sizes = zip(*(spec.shape for spec in specs), strict=True)
    shape = [each[0] if len(set(each)) == 1 else batch_name if each == BATCH_SIZES else None for each in sizes]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(specs[0].dtype.numpy), shape)


def _model(onnx: Any, builder: Builder, inputs: list[Any], outputs: list[Any]) -> Any:
    helper, nodes = onnx.helper, []
    for place, node in enumerate(builder.nodes):
        attributes = {
            name: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
            for name, value in node.attributes.items()
        }
        nodes.append(helper.make_node(node.type, node.inputs, node.outputs, f"{node.origin}_{place}", **attributes))
    used = {name for node in builder.nodes for name in node.inputs}
    constants = [onnx.numpy_helper.from_array(each, name) for name, each in builder.constants.items() if name in used]
    graph = helper.make_graph(nodes, "microdl", inputs, outputs, constants)
    return helper.make_model(graph, producer_name="microdl", opset_imports=[helper.make_opsetid("", OPSET)])


def _checked(onnx: Any, model: Any, opset: int) -> Any:
    try:
        onnx.checker.check_model(model, full_check=True)
        model = model if opset == OPSET else onnx.version_converter.convert_version(model, opset)
        model.ir_version = max(4, onnx.helper.find_min_ir_version_for(model.opset_import))  # 4 allows plain constants
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError) as error:
        raise OnnxExporterError(f"the model has no valid form in ONNX opset {opset}: {error}") from error
    return model
