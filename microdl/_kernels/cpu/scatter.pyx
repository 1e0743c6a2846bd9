"""Adding float32 slices at given positions, which is the gradient of indexing."""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.runtime cimport Job, ceil_div, threads_for
from microdl._kernels.cpu.walk cimport ROWS, Index, by_name, dense, floats, is_floats

import math

import numpy as np

from microdl._kernels.cpu.walk import clone

cnp.import_array()

cdef Index COLUMNS = 1024  # in a task
cdef Index CROWD = 64  # a slot that gets more rows than this would drift in float32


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


def take_add(x, values, int axis, bint wraps, *indices):
    """A copy of x with `values` added where the indices point, along the axes from `axis` on."""
    if not (is_floats(x) and is_floats(values)):
        return NotImplemented
    sizes, rest = x.shape[axis:axis + len(indices)], x.shape[axis + len(indices):]
    for index, size in zip(indices, sizes):
        if index.min() < -size * wraps or index.max() >= size:
            return NotImplemented  # the generic form says which
    cdef cnp.ndarray slots = np.ravel(np.ravel_multi_index(indices, sizes, "wrap"))
    cdef cnp.ndarray result = clone(x, "rows"), source = dense(values, ROWS)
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


KERNELS = by_name((take_add,))
