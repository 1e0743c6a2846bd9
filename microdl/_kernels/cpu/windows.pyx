"""float32 resampling and max pooling, channels-last, driven by one sparse table for each axis of space.

A transpose is the same loop over the transposed tables. So every pass gathers, and no two tasks write to one pixel.
"""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, threads_for
from microdl._kernels.cpu.walk cimport PIXELS, Index, by_name, dense, empty_floats, is_floats, shape_of

import numpy as np

from microdl._kernels.axis_maps import Adaptive, table_of

cnp.import_array()


cdef extern from "simd/windows.h" nogil:
    enum: LONGEST_SUM

    struct AxisTable:
        const Index* starts
        const Index* sources
        const Index* taps
        const double* weights
        Index width

    struct SourceRow:
        Index offset
        float weight
        int tap

    struct Line:
        const float* source
        float* result
        char* taps
        bint wide, is_long
        const SourceRow* rows
        Index row_count, first, stop, channels
        AxisTable across

    ctypedef void (*LineFunction)(const Line*) noexcept nogil

    struct WindowKernels:
        LineFunction weighted_sum, maximum, spread

    const WindowKernels* window_kernels(int isa)


cdef enum:
    TASK = 1 << 16  # elements read and written

cdef object SINGLE = table_of(Adaptive(1, 1))  # stands for an axis that the data does not have


@cython.final
cdef class Windows(Job):
    """From source (N, *sizes, C) to result (N, *lengths, C), with three axes of space. A task is a run of pixels."""

    cdef Line line
    cdef LineFunction function
    cdef list tables  # keeps their memory alive
    cdef cnp.ndarray source, result
    cdef AxisTable[3] axes
    cdef Index[3] sizes, lengths, longest
    cdef Index pixels, pixels_in_task, tap_step
    cdef double reads  # for each element of the result, on average

    def __cinit__(self, cnp.ndarray source, tuple maps, bint transposed):
        cdef int axis, missing = 3 - len(maps)
        cdef cnp.ndarray starts, sources, weights, taps
        self.tables = [SINGLE] * missing + [table_of(each, transposed) for each in maps]
        self.source, self.reads = dense(source, PIXELS), 1
        for axis in range(3):
            starts, sources, weights, taps, width, self.longest[axis] = self.tables[axis]
            self.axes[axis] = AxisTable(
                <Index*>starts.data, <Index*>sources.data, <Index*>taps.data, <double*>weights.data, width
            )
            self.sizes[axis] = 1 if axis < missing else source.shape[2 + axis - missing]
            self.lengths[axis] = starts.shape[0] - 1
            self.reads *= <double>sources.shape[0] / self.lengths[axis]
        space = [self.lengths[axis] for axis in range(missing, 3)]
        self.result = empty_floats([source.shape[0], source.shape[1], *space], PIXELS)

    cdef cnp.ndarray run(self, LineFunction function, cnp.ndarray taps, bint taps_follow_result):
        cdef Index channels = self.source.shape[1]
        self.function, self.pixels = function, cnp.PyArray_SIZE(self.result) // channels
        self.line.source, self.line.channels, self.line.across = <float*>self.source.data, channels, self.axes[2]
        self.line.is_long = <double>self.longest[0] * self.longest[1] * self.longest[2] > <Index>LONGEST_SUM
        if taps is not None:
            self.line.taps, self.line.wide = taps.data, cnp.PyArray_ITEMSIZE(taps) > 1
            self.tap_step = cnp.PyArray_ITEMSIZE(taps) * taps_follow_result
        cdef double cost = (self.reads + 1) * (channels + 8)
        cdef int threads = threads_for(self.pixels * cost / 2)
        self.pixels_in_task = min(<Index>(TASK / cost) + 1, ceil_div(self.pixels, threads))
        cdef Index scratch = self.longest[0] * self.longest[1] * sizeof(SourceRow)
        self.launch(ceil_div(self.pixels, self.pixels_in_task), threads, scratch)
        return self.result

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Line line = self.line
        cdef Index width = self.lengths[2], row, start
        cdef Index first = index * self.pixels_in_task, stop = min(first + self.pixels_in_task, self.pixels)
        line.rows = <SourceRow*>scratch
        for row in range(first // width, ceil_div(stop, width)):
            line.row_count = self.list_rows(row, <SourceRow*>scratch)
            line.first, line.stop, start = max(first - row * width, 0), min(stop - row * width, width), row * width
            line.result = <float*>self.result.data + start * line.channels
            line.taps = <char*>self.line.taps + start * line.channels * self.tap_step
            self.function(&line)

    cdef Index list_rows(self, Index row, SourceRow* rows) noexcept nogil:
        cdef AxisTable deep = self.axes[0], down = self.axes[1]
        cdef Index y = row % self.lengths[1], z = row // self.lengths[1] % self.lengths[0], count = 0, i, j, plane
        for i in range(deep.starts[z], deep.starts[z + 1]):
            plane = row // (self.lengths[0] * self.lengths[1]) * self.sizes[0] + deep.sources[i]
            for j in range(down.starts[y], down.starts[y + 1]):
                rows[count].offset = (plane * self.sizes[1] + down.sources[j]) * self.sizes[2] * self.line.channels
                rows[count].weight = deep.weights[i] * down.weights[j]
                rows[count].tap = (deep.taps[i] * down.width + down.taps[j]) * self.axes[2].width
                count += 1
        return count


def resample(x, tuple axes, bint transposed):
    if not is_floats(x):
        return NotImplemented
    if len(axes) == 1 or x.size < TASK // 16 or not goes_by_axes(axes[0], axes[1], x.shape[1]):
        return Windows(x, axes, transposed).run(window_kernels(isa()).weighted_sum, None, False)
    if (axes[0].length < axes[0].size) != transposed:  # the others are done where the first axis is shorter
        return along_others(along_first(x, axes[0], transposed), axes[1:], transposed)
    return along_first(along_others(x, axes[1:], transposed), axes[0], transposed)


cdef bint goes_by_axes(first, second, Index channels) except -1:
    """Whether two passes are quicker than one: where windows overlap much, or a pixel would waste its vector."""
    overlaps = [len(table_of(each).sources) / max(each.size, each.length) for each in (first, second)]
    if not all(overlaps):
        return False
    fewer_taps = overlaps[0] * overlaps[1] / sum(overlaps)  # by what factor
    fewer_pixels = max(first.size / first.length, first.length / first.size)  # that are taken one at a time
    return fewer_taps >= 3 or max(fewer_taps, fewer_pixels) >= max(channels / 3, 2)


cdef along_first(x, axis, bint transposed):
    """Along the first axis of space, with all that lies inside it as the channels of one pixel."""
    pixels = np.moveaxis(dense(x, PIXELS), 1, -1)
    result = resample(pixels.reshape(*pixels.shape[:2], -1).swapaxes(1, 2), (axis,), transposed)
    return np.moveaxis(result.swapaxes(1, 2).reshape(len(x), -1, *pixels.shape[2:]), -1, 1)


cdef along_others(x, tuple axes, bint transposed):
    """Along the others, with the first as more of the batch."""
    planes = dense(x, PIXELS).swapaxes(1, 2)
    result = resample(planes.reshape(-1, *planes.shape[2:]), axes, transposed)
    return result.reshape(len(x), -1, *result.shape[1:]).swapaxes(1, 2)


def max_pool(x, tuple axes):
    if not is_floats(x):
        return NotImplemented
    cdef Windows windows = Windows(x, axes, False)
    cdef Index count = windows.axes[0].width * windows.axes[1].width * windows.axes[2].width
    taps = empty(shape_of(windows.result), "uint8" if count <= 256 else "int32", True)
    return windows.run(window_kernels(isa()).maximum, taps, True), taps


def max_pool_backward(g, x, tuple axes, result, taps, *, needs, overwrite):
    """`taps` is what the kernel above returned."""
    if not is_floats(g):
        return NotImplemented
    return (Windows(g, axes, True).run(window_kernels(isa()).spread, taps, False),)


KERNELS = by_name((resample, max_pool, max_pool_backward))
