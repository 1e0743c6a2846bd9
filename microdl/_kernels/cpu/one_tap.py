"""A convolution with one tap, such as 1x1, is a matrix product over the pixels. Any other goes to convolution.py."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from microdl._kernels.cpu import convolution
from microdl._kernels.cpu.matrices import linear, matmul
from microdl._kernels.cpu.pool import empty
from microdl._kernels.cpu.walk import assign
from microdl._kernels.geometry import ConvGeometry


def conv(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, geometry: ConvGeometry) -> Any:
    """(batch, channels, *space) -> (batch, filters, *space), channels-last."""
    read = _pixels_read(geometry, x.shape, geometry.output_shape, weight.shape)
    if read is None or not _are_floats(x, weight, bias):
        return convolution.conv(x, weight, bias, geometry)
    return _as_image(linear(_as_rows(x[read]), weight.reshape(weight.shape[:2]), bias), geometry.output_shape)


def conv_input_grad(grad: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, geometry: ConvGeometry) -> Any:
    """(batch, filters, *space) -> (batch, channels, *space), channels-last. The bias serves transposed convolution."""
    read = _pixels_read(geometry, geometry.input_shape, grad.shape, weight.shape)
    if read is None or not _are_floats(grad, weight, bias) or max(geometry.stride) > 1:
        return convolution.conv_input_grad(grad, weight, bias, geometry)
    return _as_image(linear(_as_rows(grad), weight.reshape(weight.shape[:2]).T, bias), geometry.input_shape)


def conv_weight_grad(x: np.ndarray, grad: np.ndarray, geometry: ConvGeometry) -> Any:
    """(batch, channels, *space) and (batch, filters, *space) -> (filters, channels / groups, *kernel)."""
    read = _pixels_read(geometry, x.shape, grad.shape, geometry.weight_shape)
    if read is None or not _are_floats(x, grad, None):
        return convolution.conv_weight_grad(x, grad, geometry)
    return matmul(_as_rows(grad).T, _as_rows(x[read])).reshape(geometry.weight_shape)


@lru_cache(maxsize=1024)
def _pixels_read(geometry: ConvGeometry, *shapes: tuple[int, ...]) -> tuple[slice, ...] | None:
    """The index of the input's pixels that the one tap reads, or None if a plain product does not suit."""
    is_plain = geometry.groups == math.prod(geometry.weight_shape[2:]) == 1 and not np.any(geometry.padding)
    if max(geometry.stride) > 1 and math.prod(geometry.weight_shape) < 1 << 17:  # too little work to pay for a copy
        return None
    if is_plain and shapes == (geometry.input_shape, geometry.output_shape, geometry.weight_shape) and shapes[0][0]:
        return tuple(slice(None, None, step) for step in (1, 1, *geometry.stride))
    return None


def _are_floats(first: np.ndarray, second: np.ndarray, bias: np.ndarray | None) -> bool:
    return first.dtype == second.dtype == np.float32 and (bias is None or bias.dtype == np.float32)


def _as_rows(image: np.ndarray) -> np.ndarray:
    """(batch, channels, *space) -> (pixels, channels), copied unless it lies so."""
    order = 0, *range(2, image.ndim), 1
    if not image.transpose(order).flags.c_contiguous:
        image, original = empty(image.shape, image.dtype, True), image
        assign(image, original)
    return image.transpose(order).reshape(-1, image.shape[1])


def _as_image(rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(pixels, channels) -> (batch, channels, *space)."""
    return rows.reshape(shape[0], *shape[2:], shape[1]).transpose(0, -1, *range(1, len(shape) - 1))
