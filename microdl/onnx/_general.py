"""The ONNX forms of the shaping, indexing and reducing ops.

A form takes the op's own arguments, with a Value for each tensor, and returns the result's Value. Any size or number
may be a Free, which adds, multiplies and compares for equality as an int does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from microdl._size import Shape
from microdl.onnx._builder import Value
from microdl.onnx._sizes import is_free, samples_of

Form = Callable[..., Value]
Bounds = tuple[Any, ...]

_END = 2**62


def node(type: str) -> Form:
    """The form of an op that is one node."""
    return lambda first, *others: first(type, *others)


def _reshape(x: Value, shape: Shape) -> Value:
    if 0 in shape:  # which ONNX takes to mean "as before"
        return x.like(0)("Expand", shape)
    sizes: list[Any] = list(shape)
    if unknown := [axis for axis, size in enumerate(sizes) if is_free(size) and not x.builder.formulas.knows(size)]:
        sizes[unknown[-1]] = -1
    return x.reshape(*sizes)


def _softmax(type: str) -> Form:
    def form(x: Value, axis: int) -> Value:
        last = len(x.shape) - 1
        if x.builder.opset >= 13 or axis == last:
            return x(type, axis=axis)
        swap = [{axis: last, last: axis}.get(each, each) for each in range(last + 1)]  # it took all axes from there on
        return x("Transpose", perm=swap)(type, axis=last)("Transpose", perm=swap)

    return form


def _sum(x: Value, axes: Shape, keepdim: bool) -> Value:
    if x.dtype == bool:  # bools add up as `or`
        return _sum(x.cast(np.int64), axes, keepdim).cast(bool)
    return x("ReduceSum", axes, keepdims=int(keepdim)) if axes else x


def _extreme(type: str) -> Form:
    def form(x: Value, axes: Shape, keepdim: bool) -> Value:
        if x.dtype == bool:
            return form(x.cast(np.int32), axes, keepdim).cast(bool)
        return x(type, axes, keepdims=int(keepdim)) if axes else x

    return form


def _position(place: Any, size: Any) -> Any:
    """A slice's bound, counted from the end if it keeps its distance from there."""
    if place == size:
        return _END
    return place - size if is_free(place) and not is_free(place - size) else place


def _sliced(x: Value, shape: Shape, bounds: Bounds) -> Value:
    spans = {
        axis: (_position(each[0], size), _position(each[1], size), each[2])
        for axis, (each, size) in enumerate(zip(bounds, shape, strict=False))
        if isinstance(each, tuple) and each != (0, size, 1)
    }
    if spans:
        starts, stops, steps = zip(*spans.values(), strict=True)
        x = x("Slice", starts, stops, list(spans), *([steps] if set(steps) != {1} else []))
    for axis, each in reversed(list(enumerate(bounds))):
        if not isinstance(each, tuple):
            index = each + shape[axis] if (samples_of(each) < 0).all() else each
            x = x("Gather", x.builder.computed(index), axis=axis)
    return x


def _scattered(x: Value, shape: Shape, source: Value, select: Callable[[Value], Value], **options: Any) -> Value:
    """`x` with `source` at the positions that `select` picks from an array of its shape."""
    positions = select(x.builder.range(x("Size") if is_free(shape) else math.prod(shape)).reshape(*shape))
    return x.reshape(-1)("ScatterElements", positions.reshape(-1), source.reshape(-1), **options).reshape(*shape)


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
        position = position * size + index.cast(np.int64) % size
    return x.reshape(*shape[:axis], math.prod(sizes), *shape[axis + len(sizes) :])("Gather", position, axis=axis)


def _take_into(**options: Any) -> Form:
    return lambda x, values, axis, wraps, *indices: _scattered(
        x, x.shape, values, lambda positions: _taken(positions, x.shape, axis, indices), **options
    )


def _scatter(**options: Any) -> Form:
    return lambda x, values, axis, wraps, index: x("ScatterElements", index, values, axis=axis, **options)


def _unfold(x: Value, size: int, step: int) -> Value:
    starts = x.builder.range((x.builder.computed(x.shape[-1]) - size) / step + 1) * step
    return x("Gather", starts("Unsqueeze", [1]) + x.builder.range(size), axis=len(x.shape) - 1)


def _diagonal(x: Value, offset: int) -> Value:
    *batch, rows, columns = x.shape
    top, left = max(-offset, 0), max(offset, 0)
    count = x.builder.computed(rows - top, np.float64)("Min", columns - left).cast(np.int64)
    positions = x.builder.range(count) * (columns + 1) + (top * columns + left)
    return x.reshape(*batch, rows * columns)("Gather", positions, axis=len(batch))


def _flip(x: Value, axes: Shape) -> Value:
    return x("Slice", [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes)) if axes else x


FORMS: dict[str, Form] = {
    "matmul": node("MatMul"),
    "softmax": _softmax("Softmax"),
    "log_softmax": _softmax("LogSoftmax"),
    # Copies and shapes
    **dict.fromkeys(["copy", "copy_unseen"], lambda x, source: source("Expand", x.shape)),
    "cast": lambda x, dtype: x.cast(dtype.numpy),
    "reshape": _reshape,
    "expand": node("Expand"),
    "permute": lambda x, axes: x("Transpose", perm=axes) if axes else x,
    "cat": lambda axis, lengths, first, *others: first("Concat", *others, axis=axis),
    "flip": _flip,
    # Indexing
    "slice": lambda x, bounds: _sliced(x, x.shape, bounds),
    "embed": _embed,
    "slice_scatter": lambda x, source, bounds: _slice_scatter(x, x.shape, source, bounds),
    "take": lambda x, axis, wraps, *indices: _taken(x, x.shape, axis, indices),
    "take_put": _take_into(),
    "take_add": _take_into(reduction="add"),
    "gather": lambda x, axis, wraps, index: x("GatherElements", index, axis=axis),
    "scatter": _scatter(),
    "scatter_add": _scatter(reduction="add"),
    "unfold": _unfold,
    "diagonal": _diagonal,
    # Reductions
    "sum": _sum,
    "amax": _extreme("ReduceMax"),
    "amin": _extreme("ReduceMin"),
    "norm": lambda x, axes, keepdim, order: _sum(x("Abs")("Pow", order), axes, keepdim)("Pow", 1 / order),
    "cumsum": lambda x, axis: x("CumSum", np.int64(axis)),
    "argmax": lambda x, axis: x("ArgMax", axis=axis),
    "argmin": lambda x, axis: x("ArgMin", axis=axis),
    "argsort": lambda x, axis, descending: x("TopK", [x.shape[axis]], axis=axis, largest=int(descending), output=1),
    "topk": lambda x, axis, descending, k: x("TopK", [k], axis=axis, largest=int(descending), output=1),
}
