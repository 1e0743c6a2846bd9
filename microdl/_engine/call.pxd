cimport cython


@cython.final
cdef class Keeping:
    cdef public tuple sources, kept, dropped
    cdef public dict results


@cython.final
cdef class Call:
    cdef public object op, arity, shape, strides, operand_dtype, dtype, backend, result_backend, kernel, backward_kernel
    cdef public dict specs
    cdef public tuple operands
    cdef public bint differentiable, widens
    cdef object _title, _roles, _rules
    cdef dict _keepings

    cpdef run_native(self, list arrays, out)
    cpdef Keeping keeping(self, tuple args)
