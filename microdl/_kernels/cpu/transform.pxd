from microdl._kernels.cpu.product cimport Index


cdef extern from "simd/transform.h" nogil:
    struct Doubt:
        float* results
        const float* limits
        int lanes
        unsigned faint, lost
        bint is_faint

    struct Judge:
        float faint, lost
        bint suspects
        void (*hear)(void* hearer, const Doubt*) noexcept nogil
        void* hearer


cdef struct Window:  # along one axis: a tile has `size` values, `step` bytes apart, and `points` points
    Index size, points, step
    Index first, last  # the values in [first, last) exist, and the others are padding


cdef struct Strip:  # tiles that follow one another along the width, each `advance` values after the last
    Window[3] windows  # the width's range covers the whole strip
    Index tiles, advance, channels
    char* values  # (depth, height, width, channel)
    const float* bias  # (channel,) or NULL
    char* points  # (point, tile, channel)
    Index point_step, tile_step


cdef class Transformer:
    cdef const void* table
    cdef Index lanes, channels, tiles, peaks_at, scratch_bytes
    cdef unsigned long long sampled

    cdef void expand(self, const Strip* strip, char* scratch) noexcept nogil
    cdef float contract(self, const Strip* strip, const Judge* judge, char* scratch) noexcept nogil


cdef bint is_blank(const float* values, Index count) noexcept nogil
