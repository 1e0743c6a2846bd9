"""Winograd's algorithm in float32, for one phase of a correlation in up to three dimensions.

A block is a few dozen tiles. Its source is transformed once; then, for each panel, one small matrix product at each
point is transformed back while it is still in cache. The weight gradient runs the same steps transposed.
"""

cimport cython
from libc.math cimport INFINITY
from libc.string cimport memset

from microdl._kernels.cpu.forms cimport TILE, Form
from microdl._kernels.cpu.plan cimport (
    MULTIPLY, PACK, PART_INPUTS, UNPACK, UNPACK_AND_ADD, Loop, Packing, Panel, Plan, Step, Work, part_start, set_loops,
    spread, stretch,
)
from microdl._kernels.cpu.product cimport Ahead, Index, Offsets, Product
from microdl._kernels.cpu.review cimport Review, Stencil, TapReview
from microdl._kernels.cpu.runtime cimport ceil_div, round_up
from microdl._kernels.cpu.transform cimport Doubt, Judge, Strip, Transformer, Window

import itertools

import numpy as np

from microdl._kernels.cpu.tiling import LEAST_TILES, ROUNDED_TILES, noise, rounding

cdef Index ITEM = 4  # bytes in a float32
cdef Index BLOCK_BYTES = 256 << 10  # a block's points stay in the second-level cache
cdef Index MOST_TILES = 256
cdef Index SLICE_FILTERS = 4096  # inputs times columns, so that a thread's own filters stay in its cache


cdef struct Part:
    Index tap, taps, shift


cdef struct Axis:  # an axis of correlation.py with its phase and its tiling
    Index source_size, source_stride, target_stride, origin, positions
    Index outputs, taps, points, grids, grid_step, tiles_per_grid, tiles, tap_step
    Index parts, full_parts


cdef struct Cursor:  # walks over a block, strip by strip
    Index done, length, stop  # the tiles of the block before the strip, those in it, and those before the walk's end
    Index image
    Index[3] grid, within  # along each axis: which grid the first tile is in, and which of its tiles it is


cdef struct Unpacking:  # a few channels of a panel of the weight's gradient, on their way out
    const Work* work
    Packing packed
    Index first_input


cdef void hear_of_tap(void* hearer, const Doubt* doubt) noexcept nogil:
    cdef const Unpacking* unpacking = <Unpacking*>hearer
    cdef Packing packed = unpacking.packed
    cdef Panel panel = unpacking.work.panel
    cdef Index offset = <char*>doubt.results - packed.data, tap = offset // packed.tap
    cdef Index input = unpacking.first_input + offset % packed.tap // packed.channel
    (<TapReview>unpacking.work.review).hear(doubt, tap, input, panel.first + offset % packed.channel // ITEM)


cdef inline void clip(Window* window, Index start, Index spacing, Index count, Index limit) noexcept nogil:
    """Finds which of the `count` positions `start + i * spacing` lie in [0, limit)."""
    window.first, window.last = 0, count
    while window.first < count and start + window.first * spacing < 0:  # a step or two: quicker than dividing
        window.first += 1
    while window.last > window.first and start + (window.last - 1) * spacing >= limit:
        window.last -= 1


@cython.final
cdef class Winograd(Plan):
    # Loaded:      the source's points   (slice, point, tile, part, channel)
    # In scratch:  the target's points   (point, tile, column)
    # In filters:  the filters' points   (point, part, channel, column)
    cdef readonly Stencil stencil
    cdef Transformer transformer
    cdef Axis[3] axes
    cdef Index points, planes, parts, tiles, block_tiles
    cdef Index part_step, tile_step, source_plane, target_plane, filter_plane, row_bytes
    cdef Index taps_at, rows_at, runs_at, strip_at  # in scratch
    cdef bint has_gaps  # whether the products leave some of the filters' points out
    cdef const Part* part_table  # (parts, 3): a part of the filter is one of each axis

    def __init__(self, correlation, tilings, int threads, bint for_weight, Form form=None):
        Plan.__init__(self, correlation, ITEM, threads, for_weight)
        self.form = form
        self.bundle_groups(128)
        parts = list(itertools.product(*[tiling.parts for tiling in tilings]))
        self.part_table = <Part*>self.keep(parts, np.intp)
        self.transformer = Transformer(tilings, max(self.bundle * self.inputs, self.width))
        self.has_gaps = any([tiling.full_parts < len(tiling.parts) for tiling in tilings])
        self.points, self.parts, self.tiles = 1, len(parts), self.batch
        cdef int i
        for i in range(3):
            axis, tiling = correlation.axes[i], tilings[i]
            self.axes[i] = Axis(
                axis.source_size, axis.source_stride, axis.target_stride, axis.phases[0].origin, axis.positions,
                tiling.outputs, tiling.taps, tiling.points, tiling.grids, tiling.grid_step, tiling.tiles_per_grid,
                tiling.tiles, tiling.tap_step, len(tiling.parts), tiling.full_parts,
            )
            self.points *= tiling.points
            self.tiles *= tiling.tiles

        self.choose_block()
        self.row_bytes = self.width * ITEM
        slices = ceil_div(self.inputs, min(SLICE_FILTERS // self.width, 256))
        if self.blocks == 1 and self.groups == 1 and slices > 1:
            self.slice_inputs = round_up(ceil_div(self.inputs, slices), PART_INPUTS)
        self.part_step = round_up(self.bundle * self.slice_inputs, self.kernels.lanes) * ITEM
        self.tile_step = spread(self.parts * self.part_step)
        self.filter_plane = round_up(self.parts * self.slice_inputs * self.row_bytes, 128) + 64
        self.filter_bytes = self.points * self.filter_plane
        self.source_plane = round_up(self.block_tiles * self.tile_step, 128) + 64
        self.target_plane = round_up(self.block_tiles * self.row_bytes, 128) + 64

        cdef Index table_bytes = round_up(max(self.block_tiles, self.parts * self.inputs) * sizeof(Offsets), 64)
        self.planes = ceil_div(self.inputs, self.slice_inputs) * self.points
        self.loaded_bytes = self.planes * self.source_plane
        self.taps_at = self.points * self.target_plane
        self.rows_at = self.taps_at + self.taps * PART_INPUTS * self.row_bytes
        self.runs_at = self.rows_at + table_bytes
        self.strip_at = self.runs_at + table_bytes
        self.scratch_bytes = self.strip_at + round_up(self.transformer.scratch_bytes, 64)

        if form is not None:
            if for_weight:
                self.adopt(form, self.planes, 0, self.parts * self.slice_inputs, 1, self.block_tiles)
            else:
                self.adopt(form, self.planes, self.points, self.block_tiles, self.parts, self.slice_inputs)
        # A form's largest error counts, since it does not shrink with the number of terms as float32's does.
        errors = rounding(tilings, self.inputs, for_weight), 0 if form is None else 3 * form.error
        self.stencil = Stencil(correlation, *[noise(tilings, error) for error in errors])

    cdef int choose_block(self) except -1:
        cdef Index row_bytes = self.width * ITEM
        cdef Index source_bytes = spread(self.parts * round_up(self.bundle * self.inputs, self.kernels.lanes) * ITEM)
        cdef Index wanted = max(LEAST_TILES, BLOCK_BYTES // (self.points * (source_bytes + row_bytes)) // 6 * 6)
        cdef Index panel_bytes = self.points * self.parts * self.inputs * row_bytes
        cdef Index near_bytes = (1 if self.for_weight else 6 if self.kernels.lanes == 16 else 16) * BLOCK_BYTES
        if self.panels * self.bundle // self.groups * panel_bytes > near_bytes:
            wanted = max(wanted, 2 * LEAST_TILES)  # each block goes through all the filters, and these are far away
        if self.form is not None:
            wanted = max(wanted, ROUNDED_TILES if self.for_weight else 2 * LEAST_TILES)
        cdef Index fewer_than_filters = min(self.outputs, MOST_TILES)  # so the source is the cheaper one to share
        cdef Index enough_panels = 2 * self.threads if self.threads <= 2 else self.threads
        self.blocks = ceil_div(self.tiles, wanted)
        if self.bundle < self.groups:
            pass  # the threads share out the bundles too
        elif self.tiles <= max(2 * wanted, fewer_than_filters) and self.find_panels(enough_panels):
            self.blocks = 1
        elif self.blocks < self.threads:  # smaller blocks would not pay for reading the filters, so share out panels
            self.blocks = self.threads // self.choose_splits(max(self.blocks, min(self.threads, 2)))
        else:
            self.blocks = round_up(self.blocks, self.threads)
        self.block_tiles = min(self.tiles, round_up(ceil_div(self.tiles, self.blocks), 2))
        if self.form is not None:  # whole registers of terms or rows
            self.block_tiles = min(self.tiles, round_up(self.block_tiles, 2 * TILE if self.for_weight else TILE))
        self.blocks = ceil_div(self.tiles, self.block_tiles)
        self.load_parts = min(self.tiles, 4 * self.threads) if self.blocks == 1 and self.threads > 1 else 1
        cdef Index band = self.axes[2].tiles * (self.axes[1].tiles if self.axes[0].outputs > 1 else 1)
        self.lead = 1 + band // self.block_tiles
        return 0

    cdef Index choose_splits(self, Index blocks) noexcept:
        """How many threads should share each of at least that many blocks. Each of them transforms all its source."""
        cdef Index splits, best = 1
        cdef double cost, least = INFINITY
        for splits in range(1, min(self.threads // blocks, self.panels) + 1):
            cost = ceil_div(self.tiles, self.threads // splits) + LEAST_TILES / 2
            cost *= ceil_div(self.panels, splits) + 0.5
            if cost < least:
                best, least = splits, cost
        return best

    # Where the strips of the source, the target and the filters are.

    cdef inline Cursor start(self, Index block, Index share=0, Index shares=1) noexcept nogil:
        """A cursor over a block, or over one of some equal shares of it."""
        cdef Cursor cursor
        cdef Index i, tile, first = block * self.block_tiles, tiles = min(self.block_tiles, self.tiles - first)
        cursor.done, cursor.stop, cursor.length = tiles * share // shares, tiles * (share + 1) // shares, 0
        cursor.image = first + cursor.done
        for i in reversed(range(3)):
            cursor.image, tile = cursor.image // self.axes[i].tiles, cursor.image % self.axes[i].tiles
            cursor.grid[i], cursor.within[i] = tile // self.axes[i].tiles_per_grid, tile % self.axes[i].tiles_per_grid
        return cursor

    cdef inline bint advance(self, Cursor* cursor) noexcept nogil:
        cdef Index i, carry = cursor.length
        cursor.done += cursor.length
        for i in reversed(range(3)):
            cursor.within[i], carry = cursor.within[i] + carry, 0
            if cursor.within[i] == self.axes[i].tiles_per_grid:
                cursor.within[i], cursor.grid[i] = 0, cursor.grid[i] + 1
                if cursor.grid[i] == self.axes[i].grids:
                    cursor.grid[i], carry = 0, 1
        cursor.image += carry
        cursor.length = min(self.axes[2].tiles_per_grid - cursor.within[2], cursor.stop - cursor.done)
        cursor.length = min(cursor.length, self.transformer.tiles)
        return cursor.length > 0

    cdef inline Index position(self, const Cursor* cursor, Index i) noexcept nogil:
        return cursor.grid[i] + cursor.within[i] * self.axes[i].outputs * self.axes[i].grid_step

    cdef inline Index first_plane(self, const Work* work) noexcept nogil:
        return work.first_input // self.slice_inputs * self.points

    cdef void find_source(self, Strip* strip, const Work* work, const Cursor* cursor, Index part) noexcept nogil:
        cdef const Axis* axis
        cdef Index i, step, start, spacing, count
        cdef Index channel = work.first_group * self.inputs + work.first_input
        cdef Index reach = cursor.image * self.source_steps[0] + channel * ITEM
        strip.values, strip.bias = work.source + reach, <float*>NULL
        for i in range(3):
            axis, step = &self.axes[i], self.source_steps[i + 1]
            start = self.position(cursor, i) * axis.source_stride + self.part_table[3 * part + i].shift
            spacing = axis.grid_step * axis.source_stride
            count = axis.points + ((cursor.length - 1) * axis.outputs if i == 2 else 0)
            strip.values += start * step
            strip.windows[i] = Window(axis.points, axis.points, spacing * step, 0, 0)
            clip(&strip.windows[i], start, spacing, count, axis.source_size)
            reach += (start + (strip.windows[i].last - 1) * spacing) * step
        strip.tiles, strip.advance, strip.channels = cursor.length, self.axes[2].outputs, work.groups * work.inputs
        if reach + self.part_step <= self.batch * self.source_steps[0]:
            strip.channels = self.part_step // ITEM  # whole vectors load faster, and the extra lanes are never used
        strip.points = work.loaded + self.first_plane(work) * self.source_plane
        strip.points += cursor.done * self.tile_step + part * self.part_step
        strip.point_step, strip.tile_step = self.source_plane, self.tile_step

    cdef void find_target(self, Strip* strip, const Work* work, const Cursor* cursor) noexcept nogil:
        cdef const Axis* axis
        cdef Index i, step, count
        strip.values = work.target + cursor.image * self.target_steps[0] + work.panel.first * ITEM
        strip.bias = <float*>work.bias + work.panel.first if work.bias else NULL
        for i in range(3):
            axis, step = &self.axes[i], self.target_steps[i + 1]
            count = axis.outputs * (cursor.length if i == 2 else 1)
            strip.values += (axis.origin + self.position(cursor, i) * axis.target_stride) * step
            strip.windows[i] = Window(axis.outputs, axis.points, axis.grid_step * axis.target_stride * step, 0, 0)
            clip(&strip.windows[i], self.position(cursor, i), axis.grid_step, count, axis.positions)
        strip.tiles, strip.advance, strip.channels = cursor.length, self.axes[2].outputs, work.panel.count
        strip.points = work.scratch + cursor.done * self.row_bytes
        strip.point_step, strip.tile_step = self.target_plane, self.row_bytes

    cdef Strip filter_strip(self, Packing packed, Index part, Index first, Index count, char* filters) noexcept nogil:
        """A part of some channels' filters is a single tile, with (channel, column) for its channels."""
        cdef Strip strip
        cdef const Axis* axis
        cdef Part own
        cdef Index i, step
        strip.values, strip.bias = packed.data, <float*>NULL
        for i in range(3):
            axis, step, own = &self.axes[i], self.tap_steps[i + 1] * packed.tap, self.part_table[3 * part + i]
            strip.values += own.tap * step
            strip.windows[i] = Window(axis.taps, axis.points, axis.tap_step * step, 0, own.taps)
        strip.tiles, strip.advance, strip.channels = 1, 0, count * self.width
        strip.points = filters + (part * self.slice_inputs + first) * self.row_bytes
        strip.point_step, strip.tile_step = self.filter_plane, 0
        return strip

    cdef inline Packing packing(self, char* scratch) noexcept nogil:
        return Packing(scratch + self.taps_at, PART_INPUTS * self.row_bytes, self.row_bytes, ITEM)

    # The five steps.

    cdef void load(self, const Work* work, Index share) noexcept nogil:
        cdef Cursor cursor = self.start(work.block, share, self.load_parts)
        cdef Strip strip
        cdef Index part
        while self.advance(&cursor):
            for part in range(self.parts):
                self.find_source(&strip, work, &cursor, part)
                self.transformer.expand(&strip, work.scratch + self.strip_at)

    cdef void pack(self, const Work* work) noexcept nogil:
        cdef Packing packed = self.packing(work.scratch)
        cdef Strip strip
        cdef Index part, count, first = part_start(work, work.part)
        while first < part_start(work, work.part + 1):
            count = min(PART_INPUTS, work.inputs - first)
            self.move_filters(work, work.first_input + first, count, packed, PACK)
            for part in range(self.parts):
                strip = self.filter_strip(packed, part, first, count, work.filters)
                self.transformer.expand(&strip, work.scratch + self.strip_at)
            first += count

    cdef bint multiply(self, const Work* work) noexcept nogil:
        cdef Cursor cursor = self.start(work.block)
        cdef Strip strip
        cdef bint finite = True
        cdef char* scratch = work.scratch + self.strip_at
        self.products(work, MULTIPLY, work.first_input > 0)
        if work.first_input + work.inputs < self.inputs:
            return True  # the other slices have yet to be added
        while self.advance(&cursor):
            self.find_target(&strip, work, &cursor)
            finite &= self.transformer.contract(&strip, &(<Review>work.review).judge, scratch) < INFINITY
        return finite

    cdef void accumulate(self, const Work* work, bint first) noexcept nogil:
        cdef Cursor cursor = self.start(work.block)
        cdef Strip strip
        while work.first_input == 0 and self.advance(&cursor):
            self.find_target(&strip, work, &cursor)
            self.transformer.expand(&strip, work.scratch + self.strip_at)
        if first and (self.has_gaps or work.panel.count < self.width):  # what is never written is still judged
            memset(work.filters, 0, self.filter_bytes)
        self.products(work, MULTIPLY, not first)

    cdef bint unpack(self, const Work* work, bint add) noexcept nogil:
        cdef Packing packed = self.packing(work.scratch)
        cdef Strip strip
        cdef Index part, count, first = part_start(work, work.part)
        cdef float suspect = 0
        cdef Unpacking unpacking
        cdef Judge judge = (<Review>work.review).judge
        unpacking.work, unpacking.packed = work, packed
        judge.hear, judge.hearer = hear_of_tap, &unpacking
        memset(packed.data, 0, self.taps * packed.tap)  # for the taps of other phases
        while first < part_start(work, work.part + 1):
            count = min(PART_INPUTS, work.inputs - first)
            unpacking.first_input = work.first_input + first
            for part in range(self.parts):
                strip = self.filter_strip(packed, part, first, count, work.filters)
                suspect = max(suspect, self.transformer.contract(&strip, &judge, work.scratch + self.strip_at))
            self.move_filters(work, work.first_input + first, count, packed, UNPACK_AND_ADD if add else UNPACK)
            first += count
        (<TapReview>work.review).suspect(suspect * judge.faint, True)
        return suspect < INFINITY

    cdef void products(self, const Work* work, Step step, bint accumulate) noexcept nogil:
        """At each point, target = source x filters or, for the weight's gradient, filters = source' x target."""
        cdef Index tiles = min(self.block_tiles, self.tiles - work.block * self.block_tiles)
        cdef Index point, i, count, plane = self.first_plane(work)
        cdef Index read_bytes = self.loaded_bytes - self.a_at  # of the source's points, rounded or not
        cdef Index[3] index = [0, 0, 0], parts = [0, 0, 0]
        cdef char* target = work.scratch
        cdef char* filters = work.filters
        cdef bint changed
        cdef Ahead[4] ahead
        cdef Product p
        memset(ahead, 0, sizeof(ahead))
        self.look_ahead(work, ahead + 1)
        p.ahead, p.ahead_count, p.accumulate, p.bias = ahead, 4, accumulate, <char*>NULL
        p.a = work.loaded + plane * self.source_plane
        p.a += (work.panel.first // self.outputs - work.first_group) * self.inputs * ITEM
        p.columns = round_up(work.panel.count, self.kernels.lanes) if self.form is None else work.panel.count
        for point in range(self.points):
            changed = False
            for i in range(3):  # short parts are zero at an axis's last point
                count = self.axes[i].full_parts if index[i] == self.axes[i].points - 1 else self.axes[i].parts
                changed, parts[i] = changed or count != parts[i], count
            if changed:
                self.cover(&p, parts, tiles, work)
            p.b, p.c = target if self.for_weight else filters, filters if self.for_weight else target
            if self.for_weight and self.blocks > 1:  # each tile would wait for the sums of earlier blocks
                ahead[0] = stretch(work.filters, self.points * self.filter_plane, point + 1, self.points)
            if read_bytes > 4 * BLOCK_BYTES:  # they have left the cache
                ahead[3] = stretch(work.loaded + self.a_at, read_bytes, plane + point + 1, self.planes)
            self.take_step(&p, work, step, plane + point, point)
            p.a, target, filters = p.a + self.source_plane, target + self.target_plane, filters + self.filter_plane
            for i in reversed(range(3)):
                index[i] += 1
                if index[i] < self.axes[i].points:
                    break
                index[i] = 0

    cdef void cover(self, Product* product, const Index* parts, Index tiles, const Work* work) noexcept nogil:
        """Has a product go over `tiles` tiles, and over the channels of the first few `parts` of each axis."""
        cdef Loop[4] terms, over_tiles
        cdef Index i, a = self.part_step, other = self.slice_inputs * self.row_bytes
        terms[3], over_tiles[3] = Loop(work.inputs, ITEM, self.row_bytes), Loop(tiles, self.tile_step, self.row_bytes)
        for i in reversed(range(3)):
            terms[i], over_tiles[i] = Loop(parts[i], a, other), Loop(1, 0, 0)
            a, other = a * self.axes[i].parts, other * self.axes[i].parts
        set_loops(product, over_tiles, terms, self.for_weight, work.scratch + self.rows_at, work.scratch + self.runs_at)
