cimport cython

from microdl._engine.call cimport Call, Keeping
from microdl._engine.saved cimport Saved
from microdl._engine.variable cimport Variable, array_of, edge_of, wrap


cdef class Node:
    cdef public list edges
    cdef public Saved saved
    cdef public object title, order, hooks, retainers
    cdef public bint returns_new_tensors, defers
    cdef object __weakref__


@cython.final
cdef class OpNode(Node):
    cdef public Call call
    cdef public tuple sources
    cdef public object precision, notes
    cdef public bint has_kernel

    @cython.locals(deferred=Deferred)
    cdef list _differentiate(self, gradient, tuple sources, expendable)

    cdef list _by_rules(self, list values, gradient, sources)


@cython.final
cdef class Deferred:
    cdef public OpNode node
    cdef public object gradient, expendable, kernel


cpdef bint runs_rules()


@cython.locals(result=Variable, keeping=Keeping)
cpdef record(Call call, tuple args, tuple outputs)
