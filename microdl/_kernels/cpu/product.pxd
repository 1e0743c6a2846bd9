cdef extern from "simd/product.h" nogil:
    ctypedef Py_ssize_t Index

    struct Offsets:
        Index a, other

    struct Ahead:
        const char* next
        const char* end

    struct Prefetch:
        Ahead* ahead
        Ahead* stop
        Index pace

    struct Product:
        const char* a
        const char* b
        const char* bias
        char* c
        const Offsets* rows
        const Offsets* runs
        Index row_count, run_count, run_length, columns, a_step, b_step
        bint accumulate
        Ahead* ahead
        int ahead_count

    struct Matrix:
        char* data
        Index row_step, column_step

    struct Kernels:
        int lanes, panel, widest
        void (*multiply)(const Product*) noexcept nogil
        void (*lanewise)(const Product*) noexcept nogil
        void (*dot)(const Product*) noexcept nogil
        void (*copy)(const Matrix*, const Matrix*, Index rows, Index columns, bint accumulate) noexcept nogil
        void (*pick)(const Matrix*, const Matrix*, Index rows, const int* picks, Index columns) noexcept nogil


cdef const Kernels* kernels_for(Index itemsize) noexcept nogil
