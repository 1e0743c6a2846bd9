from microdl._kernels.cpu.product cimport Index, Kernels, Prefetch, Product


cdef extern from "simd/forms.h" nogil:
    enum: TILE

    struct Rounded:
        char* a
        char* b
        char* spare
        const Kernels* plain
        Prefetch* prefetch

    struct FormKernels:
        void (*round_a)(const Product*, const Rounded*) noexcept nogil
        void (*round_b)(const Product*, const Rounded*) noexcept nogil
        void (*multiply)(const Product*, const Rounded*) noexcept nogil
        void (*engage)(bint on) noexcept nogil


cdef class Form:
    cdef const FormKernels* kernels
    cdef readonly int pieces
    cdef readonly double error, most_error
    cdef double multiplying, rounding

    cpdef double share(self, double rows, double depth, double columns) noexcept
    cdef Index room(self, Index lines, Index runs, Index length) noexcept


cpdef tuple allowed()
cdef Form cheapest(Index rows, Index depth, Index columns, int least_pieces=*)
