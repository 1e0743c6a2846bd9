cimport cython

from microdl._engine.graph cimport Deferred, Node, OpNode, runs_rules
from microdl._engine.variable cimport Variable, edge_of, is_tensor, wrap


@cython.final
cdef class _Walk:
    cdef list queue, additions
    cdef dict pending, leaves, found
    cdef object targets, needed
    cdef bint retain_graph, may_own, may_defer

    @cython.locals(leaf=Variable)
    cdef run(self)

    @cython.locals(result=Variable)
    cdef list _through(self, Node node, dict gradients, wanted, owned)

    cdef _visit(self, Node node)
    cdef _release(self, Node node)
    cdef _dense(self, gradient, owned)
    cdef _send(self, edge, gradient, owned)
    cdef _sum(self, earlier, later)
    cdef _add_into(self, Variable total, Variable gradient)
    cdef _add_up(self)


cpdef accumulate(Variable tensor, Variable gradient, owned)
