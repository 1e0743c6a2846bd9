cimport numpy as cnp


cdef class Block:
    cdef char* data
    cdef size_t size
    cdef bint pooled


cdef Block take(size_t size)
cpdef cnp.ndarray empty(shape, dtype, bint channels_last=*)
