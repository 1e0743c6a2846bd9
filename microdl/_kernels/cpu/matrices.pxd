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
