"""The ONNX forms of the layers: the node that runtimes have a fast kernel for, wherever it means the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._kernels.axis_maps import Adaptive, AxisMap, Interpolation, Padding, Sliding, table_of
from microdl._kernels.geometry import ConvGeometry
from microdl.onnx._builder import OnnxExporterError, Value
from microdl.onnx._general import Form
from microdl.onnx._sizes import is_free, samples_of
from microdl.onnx._tables import rows_of


def _window(geometry: ConvGeometry) -> dict[str, Any]:
    kernel = geometry.weight_shape[2:]
    return {
        "kernel_shape": kernel,
        "strides": geometry.stride,
        "dilations": geometry.dilation,
        "group": geometry.groups,
    }


def _conv(x: Value, weight: Value, bias: Value | None, geometry: ConvGeometry) -> Value:
    before, after = zip(*geometry.padding, strict=True)
    if is_free(before, after) or min(after) < 0:  # "same" with a stride, or the gradient of a transposed convolution
        return x("Pad", [0, 0, *before, 0, 0, *after])("Conv", weight, bias, **_window(geometry))
    return x("Conv", weight, bias, pads=[*before, *after], **_window(geometry))


def _conv_transpose(x: Value, weight: Value, bias: Value | None, geometry: ConvGeometry) -> Value:
    before = [each for each, _ in geometry.padding]
    sides = x.shape[2:], weight.shape[2:], geometry.stride, geometry.dilation, before, geometry.input_shape[2:]
    excess = [
        (old - 1) * step + (taps - 1) * gap + 1 - cut - new
        for old, taps, step, gap, cut, new in zip(*sides, strict=True)
    ]
    # ONNX Runtime takes no output_padding of a whole stride.
    if is_free(before, excess) or any(-each >= step for each, step in zip(excess, geometry.stride, strict=True)):
        x = x("ConvTranspose", weight, **_window(geometry))(
            "Pad", [0 - each for each in (0, 0, *before, 0, 0, *excess)]
        )
        return x if bias is None else x + bias.reshape(-1, *[1] * geometry.rank)
    pads, extra = [*before, *(max(each, 0) for each in excess)], [max(-each, 0) for each in excess]
    return x("ConvTranspose", weight, bias, pads=pads, output_padding=extra, **_window(geometry))


def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    needs_zeros = bias is None and x.builder.opset < 11
    return x("Gemm", weight, np.zeros(1, x.dtype) if needs_zeros else bias, transB=1)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> tuple[Any, Any]:
    channels = x.shape[1]
    return weight or np.ones(channels, x.dtype), bias or np.zeros(channels, x.dtype)


def _batch_norm(x: Value, weight: Any, bias: Any, mean: Value, variance: Value, eps: float) -> Value:
    return x("BatchNormalization", *_affine(x, weight, bias), mean, variance, epsilon=float(eps))


def _group_norm(x: Value, weight: Value | None, bias: Value | None, groups: int, eps: float) -> Value:
    if groups == x.shape[1] and len(x.shape) > 2:
        return x("InstanceNormalization", *_affine(x, weight, bias), epsilon=float(eps))
    unscaled, by_channel = (np.ones(groups, x.dtype), np.zeros(groups, x.dtype)), (-1, *[1] * (len(x.shape) - 2))
    result = x.reshape(0, groups, -1)("InstanceNormalization", *unscaled, epsilon=float(eps)).reshape(*x.shape)
    result = result if weight is None else result * weight.reshape(*by_channel)
    return result if bias is None else result + bias.reshape(*by_channel)


def _is_fixed(axis: AxisMap) -> bool:
    return not is_free(*vars(axis).values())


def _is_global(axes: Sequence[Any]) -> bool:
    """Whether there is one window, over all of a space whose size is free."""

    def spans(axis: Any) -> bool:
        return isinstance(axis, Sliding) and (axis.kernel, axis.padding, axis.dilation) == (axis.size, 0, 1)

    whole = all(axis.length == 1 and (isinstance(axis, Adaptive) or spans(axis)) for axis in axes)
    return whole and not all(map(_is_fixed, axes))


def _evenly_spaced(axes: Sequence[AxisMap]) -> list[Sliding] | None:
    windows = []
    for axis in axes:
        if isinstance(axis, Adaptive) and _is_fixed(axis) and axis.size % axis.length == 0:
            step = axis.size // axis.length
            axis = Sliding(axis.size, axis.length, step, step, 0, 1, False, "inside")
        if not isinstance(axis, Sliding) or is_free(axis.kernel, axis.stride, axis.padding, axis.dilation):
            return None
        if _trailing(axis) >= axis.kernel:  # which ONNX Runtime refuses
            return None
        windows.append(axis)
    return windows


def _trailing(axis: Sliding) -> int:
    """The padding that the last window may reach into. Runtimes disagree on ceil_mode, so it is spelled out."""
    last = (axis.kernel - 1) * axis.dilation
    if _is_fixed(axis):
        return max(axis.padding, (axis.length - 1) * axis.stride + last + 1 - axis.padding - axis.size)
    return min(axis.padding + axis.stride - 1, last) if axis.ceil_mode else axis.padding


def _pooled(x: Value, type: str, windows: Sequence[Sliding], **attributes: Any) -> Value:
    kernel, strides = [each.kernel for each in windows], [each.stride for each in windows]
    pads = [*(each.padding for each in windows), *map(_trailing, windows)]
    return x(type, kernel_shape=kernel, strides=strides, pads=pads, **attributes)


def _gathered(x: Value, axis: AxisMap, place: int, rank: int, transposed: bool = False) -> tuple[Value, Value | None]:
    """`x` with one axis as (length, taps), straight from the map's table, and the taps' weights unless all are 1."""
    if _is_fixed(axis):
        table = table_of(axis, transposed).padded()
        sources, weights = (
            x.like(table[0]),
            None if table[0].shape[1] == 1 and (table[1] == 1).all() else x.like(table[1]),
        )
    elif transposed:
        raise OnnxExporterError("the gradient of resample has no ONNX form with free sizes")
    else:
        sources, weights = rows_of(axis, x.builder)
    if weights is None:
        return x("Gather", sources.reshape(-1), axis=place), None
    return x("Gather", sources, axis=place), weights.reshape(0, 0, *[1] * (rank + 1 - place))


def _max_pool(x: Value, axes: Sequence[AxisMap]) -> Value:
    if _is_global(axes):
        return x("GlobalMaxPool")
    if windows := _evenly_spaced(axes):
        dilations = [each.dilation for each in windows]
        return _pooled(x, "MaxPool", windows, **({"dilations": dilations} if max(dilations) > 1 else {}))
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    for place, axis in enumerate(axes, 2):
        x, weights = _gathered(x, axis, place, len(axes))
        if weights is not None:
            x = x if _is_fixed(axis) else weights.cast(bool).where(x, lowest)  # a fixed table repeats a real tap
            x = x("ReduceMax", [place + 1], keepdims=0)
    return x


def _averaged(x: Value, axes: Sequence[Any]) -> Value | None:
    if _is_global(axes) and all(isinstance(getattr(axis, "divisor", ""), str) for axis in axes):
        return x("GlobalAveragePool")
    if (windows := _evenly_spaced(axes)) and all(each.dilation == 1 for each in windows):
        if all(each.divisor == "inside" or (each.divisor, each.padding) == ("padded", 0) for each in windows):
            return _pooled(x, "AveragePool", windows, count_include_pad=0)
        if all(each.divisor == "padded" and _trailing(each) == each.padding for each in windows):
            return _pooled(x, "AveragePool", windows, count_include_pad=1)
    return None


def _copies(axis: Interpolation) -> int | None:
    """How often a nearest map repeats each position, if it is a whole number. Rounding could break other ties."""
    count = axis.length // axis.size
    if is_free(count, axis.step) or axis.length != axis.size * count:
        return None
    size = 4096 if is_free(axis.size) else axis.size
    sources = table_of(dataclasses.replace(axis, size=size, length=size * count)).sources
    return count if np.array_equal(sources, np.arange(size).repeat(count)) else None


def _resized(x: Value, axes: Sequence[Any]) -> Value | None:
    if not isinstance(first := axes[0], Interpolation) or first.antialias:
        return None
    opset = x.builder.opset
    unused = np.empty(0, np.float32) if opset < 13 else None
    if first.mode.startswith("nearest"):
        if None in (copies := list(map(_copies, axes))) or opset < 9:
            return None
        scales = np.array([1, 1, *copies], np.float32)
        if opset < 11:
            return x("Resize" if opset == 10 else "Upsample", scales, mode="nearest")
        return x("Resize", unused, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    even = all(
        np.allclose(samples_of(each.step), samples_of(each.size) / samples_of(each.length), 1e-9) for each in axes
    )
    if opset < 11 or not (first.align_corners or even):
        return None
    sizes = [*x.shape[:2], *(axis.length for axis in axes)]
    transformation = "align_corners" if first.align_corners else "half_pixel"
    return x("Resize", unused, unused, sizes, mode=first.mode, coordinate_transformation_mode=transformation)


def _padded(x: Value, axes: Sequence[Any]) -> Value | None:
    if not isinstance(axes[0], Padding) or axes[0].mode == "circular":
        return None
    pads = [0, 0, *(axis.before for axis in axes), 0, 0, *(axis.length - axis.size - axis.before for axis in axes)]
    crops = any((samples_of(each) < 0).any() for each in pads)
    return None if crops else x("Pad", pads, mode="reflect" if axes[0].mode == "reflect" else "edge")


def _resample(x: Value, axes: Sequence[AxisMap], transposed: bool) -> Value:
    if not transposed and (result := _averaged(x, axes) or _resized(x, axes) or _padded(x, axes)):
        return result
    for place, axis in enumerate(axes, 2):
        x, weights = _gathered(x, axis, place, len(axes), transposed)
        if weights is not None:
            x = (x * weights.cast(x.dtype))("ReduceSum", [place + 1], keepdims=0)
    return x


FORMS: dict[str, Form] = {
    "conv": _conv,
    "conv_input_grad": _conv_transpose,
    "linear": _linear,
    "batch_norm_inference": _batch_norm,
    "group_norm": _group_norm,
    "max_pool": _max_pool,
    "resample": _resample,
}
