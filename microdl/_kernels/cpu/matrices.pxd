cimport numpy as cnp

from microdl._kernels.cpu.product cimport Ahead, Index, Matrix


cdef extern from "simd/matrices.h" nogil:
    struct Panel:
        Matrix a, b, c
        const char* bias
        Index rows, depth, columns
        bint accumulate, bypass
        Ahead* ahead
        Ahead* stop
        Index pace

    struct MatmulKernels:
        void (*multiply)(Panel*) noexcept nogil
        void (*fence)() noexcept nogil


cdef const MatmulKernels* matmul_kernels_in_use() noexcept nogil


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
