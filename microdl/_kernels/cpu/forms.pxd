from microdl._kernels.cpu.product cimport Index, Kernels, Prefetch, Product


cdef extern from "simd/forms.h" nogil:
    struct Rounded:
        char* a
        char* b
        char* spare
        const Kernels* plain
        Prefetch* prefetch
        float gain
        bint may_be_masked

    struct FormKernels:
        int pieces, band, chunk
        void (*round_a)(const Product*, const Rounded*) noexcept nogil
        void (*round_b)(const Product*, const Rounded*) noexcept nogil
        void (*multiply)(const Product*, const Rounded*) noexcept nogil
        void (*engage)(bint on) noexcept nogil


cdef class Form:
    cdef const FormKernels* kernels
    cdef readonly str name
    cdef readonly double most_error
    cdef readonly bint is_coarse
    cdef double multiplying, rounding, finishing, least_error, error_growth

    cpdef double share(self, double rows, double depth, double columns) noexcept
    cpdef double error(self, double depth) noexcept
    cdef Index words(self, Index runs, Index length) noexcept
    cdef Index a_bytes(self, Index rows, Index runs, Index length) noexcept
    cdef Index b_bytes(self, Index runs, Index length, Index columns) noexcept


cpdef tuple allowed()
cdef Form cheapest(Index rows, Index depth, Index columns, double most_error=*)
