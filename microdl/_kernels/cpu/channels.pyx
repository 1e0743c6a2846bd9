"""Passes over float32 data that lies in memory as (samples, pixels, channels), and the sums that they give.

A task sums a bounded stretch in float32, and the tasks' sums are added in float64. How the work is cut depends on the
shape alone, so the thread count never changes a result.
"""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from microdl._kernels.cpu.pool cimport take
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, round_up, threads_for
from microdl._kernels.cpu.walk cimport (
    ITEM, ROWS, Index, Reduction, by_name, dense, empty_floats, floats, is_floats, is_writable, outermost_first,
)

import numpy as np

from microdl._kernels.cpu.matrices import matmul
from microdl._kernels.cpu.pointwise import KERNELS as POINTWISE
from microdl._kernels.cpu.rows import sum_rows

cnp.import_array()


cdef extern from "simd/channels.h" nogil:
    const ChannelKernels* channel_kernels(int isa)


cdef enum:
    PERIOD = 128  # the fewest elements in a row
    TASK_ROWS = 512
    FEW_ROWS = 64


cdef const ChannelKernels* channel_kernels_in_use() noexcept:
    return channel_kernels(isa())


cdef class Passes(Job):
    """Passes over x (samples, pixels, channels), with coefficients and sums for each channel of each sample."""

    cdef int prepare(self, cnp.ndarray x, Index samples, Index channels) except -1:
        cdef Index size = cnp.PyArray_SIZE(x), period = channels
        self.kernels = channel_kernels_in_use()
        self.samples, self.pixels, self.channels = samples, size // (samples * channels), channels
        while period < size // samples and (period < PERIOD or (period % 16 and period < 4 * PERIOD)):
            period += channels
        self.stretch.x, self.stretch.period = <float*>x.data, period
        cdef Index rows = ceil_div(size, period), tasks = ceil_div(rows, TASK_ROWS)
        tasks = round_up(tasks, 8 if rows < 16 * FEW_ROWS else 16)  # so that threads get even parts
        self.length = period * max(round_up(ceil_div(rows, tasks), 4), 16)
        self.stretches = ceil_div(size // samples, self.length)
        cdef Index sums = samples * self.stretches * 2 * channels
        self.memory = take(sums * sizeof(double) + samples * COEFFICIENTS * channels * ITEM)
        self.partial = <double*>self.memory.data
        self.coefficients = <float*>(self.partial + sums)
        memset(self.coefficients, 0, samples * COEFFICIENTS * channels * ITEM)
        return 0

    cdef int run(self, StretchFunction function, cnp.ndarray out, bint summing=False) except -1:
        """Writes `out`. If that is None, or the function is `summing` too, it leaves the sums."""
        cdef Index sample, other, channel, size = self.samples * self.pixels * self.channels
        cdef double* total
        self.function, self.summing = function, summing or out is None
        self.stretch.out, self.runs_backward = floats(out), self.summing  # the next pass starts where sums end
        self.launch(self.samples * self.stretches, threads_for(size), (COEFFICIENTS + 2) * self.stretch.period * ITEM)
        for sample in range(self.samples if self.summing else 0):
            total = self.sums(sample, 0)
            for other in range(1, self.stretches):
                for channel in range(2 * self.channels):
                    total[channel] += total[other * 2 * self.channels + channel]
        return 0

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Stretch stretch = self.stretch
        cdef Index channels = self.channels, size = self.pixels * channels, which, copy, channel
        cdef Index sample = index // self.stretches, start = index % self.stretches * self.length
        cdef Index copies = stretch.period // channels
        cdef float* tiled = <float*>scratch
        cdef float* sums = tiled + COEFFICIENTS * stretch.period
        cdef double total
        cdef double* partial = self.partial + index * 2 * channels
        for which in range(COEFFICIENTS if copies > 1 else 0):
            repeat(self.row(sample, which), channels, tiled + which * stretch.period, stretch.period)
        stretch.coefficients, stretch.sums = tiled if copies > 1 else self.row(sample, 0), sums
        stretch.count, start = min(self.length, size - start), start + sample * size
        stretch.x, stretch.g, stretch.out = stretch.x + start, stretch.g + start, stretch.out + start
        memset(sums, 0, 2 * stretch.period * ITEM)
        self.function(&stretch)
        if self.summing:
            for which in range(2):
                for channel in range(channels):
                    total = 0
                    for copy in range(copies):
                        total += sums[(which * copies + copy) * channels + channel]
                    partial[which * channels + channel] = total


cdef void repeat(const float* values, Index count, float* target, Index length) noexcept nogil:
    memcpy(target, values, count * ITEM)
    while count < length:
        memcpy(target + count, target, min(count, length - count) * ITEM)
        count *= 2


def sum(x, tuple axes, bint keepdim, factor=None):
    """The sum of x, or of x times a `factor` of its shape, over axes that are neighbours in memory."""
    if is_one_row(x) and len(axes) == cnp.PyArray_NDIM(x) and (factor is None or is_one_row(factor)):
        whole = empty_floats((1,) * len(axes) if keepdim else (), ROWS)
        sum_rows(x, factor, whole)
        return whole
    cdef Reduction lines = Reduction.of(x, axes)
    if lines is None:
        return sum_apart(x, axes, keepdim, factor) if len(axes) > 1 and is_floats(x) else NotImplemented
    cdef Index sample, channel, samples = lines.samples, pixels = lines.pixels, channels = lines.channels
    cdef bint brief = samples > 1 and pixels * channels < 8 * PERIOD  # too little for a task
    cdef bint few = 1 < pixels < 8 and factor is None and samples * channels >= 32 * PERIOD  # as after `repeat`
    if not few and (pixels < 8 or (brief and channels > 1)):
        return NotImplemented

    cdef cnp.ndarray terms = lines.lines_of(x), other = None if factor is None else lines.lines_of(factor)
    cdef cnp.ndarray total = empty_floats((samples, channels), ROWS)
    cdef Passes passes = Passes.__new__(Passes)
    if few:
        for pixel in range(1, pixels):
            if POINTWISE["add"](total if pixel > 1 else terms[:, 0], terms[:, pixel], out=total) is NotImplemented:
                return NotImplemented
    elif brief:
        sum_rows(terms, other, total)
    else:
        passes.prepare(terms, samples, channels)
        passes.stretch.g = floats(other)
        passes.run(passes.kernels.total if factor is None else passes.kernels.gates[0].gradient_sums, None)
        for sample in range(samples):
            for channel in range(channels):
                floats(total)[sample * channels + channel] = passes.sums(sample, factor is not None)[channel]
    return lines.result_from(total) if keepdim else lines.result_from(total).squeeze(axes)


cdef bint is_one_row(x) noexcept:
    """Whether all of it is summed in less time than it takes to set up the passes, as most of a model's tensors are."""
    return is_floats(x) and cnp.PyArray_IS_C_CONTIGUOUS(x) and 8 <= cnp.PyArray_SIZE(x) <= 1 << 15


cdef sum_apart(x, tuple axes, bint keepdim, factor):
    """Over axes that are not neighbours: first the innermost run of them, which leaves little for NumPy."""
    inner = []
    for axis in reversed(outermost_first(x.strides)):
        if axis in axes:
            inner.append(axis)
        elif inner and x.shape[axis] > 1:
            break
    summed = sum(x, tuple(inner), True, factor) if len(inner) < len(axes) else NotImplemented
    if summed is NotImplemented:
        return NotImplemented
    with np.errstate(all="ignore"):
        return summed.sum(axes, np.float64, keepdims=keepdim).astype(np.float32)


def sum_to_size_of(small, x, factor):
    """The sum of x times `factor` over the axes along which `small` is broadcast, in the shape of that."""
    sizes = (1,) * (x.ndim - small.ndim) + small.shape
    summed = sum(x, tuple([axis for axis in range(x.ndim) if sizes[axis] == 1]), True, factor)
    return summed if summed is NotImplemented else summed.reshape(small.shape)


def mul_backward(g, x, y, result, *, needs, overwrite):
    """Where one factor is broadcast, as a channel's gate is, its gradient is summed without being stored."""
    if needs != (0, 1) or not (is_floats(g) and is_floats(x) and is_floats(y)):
        return NotImplemented
    whole, small = (x, y) if x.size > y.size else (y, x)
    if whole.shape != g.shape or small.size == g.size:
        return NotImplemented
    summed = sum_to_size_of(small, whole, g)
    if summed is NotImplemented:
        return NotImplemented
    spread = POINTWISE["mul"](g, small, out=g if overwrite and is_writable(g) else None)
    if spread is NotImplemented:
        return NotImplemented
    return (spread, summed)[::1 if whole is x else -1]


def conv_bias_grad(g, geometry):
    return sum(g, (0, *range(2, g.ndim)), False)


def linear_backward(g, x, weight, bias, result, *, needs, overwrite):
    """All three gradients in one call, which is most of a small layer's time."""
    x_grad = matmul(g, weight) if 0 in needs else None
    weight_grad = matmul(g.T, x) if 1 in needs else None
    if x_grad is NotImplemented or weight_grad is NotImplemented or not is_floats(g):
        return NotImplemented
    return x_grad, weight_grad, column_sums(dense(g, ROWS)) if 2 in needs else None


cdef column_sums(cnp.ndarray matrix):
    """A few rows are added here, in less time than it takes to set up the passes."""
    cdef Index rows = matrix.shape[0], columns = matrix.shape[1]
    if rows > FEW_ROWS:
        return sum(matrix, (0,), False)
    cdef cnp.ndarray result = empty_floats((columns,), ROWS)
    cdef Stretch stretch
    stretch.x, stretch.sums, stretch.count, stretch.period = floats(matrix), floats(result), rows * columns, columns
    memset(stretch.sums, 0, columns * ITEM)
    channel_kernels_in_use().total(&stretch)
    return result


KERNELS = by_name((sum, mul_backward, conv_bias_grad, linear_backward))
