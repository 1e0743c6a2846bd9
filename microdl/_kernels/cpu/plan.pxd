from microdl._kernels.cpu.product cimport Ahead, Index, Kernels, Matrix, Offsets, Product


cdef struct Operands:
    char* source  # (batch, *space, groups * inputs), dense
    char* target  # (batch, *space, groups * outputs), dense
    char* weight  # in PyTorch's order, dense
    char* bias  # (groups * outputs,) or NULL


cdef struct Panel:  # a few adjacent target channels
    Index index, first, count


cdef struct Loop:  # one level of a loop nest over two matrices, with its steps in bytes
    Index count, a, other


cdef struct Packing:  # where packed filters are, and their steps in bytes
    char* data
    Index tap, channel, column


cdef Index tabulate(const Loop* loops, Offsets* table) noexcept nogil
cdef Ahead stretch(const char* data, Index size, Index index, Index count, Index rows) noexcept nogil
cdef void set_rows(Product* product, const Loop* loops, Offsets* table) noexcept nogil
cdef void set_runs(Product* product, Loop* loops, Offsets* table) noexcept nogil


cdef class Plan:
    cdef const Kernels* kernels
    cdef int threads
    cdef bint is_backward, for_weight
    cdef Index item, batch, groups, inputs, outputs, taps
    cdef Index[4] source_steps, target_steps, tap_steps
    cdef Index width, span, panels, blocks, lead, filter_bytes, scratch_bytes

    cdef Panel panel(self, Index index) noexcept nogil
    cdef void look_ahead(
        self, Product* product, Ahead* ahead, const Operands* operands, Index block, Panel panel, Index rows
    ) noexcept nogil
    cdef void move_filters(
        self, char* weight, Panel panel, Index first, Index count, Packing packed, int how
    ) noexcept nogil

    cdef void load(self, const Operands* operands, Index block, char* scratch) noexcept nogil
    cdef void pack(self, const Operands* operands, Panel panel, char* filters, char* scratch) noexcept nogil
    cdef bint multiply(
        self, const Operands* operands, Index block, Panel panel, char* filters, char* scratch
    ) noexcept nogil
    cdef void accumulate(
        self, const Operands* operands, Index block, Panel panel, char* sums, bint first, char* scratch
    ) noexcept nogil
    cdef bint unpack(self, const Operands* operands, Panel panel, char* sums, bint add, char* scratch) noexcept nogil


cdef enum:  # the ways of `move_filters`
    PACK
    UNPACK
    UNPACK_AND_ADD


cdef inline Index spread(Index size) noexcept nogil:
    """A pitch for rows of `size` bytes that keeps them from crowding into a few sets of the cache."""
    return size + 64 if size % 256 == 0 else size
