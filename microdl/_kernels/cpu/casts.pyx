"""The common casts to and from float32. Every op on 16-bit floats makes two, and NumPy's go one number at a time."""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, keep_denormals, threads_for
from microdl._kernels.cpu.walk cimport PIXELS, Index, by_name, has_order

cnp.import_array()


cdef extern from "simd/casts.h" nogil:
    ctypedef void (*Conversion)(const char* source, char* target, Index count) noexcept nogil

    struct Cast:
        const char* source
        const char* target
        Conversion convert

    struct CastKernels:
        const Cast* casts

    const CastKernels* cast_kernels(int isa)


cdef enum:
    TASK = 1 << 15  # elements


cdef dict list_casts():
    """The place of each in the table, by the names of its two types."""
    cdef const Cast* casts = cast_kernels(0).casts
    cdef dict places = {}
    while casts[len(places)].source:
        places[casts[len(places)].source.decode(), casts[len(places)].target.decode()] = len(places)
    return places


cdef dict PLACES = list_casts()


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
        keep_denormals()
        self.convert(self.source.data + start * self.source_bytes, self.target.data + start * self.target_bytes, count)


def cast(cnp.ndarray x not None, dtype):
    """x as another type, in its own order of memory, if that is plain or channels-last, with no gaps."""
    place = PLACES.get((x.dtype.type.__name__, dtype.numpy.type.__name__))
    if place is None or not cnp.PyArray_ISBEHAVED_RO(x):
        return NotImplemented
    cdef bint is_last = not cnp.PyArray_IS_C_CONTIGUOUS(x)
    if is_last and not has_order(x, PIXELS, True):
        return NotImplemented
    cdef Converting job = Converting()
    job.convert = cast_kernels(isa()).casts[<int>place].convert
    result = empty((<object>x).shape, dtype.numpy, is_last)
    job.run(x, result)
    return result


KERNELS = by_name((cast,))
