cimport numpy as cnp

from microdl._kernels.cpu.runtime cimport Job


cdef extern from "simd/pointwise.h" nogil:
    ctypedef Py_ssize_t Index
    enum: OPERANDS

    struct Tile:
        char* data[OPERANDS]
        Index row_step[OPERANDS]
        Index column_step[OPERANDS]
        Index rows, columns
        float options[8]
        unsigned keys[2]

    ctypedef void (*TileFunction)(const Tile*) noexcept nogil


cdef enum:
    ITEM = 4  # bytes in a float32
    MAX_AXES = 8
    ROWS = 1  # the orders of memory, as flags: (N, C, *space) as it stands,
    PIXELS = 2  # and as (N, *space, C)


cdef class Walk(Job):
    cdef Tile tile
    cdef TileFunction function
    cdef bint keep_denormals
    cdef int operands, arrays, rank
    cdef Index[MAX_AXES + 2] sizes
    cdef Index[MAX_AXES + 2][OPERANDS] steps
    cdef float[OPERANDS] numbers
    cdef Index tile_rows, tile_columns, tile_count, tiles_in_task

    cdef int add(self, operand) except -1
    cdef bint arrange(self) noexcept
    cdef void swap(self, int first, int second) noexcept
    cdef int run(self, TileFunction function, double cycles) except -1
    cdef void visit(self, Index number, char* scratch) noexcept nogil


cdef class Reduction:
    cdef Index samples, pixels, channels
    cdef list order, shape  # of the axes in memory, and of the result

    @staticmethod
    cdef Reduction of(x, tuple axes)
    cdef cnp.ndarray lines_of(self, cnp.ndarray array)
    cdef cnp.ndarray result_from(self, cnp.ndarray values)


cdef bint is_floats(array) noexcept
cdef bint is_writable(array) noexcept
cdef bint has_order(cnp.ndarray array, int order, bint gapless) noexcept
cdef int orders_of(cnp.ndarray array) noexcept
cdef cnp.ndarray dense(cnp.ndarray array, int order)
cdef tuple shape_of(cnp.ndarray array)
cdef cnp.ndarray empty_floats(shape, int order)
cdef list outermost_first(steps)
cdef cnp.ndarray in_order(cnp.ndarray array, list order)
cpdef cnp.ndarray empty_in_order(shape, steps)
cdef dict by_name(tuple kernels)


cdef inline float* floats(cnp.ndarray array) noexcept:
    return <float*>NULL if array is None else <float*>array.data
