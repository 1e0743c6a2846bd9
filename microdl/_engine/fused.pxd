cimport cython

from microdl._engine.variable cimport Variable, wrap
from microdl._engine.writes cimport count_write


cdef class Mutation:
    cdef public list _written
    cdef public Py_ssize_t _tensors
    cdef dict __dict__

    @cython.locals(tensor=Variable)
    cpdef _run(self, tuple args)
