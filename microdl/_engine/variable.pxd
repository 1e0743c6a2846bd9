cimport cython


@cython.final
@cython.no_gc
cdef class Storage:
    cdef public Py_ssize_t writes
    cdef public bint exposed
    cdef public object borrower, array, strides, followers
    cdef object __weakref__


@cython.final
@cython.freelist(16)
cdef class Counter:
    cdef public Py_ssize_t count


cdef class Variable:
    cdef public object _array, _backend, _strides, _offset, _seen, _node, _output, _grad, _hooks, _tangents
    cdef public Storage _storage
    cdef public Counter _counter
    cdef public Variable _base
    cdef public bint _requires_grad


@cython.locals(tensor=Variable)
cpdef Variable blank(kind)
cpdef Variable wrap(array, backend, strides=*)
cpdef bint is_tensor(obj)
cpdef strides_of(Variable tensor)
cpdef edge_of(Variable tensor)
cpdef array_of(Variable tensor)
