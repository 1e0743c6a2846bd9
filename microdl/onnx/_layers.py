"""The ONNX forms of the layers: the node that runtimes have a fast kernel for, wherever it means the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._kernels.axis_maps import Adaptive, AxisMap, Interpolation, Padding, Sliding, table_of
from microdl._kernels.geometry import ConvGeometry
from microdl.onnx._builder import Value
from microdl.onnx._general import Form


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
    if min(after) < 0:  # only in the gradient of a transposed convolution
        x = x("Pad", [0] * (geometry.rank + 4) + [min(each, 0) for each in after])
    return x("Conv", weight, bias, pads=[*before, *(max(each, 0) for each in after)], **_window(geometry))


def _conv_transpose(x: Value, weight: Value, bias: Value | None, geometry: ConvGeometry) -> Value:
    before = np.array(geometry.padding)[:, 0]
    steps, kernel = np.array(x.shape[2:]) - 1, np.array(weight.shape[2:])
    excess = steps * geometry.stride + (kernel - 1) * geometry.dilation + 1 - before - geometry.input_shape[2:]
    pads, (blanks, extra) = [*before.tolist(), *excess.clip(0).tolist()], divmod((-excess).clip(0), geometry.stride)
    if blanks.any():  # ONNX Runtime takes no output_padding of a whole stride, which is as good as more input
        x = x("Pad", [0] * (geometry.rank + 4) + blanks.tolist())
    return x("ConvTranspose", weight, bias, pads=pads, output_padding=extra.tolist(), **_window(geometry))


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


def _evenly_spaced(axes: Sequence[AxisMap]) -> list[Sliding] | None:
    windows = []
    for axis in axes:
        if isinstance(axis, Adaptive) and axis.size % axis.length == 0:
            step = axis.size // axis.length
            axis = Sliding(axis.size, axis.length, step, step, 0, 1, False, "inside")
        if not isinstance(axis, Sliding) or _trailing(axis) >= axis.kernel:
            return None
        windows.append(axis)
    return windows


def _trailing(axis: Sliding) -> int:
    """The padding that the last window reaches into. Runtimes disagree on ceil_mode, so it is spelled out."""
    reach = (axis.length - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
    return max(axis.padding, reach - axis.padding - axis.size)


def _pooled(x: Value, type: str, windows: Sequence[Sliding], **attributes: Any) -> Value:
    kernel, strides = [each.kernel for each in windows], [each.stride for each in windows]
    pads = [*(each.padding for each in windows), *map(_trailing, windows)]
    return x(type, kernel_shape=kernel, strides=strides, pads=pads, **attributes)


def _max_pool(x: Value, axes: Sequence[AxisMap]) -> Value:
    if windows := _evenly_spaced(axes):
        return _pooled(x, "MaxPool", windows, dilations=[each.dilation for each in windows])
    for place, axis in enumerate(axes, 2):
        x = x("Gather", table_of(axis).padded()[0], axis=place)("ReduceMax", axes=[place + 1], keepdims=0)
    return x


def _averaged(x: Value, axes: Sequence[AxisMap]) -> Value | None:
    if (windows := _evenly_spaced(axes)) and all(each.dilation == 1 for each in windows):
        if all(each.divisor == "inside" for each in windows):
            return _pooled(x, "AveragePool", windows, count_include_pad=0)
        if all(each.divisor == "padded" and _trailing(each) == each.padding for each in windows):
            return _pooled(x, "AveragePool", windows, count_include_pad=1)
    return None


def _resized(x: Value, axes: Sequence[Any]) -> Value | None:
    if not isinstance(first := axes[0], Interpolation) or first.antialias:
        return None
    if first.mode.startswith("nearest"):  # a whole number of copies, since rounding could break other ties differently
        copies = [axis.length // axis.size for axis in axes]
        repeated = (np.arange(axis.size).repeat(count) for axis, count in zip(axes, copies, strict=True))
        if not all(map(np.array_equal, repeated, (table_of(axis).sources for axis in axes))):
            return None
        rounding: Any = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return x("Resize", None, np.array([1, 1, *copies], np.float32), **rounding)
    if not first.align_corners and not all(np.isclose(axis.step, axis.size / axis.length, 1e-9) for axis in axes):
        return None
    sizes = [*x.shape[:2], *(axis.length for axis in axes)]
    transformation = "align_corners" if first.align_corners else "half_pixel"
    return x("Resize", None, None, sizes, mode=first.mode, coordinate_transformation_mode=transformation)


def _padded(x: Value, axes: Sequence[Any]) -> Value | None:
    if not isinstance(axes[0], Padding) or axes[0].mode == "circular":
        return None
    pads = [0, 0, *(axis.before for axis in axes), 0, 0, *(axis.length - axis.size - axis.before for axis in axes)]
    return x("Pad", pads, mode="reflect" if axes[0].mode == "reflect" else "edge") if min(pads) >= 0 else None


def _resample(x: Value, axes: Sequence[AxisMap], transposed: bool) -> Value:
    if not transposed and (result := _averaged(x, axes) or _resized(x, axes) or _padded(x, axes)):
        return result
    for place, axis in enumerate(axes, 2):  # any other map, straight from its table
        sources, weights = table_of(axis, transposed).padded()
        if sources.shape[1] == 1 and (weights == 1).all():
            x = x("Gather", sources[:, 0], axis=place)
        else:
            weights = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (len(axes) + 1 - place))
            x = (x("Gather", sources, axis=place) * weights)("ReduceSum", [place + 1], keepdims=0)
    return x


FORMS: dict[str, Form] = {
    "conv": _conv,
    "conv_input_grad": _conv_transpose,
    "linear": lambda x, weight, bias: x("Gemm", weight, bias, transB=1),
    "batch_norm_inference": _batch_norm,
    "group_norm": _group_norm,
    "max_pool": _max_pool,
    "resample": _resample,
}
