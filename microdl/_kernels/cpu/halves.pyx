"""Casts between float32 and the 16-bit floats. Every op on those makes two, and NumPy's go one number at a time."""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, threads_for
from microdl._kernels.cpu.walk cimport Index, by_name

import numpy as np

cnp.import_array()


cdef extern from "simd/halves.h" nogil:
    ctypedef void (*Conversion)(const char* source, char* target, Index count) noexcept nogil

    struct HalfKernels:
        Conversion narrow[2]
        Conversion widen[2]

    const HalfKernels* half_kernels(int isa)


cdef enum:
    TASK = 1 << 15  # elements

cdef tuple HALVES = ("float16", "bfloat16")


@cython.final
cdef class Converting(Job):
    cdef Conversion convert
    cdef cnp.ndarray source, target  # without gaps, and in the same order
    cdef Index count, source_bytes, target_bytes

    cdef int run(self, cnp.ndarray source, cnp.ndarray target) except -1:
        self.source, self.target, self.count = source, target, source.size
        self.source_bytes, self.target_bytes = source.itemsize, target.itemsize
        return self.launch(ceil_div(self.count, TASK), threads_for(self.count))

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index start = index * TASK, count = min(<Index>TASK, self.count - start)
        self.convert(self.source.data + start * self.source_bytes, self.target.data + start * self.target_bytes, count)


def cast(cnp.ndarray x not None, dtype):
    """x as another type, in its own order of memory, if that is plain or channels-last, with no gaps."""
    if x.itemsize + dtype.itemsize != 6 or not cnp.PyArray_ISBEHAVED_RO(x):
        return NotImplemented
    narrow, wide = sorted((x.dtype, dtype.numpy), key=lambda each: each.itemsize)
    if wide != np.float32 or narrow.type.__name__ not in HALVES:
        return NotImplemented
    cdef bint is_last = not x.flags.c_contiguous
    if is_last and (x.ndim < 3 or not x.transpose(0, *range(2, x.ndim), 1).flags.c_contiguous):
        return NotImplemented
    cdef const HalfKernels* kernels = half_kernels(isa())
    cdef Converting job = Converting()
    cdef int kind = HALVES.index(narrow.type.__name__)
    job.convert = kernels.narrow[kind] if x.itemsize == 4 else kernels.widen[kind]
    result = empty((<object>x).shape, dtype.numpy, is_last)
    job.run(x, result)
    return result


KERNELS = by_name((cast,))
