"""A convolution with one tap, such as 1x1, is a matrix product over the pixels. Any other goes to convolution.py."""

cimport numpy as cnp

from microdl._kernels.cpu.pool cimport relabelled
from microdl._kernels.cpu.walk cimport PIXELS, ROWS, by_name, dense, is_floats

import math
from functools import lru_cache

from microdl._kernels.cpu import convolution
from microdl._kernels.cpu.channels import conv_bias_grad
from microdl._kernels.cpu.matrices import linear, matmul

cnp.import_array()

cdef int FEW_CHANNELS = 3


def conv(x, weight, bias, geometry):
    """(batch, channels, *space) -> (batch, filters, *space)."""
    read = pixels_read(geometry, x.shape, geometry.output_shape, weight.shape)
    if read is None or not are_floats(x, weight, bias):
        return handed_on(convolution.conv(x, weight, bias, geometry))
    return handed_on(as_image(linear(as_rows(x[read] if read else x), as_matrix(weight), bias), geometry.output_shape))


def conv_input_grad(grad, weight, bias, geometry):
    """(batch, filters, *space) -> (batch, channels, *space). The bias serves transposed convolution."""
    read = pixels_read(geometry, geometry.input_shape, grad.shape, weight.shape)
    if read != () or not are_floats(grad, weight, bias):
        return handed_on(convolution.conv_input_grad(grad, weight, bias, geometry))
    return handed_on(as_image(linear(as_rows(grad), as_matrix(weight).T, bias), geometry.input_shape))


def conv_weight_grad(x, grad, geometry):
    """(batch, channels, *space) and (batch, filters, *space) -> (filters, channels / groups, *kernel)."""
    read = pixels_read(geometry, x.shape, grad.shape, geometry.weight_shape)
    if read is None or not are_floats(x, grad, None):
        return convolution.conv_weight_grad(x, grad, geometry)
    return matmul(as_rows(grad).T, as_rows(x[read] if read else x)).reshape(geometry.weight_shape)


def conv_backward(g, x, weight, bias, geometry, result, *, needs, overwrite):
    """All three gradients in one call. The input's comes last, so that the next op finds it in the cache."""
    if not is_floats(g):
        return NotImplemented
    g = dense(g, PIXELS)
    bias_grad = conv_bias_grad(g, geometry) if 2 in needs else None
    if bias_grad is NotImplemented:  # too few pixels for the passes
        bias_grad = as_rows(g).sum(0, "float64").astype(g.dtype)
    weight_grad = conv_weight_grad(x, g, geometry) if 1 in needs else None
    return conv_input_grad(g, weight, None, geometry) if 0 in needs else None, weight_grad, bias_grad


@lru_cache(maxsize=1024)
def pixels_read(geometry, *shapes):
    """The index of the input's pixels that the one tap reads, () for all, or None if a plain product does not suit."""
    if shapes != (geometry.input_shape, geometry.output_shape, geometry.weight_shape) or geometry.groups > 1:
        return None
    if math.prod(geometry.weight_shape[2:]) > 1 or any([any(sides) for sides in geometry.padding]):
        return None
    if max(geometry.stride) == 1:
        return ()
    pays_for_copy = math.prod(geometry.weight_shape) >= 1 << 17
    return tuple([slice(None, None, step) for step in (1, 1, *geometry.stride)]) if pays_for_copy else None


cdef handed_on(image):
    """A result stays channels-last, unless so few channels would leave other ops with rows too short for a vector."""
    return dense(image, ROWS) if is_floats(image) and cnp.PyArray_DIM(image, 1) <= FEW_CHANNELS else image


cdef bint are_floats(first, second, bias) noexcept:
    return is_floats(first) and is_floats(second) and (bias is None or is_floats(bias))


cdef as_matrix(cnp.ndarray weight):
    return weight.reshape(weight.shape[0], weight.shape[1])


cdef as_rows(cnp.ndarray image):
    """(batch, channels, *space) -> (pixels, channels), copied unless it lies so."""
    return relabelled(dense(image, PIXELS), (cnp.PyArray_SIZE(image) // image.shape[1], image.shape[1]), False)


cdef as_image(cnp.ndarray rows, tuple shape):
    """(pixels, channels) -> (batch, channels, *space)."""
    return relabelled(rows, shape, True)


KERNELS = by_name((conv, conv_input_grad, conv_weight_grad, conv_backward))
