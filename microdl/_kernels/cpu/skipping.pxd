from microdl._kernels.cpu.matrices cimport Panel
from microdl._kernels.cpu.product cimport Index, Matrix


cdef double saving(Matrix a, Index rows, Index depth, Index columns) noexcept
cdef int multiply_skipping(Panel whole, Index slice_depth, Index share_depth, int threads) except -1
