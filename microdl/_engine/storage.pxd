from microdl._engine.variable cimport Storage, Variable, blank, strides_of, wrap


cpdef Storage opened(Variable tensor)
cpdef Variable alias(Variable tensor, kind=*)
cpdef Variable without_node(Variable tensor)
cpdef share(Variable tensor, Variable source)
