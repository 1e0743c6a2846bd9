"""The ONNX forms of the elementwise, shaping, indexing and reducing ops.

A form takes the op's own arguments, with a Value for each tensor, and returns the result's Value. It may use any size
as if it were fixed: the exporter later finds those that follow the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from microdl._ops.slicing import Bounds
from microdl._size import Shape
from microdl.onnx._builder import Value

Form = Callable[..., Value]

_ONE_NODE = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "neg": "Neg", "reciprocal": "Reciprocal",
    "sqrt": "Sqrt", "abs": "Abs", "sign": "Sign", "floor": "Floor", "ceil": "Ceil", "exp": "Exp", "log": "Log",
    "sin": "Sin", "cos": "Cos", "tan": "Tan", "asin": "Asin", "acos": "Acos", "atan": "Atan", "sinh": "Sinh",
    "cosh": "Cosh", "tanh": "Tanh", "asinh": "Asinh", "acosh": "Acosh", "atanh": "Atanh", "erf": "Erf",
    "sigmoid": "Sigmoid", "relu": "Relu", "maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min",
    "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "isnan": "IsNaN",
    "isinf": "IsInf", "matmul": "MatMul",
    "bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "bitwise_not": "Not",  # of bools only
}  # fmt: skip


def _node(type: str) -> Form:
    return lambda first, *others: first(type, *others)


def _logical(type: str) -> Form:
    return lambda first, *others: first.cast(bool)(type, *(each.cast(bool) for each in others))


def _hardsigmoid(x: Value) -> Value:
    return x("HardSigmoid", alpha=1 / 6, beta=0.5)


def _gelu_tanh(x: Value) -> Value:
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))("Tanh") + 1)


def _softplus(x: Value, beta: float, limit: float) -> Value:
    scaled = x * beta
    return scaled("Greater", limit)("Where", x, scaled("Softplus") / beta)


def _where(condition: Value, x: Value, y: Value) -> Value:
    if x.dtype == bool:  # which ONNX Runtime's Where does not take
        return condition("And", x)("Or", condition("Not")("And", y))
    return condition("Where", x, y)


def _remainder(x: Value, y: Value) -> Value:
    return x("Mod", y) if x.dtype.kind in "iu" else x - (x / y)("Floor") * y


def _floor_divide(x: Value, y: Value) -> Value:
    return (x - x("Mod", y)) / y if x.dtype.kind in "iu" else (x / y)("Floor")


def _sum(x: Value, axes: Shape, keepdim: bool) -> Value:
    if x.dtype == bool:  # bools add up as `or`
        return _sum(x.cast(np.int64), axes, keepdim).cast(bool)
    return x("ReduceSum", axes, keepdims=int(keepdim)) if axes else x


def _extreme(type: str) -> Form:
    return lambda x, axes, keepdim: x(type, axes=axes, keepdims=int(keepdim)) if axes else x


def _sliced(x: Value, shape: Shape, bounds: Bounds) -> Value:
    spans = [
        (each % size, each % size + 1, 1) if isinstance(each, int) else each
        for each, size in zip(bounds, shape, strict=False)
    ]
    if axes := [axis for axis, span in enumerate(spans) if span != (0, shape[axis], 1)]:
        starts, stops, steps = zip(*(spans[axis] for axis in axes), strict=True)
        x = x("Slice", starts, stops, axes, steps)
    dropped = [axis for axis, each in enumerate(bounds) if isinstance(each, int)]
    return x("Squeeze", dropped) if dropped else x


def _scattered(x: Value, shape: Shape, source: Value, select: Callable[[Value], Value]) -> Value:
    """`x` with `source` at the positions that `select` picks from an array of its shape."""
    first, size, step = (x.builder.constant(each, np.int64) for each in (0, math.prod(shape), 1))
    positions = select(first("Range", size, step).reshape(*shape))
    return x.reshape(-1)("ScatterElements", positions.reshape(-1), source.reshape(-1)).reshape(*shape)


def _slice_scatter(x: Value, shape: Shape, source: Value, bounds: Bounds) -> Value:
    return _scattered(x, shape, source, lambda positions: _sliced(positions, shape, bounds))


def _embed(x: Value, shape: Shape, bounds: Bounds) -> Value:
    spans = [each for each in bounds if isinstance(each, tuple) and each[2] == 1]
    if len(spans) < len(shape):
        return _slice_scatter(x.like(0)("Expand", shape), shape, x, bounds)
    return x(
        "Pad", [*(start for start, _, _ in spans), *(n - stop for n, (_, stop, _) in zip(shape, spans, strict=True))]
    )


def _taken(x: Value, shape: Shape, axis: int, indices: tuple[Value, ...]) -> Value:
    if len(indices) == 1:
        return x("Gather", indices[0], axis=axis)
    sizes, position = shape[axis : axis + len(indices)], x.builder.constant(0, np.int64)
    for size, index in zip(sizes, indices, strict=True):
        position = position * size + index.cast(np.int64)("Mod", size)
    return x.reshape(*shape[:axis], math.prod(sizes), *shape[axis + len(sizes) :])("Gather", position, axis=axis)


def _take_put(x: Value, values: Value, axis: int, wraps: bool, *indices: Value) -> Value:
    return _scattered(x, x.shape, values, lambda positions: _taken(positions, x.shape, axis, indices))


def _flip(x: Value, axes: Shape) -> Value:
    return x("Slice", [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes)) if axes else x


FORMS: dict[str, Form] = {
    **{name: _node(type) for name, type in _ONE_NODE.items()},
    **{f"logical_{type.lower()}": _logical(type) for type in ("And", "Or", "Xor", "Not")},
    "ne": lambda x, y: x("Equal", y)("Not"),
    "isfinite": lambda x: x("IsNaN")("Or", x("IsInf"))("Not"),
    "square": lambda x: x * x,
    "rsqrt": lambda x: x("Sqrt")("Reciprocal"),
    "exp2": lambda x: x.like(2)("Pow", x),
    "expm1": lambda x: x("Exp") - 1,
    "log1p": lambda x: (x + 1)("Log"),
    "log2": lambda x: x("Log") / math.log(2),
    "log10": lambda x: x("Log") / math.log(10),
    "trunc": lambda x: x("Abs")("Floor") * x("Sign"),
    "round": lambda x, decimals: (x * 10.0**decimals)("Round") / 10.0**decimals,
    "where": _where,
    "remainder": _remainder,
    "fmod": lambda x, y: x("Mod", y, fmod=1),
    "floor_divide": _floor_divide,
    # Activations
    **dict.fromkeys(["leaky_relu", "leaky_relu_inplace"], lambda x, slope: x("LeakyRelu", alpha=float(slope))),
    **dict.fromkeys(["hardtanh", "hardtanh_inplace"], _node("Clip")),
    "elu": lambda x, alpha: x("Elu", alpha=float(alpha)),
    "gelu": lambda x: x * ((x / math.sqrt(2))("Erf") + 1) * 0.5,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * x("Sigmoid"),
    "softplus": _softplus,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "logsigmoid": lambda x: x("Neg")("Softplus")("Neg"),
    "softmax": lambda x, axis: x("Softmax", axis=axis),
    "log_softmax": lambda x, axis: x("LogSoftmax", axis=axis),
    # Copies and shapes
    **dict.fromkeys(["clone", "pack"], lambda x, *order: x),
    "copy": lambda x, source: source("Expand", x.shape),
    "cast": lambda x, dtype: x.cast(dtype.numpy),
    "reshape": _node("Reshape"),
    "expand": _node("Expand"),
    "permute": lambda x, axes: x("Transpose", perm=axes) if axes else x,
    "cat": lambda axis, lengths, first, *others: first("Concat", *others, axis=axis),
    "flip": _flip,
    # Indexing
    "slice": lambda x, bounds: _sliced(x, x.shape, bounds),
    "embed": _embed,
    "slice_scatter": lambda x, source, bounds: _slice_scatter(x, x.shape, source, bounds),
    "take": lambda x, axis, wraps, *indices: _taken(x, x.shape, axis, indices),
    "take_put": _take_put,
    "gather": lambda x, axis, wraps, index: x("GatherElements", index, axis=axis),
    "scatter": lambda x, values, axis, wraps, index: x("ScatterElements", index, values, axis=axis),
    # Reductions
    "sum": _sum,
    "amax": _extreme("ReduceMax"),
    "amin": _extreme("ReduceMin"),
    "norm": lambda x, axes, keepdim, order: _sum(x("Abs")("Pow", order), axes, keepdim)("Pow", 1 / order),
    "cumsum": lambda x, axis: x("CumSum", np.int64(axis)),
    "argmax": lambda x, axis: x("ArgMax", axis=axis),
    "argmin": lambda x, axis: x("ArgMin", axis=axis),
    "argsort": lambda x, axis, descending: x("TopK", [x.shape[axis]], axis=axis, largest=int(descending), output=1),
}
