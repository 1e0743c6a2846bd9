"""Reading float32 slices at given positions, and adding into them: indexing and its gradient."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from microdl._kernels.cpu.runtime cimport Job, ceil_div, threads_for
from microdl._kernels.cpu.walk cimport (
    ROWS, Index, by_name, dense, empty_floats, floats, in_order, is_floats, outermost_first,
)

import math

import numpy as np

from microdl._kernels.cpu.walk import clone

cnp.import_array()

cdef Index COLUMNS = 1024  # in a task
cdef Index TAKEN = 1 << 15  # elements in a task that reads
cdef Index CROWD = 64  # a slot that gets more rows than this would drift in float32


@cython.final
cdef class Take(Job):
    """result[plane, row, column] = x[plane, slots[row], column]."""

    cdef float* result
    cdef const float* x
    cdef const Index* slots
    cdef Index planes, slot_count, rows, columns, band  # a task has a band of rows, counted through all the planes

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index row, plane, rows = self.rows, columns = self.columns, first = index * self.band
        cdef Index stop = min(first + self.band, self.planes * rows)
        cdef const Index* slots = self.slots
        cdef const float* x
        cdef float* result
        for plane in range(first // rows, ceil_div(stop, rows)):
            x, result = self.x + plane * self.slot_count * columns, self.result + plane * rows * columns
            for row in range(max(first - plane * rows, 0), min(stop - plane * rows, rows)):
                if columns == 1:
                    result[row] = x[slots[row]]
                else:
                    memcpy(result + row * columns, x + slots[row] * columns, columns * sizeof(float))


@cython.final
cdef class Scatter(Job):
    """result[plane, slots[row], column] += values[plane, row, column]. No two tasks share a column of a plane."""

    cdef float* result
    cdef const float* values
    cdef const Index* slots
    cdef const Index* crowds  # for each slot, its row of float64 sums in scratch, or -1 if it needs none
    cdef Index slot_count, crowd_count, rows, columns

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index row, slot, column, plane = index // ceil_div(self.columns, COLUMNS)
        cdef Index first = index % ceil_div(self.columns, COLUMNS) * COLUMNS, count = min(COLUMNS, self.columns - first)
        cdef float* result = self.result + plane * self.slot_count * self.columns + first
        cdef double* sums = <double*>scratch
        cdef const float* values
        for column in range(self.crowd_count * count):
            sums[column] = 0
        for row in range(self.rows):
            values, slot = self.values + (plane * self.rows + row) * self.columns + first, self.slots[row]
            if self.crowd_count and self.crowds[slot] >= 0:
                add(sums + self.crowds[slot] * count, values, count)
            else:
                add(result + slot * self.columns, values, count)
        for slot in range(self.slot_count if self.crowd_count else 0):
            for column in range(count if self.crowds[slot] >= 0 else 0):
                result[slot * self.columns + column] += sums[self.crowds[slot] * count + column]


cdef inline void add(cython.floating* sums, const float* values, Index count) noexcept nogil:
    cdef Index column
    for column in range(count):
        sums[column] += values[column]


cdef slots_of(tuple sizes, bint wraps, tuple indices):
    """The positions that the indices name, counted through axes of these sizes. None if one is out of range."""
    for index, size in zip(indices, sizes):
        if not index.size or index.min() < -size * wraps or index.max() >= size:
            return None  # the generic form says which
    return np.ravel_multi_index(indices, sizes, "wrap")


def take(x, int axis, bint wraps, *indices):
    """The slices that the indices name, along the axes from `axis` on. NumPy is quick only along the first."""
    if not (is_floats(x) and indices) or x.size < TAKEN // 2:
        return NotImplemented
    if not x.flags.c_contiguous:
        order = outermost_first(x.strides)
        if len(indices) > 1 or indices[0].ndim != 1 or not x.transpose(order).flags.c_contiguous:
            return NotImplemented
        taken = take(x.transpose(order), order.index(axis), wraps, *indices)
        return taken if taken is NotImplemented else in_order(taken, order)
    planes, sizes, rest = x.shape[:axis], x.shape[axis:axis + len(indices)], x.shape[axis + len(indices):]
    positions = slots_of(sizes, wraps, indices) if math.prod(planes) > 1 else None
    if positions is None:
        return NotImplemented
    cdef cnp.ndarray slots = np.ravel(positions), result = empty_floats((*planes, *positions.shape, *rest), ROWS)
    cdef Take job = Take.__new__(Take)
    job.result, job.x, job.slots = floats(result), floats(x), <Index*>slots.data
    job.planes, job.slot_count, job.rows, job.columns = math.prod(planes), math.prod(sizes), len(slots), math.prod(rest)
    job.band = ceil_div(TAKEN, job.columns)
    job.launch(ceil_div(job.planes * job.rows, job.band), threads_for(2 * result.size))
    return result


def take_add(x, values, int axis, bint wraps, *indices):
    """A copy of x with `values` added where the indices point, along the axes from `axis` on."""
    sizes, rest = x.shape[axis:axis + len(indices)], x.shape[axis + len(indices):]
    positions = slots_of(sizes, wraps, indices) if is_floats(x) and is_floats(values) else None
    if positions is None:
        return NotImplemented
    cdef cnp.ndarray slots = np.ravel(positions), result = clone(x, "rows"), source = dense(values, ROWS)
    cdef Scatter job = Scatter.__new__(Scatter)
    job.result, job.values, job.slots = floats(result), floats(source), <Index*>slots.data
    job.slot_count, job.rows, job.columns = math.prod(sizes), len(slots), math.prod(rest)
    cdef cnp.ndarray crowds
    if job.rows > CROWD:
        crowded = np.flatnonzero(np.bincount(slots) > CROWD)
        if len(crowded):
            crowds = np.full(job.slot_count, -1, np.intp)
            crowds[crowded] = np.arange(len(crowded))
            job.crowds, job.crowd_count = <Index*>crowds.data, len(crowded)
    cdef Index tasks = math.prod(x.shape[:axis]) * ceil_div(job.columns, COLUMNS)
    job.launch(tasks, threads_for(2 * values.size), job.crowd_count * min(job.columns, COLUMNS) * sizeof(double))
    return result


KERNELS = by_name((take, take_add))
