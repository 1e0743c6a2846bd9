from microdl._kernels.cpu.forms cimport Form
from microdl._kernels.cpu.product cimport Ahead, Index, Kernels, Offsets, Product


cdef struct Panel:  # a few adjacent target channels
    Index index, first, count


cdef struct Work:  # what a step of an algorithm works on
    char* source  # (batch, *space, groups * inputs), dense
    char* target  # (batch, *space, groups * outputs), dense
    char* weight  # in PyTorch's order, dense
    char* bias  # (groups * outputs,) or NULL
    Index block
    Panel panel
    Index first_group, groups  # those that the block is loaded for
    Index first_input, inputs  # the group's source channels, or a slice of them
    Index part, parts  # this thread's turn, when several round the source or move a panel's filters
    char* loaded  # the block's source, as `load` leaves it
    char* filters  # the panel's filters, as `pack` leaves them, or their gradient
    char* scratch  # the thread's own
    void* review  # Winograd's: a Review of review.pyx


cdef struct Loop:  # one level of a loop nest over two matrices, with its steps in bytes
    Index count, a, other


cdef struct Packing:  # where packed filters are, and their steps in bytes
    char* data
    Index tap, channel, column


cdef enum:
    PART_INPUTS = 16  # whose filters are moved at a time


cdef enum Move:
    PACK
    UNPACK
    UNPACK_AND_ADD


cdef enum Step:  # what to do for each product
    ROUND_SOURCE
    ROUND_FILTERS
    MULTIPLY


cdef Index tabulate(const Loop* loops, Offsets* table) noexcept nogil
cdef void set_loops(Product* product, Loop* pixels, Loop* terms, bint for_weight, char* rows, char* runs) noexcept nogil
cdef Ahead stretch(const char* data, Index size, Index index, Index count) noexcept nogil


cdef class Plan:
    cdef const Kernels* kernels
    cdef int threads
    cdef bint is_backward, for_weight
    cdef Index item, batch, groups, inputs, outputs, taps
    cdef Index[4] source_steps, target_steps, tap_steps
    cdef Index width, span, panels, bundle, blocks, lead, load_parts, slice_inputs, round_blocks
    cdef Index loaded_bytes, filter_bytes, scratch_bytes
    cdef list tables
    cdef Form form
    cdef Index a_bytes, b_bytes, a_at, b_at, spare_at

    cdef void cut_panels(self, Index width) noexcept
    cdef bint find_panels(self, Index wanted) noexcept
    cdef char* keep(self, values, dtype) except NULL
    cdef void bundle_groups(self, Index most_channels) noexcept
    cdef Panel panel(self, Index index) noexcept nogil
    cdef void look_ahead(self, const Work* work, Ahead* ahead) noexcept nogil
    cdef void move_filters(self, const Work* work, Index first, Index count, Packing packed, Move move) noexcept nogil
    cdef void adopt(self, Form form, Index sources, Index filters, Index rows, Index runs, Index length) noexcept
    cdef void take_step(self, Product* product, const Work* work, Step step, Index source, Index filter) noexcept nogil

    cdef void load(self, const Work* work, Index part) noexcept nogil
    cdef void pack(self, const Work* work) noexcept nogil
    cdef void products(self, const Work* work, Step step, bint accumulate) noexcept nogil
    cdef bint multiply(self, const Work* work) noexcept nogil
    cdef void accumulate(self, const Work* work, bint first) noexcept nogil
    cdef bint unpack(self, const Work* work, bint add) noexcept nogil


cdef inline Index part_start(const Work* work, Index part) noexcept nogil:
    """The first of the work's input channels in a part of them."""
    return work.inputs if part == work.parts else work.inputs * part // work.parts // PART_INPUTS * PART_INPUTS


cdef inline Index spread(Index size) noexcept nogil:
    """A pitch for rows of `size` bytes that keeps them from crowding into a few sets of the cache."""
    return size + 64 if size % 256 == 0 else size
