from microdl._engine.call cimport Call
from microdl._engine.variable cimport Variable, is_tensor


cdef _overwrite(Variable target, Call call, args, list arrays, bint tracked)
cdef _check_writable(name, Variable target, bint tracked)
cpdef count_write(Variable tensor)
