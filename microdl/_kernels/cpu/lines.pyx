"""Running sums, extremes, searching, sorting, gathering and scattering along one axis of a float32 array.

It is seen as (planes, length, columns), and a line is one column of one plane. No two tasks share a line.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset
from libcpp.algorithm cimport nth_element, partial_sort, sort

from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, keep_denormals, threads_for
from microdl._kernels.cpu.walk cimport (
    ROWS, Index, Reduction, by_name, dense, empty_floats, floats, in_order, is_floats, outermost_first,
)

import math
from functools import partial

import numpy as np

from microdl._kernels.cpu.walk import clone

cnp.import_array()


cdef extern from "simd/lines.h" nogil:
    struct LineKernels:
        float (*along)(const float*, Index length, float sign) noexcept nogil
        Index (*position_of)(const float*, Index length, float value) noexcept nogil
        void (*across)(const float*, int length, Index step, Index lines, float sign, float*, int*) noexcept nogil

    const LineKernels* line_kernels(int isa)


cdef enum:
    COLUMNS = 256  # in a strip
    TASK_SIZE = 1 << 14  # elements
    FEW = 16  # lines up to this long, such as a pixel's classes, are searched side by side
    SHORT = 64  # so few terms cannot drift in float32


cdef class Lines(Job):
    """Calls `strip` for a few adjacent lines at a time."""

    cdef cnp.ndarray source
    cdef Index length, columns, strips, tasks

    cdef int run(self, cnp.ndarray source, int axis, double cycles, Index scratch_bytes) except -1:
        """`source` must be dense."""
        shape = (<object>source).shape
        self.source, self.length, self.columns = source, shape[axis], math.prod(shape[axis + 1:])
        self.strips = math.prod(shape[:axis]) * ceil_div(self.columns, COLUMNS)
        self.tasks = min(self.strips, ceil_div(source.size, TASK_SIZE))
        return self.launch(self.tasks, threads_for(cycles * source.size), scratch_bytes)

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index first = self.strips * index // self.tasks, across = ceil_div(self.columns, COLUMNS)
        cdef Index _, plane = first // across, column = first % across * COLUMNS
        for _ in range(first, self.strips * (index + 1) // self.tasks):
            self.strip(plane, column, min(COLUMNS, self.columns - column), scratch)
            column += COLUMNS
            if column >= self.columns:
                plane, column = plane + 1, 0

    cdef void strip(self, Index plane, Index column, Index width, char* scratch) noexcept nogil:
        pass

    cdef inline Index start(self, Index plane, Index length, Index column) noexcept nogil:
        """Where a line starts in an array whose lines have this length."""
        return plane * length * self.columns + column


@cython.final
cdef class RunningSums(Lines):
    cdef float* result

    cdef void strip(self, Index plane, Index column, Index width, char* scratch) noexcept nogil:
        cdef Index step, line, first = self.start(plane, self.length, column)
        cdef const float* source = <float*>self.source.data + first
        cdef float* result = self.result + first
        cdef double total = 0
        cdef double[COLUMNS] totals
        if self.columns == 1:  # then the sum stays in a register
            for step in range(self.length):
                total += source[step]
                result[step] = total
            return
        memset(totals, 0, width * sizeof(double))
        for step in range(self.length):
            for line in range(width):
                totals[line] += source[step * self.columns + line]
                result[step * self.columns + line] = totals[line]


cdef bint has_lines(x, int axis) except -1:
    return is_floats(x) and 0 <= axis < x.ndim  # nothing else checks an index into a shape


def cumsum(x, int axis):
    if not has_lines(x, axis):
        return NotImplemented
    cdef RunningSums job = RunningSums()
    result = empty_floats(x.shape, ROWS)
    job.result = floats(result)
    job.run(dense(x, ROWS), axis, 3, 0)
    return result


cdef inline uint32_t rank_of(uint32_t bits) noexcept nogil:
    """An integer that orders as the float does, with the two zeros equal and NaN last."""
    cdef uint32_t size = bits & 0x7FFFFFFFU
    return 0xFFFFFFFFU if size > 0x7F800000U else 0x80000000U - size if bits >> 31 else 0x80000000U + size


@cython.final
cdef class Ranking(Lines):
    """A key holds an element's rank above its position, so ties stay in order."""

    cdef int64_t* result
    cdef Index count
    cdef uint32_t inversion

    cdef void strip(self, Index plane, Index column, Index width, char* scratch) noexcept nogil:
        cdef uint64_t* keys = <uint64_t*>scratch
        cdef const uint32_t* source
        cdef Index step, line
        for line in range(column, column + width):
            source = <uint32_t*>self.source.data + self.start(plane, self.length, line)
            for step in range(self.length):
                keys[step] = <uint64_t>(rank_of(source[step * self.columns]) ^ self.inversion) << 32 | step
            if 8 * self.count < self.length:
                partial_sort(keys, keys + self.count, keys + self.length)
            else:
                nth_element(keys, keys + self.count, keys + self.length)
                sort(keys, keys + self.count)
            for step in range(self.count):
                self.result[self.start(plane, self.count, line) + step * self.columns] = <uint32_t>keys[step]


def topk(x, int axis, bint descending, Index count):
    """The first `count` of the positions that sort each line."""
    if not has_lines(x, axis) or not 0 < count <= x.shape[axis] < 1 << 32:
        return NotImplemented
    cdef cnp.ndarray result = empty((*x.shape[:axis], count, *x.shape[axis + 1:]), np.dtype(np.int64))
    cdef Ranking job = Ranking()
    job.result, job.count, job.inversion = <int64_t*>result.data, count, 0xFFFFFFFFU * descending
    job.run(dense(x, ROWS), axis, 10, x.shape[axis] * sizeof(uint64_t))
    return result


def argsort(x, int axis, bint descending):
    return topk(x, axis, descending, x.shape[axis]) if has_lines(x, axis) else NotImplemented


@cython.final
cdef class Searching(Lines):
    """Finds each line's first NaN, or else its first largest element. With a `sign` of -1, the smallest."""

    cdef float* values
    cdef int64_t* positions  # or null
    cdef float sign

    cdef cnp.ndarray find(self, Reduction lines, x, float sign, bint for_positions):
        cdef cnp.ndarray values = empty_floats((lines.samples, lines.channels), ROWS), found = values
        if for_positions:
            found = empty((lines.samples, lines.channels), np.int64)
            self.positions = <int64_t*>found.data
        self.values, self.sign = floats(values), sign
        source = lines.lines_of(x)
        if lines.channels == 1 and lines.pixels <= FEW:
            source = dense(source.T, ROWS)
        self.run(source, 1, 1, 0)
        return lines.result_from(found)

    cdef void strip(self, Index plane, Index column, Index width, char* scratch) noexcept nogil:
        cdef const float* source = <float*>self.source.data + self.start(plane, self.length, column)
        cdef Index line, first = self.start(plane, 1, column)
        cdef int[COLUMNS] positions
        keep_denormals()
        if self.columns == 1:
            self.values[first] = line_kernels(isa()).along(source, self.length, self.sign)
            if self.positions:
                self.positions[first] = line_kernels(isa()).position_of(source, self.length, self.values[first])
            return
        line_kernels(isa()).across(source, self.length, self.columns, width, self.sign, self.values + first, positions)
        for line in range(width if self.positions else 0):
            self.positions[first + line] = positions[line]


def extremes(float sign, x, tuple axes, bint keepdim):
    """`amax` over axes that are neighbours in memory. NumPy is quick for a single line."""
    cdef Reduction lines = Reduction.of(x, axes)
    if lines is None or lines.samples == lines.channels == 1 or lines.pixels >= 1 << 31:
        return NotImplemented
    result = Searching().find(lines, x, sign, False)
    return result if keepdim else result.squeeze(axes)


def search(float sign, x, int axis):
    """`argmax`. NumPy is quick for a single line."""
    cdef Reduction lines = Reduction.of(x, (axis,))
    if lines is None or lines.samples == lines.channels == 1 or lines.pixels >= 1 << 31:
        return NotImplemented
    return Searching().find(lines, x, sign, True)


@cython.final
cdef class Picking(Lines):
    """Reads the slot of a line of `x` that each element of the source names."""

    cdef float* result
    cdef const float* x
    cdef Index slots

    cdef void strip(self, Index plane, Index column, Index width, char* scratch) noexcept nogil:
        cdef const int64_t* indices = <int64_t*>self.source.data
        cdef const float* x = self.x + self.start(plane, self.slots, column)
        cdef Index step, line, first
        for step in range(self.length):
            first = self.start(plane, self.length, column) + step * self.columns
            for line in range(width):
                self.result[first + line] = x[indices[first + line] * self.columns + line]


cdef cnp.ndarray slots_in(x, int axis, index):
    """The index as a dense int64, or None unless it is in range and covers x on every other axis."""
    if not has_lines(x, axis) or not index.size or x.size // x.shape[axis] != index.size // index.shape[axis]:
        return None
    slots = np.array(index, np.int64, order="C")  # a copy, which no other thread can change once it is checked
    return slots if slots.view(np.uint64).max() < x.shape[axis] else None  # the generic form wraps them, or says which


def gather(x, int axis, bint wraps, index):
    """The elements that `index` names, where x has no gaps. The result lies in the same order."""
    order = outermost_first(x.strides)
    x, index, axis = x.transpose(order), index.transpose(order), order.index(axis)
    slots = slots_in(x, axis, index) if x.flags.c_contiguous else None
    if slots is None:
        return NotImplemented
    cdef Picking job = Picking()
    result = empty_floats(index.shape, ROWS)
    job.result, job.x, job.slots = floats(result), floats(x), x.shape[axis]
    job.run(slots, axis, 4, 0)
    return in_order(result, order)


@cython.final
cdef class Spreading(Lines):
    """Adds each element of the source into the slot of the result's line that its index names."""

    cdef float* result
    cdef const int64_t* indices
    cdef Index slots

    cdef void strip(self, Index plane, Index column, Index width, char* scratch) noexcept nogil:
        cdef const float* source = <float*>self.source.data
        cdef double* sums = <double*>scratch
        cdef float* result
        cdef Index step, line, first, gap = self.columns
        for line in range(column, column + width):
            first, result = self.start(plane, self.length, line), self.result + self.start(plane, self.slots, line)
            if self.length <= SHORT:
                for step in range(self.length):
                    result[self.indices[first + step * gap] * gap] += source[first + step * gap]
                continue
            memset(sums, 0, self.slots * sizeof(double))
            for step in range(self.length):
                sums[self.indices[first + step * gap]] += source[first + step * gap]
            for step in range(self.slots):
                if sums[step]:
                    result[step * gap] += sums[step]


cdef list order_searched(index):
    """The order in memory of the array in which `search` found these positions, which its gradient should have too.

    The searched axis has size 1 now, so its stride ties with that of the next one out, and is made to lose.
    """
    return outermost_first([abs(step) - (size == 1) for step, size in zip(index.strides, index.shape)])


def scatter_add(x, values, int axis, bint wraps, index):
    """A copy of x with `values` added in. It is gather's gradient."""
    if not (has_lines(x, axis) and is_floats(values)):
        return NotImplemented
    order = order_searched(index) if index.shape[axis] == 1 and all(index.strides) else list(range(x.ndim))
    x, values, index, axis = x.transpose(order), values.transpose(order), index.transpose(order), order.index(axis)
    cdef cnp.ndarray indices = slots_in(x, axis, index)
    if indices is None:
        return NotImplemented
    cdef Spreading job = Spreading()
    result = clone(x, "rows")
    job.result, job.indices, job.slots = floats(result), <int64_t*>indices.data, x.shape[axis]
    job.run(dense(values, ROWS), axis, 6, job.slots * sizeof(double) * (values.shape[axis] > SHORT))
    return in_order(result, order)


KERNELS = by_name((cumsum, topk, argsort, gather, scatter_add))
KERNELS |= {"amax": partial(extremes, 1), "amin": partial(extremes, -1)}
KERNELS |= {"argmax": partial(search, 1), "argmin": partial(search, -1)}
