cdef int isa() noexcept nogil
cdef void keep_denormals() noexcept nogil
cpdef int threads_for(double cycles) noexcept nogil


cdef class Job:
    cdef void (*engage)(bint on) noexcept nogil  # if it is set, each task begins and ends with this
    cdef bint runs_backward  # through each thread's tasks, to start with what the last job left in the cache

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil
    cdef int launch(self, Py_ssize_t tasks, int threads, Py_ssize_t scratch_bytes=*) except -1


cdef inline Py_ssize_t ceil_div(Py_ssize_t size, Py_ssize_t step) noexcept nogil:
    return (size + step - 1) // step


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t step) noexcept nogil:
    return ceil_div(size, step) * step
