"""The tables of the axis maps, as nodes that work them out for the size that arrives.

This follows `rows` in _kernels/axis_maps.py, in float64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from microdl._kernels.axis_maps import Adaptive, Padding, Sliding
from microdl.onnx._builder import Builder, OnnxExporterError, Value
from microdl.onnx._sizes import is_free, samples_of

Rows = tuple[Value, Value | None]  # sources (length, taps), and weights unless there is one tap of weight 1


def rows_of(axis: Any, builder: Builder) -> Rows:
    """Each position's sources, all within the axis, and their weights."""
    size = builder.computed(axis.size, np.float64)
    rows = {Sliding: _sliding, Adaptive: _adaptive, Padding: _padding}.get(type(axis), _interpolation)
    sources, weights = rows(axis, size)
    return sources("Max", 0)("Min", size - 1).cast(np.int64), weights


def _row(like: Value, count: Any) -> Value:
    return like.builder.range(like.like(count), np.float64)


def _column(like: Value, count: Any) -> Value:
    return _row(like, count)("Unsqueeze", [1])


def _ceil(x: Value) -> Value:
    return x("Neg")("Floor")("Neg")


def _below(x: Value, limit: Any) -> Value:
    return x("Less", limit).cast(np.float64)


def _inside(sources: Value, size: Value) -> Value:
    return _below(sources, size) - _below(sources, 0)


def _total(weights: Value) -> Value:
    return weights("ReduceSum", [1], keepdims=1)


def _sliding(axis: Any, size: Value) -> Rows:
    last = size.like(axis.kernel - 1) * axis.dilation
    trailing = (size.like(axis.stride - 1) + axis.padding)("Min", last) if axis.ceil_mode else size.like(axis.padding)
    length = ((size + axis.padding + trailing - last - 1) / axis.stride)("Floor") + 1
    sources = _column(size, length) * axis.stride - axis.padding + _row(size, axis.kernel) * axis.dilation
    inside = _inside(sources, size)
    if not isinstance(axis.divisor, str):
        return sources, inside / axis.divisor
    return sources, inside / _total(inside if axis.divisor == "inside" else _below(sources, size + axis.padding))(
        "Max", 1
    )


def _adaptive(axis: Any, size: Value) -> Rows:
    position = _column(size, axis.length)
    start, stop = (position * size / axis.length)("Floor"), _ceil((position + 1) * size / axis.length)
    sources = start + _row(size, _ceil(size / axis.length) + 1)
    return sources, _below(sources, stop) / (stop - start)


def _padding(axis: Any, size: Value) -> Rows:
    before, last = size.like(axis.before), size - 1
    length = size + before + (axis.length - axis.size - axis.before)
    sources = _column(size, length) - before
    if axis.mode == "reflect":
        sources = last - (last - sources("Abs"))("Abs")
    elif axis.mode == "circular":
        start = before("Neg")("Max", 0)
        sources = start + (sources - start) % ((length - before)("Min", size) - start)
    return sources, None


def _spacing(axis: Any, size: Value) -> tuple[Value, Value]:
    """The number of samples, and the distance between them."""
    old, new, steps = map(samples_of, (axis.size, axis.length, axis.step))
    if not is_free(axis.step):
        factor = round(1 / axis.step, 12) if axis.step else 0
        scaled = (np.floor(old * factor) == new).all()
        return (size * factor)("Floor") if scaled else size.like(axis.length), size.like(axis.step)
    length = size.like(axis.length)
    if np.allclose(steps, old / new, 1e-9) and not axis.align_corners:
        return length, size / length
    if axis.align_corners:
        return length, (size - 1) / (length - 1)("Max", 1) * (length - 1)("Min", 1)
    raise OnnxExporterError("the scale_factor of interpolate follows a free size; give it the size= instead")


def _interpolation(axis: Any, size: Value) -> Rows:
    length, step = _spacing(axis, size)
    position = _column(size, length)
    if axis.mode.startswith("nearest"):
        centre = (position + 0.5 * (axis.mode == "nearest-exact")).cast(np.float32) * step.cast(np.float32)
        return centre.cast(np.float64), None
    centre = position * step if axis.align_corners and not axis.antialias else (position + 0.5) * step - 0.5
    width = step("Max", 1) if axis.antialias else size.like(1)
    reach = _ceil(width * (1 if axis.mode == "linear" else 2))
    sources = centre("Floor") + _row(size, reach * 2) + 1 - reach
    distance = (sources - centre)("Abs") / width
    if axis.mode == "linear":
        weights = (size.like(1) - distance)("Max", 0)
    else:
        slope = -0.5 if axis.antialias else -0.75
        near = (distance - 1) * (distance * distance * (slope + 2) - distance - 1)
        far = (distance - 1) * (distance - 2) * (distance - 2) * slope * _below(distance, 2)
        weights = distance("Less", 1).where(near, far)
    if axis.antialias:
        weights = weights * _inside(sources, size)
        weights = weights / _total(weights)
    return sources, weights
