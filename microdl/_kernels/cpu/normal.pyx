"""Normal float32 numbers by Marsaglia and Tsang's ziggurat.

They are those that NumPy draws from the same bits, but it spends most of its time on a branch for each one's sign.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport erfc, exp, log, log1pf, pi, sqrt
from libc.stdint cimport uint32_t

from microdl._kernels.cpu.walk cimport ROWS, Index, empty_floats, floats

cnp.import_array()


cdef extern from "numpy/random/bitgen.h" nogil:
    ctypedef struct bitgen_t:
        void* state
        uint32_t (*next_uint32)(void* state) noexcept nogil


cdef enum:
    LAYERS = 256  # of equal area under the bell, from the top down. Number 0 is the lowest, with the tail.
    STEPS = 1 << 23  # across a layer

cdef double TAIL = 3.654152885361009  # starts here, if the top layer is to come out even
cdef float[2 * LAYERS] steps  # the width of one, for each layer and sign
cdef float[LAYERS] floors
cdef uint32_t[LAYERS] covered  # the steps that lie under the layer above


cdef void stack_layers() noexcept:
    cdef double width = TAIL, area = TAIL * bell(TAIL) + sqrt(pi / 2) * erfc(TAIL / sqrt(2))
    cdef double above
    cdef int layer
    steps[0], floors[0], covered[0] = area / bell(TAIL) / STEPS, 1, <uint32_t>(TAIL * bell(TAIL) / area * STEPS + 0.5)
    for layer in reversed(range(1, LAYERS)):
        above = sqrt(-2 * log(bell(width) + area / width)) if layer > 1 else 0
        steps[layer], floors[layer] = width / STEPS, bell(width)
        covered[layer], width = <uint32_t>(above / width * STEPS + 0.5), above
    for layer in range(LAYERS):
        steps[LAYERS + layer] = -steps[layer]


cdef inline double bell(double x) noexcept nogil:
    return exp(-0.5 * x * x)


cdef inline float uniform(bitgen_t* source) noexcept nogil:
    return (source.next_uint32(source.state) >> 8) / <float>(1 << 24)


cdef float from_tail(bitgen_t* source) noexcept nogil:
    cdef float excess
    while True:
        excess = <float>(-1 / TAIL) * log1pf(-uniform(source))
        if -2 * log1pf(-uniform(source)) > excess * excess:
            return <float>TAIL + excess


def standard_normal(bit_generator, shape):
    """An array of this shape, drawn from one of NumPy's bit generators."""
    cdef bitgen_t* source = <bitgen_t*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")
    cdef cnp.ndarray result = empty_floats(shape, ROWS)
    cdef float* values = floats(result)
    cdef Index done = 0, count = cnp.PyArray_SIZE(result)
    cdef uint32_t bits, layer
    with bit_generator.lock, nogil:
        while done < count:
            bits = source.next_uint32(source.state)  # 23 for the place, one for the sign and 8 for the layer
            values[done], layer = (bits >> 9) * steps[bits % (2 * LAYERS)], bits % LAYERS
            if bits >> 9 < covered[layer]:
                done += 1
            elif layer == 0:
                values[done] = -from_tail(source) if bits >> 17 & 1 else from_tail(source)
                done += 1
            else:
                done += floors[layer] + uniform(source) * (floors[layer - 1] - floors[layer]) < bell(values[done])
    return result


stack_layers()
KERNELS = {"standard_normal": standard_normal}
