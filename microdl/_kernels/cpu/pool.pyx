"""A pool of large buffers, bounded in bytes.

Fresh pages cost a fault each, which can take longer than the convolution that fills them. A training step asks for
the same sizes again and again, so freed buffers wait here. The GIL guards the pool.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memmove
from posix.stdlib cimport posix_memalign

import numpy as np

cnp.import_array()


cdef extern from *:
    """
    #include <sys/mman.h>
    static void advise_huge_pages(char* data, size_t size) {
    #ifdef MADV_HUGEPAGE
        const size_t skip = -(size_t)data % 4096;
        madvise(data + skip, size - skip, MADV_HUGEPAGE);
    #endif
    }
    """
    void advise_huge_pages(char* data, size_t size)
    cnp.ndarray PyArray_NewFromDescr(type, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*)


cdef enum:
    SMALL = 1 << 15  # below this many bytes NumPy's allocator is as good
    HUGE = 1 << 22  # from here on, huge pages are worth asking for
    CAPACITY = 2048  # buffers
    MAX_RANK = 64  # NumPy's own limit


cdef struct Buffer:
    char* data
    size_t size


cdef Buffer[CAPACITY] idle  # the longest unused first
cdef int idle_count = 0
cdef size_t idle_bytes = 0, used_bytes = 0, limit = 1 << 30


@cython.final
cdef class Block:
    """Owns a buffer, and hands it back to the pool when the last array over it goes."""

    def __dealloc__(self):
        global idle_count, idle_bytes, used_bytes
        used_bytes -= self.size
        if self.data == NULL or self.size > limit:
            free(self.data)
            return
        shrink(limit - self.size)
        idle[idle_count] = Buffer(self.data, self.size)
        idle_count += 1
        idle_bytes += self.size


cdef Buffer remove(int index) noexcept:
    global idle_count, idle_bytes
    cdef Buffer buffer = idle[index]
    idle_count -= 1
    idle_bytes -= buffer.size
    memmove(&idle[index], &idle[index] + 1, (idle_count - index) * sizeof(Buffer))
    return buffer


cdef void shrink(size_t size) noexcept:
    while idle_bytes > size or idle_count == CAPACITY:
        free(remove(0).data)


cdef Buffer allocate(size_t size) except *:
    cdef void* data = NULL
    cdef size_t step = 64
    if limit:  # eight sizes to a doubling, so that similar shapes can share buffers
        while step * 16 <= size:
            step *= 2
        size = (size + step - 1) // step * step
    if posix_memalign(&data, 64, size):
        shrink(0)
        if posix_memalign(&data, 64, size):
            raise MemoryError(f"cannot allocate {size:,} bytes")
    if size >= HUGE:
        advise_huge_pages(<char*>data, size)
    return Buffer(<char*>data, size)


cdef Block take(size_t size):
    """At least `size` uninitialised bytes, aligned to 64."""
    global used_bytes
    cdef Block block = Block.__new__(Block)
    cdef int index, best = -1, outgrown = -1
    for index in range(idle_count):  # the tightest fit; of equals the last freed, which may still be in cache
        if size <= idle[index].size <= (2 * size if best < 0 else idle[best].size):
            best = index
        elif (size // 2 if outgrown < 0 else idle[outgrown].size) <= idle[index].size < size:
            outgrown = index
    if best < 0 <= outgrown:  # the new buffer can do this one's work too
        free(remove(outgrown).data)
    cdef Buffer buffer = allocate(size) if best < 0 else remove(best)
    block.data, block.size = buffer.data, buffer.size
    used_bytes += buffer.size
    return block


cpdef cnp.ndarray empty(shape, dtype, bint channels_last=False):
    """Like `numpy.empty`, from the pool. With `channels_last`, axis 1 is the innermost in memory."""
    cdef cnp.dtype descriptor = dtype if isinstance(dtype, cnp.dtype) else np.dtype(dtype)
    cdef cnp.npy_intp[MAX_RANK] sizes, strides
    cdef int axis, rank = len(shape)
    cdef double total = descriptor.itemsize
    if rank > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} axes, got {rank}")
    for axis in range(rank):
        sizes[axis] = shape[axis]
        total *= sizes[axis]
        if sizes[axis] < 1:
            return np.empty(shape, descriptor)
    if total > 2.0**60:
        raise MemoryError(f"cannot allocate an array of shape {tuple(shape)}")

    cdef cnp.npy_intp size = descriptor.itemsize
    channels_last = channels_last and rank > 2
    if channels_last:
        strides[1], size = size, size * sizes[1]
    for axis in reversed(range(rank)):
        if not (channels_last and axis == 1):
            strides[axis], size = size, size * sizes[axis]

    cdef Block block = take(size) if size >= SMALL else None
    Py_INCREF(descriptor)  # NumPy steals this reference
    if block is None:
        return PyArray_NewFromDescr(np.ndarray, descriptor, rank, sizes, strides, NULL, 0, NULL)
    cdef int flags = cnp.NPY_ARRAY_WRITEABLE
    array = PyArray_NewFromDescr(np.ndarray, descriptor, rank, sizes, strides, block.data, flags, NULL)
    cnp.set_array_base(array, block)
    return array


def usage():
    """The bytes in use, the bytes kept for reuse, and the limit on those kept."""
    return used_bytes, idle_bytes, limit


def set_limit(size_t size):
    global limit
    limit = size
    shrink(size)


def clear():
    shrink(0)
