"""float32 matrix products on the convolutions' micro-kernel, so that a training step never wakes BLAS's threads."""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, round_up, threads_for

cnp.import_array()


cdef extern from "simd/product.h" nogil:
    const Kernels* float_kernels(int isa)
    const Kernels* double_kernels(int isa)


cdef enum:
    ITEM = 4  # bytes in a float32
    ROWS = 192  # ROWS x DEPTH of a stays in the second-level cache
    DEPTH = 256  # DEPTH x one panel of b stays in the first
    COLUMNS = 64  # of b, packed at a time
    DOT_DEPTH = 2048
    STREAMS = 8  # long rows of b that the processor can prefetch at once
    # Packed rows are an odd number of cache lines apart, so that they fall into different cache sets.
    A_PITCH = (DEPTH + 16) * ITEM
    B_PITCH = (COLUMNS + 16) * ITEM


cdef const Kernels* kernels_for(Index itemsize) noexcept nogil:
    return float_kernels(isa()) if itemsize == 4 else double_kernels(isa())


def vector_shape(itemsize):
    """The elements in a vector, and the columns in a panel of the micro-kernel."""
    return kernels_for(itemsize).lanes, kernels_for(itemsize).panel


cdef inline Matrix corner(Matrix matrix, Index row, Index column) noexcept nogil:
    matrix.data += row * matrix.row_step + column * matrix.column_step
    return matrix


@cython.final
cdef class Matmul(Job):
    """c (..., rows, columns) = a (..., rows, depth) b (..., depth, columns) + bias. A task makes one block of c."""

    cdef const Kernels* kernels
    cdef Matrix a, b, c
    cdef const char* bias
    cdef Index rows, depth, columns, block_rows, block_columns
    cdef int batch_rank
    cdef const cnp.npy_intp* batch_shape
    cdef const cnp.npy_intp* a_strides
    cdef const cnp.npy_intp* b_strides

    cdef int run(self, cnp.ndarray a, cnp.ndarray b, cnp.ndarray c, bint transpose_b) except -1:
        cdef int last = a.ndim - 1
        self.kernels = kernels_for(ITEM)
        self.rows, self.depth, self.columns = a.shape[last - 1], a.shape[last], c.shape[last]
        self.a = Matrix(a.data, a.strides[last - 1], a.strides[last])
        self.b = Matrix(b.data, b.strides[last - 1 + transpose_b], b.strides[last - transpose_b])
        self.c = Matrix(c.data, self.columns * ITEM, ITEM)
        self.batch_rank, self.batch_shape, self.a_strides, self.b_strides = last - 1, a.shape, a.strides, b.strides

        cdef Index batch = cnp.PyArray_SIZE(c) // (self.rows * self.columns)
        cdef int threads = threads_for(<double>batch * (self.rows + 4) * self.depth * (self.columns + 4) / 8)
        cdef Index wanted = ceil_div(threads, batch), down = ceil_div(self.rows, ROWS), across = 1
        # Each block packs its own operands, so cut the longer side until the threads have even shares.
        while down * across < wanted or (down * across * batch % threads and down * across * batch < 4 * threads):
            if self.columns * down >= self.rows * across:
                across += 1
            else:
                down += 1
        self.block_rows = round_up(ceil_div(self.rows, down), 2)
        self.block_columns = round_up(ceil_div(self.columns, across), self.kernels.panel)
        cdef Index blocks = ceil_div(self.rows, self.block_rows) * ceil_div(self.columns, self.block_columns)
        return self.launch(batch * blocks, threads, ROWS * A_PITCH + DEPTH * B_PITCH)

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index across = ceil_div(self.columns, self.block_columns), down = ceil_div(self.rows, self.block_rows)
        cdef Index column = index % across * self.block_columns, row = index // across % down * self.block_rows
        cdef Index item = index // (across * down)
        cdef Matrix a = corner(self.a, row, 0), b = corner(self.b, 0, column)
        cdef Matrix c = corner(self.c, item * self.rows + row, column)
        cdef int axis
        for axis in reversed(range(self.batch_rank)):
            a.data += item % self.batch_shape[axis] * self.a_strides[axis]
            b.data += item % self.batch_shape[axis] * self.b_strides[axis]
            item //= self.batch_shape[axis]
        self.multiply(
            a, b, c, self.bias + column * ITEM if self.bias else NULL,
            min(self.block_rows, self.rows - row), min(self.block_columns, self.columns - column), scratch,
        )

    cdef void multiply(
        self, Matrix a, Matrix b, Matrix c, const char* bias, Index rows, Index columns, char* scratch
    ) noexcept nogil:
        cdef const Kernels* kernels = self.kernels
        cdef Matrix packed_a = Matrix(scratch, A_PITCH, ITEM)
        cdef Matrix packed_b = Matrix(scratch + ROWS * A_PITCH, B_PITCH, ITEM)
        cdef Matrix left, right
        cdef Offsets[ROWS] row_offsets
        cdef Offsets whole = Offsets(0, 0)
        cdef Product p
        cdef Index row, column, width, term = 0

        # With few rows, packing b would cost more than using it; with few columns, lanes would lie idle.
        cdef bint dot = a.column_step == ITEM == b.row_step and self.depth >= 32 and (rows <= 8 or columns <= 4)
        cdef bint pack_a = not dot and a.column_step != ITEM and columns > 2 * kernels.panel and self.depth > 32
        cdef bint pack_b = b.column_step != ITEM or (rows > 8 and b.row_step > B_PITCH)
        cdef Index depth = DOT_DEPTH if dot else DEPTH if pack_b or b.row_step <= B_PITCH else STREAMS
        for row in range(rows):
            row_offsets[row] = Offsets(row * (A_PITCH if pack_a else a.row_step), row * c.row_step)
        p.rows, p.row_count, p.runs, p.run_count = row_offsets, rows, &whole, 1
        p.ahead, p.ahead_count = <Ahead*>NULL, 0

        while term < self.depth:
            p.run_length = min(self.depth - term, depth)
            left = corner(a, 0, term)
            if pack_a:
                kernels.copy(&left, &packed_a, rows, p.run_length, False)
                left = packed_a
            p.a, p.a_step, p.accumulate = left.data, left.column_step, term > 0
            column = 0
            while column < columns:
                p.c, p.bias = c.data + column * ITEM, bias + column * ITEM if bias and term == 0 else NULL
                if dot:
                    p.b, p.b_step, p.columns = corner(b, term, 0).data, b.column_step, columns
                    kernels.dot(&p)
                    break
                if column % COLUMNS == 0:
                    width, right = min(columns - column, COLUMNS), corner(b, term, column)
                    if pack_b or width % kernels.lanes:
                        kernels.copy(&right, &packed_b, p.run_length, width, False)
                        right = packed_b
                p.b, p.b_step = right.data + column % COLUMNS * ITEM, right.row_step
                p.columns = min(kernels.panel, columns - column)
                kernels.multiply(&p)
                column += kernels.panel
            term += p.run_length


cdef inline bint is_float32(cnp.ndarray array) noexcept:
    return cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32 and cnp.PyArray_ISBEHAVED_RO(array)


cdef product(cnp.ndarray a, cnp.ndarray b, cnp.ndarray bias, bint transpose_b):
    cdef int axis, last = a.ndim - 1
    if not (is_float32(a) and is_float32(b) and (bias is None or is_float32(bias))):
        return NotImplemented
    if last < 1 or b.ndim != a.ndim or not cnp.PyArray_CompareLists(a.shape, b.shape, last - 1):
        return NotImplemented
    cdef Index columns = b.shape[last - transpose_b]
    if b.shape[last - 1 + transpose_b] != a.shape[last] or cnp.PyArray_SIZE(a) == 0 or columns == 0:
        return NotImplemented

    cdef Matmul job = Matmul.__new__(Matmul)
    if bias is not None:
        if bias.ndim != 1 or bias.shape[0] != columns:
            return NotImplemented
        bias = cnp.PyArray_GETCONTIGUOUS(bias)
        job.bias = bias.data
    shape = [a.shape[axis] for axis in range(last)]
    shape.append(columns)
    c = empty(shape, a.descr)
    job.run(a, b, c, transpose_b)
    return c


def matmul(cnp.ndarray a not None, cnp.ndarray b not None):
    """(..., rows, depth) times (..., depth, columns), with equal batch shapes and any strides."""
    return product(a, b, None, False)


def linear(cnp.ndarray x not None, cnp.ndarray weight not None, cnp.ndarray bias):
    """x (batch, in) times the transpose of weight (out, in), plus bias (out,) unless it is None."""
    return product(x, weight, bias, True)
