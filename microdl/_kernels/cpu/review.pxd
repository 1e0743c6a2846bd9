cimport numpy as cnp

from microdl._kernels.cpu.product cimport Index
from microdl._kernels.cpu.transform cimport Doubt, Judge


cdef struct Axis:  # of correlation.py, with its one phase
    Index source_size, target_size, source_stride, target_stride, origin, positions


cdef struct Tap:
    Index index  # in the whole kernel
    Index[3] shift


cdef struct Place:  # a pixel of the target
    Index image
    Index[3] position  # within the phase


cdef struct Pair:  # the offsets of a source pixel, which is negative for padding, and of a target pixel, in elements
    Index source, target


cdef class Stencil:
    cdef readonly object correlation
    cdef Axis[3] axes
    cdef Index pixels, source_channels, target_channels, inputs, outputs
    cdef Index tap_count, kernel_size, input_step, output_step
    cdef float noise, coarse_noise
    cdef cnp.ndarray tap_table, probe_table
    cdef const Tap* taps
    cdef const Pair* probes

    cdef Place locate(self, Index pixel) noexcept nogil
    cdef Index reach(self, const Place* place, const Tap* tap) noexcept nogil
    cdef Pair sample(self, Index number, const Tap* tap) noexcept nogil


cdef class Review:
    cdef Stencil stencil
    cdef Judge judge
    cdef const float* source
    cdef float* target


cdef class TapReview(Review):
    cdef float limit  # the largest by which a sum is faint

    cdef void hear(self, const Doubt* doubt, Index tap, Index input, Index output) noexcept nogil
    cdef void suspect(self, float limit, bint is_alone) noexcept nogil
    cdef bint reaches(self, const Tap* tap, double size) noexcept
