"""What the convolution algorithms share: how work is cut up and handed to threads, and how filters are packed.

Pixels are cut into blocks and target channels into panels. An algorithm says how to do one (block, panel) pair.
"""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.pool cimport Block, take
from microdl._kernels.cpu.product cimport kernels_for
from microdl._kernels.cpu.runtime cimport Job, ceil_div, round_up

cnp.import_array()

cdef Index ROUND = 256  # the most blocks summed in a row, which bounds a weight gradient's rounding error
cdef Index SUM_STRETCH = 1 << 15  # bytes
cdef Index TILE_ROWS = 6  # about the height of the micro-kernel's tile
cdef Index FASTEST_PACE = 2048  # bytes for each tile: a faster prefetch would only hold the arithmetic up
cdef Index SUMS_BYTES = 1 << 26  # the most memory spent on giving threads weight gradients of their own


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


cdef void set_rows(Product* product, const Loop* loops, Offsets* table) noexcept nogil:
    """Gives a product a row for each step of four nested loops."""
    product.rows, product.row_count = table, tabulate(loops, table)


cdef void set_runs(Product* product, Loop* loops, Offsets* table) noexcept nogil:
    """Makes a product sum over four nested loops, in runs as long as their steps allow. Spoils `loops`."""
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


cdef Ahead stretch(const char* data, Index size, Index index, Index count, Index rows) noexcept nogil:
    """Share `index` of `count` in `size` bytes, to be fetched while a product does `rows` rows."""
    cdef Index share = size // count if index < count else 0
    return Ahead(data + index * share, data + (index + 1) * share, min(share * TILE_ROWS // rows, FASTEST_PACE))


cdef class Plan:
    """An algorithm fitted to one correlation. It holds no data, so calls and threads can share it.

    A subclass overrides the five steps and sets `blocks`, `filter_bytes` (for one panel), `scratch_bytes` and `lead`,
    which is how many blocks it takes to move on to rows of pixels that this one does not touch.
    """

    def __init__(self, correlation, Index item, int threads, bint for_weight, bint across_groups=False):
        self.kernels, self.item, self.threads, self.for_weight = kernels_for(item), item, threads, for_weight
        self.batch, axes, self.groups, self.inputs, self.outputs, self.is_backward = correlation
        self.taps = correlation.taps
        self.source_steps[3], self.target_steps[3] = self.groups * self.inputs * item, self.groups * self.outputs * item
        self.tap_steps[3] = 1
        for index in (2, 1, 0):  # steps are those of (batch, depth, height, width)
            self.source_steps[index] = self.source_steps[index + 1] * axes[index].source_size
            self.target_steps[index] = self.target_steps[index + 1] * axes[index].target_size
            self.tap_steps[index] = self.tap_steps[index + 1] * axes[index].kernel
        self.span = self.outputs * (self.groups if across_groups else 1)  # no panel crosses a multiple of this
        self.width = min(self.kernels.panel, round_up(self.span, self.kernels.lanes))
        self.panels = self.groups * self.outputs // self.span * ceil_div(self.span, self.width)

    def correlate(self, cnp.ndarray source, cnp.ndarray weight, cnp.ndarray bias, cnp.ndarray target):
        """Writes the target. Returns False if a non-finite value may have spread too far."""
        cdef Correlate job = Correlate.__new__(Correlate)
        job.plan, job.operands = self, Operands(source.data, target.data, weight.data, NULL)
        if bias is not None:
            job.operands.bias = bias.data
        job.run()
        return not job.spoilt

    def differentiate(self, cnp.ndarray source, cnp.ndarray target, cnp.ndarray weight, bint add):
        """Writes the weight's gradient, or adds to it. Returns False if a non-finite value may have spread too far."""
        cdef Differentiate job = Differentiate.__new__(Differentiate)
        job.plan, job.operands, job.add = self, Operands(source.data, target.data, weight.data, NULL), add
        job.run()
        return not job.spoilt

    cdef Panel panel(self, Index index) noexcept nogil:
        cdef Index per_span = ceil_div(self.span, self.width), first = index % per_span * self.width
        return Panel(index, index // per_span * self.span + first, min(self.width, self.span - first))

    cdef void look_ahead(
        self, Product* product, Ahead* ahead, const Operands* operands, Index block, Panel panel, Index rows
    ) noexcept nogil:
        """Has a product, run over `rows` rows in all, fetch two stretches of memory that later steps will need.

        Blocks sweep through the source and target about evenly, so this panel takes its share of a later block's.
        """
        cdef Index index = (block + self.lead) * self.panels + panel.index, count = self.blocks * self.panels
        product.ahead, product.ahead_count = ahead, 2
        ahead[0] = stretch(operands.source, self.batch * self.source_steps[0], index, count, rows)
        ahead[1] = stretch(operands.target, self.batch * self.target_steps[0], index, count, rows)
        if self.blocks == 1 and not self.is_backward:  # the weight is then the larger, and is read panel by panel
            count = self.groups * self.outputs * self.inputs * self.taps * self.item
            ahead[0] = stretch(operands.weight, count, panel.index + 1, self.panels, rows)

    cdef void move_filters(
        self, char* weight, Panel panel, Index first, Index count, Packing packed, int how
    ) noexcept nogil:
        """Copies a panel's filters for the input channels [first, first + count) to or from their packed form."""
        cdef Index filter_step = self.taps * self.item
        cdef Index channel_step = filter_step * (self.outputs if self.is_backward else 1)
        cdef Index column_step = filter_step * (1 if self.is_backward else self.inputs)
        cdef Index group, output, columns, channel, column = 0
        # Each copy is of (taps, columns) or, with a single tap, of (channels, columns).
        cdef Index rows = self.taps if self.taps > 1 else count
        cdef Matrix plain = Matrix(NULL, self.item if self.taps > 1 else channel_step, column_step)
        cdef Matrix arranged = Matrix(NULL, packed.tap if self.taps > 1 else packed.channel, packed.column)
        while column < panel.count:
            group, output = (panel.first + column) // self.outputs, (panel.first + column) % self.outputs
            columns = min(panel.count - column, self.outputs - output)
            for channel in range(count if self.taps > 1 else 1):
                plain.data = weight + group * self.inputs * self.outputs * filter_step
                plain.data += (first + channel) * channel_step + output * column_step
                arranged.data = packed.data + channel * packed.channel + column * packed.column
                if how == PACK:
                    self.kernels.copy(&plain, &arranged, rows, columns, False)
                else:
                    self.kernels.copy(&arranged, &plain, rows, columns, how == UNPACK_AND_ADD)
            column += columns

    cdef void load(self, const Operands* operands, Index block, char* scratch) noexcept nogil:
        """Brings a block of the source into scratch, where `multiply` and `accumulate` will find it."""

    cdef void pack(self, const Operands* operands, Panel panel, char* filters, char* scratch) noexcept nogil:
        """Puts a panel of the weight into the form that `multiply` reads."""

    cdef bint multiply(
        self, const Operands* operands, Index block, Panel panel, char* filters, char* scratch
    ) noexcept nogil:
        """Writes a block and panel of the target. Returns whether the result can be trusted."""

    cdef void accumulate(
        self, const Operands* operands, Index block, Panel panel, char* sums, bint first, char* scratch
    ) noexcept nogil:
        """Adds a block's share to the gradient of a panel of packed filters, which is unset if it is the `first`."""

    cdef bint unpack(self, const Operands* operands, Panel panel, char* sums, bint add, char* scratch) noexcept nogil:
        """The transpose of `pack`. Returns whether the result can be trusted."""


cdef enum Stage:  # what a task is
    BLOCKS  # one share of the blocks and one split of the panels
    FILTERS  # one panel of filters, to pack or unpack
    SUMS  # a stretch of the weight gradient, to add up over the shares


cdef class Pass(Job):
    """One call of a plan, in stages. With a single block, each panel's filters live only in a thread's cache."""

    cdef Plan plan
    cdef Operands operands
    cdef char* filters  # those of every panel, or NULL
    cdef Index shares, splits
    cdef Stage stage
    cdef bint spoilt

    cdef int run_stage(self, Stage stage, Index tasks) except -1:
        self.stage = stage
        cdef Index own_filters = 0 if self.filters else self.plan.filter_bytes
        return self.launch(tasks, self.plan.threads, round_up(self.plan.scratch_bytes, 64) + own_filters)

    cdef inline char* filters_of(self, Index panel, char* scratch) noexcept nogil:
        if self.filters:
            return self.filters + panel * self.plan.filter_bytes
        return scratch + round_up(self.plan.scratch_bytes, 64)

    cdef inline Index first_panel(self, Index split) noexcept nogil:
        return self.plan.panels * split // self.splits


@cython.final
cdef class Correlate(Pass):
    cdef int run(self) except -1:
        cdef Plan plan = self.plan
        cdef Block shared
        if plan.blocks > 1:
            shared = take(plan.panels * plan.filter_bytes)
            self.filters = shared.data
            self.run_stage(FILTERS, plan.panels)
        self.splits = 1  # a few blocks are split further, until the threads get even shares
        while plan.blocks * self.splits % plan.threads and plan.blocks * self.splits < 6 * plan.threads:
            self.splits += 1
        self.splits = min(self.splits, plan.panels)
        self.shares = min(plan.blocks, 12 * plan.threads)
        return self.run_stage(BLOCKS, self.shares * self.splits)

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        if self.stage == FILTERS:
            self.plan.pack(&self.operands, self.plan.panel(index), self.filters_of(index, scratch), scratch)
        else:
            self.multiply(index, scratch)

    cdef void multiply(self, Index index, char* scratch) noexcept nogil:
        cdef Index block, panel, share = index // self.splits, split = index % self.splits
        cdef char* filters
        for block in range(self.plan.blocks * share // self.shares, self.plan.blocks * (share + 1) // self.shares):
            self.plan.load(&self.operands, block, scratch)
            for panel in range(self.first_panel(split), self.first_panel(split + 1)):
                filters = self.filters_of(panel, scratch)
                if not self.filters:
                    self.plan.pack(&self.operands, self.plan.panel(panel), filters, scratch)
                if not self.plan.multiply(&self.operands, block, self.plan.panel(panel), filters, scratch):
                    self.spoilt = True


@cython.final
cdef class Differentiate(Pass):
    """Blocks are dealt into fixed shares, each with sums of its own, so that the result never depends on timing."""

    cdef Index first_block, block_count
    cdef bint add

    cdef int run(self) except -1:
        cdef Plan plan = self.plan
        cdef Block shared
        cdef Index size = plan.panels * plan.filter_bytes
        # Several shares to a thread let a quick thread make up for a slow one, if they are long enough to pay.
        cdef Index each = min(max(plan.blocks // (16 * plan.threads), 1), 4) if plan.threads > 1 else 1
        self.shares = max(1, min(each * plan.threads, plan.blocks, SUMS_BYTES // size))
        self.splits = min(max(plan.threads // self.shares, 1), plan.panels)
        if plan.blocks > 1:
            shared = take(self.shares * size)
            self.filters = shared.data
        while self.first_block < plan.blocks:
            self.block_count = min(plan.blocks - self.first_block, self.shares * ROUND)
            self.shares = min(self.shares, self.block_count)
            self.run_stage(BLOCKS, self.shares * self.splits)
            if self.shares > 1:
                self.run_stage(SUMS, ceil_div(size, SUM_STRETCH))
            if self.filters:
                self.run_stage(FILTERS, plan.panels)
            self.first_block, self.add = self.first_block + self.block_count, True
        return 0

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        if self.stage == BLOCKS:
            self.accumulate(index, scratch)
        elif self.stage == SUMS:
            self.add_shares(index * SUM_STRETCH)
        else:
            self.unpack(index, scratch)

    cdef void accumulate(self, Index index, char* scratch) noexcept nogil:
        cdef Index block, panel, share = index // self.splits, split = index % self.splits
        cdef Index start = self.first_block + self.block_count * share // self.shares
        cdef char* sums
        for block in range(start, self.first_block + self.block_count * (share + 1) // self.shares):
            self.plan.load(&self.operands, block, scratch)
            for panel in range(self.first_panel(split), self.first_panel(split + 1)):
                sums = self.filters_of(share * self.plan.panels + panel, scratch)
                self.plan.accumulate(&self.operands, block, self.plan.panel(panel), sums, block == start, scratch)
                if not self.filters:
                    self.unpack(panel, scratch)

    cdef void add_shares(self, Index start) noexcept nogil:
        cdef Index share, item = self.plan.item, size = self.plan.panels * self.plan.filter_bytes
        cdef Matrix part, total = Matrix(self.filters + start, 0, item)
        for share in range(1, self.shares):
            part = Matrix(total.data + share * size, 0, item)
            self.plan.kernels.copy(&part, &total, 1, min(SUM_STRETCH, size - start) // item, True)

    cdef void unpack(self, Index panel, char* scratch) noexcept nogil:
        cdef char* sums = self.filters_of(panel, scratch)
        if not self.plan.unpack(&self.operands, self.plan.panel(panel), sums, self.add, scratch):
            self.spoilt = True
