cimport numpy as cnp

from microdl._kernels.cpu.product cimport Index, Matrix, Offsets, Prefetch, Product


cdef extern from "simd/matrices.h" nogil:
    struct Panel:
        Matrix a, b, c
        const char* bias
        Index rows, depth, columns
        bint accumulate, bypass
        Prefetch prefetch

    struct MatmulKernels:
        void (*multiply)(Panel*) noexcept nogil
        void (*fence)() noexcept nogil


cdef const MatmulKernels* matmul_kernels_in_use() noexcept nogil


cdef inline void list_rows(const Panel* panel, Offsets* rows) noexcept nogil:
    cdef Index row
    for row in range(panel.rows):
        rows[row] = Offsets(row * panel.a.row_step, row * panel.c.row_step)


cdef inline Product with_table(const Panel* panel, const Offsets* rows) noexcept nogil:
    """The same product, for the kernels that read a table of its rows."""
    cdef Product p
    p.a, p.b, p.c, p.bias, p.accumulate = panel.a.data, panel.b.data, panel.c.data, panel.bias, panel.accumulate
    p.rows, p.row_count, p.columns = rows, panel.rows, panel.columns
    p.runs, p.run_count, p.run_length = rows, 1, panel.depth  # one run, which starts at 0 as the first row does
    p.a_step, p.b_step, p.ahead, p.ahead_count = panel.a.column_step, panel.b.row_step, panel.prefetch.ahead, 0
    return p


cdef inline Matrix corner(Matrix matrix, Index row, Index column) noexcept nogil:
    matrix.data += row * matrix.row_step + column * matrix.column_step
    return matrix


cdef inline Matrix transposed(Matrix matrix) noexcept nogil:
    return Matrix(matrix.data, matrix.column_step, matrix.row_step)


cdef inline Matrix item_of(cnp.ndarray stack, Index index) noexcept nogil:
    """One of the matrices in the last two axes, counted in logical order."""
    cdef int axis, rows = stack.ndim - 2
    cdef Matrix matrix = Matrix(stack.data, stack.strides[rows], stack.strides[rows + 1])
    for axis in reversed(range(rows)):
        matrix.data += index % stack.shape[axis] * stack.strides[axis]
        index //= stack.shape[axis]
    return matrix
