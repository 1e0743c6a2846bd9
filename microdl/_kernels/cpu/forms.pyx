"""Cheaper multiplications than float32's: which forms there are, what they cost, and which may be used now."""

from libc.math cimport INFINITY, ceil, sqrt

from microdl._kernels.cpu.product cimport Index
from microdl._kernels.cpu.runtime cimport ceil_div, isa, round_up

from functools import cache

from microdl._kernels.cpu import runtime
from microdl._kernels.mode import mode


cdef extern from "simd/forms.h" nogil:
    struct Forms:
        FormKernels integers, vnni
        const FormKernels* pieces
        const FormKernels* modelled_pieces

    const Forms* forms(int isa)


cdef extern from "simd/machine.h" nogil:
    const bint HAS_PAIRED_PRODUCTS
    bint has_vnni(int isa)
    bint ask_for_tiles()


cdef Index MOST_TERMS = 1 << 14  # in one sum
cdef double MARGIN = 0.09  # the share of float32's time that a form must save
cdef tuple forced = None  # by tests

# The costs of multiplying, rounding and finishing (see `share`). The matrix unit's are from a trial of its inner loops.
COSTS = {
    "int16": (0.67 if HAS_PAIRED_PRODUCTS else 1, 10, 8),
    "int16 vnni": (0.5, 10, 8),
    "bfloat16 x1": (0.12, 12, 14),
    "bfloat16 x2": (0.25, 16, 14),
    "bfloat16 x3": (0.47, 20, 14),
}
# The relative error that a form adds, its growth with the root of a sum's length, and the most that may come of it.
ERRORS = {
    "int16": (0, 9e-6, 1.2e-3),
    "int16 vnni": (0, 9e-6, 1.2e-3),
    "bfloat16 x1": (2.4e-3, 0, 2.5e-3),
    "bfloat16 x2": (4.5e-6, 0, 6e-5),
    "bfloat16 x3": (0, 0, INFINITY),
}


cdef class Form:
    """A way to round a product's operands, with the micro-kernel that multiplies them."""

    cpdef double share(self, double rows, double depth, double columns) noexcept:
        """Its time for a product, as a share of float32's. Rounding an operand is spread over the other's width."""
        if depth > MOST_TERMS:
            return INFINITY
        cdef double band = self.kernels.band, chunk = self.kernels.chunk, terms = 2 * chunk
        cdef double padding = ceil(rows / band) * band * ceil(depth / terms) * terms * ceil(columns / chunk) * chunk
        cdef double share = self.multiplying * padding / (rows * depth * columns) + self.finishing / depth
        return share + self.rounding * (1 / rows + 1 / columns) + MARGIN

    cpdef double error(self, double depth) noexcept:
        """The relative error that it adds to sums of so many terms."""
        return self.least_error + self.error_growth * sqrt(depth)

    # The most room that operands take, for sums of up to `runs` runs of `length` terms, or of fewer longer ones.

    cdef Index words(self, Index runs, Index length) noexcept:
        return self.kernels.pieces * runs * round_up(ceil_div(length, 2), self.kernels.chunk) + 1

    cdef Index a_bytes(self, Index rows, Index runs, Index length) noexcept:
        return round_up(round_up(rows, self.kernels.band) * self.words(runs, length) * 4, 64)

    cdef Index b_bytes(self, Index runs, Index length, Index columns) noexcept:
        return round_up(self.words(runs, length) * round_up(columns, self.kernels.chunk) * 4, 64)


cdef Form new_form(str name, const FormKernels* kernels):
    cdef Form form = Form()
    form.name, form.kernels = name, kernels
    form.multiplying, form.rounding, form.finishing = COSTS[name]
    form.least_error, form.error_growth, form.most_error = ERRORS[name]
    form.is_coarse = form.error(1) > 0  # beside float32
    return form


@cache
def available(str isa_name, bint modelled=False):
    """The forms of the instruction set in use, by name, from the finest. The matrix unit is asked for only now."""
    cdef const Forms* table = forms(isa())
    cdef const FormKernels* pieces = table.modelled_pieces if modelled else table.pieces
    found = []
    if modelled or isa_name == "amx" and pieces.multiply and ask_for_tiles():
        found += [new_form(f"bfloat16 x{count}", pieces + <int>count - 1) for count in (3, 2, 1)]
    found.append(new_form("int16", &table.integers))
    if table.vnni.multiply and has_vnni(isa()):
        found.append(new_form("int16 vnni", &table.vnni))
    return {form.name: form for form in found}


@cache
def for_precision(isa_name, precision):
    names = {"highest": ["bfloat16 x3"], "high": ["bfloat16 x3", "bfloat16 x2"], "medium": COSTS}[precision]
    return tuple([form for name, form in available(isa_name).items() if name in names])


cpdef tuple allowed():
    """The forms that this thread's precision allows."""
    return for_precision(runtime.get_isa(), mode.precision) if forced is None else forced


cdef Form cheapest(Index rows, Index depth, Index columns, double most_error=INFINITY):
    """The form for a plain product, or None for float32."""
    cdef Form form, best = None
    cdef double least = 1 if forced is None else INFINITY
    for form in allowed() if min(rows, columns) > 16 or forced is not None else ():
        if form.share(rows, depth, columns) < least and form.error(depth) <= most_error:
            best, least = form, form.share(rows, depth, columns)
    return best


def force(Form form):
    """For tests: until it is given None, this form is the one allowed, and plain products take it whatever it costs."""
    global forced
    forced = None if form is None else (form,)
