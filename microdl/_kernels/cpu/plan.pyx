"""What the convolution algorithms share: their five steps, the packing of filters, and the tables for a product.

Pixels are cut into blocks and target channels into panels. An algorithm says how to do one (block, panel) pair, and
schedule.pyx deals the pairs out to threads.
"""

cimport numpy as cnp
from libc.string cimport memset

from microdl._kernels.cpu.forms cimport Rounded
from microdl._kernels.cpu.product cimport Matrix, Prefetch, kernels_for
from microdl._kernels.cpu.runtime cimport ceil_div, round_up

import numpy as np

cnp.import_array()


cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void* address)


cdef Index PACE = 128  # of prefetching: see simd/product.h
cdef Index FAR_COLUMNS = 16  # filters that are moved side by side. More would crowd one another out of the cache.


cdef class Plan:
    """An algorithm fitted to one correlation. It holds no data, so calls and threads can share it.

    A subclass overrides those of the five steps that it needs, and sets:

    - `blocks`, and `lead`, which is how many of them it takes to reach pixels that this one does not touch;
    - `load_parts`, the number of independent calls of `load` that a block takes;
    - `loaded_bytes` for a block, `filter_bytes` for a panel and `scratch_bytes` for a thread, in multiples of 64.

    With a single block it may lower `slice_inputs`, and then gets a panel's source channels that many at a time.
    To multiply on the matrix unit (forms.pyx), it calls `adopt` and overrides `products`.
    """

    def __init__(self, correlation, Index item, int threads, bint for_weight, bint across_groups=False):
        self.kernels, self.item, self.threads, self.for_weight = kernels_for(item), item, threads, for_weight
        self.batch, axes, self.groups, self.inputs, self.outputs, self.is_backward = correlation
        self.taps, self.slice_inputs, self.bundle, self.tables = correlation.taps, self.inputs, self.groups, []
        self.source_steps[3], self.target_steps[3] = self.groups * self.inputs * item, self.groups * self.outputs * item
        self.tap_steps[3] = 1
        self.round_blocks = 256  # summed in a row, on average: it bounds a weight gradient's rounding error
        for index in (2, 1, 0):  # steps are those of (batch, depth, height, width)
            self.source_steps[index] = self.source_steps[index + 1] * axes[index].source_size
            self.target_steps[index] = self.target_steps[index + 1] * axes[index].target_size
            self.tap_steps[index] = self.tap_steps[index + 1] * axes[index].kernel
        self.span = self.outputs * (self.groups if across_groups else 1)  # no panel crosses a multiple of this
        self.width = round_up(self.span, self.kernels.lanes)
        self.cut_panels(self.kernels.panel if self.width > self.kernels.widest else self.width)

    cdef void cut_panels(self, Index width) noexcept:
        self.width, self.panels = width, self.groups * self.outputs // self.span * ceil_div(self.span, width)

    cdef bint find_panels(self, Index wanted) noexcept:
        """Whether there can be that many. If narrower ones make up the number, it takes those."""
        cdef Index usual = self.width
        while self.panels < wanted and self.width % (2 * self.kernels.lanes) == 0 and self.form is None:
            self.cut_panels(self.width // 2)
        if self.panels < wanted:
            self.cut_panels(usual)
        return self.panels >= wanted

    cdef void load(self, const Work* work, Index part) noexcept nogil:
        """Puts a part of a block of the source into the form that `multiply` and `accumulate` read."""

    cdef void pack(self, const Work* work) noexcept nogil:
        """Puts a panel of the weight into the form that `multiply` reads: a part of its inputs, by `part_start`."""

    cdef void products(self, const Work* work, Step step, bint accumulate) noexcept nogil:
        """Calls `take_step` for each matrix product of a block and a panel."""

    cdef bint multiply(self, const Work* work) noexcept nogil:
        """Writes a block and panel of the target. Returns whether the result can be trusted."""

    cdef void accumulate(self, const Work* work, bint first) noexcept nogil:
        """Adds a block's share to the gradient of a panel of packed filters, which is unset if it is the `first`.

        As written here, it suits an algorithm whose `multiply` runs transposed when `for_weight` is set.
        """
        if first:
            memset(work.filters, 0, self.filter_bytes)
        self.multiply(work)

    cdef bint unpack(self, const Work* work, bint add) noexcept nogil:
        """The transpose of `pack`. Returns whether the result can be trusted."""

    cdef void adopt(self, Form form, Index sources, Index filters, Index rows, Index runs, Index length) noexcept:
        """Makes room for so many rounded operands after the float32 ones, for products up to this size."""
        self.form = form
        self.a_bytes, self.b_bytes = form.room(rows, runs, length), form.room(self.width, runs, length)
        self.a_at, self.b_at, self.spare_at = self.loaded_bytes, self.filter_bytes, self.scratch_bytes
        self.loaded_bytes += sources * self.a_bytes
        self.filter_bytes += filters * self.b_bytes
        self.scratch_bytes += self.b_bytes

    cdef void take_step(self, Product* product, const Work* work, Step step, Index source, Index filter) noexcept nogil:
        """Multiplies, or rounds an operand. `source` and `filter` are the numbers of their rounded copies."""
        if self.form is None:
            self.kernels.multiply(product)
            return
        cdef Prefetch prefetch = Prefetch(product.ahead, product.ahead + product.ahead_count, PACE)
        cdef char* spare = work.scratch + self.spare_at
        cdef char* a = work.loaded + self.a_at + source * self.a_bytes
        cdef char* b = spare if self.for_weight else work.filters + self.b_at + filter * self.b_bytes
        cdef Rounded rounded = Rounded(a, b, spare, self.kernels, &prefetch)
        if step == ROUND_SOURCE:
            if source % work.parts == work.part:
                self.form.kernels.round_a(product, &rounded)
            return
        if step == ROUND_FILTERS or self.for_weight:  # whose b is the target, which serves only once
            self.form.kernels.round_b(product, &rounded)
        if step == MULTIPLY:
            self.form.kernels.multiply(product, &rounded)

    cdef char* keep(self, values, dtype) except NULL:
        """The values as a C array that lives as long as the plan."""
        cdef cnp.ndarray table = np.array(values, dtype)
        self.tables.append(table)
        return table.data

    cdef void bundle_groups(self, Index most_channels) noexcept:
        """With more channels than that, has each block loaded for a `bundle` of groups at a time, to stay in cache."""
        if self.groups * self.inputs > most_channels:
            self.bundle = ceil_div(self.groups, ceil_div(self.groups, max(4 * self.kernels.lanes // self.inputs, 1)))

    cdef Panel panel(self, Index index) noexcept nogil:
        cdef Index per_span = ceil_div(self.span, self.width), first = index % per_span * self.width
        return Panel(index, index // per_span * self.span + first, min(self.width, self.span - first))

    cdef void look_ahead(self, const Work* work, Ahead* ahead) noexcept nogil:
        """Picks two stretches of memory that later steps will need, for the micro-kernel to prefetch.

        Blocks sweep through the source and target about evenly, so this panel takes its share of a later block's.
        """
        cdef Index index = (work.block + self.lead) * self.panels + work.panel.index, count = self.blocks * self.panels
        ahead[0] = stretch(work.source, self.batch * self.source_steps[0], index, count)
        ahead[1] = stretch(work.target, self.batch * self.target_steps[0], index, count)

    cdef void move_filters(self, const Work* work, Index first, Index count, Packing packed, Move move) noexcept nogil:
        """Copies a panel's filters for the input channels [first, first + count) to or from their packed form."""
        cdef Panel panel = work.panel
        cdef Index filter_step = self.taps * self.item
        cdef Index channel_step = filter_step * (self.outputs if self.is_backward else 1)
        cdef Index column_step = filter_step * (1 if self.is_backward else self.inputs)
        cdef Index group, output, columns, channel, line, column = 0
        cdef Index most = panel.count if self.is_backward else FAR_COLUMNS
        cdef Index lead = (4 if self.is_backward else 16) * channel_step, line_step = max(column_step, 64)
        # Each copy is of (taps, columns) or, with a single tap, of (channels, columns).
        cdef Index rows = self.taps if self.taps > 1 else count
        cdef Matrix plain = Matrix(NULL, self.item if self.taps > 1 else channel_step, column_step)
        cdef Matrix arranged = Matrix(NULL, packed.tap if self.taps > 1 else packed.channel, packed.column)
        while column < panel.count:
            group, output = (panel.first + column) // self.outputs, (panel.first + column) % self.outputs
            columns = min(panel.count - column, self.outputs - output, most)
            for channel in range(count if self.taps > 1 else 1):
                plain.data = work.weight + group * self.inputs * self.outputs * filter_step
                plain.data += (first + channel) * channel_step + output * column_step
                arranged.data = packed.data + channel * packed.channel + column * packed.column
                for line in range(ceil_div(columns * column_step, line_step) if self.taps > 1 else 0):
                    prefetch(plain.data + lead + line * line_step)  # the processor does not foresee these strides
                if move == PACK:
                    self.kernels.copy(&plain, &arranged, rows, columns, False)
                else:
                    self.kernels.copy(&arranged, &plain, rows, columns, move == UNPACK_AND_ADD)
            column += columns


cdef Index tabulate(const Loop* loops, Offsets* table) noexcept nogil:
    """Lists the offsets that four nested loops visit, and returns how many there are."""
    cdef Index level, i, j, size = 1
    table[0] = Offsets(0, 0)
    for level in reversed(range(4)):
        for i in range(1, loops[level].count):
            for j in range(size):
                table[i * size + j] = Offsets(table[j].a + i * loops[level].a, table[j].other + i * loops[level].other)
        size *= loops[level].count
    return size


cdef void set_loops(
    Product* product, Loop* pixels, Loop* terms, bint for_weight, char* rows, char* runs
) noexcept nogil:
    """Gives a product a row for each pixel and a sum over the terms or, for the weight, the other way round.

    Each is four nested loops, which this spoils. The tables are written to `rows` and `runs`.
    """
    product.rows, product.row_count = <Offsets*>rows, tabulate(terms if for_weight else pixels, <Offsets*>rows)
    set_runs(product, pixels if for_weight else terms, <Offsets*>runs)


cdef void set_runs(Product* product, Loop* loops, Offsets* table) noexcept nogil:
    """Makes a product sum over four nested loops, in runs as long as their steps allow."""
    cdef Loop run = loops[3]
    cdef int level
    loops[3].count = 1
    for level in reversed(range(3)):
        if run.count == 1:
            run = loops[level]
        elif loops[level].a == run.count * run.a and loops[level].other == run.count * run.other:
            run.count *= loops[level].count
        else:
            continue
        loops[level].count = 1
    product.run_length, product.a_step, product.b_step = run.count, run.a, run.other
    product.runs, product.run_count = table, tabulate(loops, table)


cdef Ahead stretch(const char* data, Index size, Index index, Index count) noexcept nogil:
    """Share `index` of `count` in `size` bytes."""
    cdef Index share = size // count if index < count else 0
    return Ahead(data + index * share, data + (index + 1) * share)
