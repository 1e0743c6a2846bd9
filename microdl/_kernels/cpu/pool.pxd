cimport numpy as cnp


cdef class Block:
    cdef char* data
    cdef size_t size
    cdef bint pooled


cdef Block take(size_t size)
cdef Block take_scratch(size_t size)
cdef void keep_scratch(Block block) noexcept
cpdef cnp.ndarray empty(shape, dtype, bint channels_last=*)
cdef cnp.ndarray relabelled(cnp.ndarray array, tuple shape, bint channels_last)
