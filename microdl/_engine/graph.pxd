cimport cython

from microdl._engine.call cimport Call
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
    cdef public object sources, precision, notes
    cdef public bint has_kernel


@cython.locals(result=Variable)
cpdef record(Call call, tuple args, tuple outputs)
