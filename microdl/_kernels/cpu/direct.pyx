"""The direct algorithm: each block of pixels is a matrix product over a small padded copy of the source, its slab.

The same loops drive three micro-kernels:

- "direct" spreads a vector over the target channels of one group.
- "direct-lanewise" spreads it over several small groups. Lane k of the slab holds the inputs of target channel k.
  Where even all the groups do not fill it, as in a blur, several pixels are folded into one.
- "direct-dot" spreads it over the source channels, for when there are too few target channels to fill it.
"""

cimport cython
from libc.string cimport memcpy, memset

from microdl._kernels.cpu.forms cimport Form
from microdl._kernels.cpu.plan cimport (
    MULTIPLY, PACK, UNPACK, UNPACK_AND_ADD, Loop, Move, Packing, Panel, Plan, Step, Work, part_start, set_loops, spread,
    tabulate,
)
from microdl._kernels.cpu.product cimport Ahead, Index, Matrix, Offsets, Product
from microdl._kernels.cpu.runtime cimport ceil_div, round_up

import numpy as np

cdef Index SLAB_BYTES = 256 << 10  # leaves room in the second-level cache for filters and results
cdef Index MOST_PIXELS = 288  # in a block
cdef Index LEAST_PIXELS = 48  # with fewer, reading the filters costs more than using them


cdef struct Phase:  # as in correlation.py, but `place` is where the first tap reads in the slab
    Index origin, positions, tap, taps, place


cdef struct Axis:  # the batch is axis 0, with one tap
    Index source_size, source_stride, target_stride, tap_step
    Index box, boxes  # the positions in a block, and the blocks along this axis
    Index position_step, place_step  # in slab cells, from position to position and from tap to tap
    Index cells, adjacent  # how many cells the slab has, and how many in a row are neighbours in the source
    Index* shifts  # the source position of each cell, for the first block
    Index phase_count
    Phase* phases


cdef struct Piece:  # one phase of one block
    Loop[4] pixels  # steps in the slab and the target
    Loop[4] terms  # (depth, height, width, channel) of the filters, with steps in the slab and the packed filters
    Index slab, target, filters  # where those loops start
    Index columns


cdef inline bint is_crowded(Index pitch) noexcept nogil:
    """Whether a column of pixels so far apart would fall into too few sets to stay in the first-level cache."""
    return pitch % 512 == 0


def lay_out(axis, box):
    """The cells of a slab that serves `box` positions: (their shifts, position_step, place_step, each phase's place).

    It is a stretch of the source unless that would be mostly gaps, in which case each position gets its own taps.
    """
    low = min([phase.shift for phase in axis.phases])
    high = max([phase.shift + (phase.taps - 1) * axis.shift_step for phase in axis.phases])
    stretch = range(low, high + (box - 1) * axis.source_stride + 1)
    if len(stretch) <= box * sum([phase.taps for phase in axis.phases]):
        return stretch, axis.source_stride, axis.shift_step, [phase.shift - low for phase in axis.phases]
    shifts, places = [], []
    for phase in axis.phases:
        places.append(len(shifts))
        shifts += range(phase.shift, phase.shift + phase.taps * axis.shift_step, axis.shift_step)
    return np.add.outer(np.arange(box) * axis.source_stride, shifts).ravel(), len(shifts), 1, places


@cython.final
cdef class Direct(Plan):
    cdef Axis[4] axes
    cdef Index[4] slab_steps
    cdef Index phases, pixels, fold
    cdef Index lane_bytes  # lanewise: the slab has this many bytes for each input of a group
    cdef bint lanewise, dot, in_place
    cdef int* picks  # lanewise: the source channel for each lane of a pixel in the slab
    cdef Packing packing
    cdef Index bias_at  # in the packed filters
    cdef Index runs_at, upstream_at  # in scratch, after the table of rows

    def __init__(self, correlation, Index item, int threads, str name, bint for_weight, Form form=None):
        self.lanewise, self.dot = name == "direct-lanewise", name == "direct-dot"
        Plan.__init__(self, correlation, item, threads, for_weight, self.lanewise)
        cdef Index pitch = self.source_steps[3]
        self.fold = correlation.fold(self.kernels.lanes) if self.lanewise else 1
        if self.fold > 1:
            self.width = 2 * self.kernels.lanes
        elif self.lanewise:
            lanes = np.arange(round_up(self.span, self.kernels.lanes)).clip(0, self.span - 1)
            firsts = lanes // self.outputs * self.inputs
            self.picks = <int*>self.keep(np.add.outer(range(self.inputs), firsts), np.intc)
            self.lane_bytes = len(lanes) * item
            pitch = self.inputs * self.lane_bytes
        axes = (correlation.batch_axis, *correlation.axes)
        self.in_place = not (self.lanewise or any([axis.meets_padding for axis in axes]))
        self.in_place &= not (for_weight and is_crowded(pitch))
        if not (self.lanewise or self.in_place):
            self.bundle_groups(256)
            pitch = self.bundle * self.inputs * item
        self.lay_out_slab(axes, self.choose_box(axes, spread(pitch)), spread(pitch))

        cdef Index terms = self.taps * self.inputs
        if self.dot:
            self.packing = Packing(NULL, self.inputs * item, item, terms * item)
        else:
            self.packing = Packing(NULL, self.inputs * self.width * item, self.width * item, item)
        self.bias_at = terms * self.width * item
        self.filter_bytes = round_up(self.bias_at + self.width * item, 64)
        if not self.in_place:
            self.load_parts, self.loaded_bytes = 1, round_up(self.axes[0].cells * self.slab_steps[0], 64) + 64
        self.runs_at = round_up((terms if for_weight else self.pixels) * sizeof(Offsets), 64)
        self.upstream_at = self.runs_at + round_up((self.pixels if for_weight else self.taps) * sizeof(Offsets), 64)
        self.scratch_bytes = self.upstream_at + round_up(for_weight * self.pixels * self.width * item, 64)
        if form is not None:  # each phase is unfolded as it is rounded
            if for_weight:  # at worst, each pixel is a run and takes up a pair
                self.adopt(form, self.phases, 0, terms, 1, 2 * self.pixels)
            else:
                self.adopt(form, self.phases, self.phases, self.pixels, self.taps, self.inputs)

    cdef list choose_box(self, axes, Index pitch):
        """The positions of a block along each axis."""
        sizes = [axis.positions for axis in axes]
        cdef Index i, cells, pixels = sizes[0] * sizes[1] * sizes[2] * sizes[3], wanted = MOST_PIXELS * self.fold
        if pixels <= 2 * MOST_PIXELS and self.panels >= 4 * self.threads and self.bundle == self.groups:
            return sizes  # the threads can share out the panels, whose filters then never leave the cache
        if self.for_weight and pitch > 64 and not self.lanewise:
            wanted //= 2  # a line of the slab and one of the target, for each pixel, stay in the first-level cache
        if self.threads > 1:
            wanted = max(LEAST_PIXELS, min(wanted, pixels // (4 * self.threads)))
        box = [min(size, wanted) for size in sizes]
        while True:
            pixels = cells = 1
            for i in range(4):
                box[i] = ceil_div(sizes[i], ceil_div(sizes[i], box[i]))  # even shares
                pixels *= box[i]
                cells *= len(lay_out(axes[i], box[i])[0])
            if pixels <= LEAST_PIXELS or pixels <= wanted and cells * pitch <= SLAB_BYTES:
                return box
            # Whole images cost no halo, and long rows stream best.
            i = 0 if box[0] > 1 else 3 if box[3] > 8 * max(box[1], box[2]) else 1 if box[1] >= box[2] else 2
            i = i if box[i] > 1 else 3
            box[i] = box[i] * 3 // 4

    cdef int lay_out_slab(self, axes, list box, Index pitch) except -1:
        cdef Axis* own
        cdef int i
        self.blocks = self.lead = self.pixels = 1
        self.phases = min(self.fold, 2)  # the pixels left over from folding make a piece of their own
        for i in reversed(range(4)):
            axis, own = axes[i], &self.axes[i]
            shifts, own.position_step, own.place_step, places = lay_out(axis, box[i])
            own.cells, own.adjacent = len(shifts), len(shifts) if isinstance(shifts, range) else 1
            own.shifts = <Index*>self.keep(shifts, np.intp)
            self.slab_steps[i], pitch = pitch, pitch * own.cells
            if self.in_place:
                self.slab_steps[i], places = self.source_steps[i], [phase.shift for phase in axis.phases]
                own.position_step, own.place_step = axis.source_stride, axis.shift_step
            own.phases = <Phase*>self.keep([(*phase[:4], place) for phase, place in zip(axis.phases, places)], np.intp)
            own.source_size, own.source_stride = axis.source_size, axis.source_stride
            own.target_stride, own.tap_step, own.phase_count = axis.target_stride, axis.tap_step, len(places)
            own.box, own.boxes = box[i], ceil_div(axis.positions, box[i])
            self.lead = self.blocks if own.box > 1 else self.lead
            self.blocks *= own.boxes
            self.phases *= own.phase_count
            self.pixels *= own.box
        return 0

    cdef void locate(self, Index block, Index* corner) noexcept nogil:
        cdef int i
        for i in reversed(range(4)):
            corner[i] = block % self.axes[i].boxes * self.axes[i].box
            block //= self.axes[i].boxes

    cdef void load(self, const Work* work, Index part) noexcept nogil:
        cdef Index[4] corner
        self.locate(work.block, corner)
        self.gather(0, corner, work.source + work.first_group * self.inputs * self.item, work.loaded, work.groups)

    cdef void gather(self, int level, const Index* corner, char* source, char* slab, Index groups) noexcept nogil:
        """Fills the slab along one axis and those inside it."""
        cdef const Axis* axis = &self.axes[level]
        cdef Index step = self.slab_steps[level], count = axis.adjacent, cell = 0, start, first, last, i
        cdef char* inner
        while cell < axis.cells:
            start = corner[level] * axis.source_stride + axis.shifts[cell]
            first, last = min(max(-start, 0), count), min(max(axis.source_size - start, 0), count)
            if first > 0:
                memset(slab, 0, first * step)
            if level < 3:
                for i in range(first, last):
                    inner = source + (start + i) * self.source_steps[level]
                    self.gather(level + 1, corner, inner, slab + i * step, groups)
            elif first < last:
                inner = source + (start + first) * self.source_steps[3]
                self.copy_pixels(inner, slab + first * step, last - first, groups)
            if last < count:
                memset(slab + last * step, 0, (count - last) * step)
            cell, slab = cell + count, slab + count * step

    cdef void copy_pixels(self, char* source, char* slab, Index count, Index groups) noexcept nogil:
        cdef Matrix plain = Matrix(source, self.source_steps[3], self.item)
        cdef Matrix padded = Matrix(slab, self.slab_steps[3], self.item)
        if self.lanewise and self.inputs * self.outputs > 1:
            self.kernels.pick(&plain, &padded, count, self.picks, self.inputs * self.lane_bytes // self.item)
        elif plain.row_step == padded.row_step and groups == self.groups:
            memcpy(slab, source, count * plain.row_step)
        else:
            self.kernels.copy(&plain, &padded, count, groups * self.inputs, False)

    cdef bint find_piece(self, Piece* piece, const Index* corner, Index index, Panel panel) noexcept nogil:
        """Describes a phase of the block at `corner`, and returns whether it has any pixels."""
        cdef const Axis* axis
        cdef Phase phase
        cdef Index i, tap_bytes
        piece.slab = (panel.first if self.lanewise else panel.first // self.outputs * self.inputs) * self.item
        piece.target, piece.filters = panel.first * self.item, 0
        piece.terms[3] = Loop(self.inputs, self.lane_bytes if self.lanewise else self.item, self.packing.channel)
        for i in reversed(range(4)):
            axis = &self.axes[i]
            phase = axis.phases[index % axis.phase_count]
            index //= axis.phase_count
            if corner[i] >= phase.positions:
                return False
            piece.pixels[i] = Loop(
                min(axis.box, phase.positions - corner[i]),
                axis.position_step * self.slab_steps[i],
                axis.target_stride * self.target_steps[i],
            )
            piece.slab += phase.place * self.slab_steps[i] + (corner[i] * piece.pixels[i].a if self.in_place else 0)
            piece.target += phase.origin * self.target_steps[i] + corner[i] * piece.pixels[i].other
            tap_bytes = self.tap_steps[i] * self.packing.tap
            piece.filters += phase.tap * tap_bytes
            if i > 0:
                piece.terms[i - 1] = Loop(phase.taps, axis.place_step * self.slab_steps[i], axis.tap_step * tap_bytes)
        piece.columns = panel.count
        return self.fold == 1 or self.fold_piece(piece, index == 1)

    cdef bint fold_piece(self, Piece* piece, bint left_over) noexcept nogil:
        cdef Index folds = piece.pixels[3].count // self.fold, step = self.fold * self.target_steps[3]
        piece.columns *= piece.pixels[3].count % self.fold if left_over else self.fold
        piece.pixels[3] = Loop(1 if left_over else folds, step, step)
        piece.slab += left_over * folds * step
        piece.target += left_over * folds * step
        return piece.columns > 0 and piece.pixels[3].count > 0

    cdef void move_part(self, const Work* work, Index copy, Move move) noexcept nogil:
        """A folded pixel has a copy of the filters for each of its own."""
        cdef Packing packed = self.packing
        cdef Index first = part_start(work, work.part)
        packed.data = work.filters + copy * work.panel.count * self.item + first * packed.channel
        self.move_filters(work, first, part_start(work, work.part + 1) - first, packed, move)

    cdef void pack(self, const Work* work) noexcept nogil:
        cdef Index i, size = work.panel.count * self.item
        for i in range(self.fold):
            self.move_part(work, i, PACK)
            if work.bias and work.part == 0:
                memcpy(work.filters + i * size + self.bias_at, work.bias + work.panel.first * self.item, size)

    cdef bint unpack(self, const Work* work, bint add) noexcept nogil:
        cdef Index i
        for i in range(self.fold):
            self.move_part(work, i, UNPACK_AND_ADD if add or i else UNPACK)
        return True

    cdef bint multiply(self, const Work* work) noexcept nogil:
        self.products(work, MULTIPLY, self.for_weight)
        return True

    cdef void products(self, const Work* work, Step step, bint accumulate) noexcept nogil:
        """A product for each phase: (pixels, terms) x (terms, panel) or, for the weight, its transpose."""
        cdef Index phase
        cdef Index[4] corner
        cdef Ahead[2] ahead
        cdef Piece piece
        cdef Product p
        self.look_ahead(work, ahead)
        self.locate(work.block, corner)
        p.ahead, p.ahead_count, p.accumulate = ahead, 2, accumulate
        p.bias = work.filters + self.bias_at if work.bias else NULL
        for phase in range(self.phases):
            if not self.find_piece(&piece, corner, phase, work.panel):
                continue
            p.a, p.columns = (work.source if self.in_place else work.loaded) + piece.slab, piece.columns
            p.a -= work.first_group * self.inputs * self.item
            if self.for_weight:
                p.b, p.c = work.target + piece.target, work.filters + piece.filters
                if self.needs_packing(&piece):
                    self.copy_upstream(piece.pixels, <char*>p.b, p.columns if step == MULTIPLY else 0, work.scratch)
                    p.b = work.scratch + self.upstream_at
            else:
                p.b, p.c = work.filters + piece.filters, work.target + piece.target
            set_loops(&p, piece.pixels, piece.terms, self.for_weight, work.scratch, work.scratch + self.runs_at)
            if self.dot:
                p.b_step = self.packing.column
                self.kernels.dot(&p)
            elif self.lanewise:
                self.kernels.lanewise(&p)
            else:
                self.take_step(&p, work, step, phase, phase)

    cdef inline bint needs_packing(self, const Piece* piece) noexcept nogil:
        """Whether to copy the target for the weight's gradient. With a form, all panels must have the same runs."""
        if self.form is not None or piece.columns % self.kernels.lanes:
            return True
        return is_crowded(piece.pixels[3].other) and self.taps * self.inputs > 32

    cdef void copy_upstream(self, Loop* pixels, char* target, Index columns, char* scratch) noexcept nogil:
        """Packs a panel of the target's pixels into scratch, and points their loops at the copy."""
        cdef Offsets* starts = <Offsets*>(scratch + self.runs_at)
        cdef Matrix plain = Matrix(NULL, pixels[3].other, self.item)
        cdef Matrix packed = Matrix(scratch + self.upstream_at, self.width * self.item, self.item)
        cdef Index i, length = pixels[3].count, step = packed.row_step
        pixels[3].count = 1
        for i in range(tabulate(pixels, starts)):
            plain.data = target + starts[i].other
            self.kernels.copy(&plain, &packed, length, columns, False)
            packed.data += length * step
        pixels[3].count = length
        for i in reversed(range(4)):
            pixels[i].other, step = step, step * pixels[i].count
