cimport cython

from microdl._engine.call cimport Call
from microdl._engine.graph cimport record
from microdl._engine.storage cimport alias
from microdl._engine.variable cimport Variable, wrap


cdef class Op:
    cdef dict __dict__

    @cython.locals(tensor=Variable, tracked=bint)
    cpdef tuple prepare(self, args)
    cpdef run(self, Call call, args, list arrays, bint tracked, out=*)
    cpdef compute(self, Call call, args, list arrays, recording, Variable out)
    cpdef finish(self, Call call, args, outputs, recording)
