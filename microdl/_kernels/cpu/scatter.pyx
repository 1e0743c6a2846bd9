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


@cython.final
cdef class Scatter(Job):
    """result[plane, slots[row], column] += values[plane, row, column]. No two tasks share a column of a plane."""

    cdef float* result
    cdef const float* values
    cdef const Index* slots
    cdef Index slot_count, rows, columns

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index row, column, plane = index // ceil_div(self.columns, COLUMNS)
        cdef Index first = index % ceil_div(self.columns, COLUMNS) * COLUMNS, count = min(COLUMNS, self.columns - first)
        cdef const float* values
        cdef float* target
        for row in range(self.rows):
            values = self.values + (plane * self.rows + row) * self.columns + first
            target = self.result + (plane * self.slot_count + self.slots[row]) * self.columns + first
            for column in range(count):
                target[column] += values[column]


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
    job.launch(math.prod(x.shape[:axis]) * ceil_div(job.columns, COLUMNS), threads_for(2 * values.size))
    return result


KERNELS = by_name((take_add,))
