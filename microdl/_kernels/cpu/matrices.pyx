"""float32 matrix products of our own, so that a training step never wakes BLAS's threads."""

cimport cython
cimport numpy as cnp

from microdl._kernels.cpu.forms cimport TILE, Form, Rounded, cheapest
from microdl._kernels.cpu.pool cimport Block, empty, take
from microdl._kernels.cpu.product cimport Ahead, Index, Kernels, Matrix, Offsets, Prefetch, Product, kernels_for
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, round_up, threads_for
from microdl._kernels.cpu.skipping cimport multiply_skipping, saving

cnp.import_array()


cdef extern from "simd/matrices.h" nogil:
    const MatmulKernels* matmul_kernels(int isa)


cdef enum:
    TILE_ROWS = 24  # a multiple of every tile's height
    DOT_ROWS = 8
    B_BYTES = 256 << 10  # of a slice's b, and of a block of c that stays: each fits the second-level cache with ease
    LONGEST_SLICE = 512  # terms summed in a register. With the next, it bounds the rounding error.
    MOST_SLICES = 256  # summed in a row
    LEAST_SHARE = 1536  # terms that pay for sums of their own
    SUMS_BYTES = 1 << 26  # the most memory spent on those
    LEAST_ROWS = 384  # that pay for packing b with nothing prefetched
    TASKS_EACH = 6  # several tasks to a thread let a quick thread make up for a slow one
    THIN = 40  # with so few terms, writing c takes longer than making it
    BYPASS_BYTES = 10 << 20  # so large a c will have left the cache when it is read
    SMALL_BYTES = 64 << 10  # so little is not worth prefetching
    OWN_BYTES = 1 << 20  # the largest block of c that a thread sums in its scratch
    WIDE = 96  # columns that pay for packing a
    FAR = 2048  # terms of a so many bytes apart crowd into a few sets of the cache, and are not prefetched


cdef const MatmulKernels* matmul_kernels_in_use() noexcept nogil:
    return matmul_kernels(isa())


cdef struct Slice:  # some of the terms of a block of c
    Matrix a, b, c
    Index column, rows, depth, columns
    Index left  # the terms that later slices add
    bint first


cdef struct Scratch:
    Matrix c  # a block's sums so far, if they are kept apart
    char* b  # packed panels
    char* a
    Ahead* lines  # what to prefetch
    Offsets* rows  # a step's, for the kernels that read tables
    Rounded rounded


@cython.final
cdef class Matmul(Job):
    """c (..., rows, columns) = a (..., rows, depth) b (..., depth, columns) + bias.

    c is cut into blocks, a block's sum into slices whose part of b fits the cache, and a slice into steps of a few
    rows. The first step packs b, and each prefetches what the next needs, evenly through its arithmetic. A long sum
    for a small c is also cut into shares, which are like more items of the batch.

    The shape alone decides where sums are cut, so the result does not depend on the threads.
    """

    cdef const Kernels* kernels
    cdef const MatmulKernels* micro
    cdef Matrix a, b, c
    cdef const char* bias
    cdef Index rows, depth, columns, shares, share_depth
    cdef Index block_rows, block_columns, slice_depth, step_rows, down, across, blocks, tasks
    cdef Index a_bytes, b_bytes, a_pitch  # of the packed operands; a is packed only if it has a pitch
    cdef Index c_bytes  # of a block that is summed in the scratch, or 0
    cdef Form form  # of the multiplications, or None for float32
    cdef Index rounded_a_bytes, rounded_b_bytes, spare_bytes
    cdef bint dot, streams_a, bypass, is_small, is_flipped
    cdef cnp.ndarray a_stack, b_stack

    cdef int run(self, cnp.ndarray a, cnp.ndarray b, cnp.ndarray c, bint transpose_b) except -1:
        cdef int last = a.ndim - 1
        self.kernels, self.micro = kernels_for(ITEM), matmul_kernels_in_use()
        self.rows, self.depth, self.columns = a.shape[last - 1], a.shape[last], c.shape[last]
        self.a = Matrix(a.data, a.strides[last - 1], a.strides[last])
        self.b = Matrix(b.data, b.strides[last - 1 + transpose_b], b.strides[last - transpose_b])
        self.a_stack, self.b_stack = a, b
        cdef Index size = self.rows * self.columns, batch = cnp.PyArray_SIZE(c) // size
        cdef int threads = threads_for(<double>batch * (self.rows + 4) * self.depth * (self.columns + 4) / 8)

        self.is_small = batch * (size + self.depth * (self.rows + self.columns)) * ITEM <= SMALL_BYTES
        cdef Total total = None
        if self.is_better_flipped():
            self.flip()
        self.form = cheapest(min(self.rows, 1024), min(self.depth, LONGEST_SLICE), min(self.columns, 1024))
        self.choose_slices()
        self.choose_shares(batch * size)
        cdef bint skips = batch == 1 and self.form is None and not self.dot and self.choose_skipping()
        self.c = Matrix(c.data, self.columns * ITEM, ITEM)
        if skips and self.is_flipped and self.shares == 1 and not self.bias:
            self.c = Matrix(c.data, ITEM, self.rows * ITEM)
        elif self.is_flipped or self.shares > 1:
            total = Total(self, c)
            self.c.data, self.bias = total.sums.data, <char*>NULL
        elif self.depth <= THIN and batch * size * ITEM >= BYPASS_BYTES:
            self.bypass = self.columns * ITEM % LINE == 0 and not self.dot and self.form is None
        if skips:
            multiply_skipping(self.whole(), self.slice_depth, self.share_depth, threads)
        else:
            self.choose_blocks(batch * self.shares, threads)
            self.choose_packing(threads)
            self.launch(self.tasks, threads, self.make_room())
        return total.run(batch) if total else 0

    cdef void flip(self) noexcept:
        self.a, self.b, self.rows, self.columns = transposed(self.b), transposed(self.a), self.columns, self.rows
        self.a_stack, self.b_stack, self.is_flipped = self.b_stack, self.a_stack, not self.is_flipped

    cdef bint choose_skipping(self) noexcept:
        """Whether to skip the zeros of a. A weight's gradient is flipped if b has more to gain."""
        cdef double plain = saving(self.a, self.rows, self.depth, self.columns)
        cdef bint may_flip = self.a.row_step == ITEM == self.b.column_step and not self.bias
        if may_flip and saving(transposed(self.b), self.columns, self.depth, self.rows) > plain:
            self.flip()
            return True
        return plain > 0

    cdef Panel whole(self) noexcept:
        cdef Prefetch nothing = Prefetch(<Ahead*>NULL, <Ahead*>NULL, 0)
        return Panel(self.a, self.b, self.c, self.bias, self.rows, self.depth, self.columns, False, False, nothing)

    cdef bint is_better_flipped(self) noexcept:
        """Whether to make the transpose of c, from those of b and a. That pays only if c is small beside them."""
        cdef Index rows = self.rows, depth = self.depth, columns = self.columns, lanes = self.kernels.lanes
        if self.a.column_step == ITEM == self.b.row_step:  # the larger operand then needs no transposing
            return rows <= min(64, columns // 2, depth // 4) and columns * depth > 1 << 14
        if self.a.row_step == ITEM == self.b.column_step and depth >= LONGEST_SLICE:
            gain = term_cost(rows, columns, lanes) / term_cost(columns, rows, lanes)  # as fewer lanes lie idle
            # A tall c is made sooner than a wide one, which is worth a few idle lanes and a short copy.
            turns_tall = self.is_tall(columns, rows) and not self.is_tall(rows, columns) and columns <= 2 * depth
            return gain > (0.98 if turns_tall else 1.05)
        return False

    cdef bint is_tall(self, Index rows, Index columns) noexcept:
        """Whether a weight's gradient is so tall or large that a few rows of a should meet all of b's columns."""
        return self.kernels.panel <= 16 and (rows > max(2 * columns, 96) or min(rows, columns) >= 2 * WIDE)

    cdef void choose_slices(self) noexcept:
        """Sets the largest slices that suit the caches and the order in which a and b lie."""
        cdef bint along_a = self.a.column_step == ITEM
        cdef Index longest
        cdef bint is_tall = not along_a and self.b.column_step == ITEM and self.is_tall(self.rows, self.columns)
        self.dot = along_a and self.b.row_step == ITEM and self.depth >= 32 and self.columns <= 4
        self.form = None if self.dot else self.form
        self.streams_a = self.dot or self.b.column_step != ITEM or self.depth <= 128 or along_a and self.rows > 96
        self.streams_a |= is_tall
        if self.dot:  # the lanes run along the sum
            self.slice_depth = min(self.kernels.lanes, 8) * LONGEST_SLICE
            self.block_columns, self.step_rows = self.columns, DOT_ROWS
        elif self.form is not None:  # as below, but it is the rounded operands that stay
            self.streams_a, self.step_rows = True, 2 * TILE
            self.slice_depth = even_part(self.depth, LONGEST_SLICE if along_a else LONGEST_SLICE // 2, 2 * TILE)
            self.block_columns = min(B_BYTES // (self.slice_depth * 2 * self.form.pieces), self.columns)
        elif is_tall and self.columns < WIDE and self.a.column_step < FAR:  # a is read where it lies, in whole lines
            self.slice_depth = even_part(self.depth, 128, 16)
            self.block_columns, self.step_rows = self.columns, even_part(self.rows, 192, TILE_ROWS)
        elif self.streams_a:  # a step's rows stay in the first-level cache, and the packed b in the second
            self.slice_depth = even_part(self.depth, 160 if is_tall else LONGEST_SLICE, 16)
            self.block_columns = min(256 if is_tall else B_BYTES // (self.slice_depth * ITEM), self.columns)
            self.step_rows = max(512 // (self.slice_depth + self.block_columns), 1) * TILE_ROWS
            self.step_rows = self.rows if self.rows <= 2 * TILE_ROWS else self.step_rows
        else:  # a and b both stream past c: a panel stays in the first-level cache, and the block in the second
            longest = 8 if self.rows <= 4 else 32 if self.rows <= 16 else 64 if self.kernels.panel > 16 else 128
            self.slice_depth = even_part(self.depth, longest, 8)
            self.step_rows = 256 if self.rows >= 256 and self.kernels.panel > 16 else min(self.rows, 128)
            self.block_columns = B_BYTES // (max(self.step_rows, self.slice_depth, 16) * ITEM)

    cdef void choose_shares(self, Index size) noexcept:
        """Enough to occupy many threads if c, of `size` elements, is too small to, and to keep the sums accurate."""
        cdef Index shares = min(self.depth // LEAST_SHARE, (1 << 20) // size, 64)
        shares = min(max(shares, ceil_div(self.depth, MOST_SLICES * self.slice_depth)), SUMS_BYTES // (size * ITEM))
        self.share_depth = round_up(ceil_div(self.depth, max(shares, 1)), self.slice_depth)
        self.shares = ceil_div(self.depth, self.share_depth)

    cdef void choose_blocks(self, Index items, int threads) noexcept:
        """Cuts c into even blocks, small enough that the threads get even parts, and groups them into tasks."""
        cdef Index panel = self.kernels.panel
        cdef Index wanted = TASKS_EACH * threads if threads > 1 else 1
        cdef Index across = ceil_div(self.columns, max(self.block_columns, self.kernels.widest))
        cdef Index down = ceil_div(self.rows, self.step_rows)
        # Clang rounds dot tiles of different heights differently, so a row's tile must not depend on the threads.
        cdef Index row_step = DOT_ROWS if self.dot else 2 if self.rows < 4 * TILE_ROWS else 6
        if self.streams_a:
            down = max(min(ceil_div(wanted, items * across), self.rows // (LEAST_ROWS << (self.form is not None))), 1)
        while True:
            self.block_rows = round_up(ceil_div(self.rows, down), row_step)
            self.block_columns = round_up(ceil_div(self.columns, across), panel)
            self.down, self.across = ceil_div(self.rows, self.block_rows), ceil_div(self.columns, self.block_columns)
            self.blocks = items * self.down * self.across
            if self.blocks % threads == 0 or self.blocks >= 4 * threads:
                break
            if self.block_rows > TILE_ROWS and (self.block_rows >= self.block_columns or self.block_columns == panel):
                down += 1
            elif self.block_columns > panel:
                across += 1
            else:
                break
        self.tasks = min(self.blocks, wanted)
        if self.block_rows < LEAST_ROWS and self.depth <= 4 * self.slice_depth:  # a task's first slice comes cold
            self.tasks = min(self.tasks, threads * ceil_div(self.blocks, 4 * threads))
        self.step_rows = min(self.step_rows, self.block_rows) if self.streams_a else self.block_rows

    cdef void choose_packing(self, int threads) noexcept:
        """Sets which of a, b and c a thread keeps copies of."""
        cdef Index size = self.block_rows * self.block_columns * ITEM
        cdef Index columns = self.block_columns if self.step_rows < self.block_rows else self.kernels.widest
        self.b_bytes = self.slice_depth * columns * ITEM
        cdef bint is_crowded = self.a.column_step >= FAR and self.block_columns > self.kernels.panel
        cdef bint is_reread = self.step_rows <= 2 * TILE_ROWS < self.block_rows and self.block_columns >= WIDE
        if self.a.column_step != ITEM and ((is_crowded or is_reread) and self.form is None or self.a.row_step != ITEM):
            self.a_pitch = TILE_ROWS * ITEM if self.step_rows <= TILE_ROWS else spread_pitch(self.step_rows)
            self.a_bytes = self.slice_depth * self.a_pitch
        # A core's prefetcher runs on past the end of each row, and so would keep taking its neighbour's sums away.
        cdef bint has_neighbours = threads > 1 and (self.across > 1 or not self.streams_a)
        if has_neighbours and self.depth > self.slice_depth and size <= OWN_BYTES:
            self.c_bytes = round_up(size, LINE)

    cdef Index make_room(self) noexcept:
        """The bytes of a thread's scratch."""
        cdef Index panel = self.kernels.panel
        if self.form is not None:
            self.engage = self.form.kernels.engage
            self.rounded_a_bytes = self.form.room(self.step_rows, 1, self.slice_depth)
            self.spare_bytes = self.form.room(panel, 1, self.slice_depth)
            self.rounded_b_bytes = (self.block_columns // panel + 1) * self.spare_bytes
        cdef Index lines = 2 * (self.step_rows + self.block_columns + self.slice_depth)
        cdef Index rounded = self.rounded_a_bytes + self.rounded_b_bytes + self.spare_bytes
        cdef Index copies = self.a_bytes + self.b_bytes + self.c_bytes
        return rounded + copies + self.step_rows * sizeof(Offsets) + lines * sizeof(Ahead)

    cdef Scratch cut_scratch(self, char* memory) noexcept nogil:
        cdef Scratch scratch
        scratch.rounded.a, scratch.rounded.b = memory, memory + self.rounded_a_bytes
        scratch.rounded.spare = scratch.rounded.b + self.rounded_b_bytes
        scratch.c = Matrix(scratch.rounded.spare + self.spare_bytes, self.block_columns * ITEM, ITEM)
        scratch.b = scratch.c.data + self.c_bytes
        scratch.a = scratch.b + self.b_bytes
        scratch.rows = <Offsets*>(scratch.a + self.a_bytes)
        scratch.lines = <Ahead*>(scratch.rows + self.step_rows)
        scratch.rounded.plain = self.kernels
        return scratch

    cdef Slice first_slice(self, Index block) noexcept nogil:
        cdef Index row = block // self.across % self.down * self.block_rows
        cdef Index column = block % self.across * self.block_columns
        cdef Index item = block // (self.down * self.across), term = item % self.shares * self.share_depth
        cdef Index terms = min(self.share_depth, self.depth - term), depth = min(self.slice_depth, terms)
        cdef Matrix a = self.a, b = self.b
        a.data = item_of(self.a_stack, item // self.shares).data
        b.data = item_of(self.b_stack, item // self.shares).data
        return Slice(
            corner(a, row, term), corner(b, term, column), corner(self.c, item * self.rows + row, column), column,
            min(self.block_rows, self.rows - row), depth, min(self.block_columns, self.columns - column),
            terms - depth, True,
        )

    cdef void task(self, Py_ssize_t index, char* memory) noexcept nogil:
        cdef Scratch scratch = self.cut_scratch(memory)
        cdef Index row, block = self.blocks * index // self.tasks, stop = self.blocks * (index + 1) // self.tasks
        cdef Ahead* end
        cdef Slice part, following = self.first_slice(block)
        while block < stop:
            part = following
            if part.left:
                following.a, following.b = corner(part.a, 0, part.depth), corner(part.b, part.depth, 0)
                following.depth, following.first = min(part.left, self.slice_depth), False
                following.left -= following.depth
            else:
                block += 1
                following = self.first_slice(min(block, stop - 1))
            row = 0
            while row < part.rows:
                end = scratch.lines
                if not self.is_small:
                    end = self.look_ahead(&part, row, &following if block < stop else NULL, end)
                self.step(&part, row, &scratch, end)
                if self.c_bytes and not part.left:
                    self.hand_over(&part, row, scratch.c)
                row += self.step_rows
        if self.bypass:
            self.micro.fence()

    cdef Ahead* look_ahead(self, const Slice* part, Index row, const Slice* following, Ahead* lines) noexcept nogil:
        """Lists what a step should prefetch: the next step's a and c and, near the end, a piece of the next b."""
        cdef Index steps = min(ceil_div(part.rows, self.step_rows), 16)
        cdef Index later = (part.rows - 1 - row) // self.step_rows
        cdef const Slice* upcoming = part if later else following
        if not upcoming or self.rows <= 4 and not self.streams_a:  # the processor follows a few long rows of b better
            return lines
        row = row + self.step_rows if later else 0
        cdef Index rows = min(self.step_rows, upcoming.rows - row)
        if following and later < steps and following.b.data != part.b.data:
            lines = list_lines(lines, following.b, following.depth, following.columns, later, steps)
        lines = list_lines(lines, corner(upcoming.a, row, 0), rows, upcoming.depth, 0, 1)
        cdef bint is_cold = upcoming.first or self.step_rows < part.rows
        cdef bint meets_c = not upcoming.left if self.c_bytes else is_cold and not self.bypass
        if meets_c:
            lines = list_lines(lines, corner(upcoming.c, row, 0), rows, upcoming.columns, 0, 1)
        return lines

    cdef void step(self, const Slice* part, Index row, const Scratch* scratch, Ahead* end) noexcept nogil:
        cdef const Kernels* kernels = self.kernels
        cdef Matrix b = part.b, packed = Matrix(scratch.a, ITEM, self.a_pitch)
        cdef Panel p
        cdef Index line, pitch, column = 0, size = 0
        p.a, p.rows, p.depth = corner(part.a, row, 0), min(self.step_rows, part.rows - row), part.depth
        p.b, p.c, p.accumulate, p.bypass = b, scratch.c if self.c_bytes else part.c, not part.first, self.bypass
        if self.a_pitch:
            kernels.copy(&p.a, &packed, p.rows, p.depth, False)
            p.a = packed
        for line in range(end - scratch.lines):
            size += scratch.lines[line].end - scratch.lines[line].next + LINE  # some prefetches fall past the end
        cdef Index work = p.rows * p.depth * ceil_div(part.columns, kernels.lanes)
        p.prefetch = Prefetch(scratch.lines, end, 64 * size // work)
        if self.dot or self.form is not None:
            list_rows(&p, scratch.rows)
        p.c.data += row * p.c.row_step
        # Field by field: to copy a struct that was just written is to wait for all the stores of the last panel.
        while column < part.columns:
            p.columns = part.columns - column if part.columns - column <= kernels.widest else kernels.panel
            p.bias = self.bias + (part.column + column) * ITEM if self.bias and part.first else NULL
            if self.dot:
                self.multiply_along(&p, scratch.rows)
                return
            pitch = ((p.columns + kernels.lanes - 1) & -kernels.lanes) * ITEM
            if self.reads_in_place(&b, p.columns, pitch):
                p.b.data, p.b.row_step = b.data, b.row_step
            else:  # where there are later steps, they need every panel again
                p.b.data = scratch.b + (column * part.depth * ITEM if self.step_rows < part.rows else 0)
                p.b.row_step, p.b.column_step = pitch, ITEM
                if row == 0:
                    kernels.copy(&b, &p.b, p.depth, p.columns, False)
            if self.form is None:
                self.micro.multiply(&p)
            else:
                self.multiply_rounded(&p, scratch, row, column)
            column += p.columns
            b.data += p.columns * b.column_step
            p.c.data += p.columns * ITEM

    cdef inline bint reads_in_place(self, const Matrix* b, Index columns, Index pitch) noexcept nogil:
        """Whether a panel of b can be read where it lies, and packing it to this pitch would not pay."""
        if b.column_step != ITEM or columns * ITEM != pitch:
            return False
        return self.rows <= 8 or self.form is not None or b.row_step == pitch

    cdef void hand_over(self, const Slice* part, Index row, Matrix sums) noexcept nogil:
        """Copies a step's finished rows to c."""
        cdef Matrix source = corner(sums, row, 0), target = corner(part.c, row, 0)
        self.kernels.copy(&source, &target, min(self.step_rows, part.rows - row), part.columns, False)

    cdef void multiply_along(self, const Panel* panel, const Offsets* rows) noexcept nogil:
        cdef Product p = with_table(panel, rows)
        p.b_step = panel.b.column_step
        self.kernels.dot(&p)

    cdef void multiply_rounded(self, Panel* panel, const Scratch* scratch, Index row, Index column) noexcept nogil:
        """A step's rows are rounded for its first panel, and each panel in the first step."""
        cdef Product p = with_table(panel, scratch.rows)
        cdef Rounded rounded = scratch.rounded
        rounded.b, rounded.prefetch = rounded.b + column // self.kernels.panel * self.spare_bytes, &panel.prefetch
        if column == 0:
            self.form.kernels.round_a(&p, &rounded)
        if row == 0:
            self.form.kernels.round_b(&p, &rounded)
        self.form.kernels.multiply(&p, &rounded)


cdef inline double term_cost(Index rows, Index columns, Index lanes) noexcept:
    """The time of one term. A tile that is one vector wide waits for its loads."""
    return rows * max(<double>ceil_div(columns, lanes), 1.3)


@cython.final
cdef class Total(Job):
    """Adds up the shares of a product, in pairs, and puts the sum and the bias into the result."""

    cdef const Kernels* kernels
    cdef Block sums  # (batch, shares, rows, columns)
    cdef Matrix result, bias
    cdef Index shares, rows, columns, band

    def __cinit__(self, Matmul job, cnp.ndarray result):
        self.kernels, self.shares, self.rows, self.columns = job.kernels, job.shares, job.rows, job.columns
        self.sums = take(job.shares * cnp.PyArray_NBYTES(result))
        self.result = Matrix(result.data, (self.rows if job.is_flipped else self.columns) * ITEM, ITEM)
        self.bias = Matrix(<char*>job.bias, 0, ITEM)
        if job.is_flipped:
            self.result, self.bias = transposed(self.result), transposed(self.bias)
        self.band = even_part(self.rows, 4096 // self.columns, 16)

    cdef int run(self, Index batch) except -1:
        cdef double cycles = <double>batch * (self.shares + 1) * self.rows * self.columns / 2
        return self.launch(batch * ceil_div(self.rows, self.band), threads_for(cycles))

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index bands = ceil_div(self.rows, self.band), item = index // bands, row = index % bands * self.band
        cdef Index share, gap = 1, rows = min(self.band, self.rows - row)
        cdef Matrix left, right, result = corner(self.result, row, 0)
        cdef Matrix sums = Matrix(self.sums.data, self.columns * ITEM, ITEM)
        sums = corner(sums, item * self.shares * self.rows + row, 0)
        while gap < self.shares:
            share = 0
            while share + gap < self.shares:
                left, right = corner(sums, share * self.rows, 0), corner(sums, (share + gap) * self.rows, 0)
                self.kernels.copy(&right, &left, 1, rows * self.columns, True)
                share += 2 * gap
            gap *= 2
        result.data += item * self.rows * self.columns * ITEM
        self.kernels.copy(&sums, &result, rows, self.columns, False)
        if self.bias.data:
            left = corner(self.bias, row, 0)
            self.kernels.copy(&left, &result, rows, self.columns, True)


cdef inline bint is_float32(cnp.ndarray array) noexcept:
    return cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32 and cnp.PyArray_ISBEHAVED_RO(array)


cdef product(cnp.ndarray a, cnp.ndarray b, cnp.ndarray bias, bint transpose_b):
    cdef int axis, last = a.ndim - 1
    if not (is_float32(a) and is_float32(b) and (bias is None or is_float32(bias))):
        return NotImplemented
    if last < 1 or b.ndim != a.ndim or not cnp.PyArray_CompareLists(a.shape, b.shape, last - 1):
        return NotImplemented
    cdef Index columns = b.shape[last - transpose_b]
    if b.shape[last - 1 + transpose_b] != a.shape[last] or cnp.PyArray_SIZE(a) == 0 or columns == 0:
        return NotImplemented

    cdef Matmul job = Matmul.__new__(Matmul)
    if bias is not None:
        if bias.ndim != 1 or bias.shape[0] != columns:
            return NotImplemented
        bias = cnp.PyArray_GETCONTIGUOUS(bias)
        job.bias = bias.data
    shape = [a.shape[axis] for axis in range(last)]
    shape.append(columns)
    c = empty(shape, a.descr)
    job.run(a, b, c, transpose_b)
    return c


def matmul(cnp.ndarray a not None, cnp.ndarray b not None):
    """(..., rows, depth) times (..., depth, columns), with equal batch shapes and any strides."""
    return product(a, b, None, False)


def linear(cnp.ndarray x not None, cnp.ndarray weight not None, cnp.ndarray bias):
    """x (batch, in) times the transpose of weight (out, in), plus bias (out,) unless it is None."""
    return product(x, weight, bias, True)
