"""A pool of pages for large buffers.

Fresh pages cost a fault each, which can take longer than the convolution that fills them, so freed ones wait here.
The pool is a heap that grows at its top. A buffer is cut from the tightest gap and merges with its neighbours when it
is freed, so a training step holds little more than its peak. The GIL guards the pool.

How much may lie idle is learnt. A buffer that was needed once goes back to the system, but the allowance grows when
pages that went back are needed again, and starts afresh when most of the pool has long been unused.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport PyObject, Py_INCREF
from cython.operator cimport dereference, predecrement
from libc.stdlib cimport free
from libcpp.map cimport map
from libcpp.pair cimport pair
from libcpp.set cimport set
from posix.stdlib cimport posix_memalign

import os

import numpy as np

cnp.import_array()


cdef extern from *:
    """
    #include <sys/mman.h>
    static size_t map_pages(size_t hint, size_t size) {
        void* data = mmap((void*)hint, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (data == MAP_FAILED) return 0;
    #ifdef MADV_HUGEPAGE
        madvise(data, size, MADV_HUGEPAGE);
    #endif
        return (size_t)data;
    }
    #ifdef __GLIBC__
    #include <malloc.h>
    #else
    static void malloc_trim(size_t) {}
    #endif
    """
    size_t map_pages(size_t hint, size_t size)
    void malloc_trim(size_t spare)
    int munmap(void* data, size_t size)
    cnp.ndarray PyArray_NewFromDescr(type, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*)

    ctypedef struct PyDataMemAllocator:
        void* (*malloc)(void* context, size_t size) noexcept nogil
        void* (*calloc)(void* context, size_t count, size_t size) noexcept nogil
        void* (*realloc)(void* context, void* data, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        PyDataMemAllocator allocator

    PyObject* PyDataMem_DefaultHandler


cdef enum:
    SMALL = 1 << 15  # below this many bytes NumPy's allocator is as good
    HUGE_PAGE = 1 << 21
    FIRST_ALLOWANCE = 1 << 28
    TRIM_STEP = 1 << 26  # each time the pool passes a multiple of this, malloc gives up the pages that it does not use
    PATIENCE = 16  # how many times its size the pool hands out between two reviews
    MAX_RANK = 64  # NumPy's own limit

ctypedef pair[size_t, size_t] Pair

cdef map[size_t, size_t] gaps  # address -> size
cdef set[Pair] gaps_by_size  # (size, address)
cdef size_t PAGE = os.sysconf("SC_PAGE_SIZE")
cdef size_t top = 1ULL << 45  # far from other mappings, so that the heap can grow in one piece; it is only a hint
cdef size_t idle_bytes = 0, used_bytes = 0, allowance = FIRST_ALLOWANCE, limit = PAGE * os.sysconf("SC_PHYS_PAGES")
cdef size_t handed_out = 0, given_back = 0, most_used = 0  # since the last review
cdef Block scratch = None  # the last job's, which counts as idle


@cython.final
cdef class Block:
    """Owns a buffer, and hands it back to the pool when the last array over it goes."""

    def __dealloc__(self):
        global used_bytes
        used_bytes -= self.size
        if self.pooled:
            add_gap(<size_t>self.data, self.size)
            shrink(allowance, HUGE_PAGE)
            shrink(limit, PAGE)
        else:
            free(self.data)


cdef inline size_t round_up(size_t size, size_t step) noexcept:
    return (size + step - 1) // step * step


cdef int add_gap(size_t address, size_t size) except -1:
    global idle_bytes
    cdef map[size_t, size_t].iterator neighbour = gaps.lower_bound(address)
    if neighbour != gaps.begin():
        before = dereference(predecrement(neighbour))
        if before.first + before.second == address:
            address, size = before.first, size + remove_gap(before.first)
    size += remove_gap(address + size)
    gaps.insert(Pair(address, size))
    idle_bytes += size
    gaps_by_size.insert(Pair(size, address))
    return 0


cdef size_t remove_gap(size_t address) noexcept:
    """Returns its size, which is 0 if no gap starts there."""
    global idle_bytes
    cdef size_t size = gaps[address] if gaps.count(address) else 0
    gaps.erase(address)
    gaps_by_size.erase(Pair(size, address))
    idle_bytes -= size
    return size


cdef int shrink(size_t allowed, size_t step) except -1:
    """Unmaps the ends of the largest gaps. Those under `step` stay, as a process may have only so many mappings."""
    global given_back, top
    cdef size_t size, address, excess
    while idle_bytes > allowed and not gaps_by_size.empty():
        size, address = dereference(gaps_by_size.rbegin()).first, dereference(gaps_by_size.rbegin()).second
        excess = min(round_up(idle_bytes - allowed, step), size)
        if size < step or munmap(<void*>(address + size - excess), excess):
            break
        remove_gap(address)
        given_back += excess
        if address + size == top:
            top -= excess
        if excess < size:
            add_gap(address, size - excess)
    return 0


cdef int grow(size_t size) except -1:
    """Makes a gap of at least `size` bytes."""
    global allowance, given_back, top
    cdef size_t address, regretted, missing = size
    if not gaps.empty() and dereference(gaps.rbegin()).first + dereference(gaps.rbegin()).second == top:
        missing -= dereference(gaps.rbegin()).second
    missing = round_up(top + missing, HUGE_PAGE) - top
    if (used_bytes + idle_bytes) % TRIM_STEP + missing >= TRIM_STEP:
        malloc_trim(0)  # setting up a model leaves tens of megabytes there, which no buffer of ours could reuse
    address = map_pages(top, missing)
    if address != top and missing < size:  # the hint was not taken, so the last gap is of no help
        if address:
            munmap(<void*>address, missing)
        address, missing = map_pages(0, size), size
    if not address:
        clear()
        address, missing = map_pages(top, size), size
    if not address:
        raise MemoryError(f"cannot allocate {size:,} bytes")
    regretted, top = min(missing, given_back), address + missing
    allowance, given_back = allowance + 2 * regretted, given_back - regretted
    return add_gap(address, missing)


cdef void review(size_t size) noexcept:
    """Counts a buffer that is handed out. Now and then, ends an allowance that the work no longer needs."""
    global allowance, given_back, handed_out, most_used
    handed_out, most_used = handed_out + size, max(most_used, used_bytes)
    if handed_out > PATIENCE * (used_bytes + idle_bytes):
        if used_bytes + idle_bytes - most_used > idle_bytes // 2 + FIRST_ALLOWANCE // 2:
            allowance = FIRST_ALLOWANCE
        handed_out = given_back = most_used = 0


cdef Block take(size_t size):
    """At least `size` uninitialised bytes, aligned to 64."""
    global used_bytes
    cdef Block block = Block.__new__(Block)
    cdef size_t room, address
    if not limit:  # to the byte, so that a sanitizer sees overruns
        if posix_memalign(<void**>&block.data, 64, size):
            raise MemoryError(f"cannot allocate {size:,} bytes")
    else:
        size = round_up(max(size, 1), PAGE)
        if gaps_by_size.lower_bound(Pair(size, 0)) == gaps_by_size.end():
            grow(size)
        address = dereference(gaps_by_size.lower_bound(Pair(size, 0))).second
        room = remove_gap(address)
        if room > size:
            add_gap(address + size, room - size)
        shrink(limit, PAGE)
        block.data, block.pooled = <char*>address, True
    block.size = size
    used_bytes += size
    review(size)
    return block


cdef Block take_scratch(size_t size):
    """Like `take`, but the block that the last job used if that will do: its threads' caches still hold it."""
    cdef Block block = release_scratch()
    if block is None or block.size < size:
        block = None
        block = take(size)
    return block


cdef void keep_scratch(Block block) noexcept:
    global idle_bytes, scratch, used_bytes
    if scratch is None and block.pooled and idle_bytes + block.size <= min(allowance, limit):
        scratch, idle_bytes, used_bytes = block, idle_bytes + block.size, used_bytes - block.size


cdef Block release_scratch():
    global idle_bytes, scratch, used_bytes
    cdef Block block = scratch
    if block is not None:
        scratch, idle_bytes, used_bytes = None, idle_bytes - block.size, used_bytes + block.size
    return block


cpdef cnp.ndarray empty(shape, dtype, bint channels_last=False):
    """Like `numpy.empty`, from the pool. With `channels_last`, axis 1 is the innermost in memory."""
    cdef cnp.dtype descriptor = dtype if isinstance(dtype, cnp.dtype) else np.dtype(dtype)
    cdef cnp.npy_intp[MAX_RANK] sizes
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

    if total < SMALL:
        return array_over(None, NULL, descriptor, rank, sizes, channels_last)
    cdef Block block = take(<size_t>total)
    return array_over(block, block.data, descriptor, rank, sizes, channels_last)


cdef cnp.ndarray relabelled(cnp.ndarray array, tuple shape, bint channels_last):
    """The memory of an array that has no gaps, as `empty` would lay out this shape of the same size.

    The result counts as writable even if the array does not.
    """
    cdef cnp.npy_intp[MAX_RANK] sizes
    cdef int axis
    for axis in range(len(shape)):
        sizes[axis] = shape[axis]
    return array_over(array, array.data, array.descr, len(shape), sizes, channels_last)


cdef cnp.ndarray array_over(owner, void* data, cnp.dtype descriptor, int rank, cnp.npy_intp* sizes, bint channels_last):
    """With no `owner` of the data, NumPy allocates it."""
    cdef cnp.npy_intp[MAX_RANK] strides
    cdef cnp.npy_intp size = descriptor.itemsize
    cdef int axis, flags = 0 if owner is None else cnp.NPY_ARRAY_WRITEABLE
    channels_last = channels_last and rank > 2
    if channels_last:
        strides[1], size = size, size * sizes[1]
    for axis in reversed(range(rank)):
        if not (channels_last and axis == 1):
            strides[axis], size = size, size * sizes[axis]
    Py_INCREF(descriptor)  # NumPy steals this reference
    array = PyArray_NewFromDescr(cnp.ndarray, descriptor, rank, sizes, strides, data, flags, NULL)
    if owner is not None:
        cnp.set_array_base(array, owner)
    return array


def usage():
    """The bytes in use, the bytes kept for reuse, and the limit on those kept."""
    return used_bytes, idle_bytes, limit


def set_limit(size_t size):
    global limit
    limit = size
    release_scratch()
    shrink(size, PAGE)


def clear():
    global allowance, given_back
    release_scratch()
    shrink(0, PAGE)
    allowance, given_back = FIRST_ALLOWANCE, 0


# Many tensors are made by NumPy, so an allocation of its that fails is tried again once the pool has given way. Its
# default allocator is wrapped where it lies, because a handler of our own would reach only the importing thread.
cdef PyDataMem_Handler* handler = <PyDataMem_Handler*>PyCapsule_GetPointer(
    <object>PyDataMem_DefaultHandler, "mem_handler"
)
cdef PyDataMemAllocator plain = handler.allocator


cdef bint give_way() noexcept with gil:
    cdef bint helps = idle_bytes > 0
    clear()
    return helps


cdef void* patient_malloc(void* context, size_t size) noexcept nogil:
    cdef void* data = plain.malloc(context, size)
    return plain.malloc(context, size) if not data and give_way() else data


cdef void* patient_calloc(void* context, size_t count, size_t size) noexcept nogil:
    cdef void* data = plain.calloc(context, count, size)
    return plain.calloc(context, count, size) if not data and give_way() else data


cdef void* patient_realloc(void* context, void* old, size_t size) noexcept nogil:
    cdef void* data = plain.realloc(context, old, size)
    return plain.realloc(context, old, size) if not data and give_way() else data


handler.allocator.malloc, handler.allocator.calloc = patient_malloc, patient_calloc
handler.allocator.realloc = patient_realloc
