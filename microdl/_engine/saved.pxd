cimport cython

from microdl._engine.storage cimport without_node
from microdl._engine.variable cimport Counter, Variable


cdef class Saved:
    cdef public list values, stamps
    cdef public object results, refill
    cdef object __weakref__

    @cython.locals(counter=Counter)
    cpdef list unpack(self, node)

    @cython.locals(tensor=Variable)
    cpdef bint is_intact(self)
    cpdef release(self)


cdef _stamp(place, Variable tensor)
