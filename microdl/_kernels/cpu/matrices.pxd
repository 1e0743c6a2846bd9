cimport numpy as cnp

from microdl._kernels.cpu.product cimport Ahead, Index, Matrix, Offsets, Prefetch, Product
from microdl._kernels.cpu.runtime cimport ceil_div, round_up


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


cdef enum:
    ITEM = 4  # bytes in a float32
    LINE = 64  # and in a line of the cache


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


cdef inline Index even_part(Index size, Index most, Index step) noexcept nogil:
    """The size of the fewest equal parts, in multiples of `step`, of about `most` at most."""
    return round_up(ceil_div(size, ceil_div(size, max(most, step))), step)


cdef inline Ahead* list_lines(
    Ahead* lines, Matrix matrix, Index rows, Index columns, Index piece, Index count
) noexcept nogil:
    """Appends the stretches of memory that one of `count` pieces of a matrix covers, unless it is all gaps."""
    if matrix.column_step != ITEM:
        matrix, rows, columns = transposed(matrix), columns, rows
    if matrix.column_step != ITEM:
        return lines
    cdef Index row, first = rows * piece // count
    matrix, rows = corner(matrix, first, 0), rows * (piece + 1) // count - first
    if matrix.row_step == columns * ITEM:
        rows, columns = 1, rows * columns
    for row in range(rows if columns else 0):
        lines[row] = Ahead(corner(matrix, row, 0).data, corner(matrix, row, columns).data)
    return lines + (rows if columns else 0)


cdef inline Index spread_pitch(Index count) noexcept:
    """Room for `count` elements in an odd number of cache lines, so that rows fall into different sets."""
    return (ceil_div(count * ITEM, LINE) | 1) * LINE
