"""`cat` and its gradient."""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.pool cimport Block, take
from microdl._kernels.cpu.product cimport Index, Matrix, kernels_for
from microdl._kernels.cpu.runtime cimport Job, ceil_div, threads_for
from microdl._kernels.cpu.walk cimport (
    ITEM, PIXELS, ROWS, by_name, empty_floats, has_order, is_floats, orders_of, shape_of,
)

from microdl._kernels.cpu.walk import assign

cnp.import_array()


cdef enum:
    BAND = 1 << 15  # elements of the result that a task writes
    LEAST_ROWS = 16  # in a band, so that each part is read in stretches


@cython.final
cdef class Joining(Job):
    """Puts matrices side by side, a band of rows at a time, so that the result is written straight through."""

    cdef Block memory
    cdef Matrix* parts
    cdef Matrix result
    cdef Index count, rows, band

    cdef int run(self, tuple parts, cnp.ndarray result, Index rows) except -1:
        cdef Index place, columns = cnp.PyArray_SIZE(result) // rows
        cdef cnp.ndarray part
        self.count, self.rows, self.band = len(parts), rows, max(BAND // columns, LEAST_ROWS)
        self.memory = take(self.count * sizeof(Matrix))
        self.parts, self.result = <Matrix*>self.memory.data, Matrix(result.data, columns * ITEM, ITEM)
        for place, part in enumerate(parts):
            self.parts[place] = Matrix(part.data, cnp.PyArray_NBYTES(part) // rows, ITEM)
        return self.launch(ceil_div(rows, self.band), threads_for(rows * columns))

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index place, row = index * self.band, rows = min(self.band, self.rows - row)
        cdef Matrix source, target = self.result
        target.data += row * target.row_step
        for place in range(self.count):
            source = self.parts[place]
            source.data += row * source.row_step
            kernels_for(ITEM).copy(&source, &target, rows, source.row_step // ITEM, False)
            target.data += source.row_step


def cat(int axis, tuple lengths, *parts):
    cdef int order = ROWS
    cdef Index start = 0
    for part in parts:
        if not is_floats(part):
            return NotImplemented
        order = PIXELS if orders_of(part) == PIXELS else order
    shape = shape_of(parts[0])
    cdef cnp.ndarray result = empty_floats((*shape[:axis], sum(lengths), *shape[axis + 1:]), order)
    cdef Index rows = cnp.PyArray_NBYTES(result) // (result.strides[axis] * result.shape[axis])
    if rows >= 8 * LEAST_ROWS and all([has_order(part, order, True) for part in parts]):
        Joining().run(parts, result, rows)
        return result
    for part, length in zip(parts, lengths):
        assign(result[(slice(None),) * axis + (slice(start, start + length),)], part)
        start += length
    return result


def cat_backward(g, int axis, tuple lengths, *rest, needs, overwrite):
    """Views of a g that is ours to give away."""
    if not overwrite:
        return NotImplemented
    cdef Index start = 0
    whole, gradients = (slice(None),) * axis, [None, None]
    for length in lengths:
        gradients.append(g[whole + (slice(start, start + length),)])
        start += length
    return gradients


KERNELS = by_name((cat, cat_backward))
