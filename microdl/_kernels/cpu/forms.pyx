"""The forms of a product on the matrix unit, in up to three bfloat16 pieces: their costs, and which may be used."""

from libc.math cimport INFINITY, ceil

from microdl._kernels.cpu.product cimport Index
from microdl._kernels.cpu.runtime cimport ceil_div, isa, round_up

from functools import cache

from microdl._kernels.cpu import runtime
from microdl._kernels.mode import mode


cdef extern from "simd/forms.h" nogil:
    struct Forms:
        const FormKernels* real
        const FormKernels* modelled

    const Forms* forms(int isa)


cdef extern from "simd/machine.h" nogil:
    bint ask_for_tiles()


LEAST_PIECES = {"highest": 3, "high": 2, "medium": 1}
# By the pieces. The costs are those of `share`, and come from a trial of the inner loops alone.
MULTIPLYING, ROUNDING = {1: 0.12, 2: 0.25, 3: 0.47}, {1: 12, 2: 16, 3: 20}
ERROR = {1: 2.4e-3, 2: 4.5e-6, 3: 0}  # relative, beyond float32's own
MOST_ERROR = {1: 2.5e-3, 2: 6e-5, 3: 0}  # that Winograd's transforms may make of it
cdef double FINISHING = 14
cdef double MARGIN = 0.09  # the share of float32's time that a form must save
cdef Index MOST_TERMS = 1 << 14  # in one sum, which is rounded all at once

cdef tuple offered = None
cdef bint is_free = False


cdef class Form:
    """A number of pieces, with the kernels that split and multiply them: on the matrix unit, or on a model of it."""

    def __init__(self, int pieces, bint modelled=False):
        self.kernels = (forms(isa()).modelled if modelled else forms(isa()).real) + pieces - 1
        self.pieces, self.multiplying, self.rounding = pieces, MULTIPLYING[pieces], ROUNDING[pieces]
        self.error, self.most_error = ERROR[pieces], MOST_ERROR[pieces]

    cpdef double share(self, double rows, double depth, double columns) noexcept:
        """Its time for a product, as a share of float32's. Rounding an operand is spread over the other's width."""
        cdef double tiles = ceil(rows / TILE) * ceil(depth / (2 * TILE)) * ceil(columns / TILE)
        cdef double multiplying = self.multiplying * tiles * 2 * TILE * TILE * TILE / (rows * depth * columns)
        cdef double share = multiplying + self.rounding / rows + self.rounding / columns + FINISHING / depth + MARGIN
        return share if depth <= MOST_TERMS else INFINITY

    cdef Index room(self, Index lines, Index runs, Index length) noexcept:
        """The bytes for so many rows or columns, of up to `runs` runs of `length` terms or fewer longer ones."""
        return round_up(lines, TILE) * (self.pieces * runs * round_up(ceil_div(length, 2), TILE) + 1) * 4


@cache
def real_forms():
    """The system is asked for the matrix unit only now, at the first product."""
    return (Form(3), Form(2), Form(1)) if forms(isa()).real.multiply and ask_for_tiles() else ()


cpdef tuple allowed():
    """The forms that this machine has and this thread's precision allows."""
    if offered is None and runtime.get_isa() != "amx":
        return ()
    return tuple([form for form in offered or real_forms() if form.pieces >= LEAST_PIECES[mode.precision]])


cdef Form cheapest(Index rows, Index depth, Index columns, int least_pieces=1):
    """The form for a plain product, or None for float32."""
    cdef Form form, best = None
    cdef double least = INFINITY if is_free else 1
    for form in allowed():
        if form.share(rows, depth, columns) < least and form.pieces >= least_pieces:
            best, least = form, form.share(rows, depth, columns)
    return best


def offer(tuple given, bint free=False):
    """For tests: until it is given None, the machine has these forms. If they are `free`, matrices always take one."""
    global offered, is_free
    offered, is_free = given, free
