"""Matrix products that skip the zeros of `a`. After a ReLU that is about half of it.

The other terms are added in the same order, slices and shares as in matrices.pyx, so the result is the same.
"""

cimport cython

from microdl._kernels.cpu.matrices cimport ITEM, LINE, corner, list_lines, spread_pitch, transposed
from microdl._kernels.cpu.product cimport Ahead, Kernels, Prefetch, kernels_for
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, round_up


cdef extern from "simd/skipping.h" nogil:
    ctypedef unsigned long long Terms
    enum: PIECE

    struct Piece:
        Panel panel
        Terms* terms
        float* sums
        bint is_marked, is_first, is_last

    struct SkippingKernels:
        int widest
        double densest
        void (*multiply)(Piece*) noexcept nogil

    const SkippingKernels* skipping_kernels(int isa)


cdef extern from "simd/machine.h":
    long count_near_bytes()


cdef enum:
    SPOTS = 96  # at which `a` is sampled,
    SPOT = 8  # and the neighbours read at each
    LEAST_WORK = 1 << 22  # multiply-adds that pay for the sample
    MOST_ROWS = 400  # in a block. Each piece of b is packed for so many.
    LEAST_ROWS = 96
    MOST_PANELS = 12  # in a block
    TASKS_EACH = 4

cdef Index PIECE_BYTES = count_near_bytes() * 3 // 4  # of b, which stays in the first-level cache
cdef object forced = None


def force(choice):
    """For tests: until it is given None, products of two matrices skip zeros always, or never."""
    global forced
    forced = choice


cdef Index widest_panel() noexcept:
    return min(skipping_kernels(isa()).widest, PIECE_BYTES // (PIECE * LINE) * LINE // ITEM)


cdef double saving(Matrix a, Index rows, Index depth, Index columns) noexcept:
    """Positive if skipping would pay, and larger the more it would. It is judged from a sample of a (rows, depth)."""
    cdef double most = skipping_kernels(isa()).densest  # of nonzeros; less with few rows, or few vectors in each
    most -= (20.0 / rows) ** 2 + (2.5 * kernels_for(ITEM).lanes / min(columns, widest_panel())) ** 2
    cdef Index spot, neighbour, nonzeros = 0
    cdef const float* values
    if a.column_step != ITEM:
        a, rows, depth = transposed(a), depth, rows
    if forced is None and (most <= 0 or min(rows, depth) < 4 * SPOT or <double>rows * depth * columns < LEAST_WORK):
        return 0
    if forced is False or a.column_step != ITEM:
        return 0
    for spot in range(SPOTS):
        values = <float*>corner(a, rows * spot // SPOTS, max(depth - SPOT, 0) * (spot * 37 % SPOTS) // SPOTS).data
        for neighbour in range(min(SPOT, depth)):
            nonzeros += values[neighbour] != 0
    most = 2 if forced else most  # more than any share
    return max(most - <double>nonzeros / (SPOTS * SPOT), 0)


cdef struct Patch:  # a block of one share of c
    Index row, rows, first_panel, stop_panel
    Index term, stop_term  # the first of this slice, and the end of the share
    Matrix a, c  # in the scratch, where they have a pitch: this slice's a, and the sums of earlier slices
    char* b  # a piece, packed
    Terms* terms  # (pieces, rows)
    Ahead* lines  # what to prefetch
    Piece piece


@cython.final
cdef class Skipping(Job):
    """A task makes one block, slice by slice. In a slice, each panel's sum is taken piece by piece."""

    cdef const Kernels* kernels
    cdef const SkippingKernels* micro
    cdef Panel whole
    cdef Index slice_depth, share_depth, block_rows, down, across, panels, widest
    cdef Index a_pitch, c_pitch  # in the scratch, or 0

    cdef int run(self, int threads) except -1:
        cdef Index shares = ceil_div(self.whole.depth, self.share_depth)
        self.kernels, self.micro, self.widest = kernels_for(ITEM), skipping_kernels(isa()), widest_panel()
        self.panels = ceil_div(self.whole.columns, self.widest)
        self.choose_blocks(shares, threads)
        if self.whole.a.column_step != ITEM:
            self.a_pitch = spread_pitch(self.slice_depth)
        if self.whole.c.column_step != ITEM or self.whole.depth > self.slice_depth:
            self.c_pitch = spread_pitch(ceil_div(self.panels, self.across) * self.widest)
        cdef Index copies = self.block_rows * (self.a_pitch + self.c_pitch)
        cdef Index pieces = (PIECE + self.block_rows) * self.widest * ITEM
        cdef Index terms = self.block_rows * ceil_div(self.slice_depth, PIECE) * sizeof(Terms)
        cdef Index lines = (self.slice_depth + self.widest + PIECE) * sizeof(Ahead)
        return self.launch(shares * self.down * self.across, threads, copies + pieces + terms + lines)

    cdef void choose_blocks(self, Index shares, int threads) noexcept:
        """Cuts c until the threads get even parts: across first, unless each block must then transpose the same a."""
        cdef Index blocks, rows = self.whole.rows
        cdef bint is_tall
        self.down, self.across = ceil_div(rows, MOST_ROWS), ceil_div(self.panels, MOST_PANELS)
        while True:
            blocks, is_tall = shares * self.down * self.across, rows > self.down * LEAST_ROWS
            if blocks >= TASKS_EACH * threads or blocks % threads == 0:
                break
            if self.across < self.panels and (self.whole.a.column_step == ITEM or not is_tall):
                self.across += 1
            elif is_tall:
                self.down += 1
            else:
                break
        self.block_rows = round_up(ceil_div(rows, self.down), 4)
        self.down = ceil_div(rows, self.block_rows)

    cdef inline Index column_of(self, Index panel) noexcept nogil:
        """Where a panel starts. They are as even as whole vectors allow."""
        cdef Index lanes = self.kernels.lanes
        return min(ceil_div(self.whole.columns, lanes) * panel // self.panels * lanes, self.whole.columns)

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index share = index // (self.down * self.across), across = index % self.across
        cdef Patch block
        block.row = index // self.across % self.down * self.block_rows
        block.rows = min(self.block_rows, self.whole.rows - block.row)
        block.first_panel = self.panels * across // self.across
        block.stop_panel = self.panels * (across + 1) // self.across
        block.term, block.stop_term = share * self.share_depth, min((share + 1) * self.share_depth, self.whole.depth)
        self.cut_scratch(&block, scratch)
        cdef Index column = self.column_of(block.first_panel)
        cdef Matrix c = corner(self.whole.c, share * self.whole.rows + block.row, column)
        block.piece.panel.rows, block.piece.panel.accumulate = block.rows, False
        while block.term < block.stop_term:
            self.add_slice(&block, block.c if self.c_pitch else c)
            block.term, block.piece.panel.accumulate = block.term + self.slice_depth, True
        if self.c_pitch:
            self.kernels.copy(&block.c, &c, block.rows, self.column_of(block.stop_panel) - column, False)

    cdef void cut_scratch(self, Patch* block, char* scratch) noexcept nogil:
        block.b, block.a = scratch, Matrix(scratch + PIECE * self.widest * ITEM, self.a_pitch, ITEM)
        block.c = Matrix(corner(block.a, block.rows, 0).data, self.c_pitch, ITEM)
        block.piece.sums = <float*>corner(block.c, block.rows, 0).data
        block.terms = <Terms*>(block.piece.sums + block.rows * self.widest)
        block.lines = <Ahead*>(block.terms + block.rows * ceil_div(self.slice_depth, PIECE))

    cdef void add_slice(self, Patch* block, Matrix c) noexcept nogil:
        cdef Index depth = min(self.slice_depth, block.stop_term - block.term), pieces = ceil_div(depth, PIECE)
        cdef Index panel, piece, column
        cdef Matrix b, a = corner(self.whole.a, block.row, block.term)
        cdef Panel* p = &block.piece.panel
        if self.a_pitch:
            self.kernels.copy(&a, &block.a, block.rows, depth, False)
            a = block.a
        for panel in range(block.first_panel, block.stop_panel):
            column = self.column_of(panel)
            p.columns = self.column_of(panel + 1) - column
            p.b = Matrix(block.b, round_up(p.columns, self.kernels.lanes) * ITEM, ITEM)
            p.c, c = c, corner(c, 0, p.columns)
            p.bias = self.whole.bias + column * ITEM if self.whole.bias and block.term == 0 else NULL
            for piece in range(pieces):
                p.a, p.depth = corner(a, 0, piece * PIECE), min(PIECE, depth - piece * PIECE)
                b = corner(self.whole.b, block.term + piece * PIECE, column)
                self.kernels.copy(&b, &p.b, p.depth, p.columns, False)
                p.prefetch = Prefetch(block.lines, self.look_ahead(block, panel, piece, pieces), LINE)
                block.piece.terms, block.piece.is_marked = block.terms + piece * block.rows, panel > block.first_panel
                block.piece.is_first, block.piece.is_last = piece == 0, piece == pieces - 1
                self.micro.multiply(&block.piece)

    cdef Ahead* look_ahead(self, const Patch* block, Index panel, Index piece, Index pieces) noexcept nogil:
        """Lists what a piece should prefetch: the next b, and its share of the next slice's a if that is packed."""
        cdef Index term = block.term + self.slice_depth, depth = min(self.slice_depth, block.stop_term - term)
        cdef Index turn = (panel - block.first_panel) * pieces + piece + 1
        cdef Index turns = (block.stop_panel - block.first_panel) * pieces
        cdef Ahead* lines = block.lines
        cdef Matrix b, a = corner(self.whole.a, block.row, term)
        cdef Index next_term = block.term + turn % pieces * PIECE if turn < turns else term
        cdef Index next_panel = block.first_panel + turn % turns // pieces
        cdef Index column = self.column_of(next_panel), columns = self.column_of(next_panel + 1) - column
        if next_term < block.stop_term:
            b = corner(self.whole.b, next_term, column)
            lines = list_lines(lines, b, min(PIECE, block.stop_term - next_term), columns, 0, 1)
        if self.a_pitch and depth > 0:
            lines = list_lines(lines, a, block.rows, depth, turn - 1, turns)
        return lines


cdef int multiply_skipping(Panel whole, Index slice_depth, Index share_depth, int threads) except -1:
    """Makes the `whole` product. c has one matrix for each share of the terms, each below the last."""
    cdef Skipping job = Skipping.__new__(Skipping)
    job.whole, job.slice_depth, job.share_depth = whole, slice_depth, share_depth
    return job.run(threads)
