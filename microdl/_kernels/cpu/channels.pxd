cimport numpy as cnp

from microdl._kernels.cpu.pool cimport Block
from microdl._kernels.cpu.runtime cimport Job
from microdl._kernels.cpu.walk cimport Index


cdef extern from "simd/channels.h" nogil:
    enum: MEAN, SCALE, SHIFT, SLOPE, OFFSET, COEFFICIENTS

    struct Stretch:
        const float* x
        const float* g
        float* out
        const float* coefficients
        float* sums
        Index count, period
        float[2] options

    ctypedef void (*StretchFunction)(const Stretch*) noexcept nogil

    struct Gate:
        const char* name
        StretchFunction gradient_sums, gradient
        bint is_costly

    struct ChannelKernels:
        StretchFunction total, moments, normalize
        const Gate* gates


cdef const ChannelKernels* channel_kernels_in_use() noexcept


cdef class Passes(Job):
    cdef const ChannelKernels* kernels
    cdef Stretch stretch
    cdef StretchFunction function
    cdef Index samples, pixels, channels, length, stretches
    cdef Block memory
    cdef double* partial  # (samples, stretches, 2, channels)
    cdef float* coefficients  # (samples, COEFFICIENTS, channels)
    cdef bint summing

    cdef int prepare(self, cnp.ndarray x, Index samples, Index channels) except -1
    cdef int run(self, StretchFunction function, cnp.ndarray out, bint summing=*) except -1

    cdef inline float* row(self, Index sample, int coefficient) noexcept nogil:
        return self.coefficients + (sample * COEFFICIENTS + coefficient) * self.channels

    cdef inline double* sums(self, Index sample, int which) noexcept nogil:
        return self.partial + (sample * self.stretches * 2 + which) * self.channels
