"""The micro-kernels of convolution, for the instruction set in use."""

from microdl._kernels.cpu.runtime cimport isa


cdef extern from "simd/product.h" nogil:
    const Kernels* float_kernels(int isa)
    const Kernels* double_kernels(int isa)


cdef const Kernels* kernels_for(Index itemsize) noexcept nogil:
    return float_kernels(isa()) if itemsize == 4 else double_kernels(isa())


def vector_shape(itemsize):
    """The elements in a vector, and the columns in a panel of the micro-kernel."""
    return kernels_for(itemsize).lanes, kernels_for(itemsize).panel
