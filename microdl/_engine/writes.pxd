cimport cython

from microdl._engine.call cimport Call
from microdl._engine.variable cimport Variable, is_tensor


cdef _overwrite(Variable target, Call call, args, list arrays, bint tracked, bint saves)
cdef _check_writable(name, Variable target, bint tracked)
cpdef count_write(Variable tensor)


@cython.locals(call=Call)
cpdef write(target, op, tuple args, bint saves=*)
