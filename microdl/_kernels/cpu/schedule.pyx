"""Runs a plan: the order of its steps, and how they are dealt out to threads.

Whichever operand is smaller is prepared once and shared. The other is prepared piece by piece, in the cache of the
thread that uses it. With many blocks the filters are shared; with a single block, as at batch 1, the source is.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY

from microdl._kernels.cpu.plan cimport PART_INPUTS, ROUND_FILTERS, ROUND_SOURCE, Plan, Work
from microdl._kernels.cpu.pool cimport Block, take
from microdl._kernels.cpu.product cimport Index, Matrix
from microdl._kernels.cpu.runtime cimport Job, ceil_div, threads_for

cnp.import_array()

cdef Index TASKS_EACH = 12  # several tasks to a thread let a quick thread make up for a slow one
cdef Index SUM_STRETCH = 1 << 15  # bytes
cdef Index SUMS_BYTES = 1 << 26  # the most memory spent on giving threads weight gradients of their own


def correlate(Plan plan not None, source, weight, cnp.ndarray bias, target, review=None):
    """Writes the target. Returns False if a non-finite value may have spread too far."""
    cdef Pass job = (ByPanels if is_single(plan) else ByBlocks)(plan, source, target, weight, review)
    if bias is not None:
        job.operands.bias = bias.data
    job.run()
    return not job.spoilt


def differentiate(Plan plan not None, source, target, weight, bint add, review=None):
    """Writes the weight's gradient, or adds to it. Returns False if a non-finite value may have spread too far."""
    cdef Pass job = (ByPanels if is_single(plan) else ByShares)(plan, source, target, weight, review)
    job.add = add
    job.run()
    return not job.spoilt


cdef inline bint is_single(Plan plan) noexcept:
    return plan.blocks == 1 and plan.bundle == plan.groups


ctypedef void (*Stage)(Pass, Work*, Index index) noexcept nogil


cdef class Pass(Job):
    """One call of a plan, as a series of stages, each of which is a parallel loop."""

    cdef Plan plan
    cdef Work operands  # `loaded` or `filters` is set if all threads share it
    cdef Stage stage
    cdef Index tasks
    cdef bint add, spoilt

    def __cinit__(self, Plan plan, cnp.ndarray source, cnp.ndarray target, cnp.ndarray weight, review):
        self.plan, self.operands.inputs, self.operands.review = plan, plan.inputs, <void*>review
        self.operands.source, self.operands.target, self.operands.weight = source.data, target.data, weight.data
        self.operands.parts, self.operands.groups = 1, plan.groups
        if plan.form is not None:
            self.engage = plan.form.kernels.engage

    cdef int run(self) except -1:
        raise NotImplementedError

    cdef int run_stage(self, Stage stage, Index tasks) except -1:
        cdef Index own_bytes = self.plan.loaded_bytes if self.operands.filters else self.plan.filter_bytes
        self.stage, self.tasks = stage, tasks
        cdef int threads = threads_for(INFINITY) if self.plan.threads > 1 else 1  # however many the plan is cut for
        return self.launch(tasks, threads, self.plan.scratch_bytes + own_bytes)

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Work work = self.operands
        work.scratch = scratch
        if work.filters:
            work.loaded = scratch + self.plan.scratch_bytes
        else:
            work.filters = scratch + self.plan.scratch_bytes
        self.stage(self, &work, index)

    cdef inline void load_block(self, Work* work, Index block) noexcept nogil:
        cdef Index part
        work.block = block
        for part in range(self.plan.load_parts):
            self.plan.load(work, part)
        if self.plan.form is not None:
            self.plan.products(work, ROUND_SOURCE, False)

    cdef inline void pack_panel(self, Work* work) noexcept nogil:
        self.plan.pack(work)
        if self.plan.form is not None:
            self.plan.products(work, ROUND_FILTERS, False)

    cdef inline void select_panel(self, Work* work, Index panel, Index share) noexcept nogil:
        """Points at a panel of the shared filters, of which each share of a weight gradient has a copy."""
        work.panel = self.plan.panel(panel)
        work.filters = self.operands.filters + (share * self.plan.panels + panel) * self.plan.filter_bytes

    cdef inline Index cut(self, Index size, Index piece, Index pieces) noexcept nogil:
        """Where a piece of `size` things starts. If a thread gets several, they shrink, so all threads end together."""
        cdef Index threads = self.plan.threads, each = pieces // threads
        if pieces % threads:
            return size * piece // pieces
        cdef Index thread = piece // each, start = size * thread // threads, own = piece % each
        cdef Index spare = size * (thread + 1) // threads - start - each
        return start + own + spare * own * (2 * each - own) // (each * each)

    cdef inline void check(self, bint trusted) noexcept nogil:
        if not trusted:
            self.spoilt = True


@cython.final
cdef class ByPanels(Pass):
    """Any pass over a single block."""

    cdef int run(self) except -1:
        cdef Block shared
        if self.plan.loaded_bytes:
            shared = take(self.plan.loaded_bytes)
            self.operands.loaded = shared.data
            self.run_stage(<Stage>ByPanels.load, self.plan.load_parts)
        if self.plan.form is not None:
            self.run_stage(<Stage>ByPanels.round_source, 3 * self.plan.threads)
        return self.run_stage(<Stage>ByPanels.finish, min(self.plan.panels, TASKS_EACH * self.plan.threads))

    cdef inline bint next_slice(self, Work* work) noexcept nogil:
        """Moves on to the next few source channels, if there are any. Setting `work.inputs` to 0 starts afresh."""
        work.first_input = work.first_input + work.inputs if work.inputs else 0
        work.inputs = min(self.plan.slice_inputs, self.plan.inputs - work.first_input)
        return work.inputs > 0

    cdef void load(self, Work* work, Index part) noexcept nogil:
        work.inputs = 0
        while self.next_slice(work):
            self.plan.load(work, part)

    cdef void round_source(self, Work* work, Index part) noexcept nogil:
        work.inputs, work.part, work.parts, work.panel = 0, part, self.tasks, self.plan.panel(0)
        while self.next_slice(work):
            self.plan.products(work, ROUND_SOURCE, False)

    cdef void finish(self, Work* work, Index index) noexcept nogil:
        cdef Index panel, panels = self.plan.panels
        for panel in range(self.cut(panels, index, self.tasks), self.cut(panels, index + 1, self.tasks)):
            work.panel, work.inputs = self.plan.panel(panel), 0
            while self.next_slice(work):
                if self.plan.for_weight:
                    self.plan.accumulate(work, True)
                    self.check(self.plan.unpack(work, self.add))
                else:
                    self.pack_panel(work)
                    self.check(self.plan.multiply(work))


cdef class OverBlocks(Pass):
    """A pass whose main task is one of `shares` runs of blocks, and one of `splits` runs of a bundle's panels."""

    cdef Index first_block, block_count, shares, bundles, splits
    cdef Index parts  # of a panel, when its filters are moved

    def __cinit__(self, Plan plan, *operands):
        self.bundles, self.parts = ceil_div(plan.groups, plan.bundle), 1
        if plan.form is None and plan.threads > 1:
            self.parts = max(min(ceil_div(2 * plan.threads, plan.panels), plan.inputs // PART_INPUTS), 1)

    cdef inline void select_part(self, Work* work, Index index) noexcept nogil:
        work.part, work.parts = index % self.parts, self.parts
        self.select_panel(work, index // self.parts, 0)

    cdef int run_all_blocks(self) except -1:
        return self.run_stage(<Stage>OverBlocks.run_blocks, self.shares * self.bundles * self.splits)

    cdef void run_blocks(self, Work* work, Index index) noexcept nogil:
        cdef Index block, panel, share = index // (self.bundles * self.splits), split = index % self.splits
        cdef Index start = self.first_block + self.cut(self.block_count, share, self.shares)
        work.first_group = index // self.splits % self.bundles * self.plan.bundle
        work.groups = min(self.plan.bundle, self.plan.groups - work.first_group)
        cdef Index first = self.plan.panels * work.first_group // self.plan.groups
        cdef Index panels = self.plan.panels * work.groups // self.plan.groups
        for block in range(start, self.first_block + self.cut(self.block_count, share + 1, self.shares)):
            self.load_block(work, block)
            for panel in range(first + panels * split // self.splits, first + panels * (split + 1) // self.splits):
                if self.plan.for_weight:
                    self.select_panel(work, panel, share)
                    self.plan.accumulate(work, block == start)
                else:
                    self.select_panel(work, panel, 0)
                    self.check(self.plan.multiply(work))


@cython.final
cdef class ByBlocks(OverBlocks):
    """The target, over several blocks."""

    cdef int run(self) except -1:
        cdef Plan plan = self.plan
        cdef Block shared = take(plan.panels * plan.filter_bytes)
        self.operands.filters = shared.data
        self.run_stage(<Stage>ByBlocks.pack, plan.panels * self.parts)
        self.splits = 1  # a few blocks are split further, until the threads get even shares
        cdef Index pieces = plan.blocks * self.bundles
        if pieces < plan.threads and plan.threads % pieces * 4 <= plan.threads:
            self.splits = plan.threads // pieces
        else:
            while pieces * self.splits % plan.threads and pieces * self.splits < 6 * plan.threads:
                self.splits += 1
        self.splits = min(self.splits, plan.panels // self.bundles)
        self.block_count, self.shares = plan.blocks, min(plan.blocks, TASKS_EACH * plan.threads)
        return self.run_all_blocks()

    cdef void pack(self, Work* work, Index index) noexcept nogil:
        self.select_part(work, index)
        self.pack_panel(work)


@cython.final
cdef class ByShares(OverBlocks):
    """The weight's gradient, over several blocks. Each share has its own sums, so timing never changes the result."""

    cdef Index share_bytes

    cdef int run(self) except -1:
        cdef Plan plan = self.plan
        self.share_bytes = plan.panels * plan.filter_bytes
        # A thread gets several shares only if they are long enough to pay for their sums.
        cdef Index each = min(max(plan.blocks // (16 * plan.threads), 1), 4) if plan.threads > 1 else 1
        cdef Index wanted = each * plan.threads if self.bundles == 1 else ceil_div(4 * plan.threads, self.bundles)
        self.shares = max(1, min(wanted, plan.blocks, SUMS_BYTES // self.share_bytes))
        self.choose_splits()
        cdef Block shared = take(self.shares * self.share_bytes)
        self.operands.filters = shared.data
        while self.first_block < plan.blocks:
            self.block_count = min(plan.blocks - self.first_block, self.shares * plan.round_blocks)
            self.shares = min(self.shares, self.block_count)
            self.run_all_blocks()
            if self.shares > 1:
                self.run_stage(<Stage>ByShares.add_shares, ceil_div(self.share_bytes, SUM_STRETCH))
            self.run_stage(<Stage>ByShares.unpack, plan.panels * self.parts)
            self.first_block, self.add = self.first_block + self.block_count, True
        return 0

    cdef void choose_splits(self) noexcept:
        """With fewer shares than threads, cuts each by its panels: evenly, if giving up a few shares allows that."""
        cdef Index threads = ceil_div(self.plan.threads, self.bundles), panels = self.plan.panels // self.bundles
        cdef Index shares, splits, most = self.shares, least = self.plan.blocks * panels + 1
        self.splits = 1
        for shares in range(1, most + 1 if most < threads else 0):
            splits = min(threads // shares, panels)
            if ceil_div(self.plan.blocks, shares) * ceil_div(panels, splits) <= least:
                self.shares, self.splits = shares, splits
                least = ceil_div(self.plan.blocks, shares) * ceil_div(panels, splits)

    cdef void add_shares(self, Work* work, Index index) noexcept nogil:
        cdef Index share, item = self.plan.item, start = index * SUM_STRETCH
        cdef Matrix part, total = Matrix(work.filters + start, 0, item)
        for share in range(1, self.shares):
            part = Matrix(total.data + share * self.share_bytes, 0, item)
            self.plan.kernels.copy(&part, &total, 1, min(SUM_STRETCH, self.share_bytes - start) // item, True)

    cdef void unpack(self, Work* work, Index index) noexcept nogil:
        self.select_part(work, index)
        self.check(self.plan.unpack(work, self.add))
