"""Winograd's algorithm in float32, for one phase of a correlation in up to three dimensions.

A block is a few dozen tiles. Its source is transformed once; then, for each panel, one small matrix product at each
point is transformed back while it is still in cache. The weight gradient runs the same steps transposed.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memset

from microdl._kernels.cpu.plan cimport (
    PACK, UNPACK, UNPACK_AND_ADD, Loop, Operands, Packing, Panel, Plan, set_runs, spread, stretch, tabulate
)
from microdl._kernels.cpu.product cimport Ahead, Index, Offsets, Product
from microdl._kernels.cpu.runtime cimport ceil_div, isa, round_up

import itertools

import numpy as np

cnp.import_array()


cdef extern from "simd/winograd.h" nogil:
    struct Lines:
        char* data
        Index step, outer_step, inner_step

    struct Sweep:
        Lines values, points
        Index outer, inner, channels, first, last
        const float* bias

    ctypedef void (*Expand)(const Sweep*) noexcept nogil
    ctypedef bint (*Contract)(const Sweep*) noexcept nogil

    struct Transforms:
        Expand[9] interpolate
        Expand[9][9] evaluate
        Contract[9][9] contract

    const Transforms* transforms(int isa)


cdef Index ITEM = 4  # bytes in a float32
cdef Index STRIP_BYTES = 32 << 10  # a strip that is half transformed stays in the first-level cache
cdef Index BLOCK_BYTES = 256 << 10  # and a block's points in the second
cdef Index LEAST_TILES = 24  # in a block, to pay for reading the filters
cdef Index FILTER_CHANNELS = 16  # transformed at a time

# The pairs (m, r) for which F(m, r) is compiled.
SIZES = [(m, n - m + 1) for n in range(1, 9) for m in range(1, n + 1) if transforms(isa()).contract[n][m] != NULL]


cdef struct Part:
    Index tap, taps, shift


cdef struct Axis:  # an axis of correlation.py with its phase and its tiling
    Index source_size, source_stride, target_stride, origin, positions
    Index outputs, taps, points, grid_step, tiles_per_grid, tiles, tap_step
    Index parts, full_parts


cdef struct Window:  # along one axis: `size` values to a tile, `step` bytes apart, of which [first, last) exist
    Index size, step, first, last


cdef struct Strip:  # tiles that follow one another along the width
    Window[3] windows  # the width's covers the whole strip
    Index tiles, channels
    char* values
    const float* bias
    char* points
    Index point_step, tile_step


cdef struct Cursor:  # walks over a block, strip by strip
    Index tile, stop, done, length, image
    Index[3] position


cdef inline Window window(Index size, Index step, Index start, Index spacing, Index limit, Index count) noexcept nogil:
    """The window over the `count` positions `start + i * spacing`, of which those in [0, limit) exist."""
    cdef Index first = 0, last = count
    if start < 0:
        first = min(ceil_div(-start, spacing), count)
    if start + (count - 1) * spacing >= limit:
        last = max(ceil_div(limit - start, spacing), first)
    return Window(size, step, first, last)


@cython.final
cdef class Winograd(Plan):
    # In scratch:  the source's points  (point, tile, part, channel)
    #              the target's points  (point, tile, column)
    # In filters:  their points         (point, part, channel, column)
    cdef const Transforms* transforms
    cdef Axis[3] axes
    cdef Index points, parts, tiles, block_tiles, strip_tiles, strip_channels
    cdef Index part_step, tile_step, source_plane, target_plane, filter_plane, row_bytes
    cdef Index target_at, strip_at, taps_at, rows_at, runs_at
    cdef const Part* part_table  # (parts, 3): a part of the filter is one of each axis
    cdef cnp.ndarray owner  # of that table

    def __init__(self, correlation, tilings, int threads, bint for_weight):
        Plan.__init__(self, correlation, ITEM, threads, for_weight)
        self.owner = np.array(list(itertools.product(*[tiling.parts for tiling in tilings])), np.intp)
        self.transforms, self.part_table = transforms(isa()), <Part*>self.owner.data
        self.points, self.parts, self.tiles = 1, len(self.owner), self.batch
        cdef int i
        for i in range(3):
            axis, tiling = correlation.axes[i], tilings[i]
            self.axes[i] = Axis(
                axis.source_size, axis.source_stride, axis.target_stride, axis.phases[0].origin, axis.positions,
                tiling.outputs, tiling.taps, tiling.points, tiling.grid_step, tiling.tiles_per_grid, tiling.tiles,
                tiling.tap_step, len(tiling.parts), tiling.full_parts,
            )
            self.points *= tiling.points
            self.tiles *= tiling.tiles

        self.row_bytes = self.width * ITEM
        self.part_step = round_up(self.groups * self.inputs, self.kernels.lanes) * ITEM
        self.tile_step = spread(self.parts * self.part_step)
        self.filter_plane = round_up(self.parts * self.inputs * self.row_bytes, 128) + 64
        self.filter_bytes = self.points * self.filter_plane
        self.choose_block()
        self.source_plane = round_up(self.block_tiles * self.tile_step, 128) + 64
        self.target_plane = round_up(self.block_tiles * self.row_bytes, 128) + 64

        cdef Axis across = self.axes[2]
        cdef Index rows = self.points // across.points
        self.strip_channels = max(self.width, 64 if self.axes[0].points == 1 else 16)
        cdef Index cell = max(min(self.part_step, self.strip_channels * ITEM), self.row_bytes)
        self.strip_tiles = max(1, (STRIP_BYTES // (rows * cell) - across.taps + 1) // across.outputs)
        cdef Index strip_bytes = rows * (self.strip_tiles * across.outputs + across.taps) * self.strip_channels * ITEM
        cdef Index table_bytes = round_up(max(self.block_tiles, self.parts * self.inputs) * sizeof(Offsets), 64)
        self.target_at = self.points * self.source_plane
        self.taps_at = self.target_at + self.points * self.target_plane
        self.rows_at = self.taps_at + self.taps * FILTER_CHANNELS * self.row_bytes
        self.runs_at = self.rows_at + table_bytes
        self.strip_at = self.runs_at + table_bytes
        self.scratch_bytes = self.strip_at + 2 * strip_bytes

    cdef void choose_block(self) noexcept:
        cdef Index wanted = max(LEAST_TILES, BLOCK_BYTES // (self.points * (self.tile_step + self.row_bytes)) // 6 * 6)
        if self.panels * self.filter_bytes > (1 if self.for_weight else 16) * BLOCK_BYTES:
            wanted = max(wanted, 2 * LEAST_TILES)  # each block goes through all the filters, and these are far away
        if self.tiles <= 2 * wanted and self.panels >= 2 * self.threads:
            self.blocks = 1
        else:
            self.blocks = round_up(ceil_div(self.tiles, wanted), self.threads)
        self.block_tiles = min(self.tiles, round_up(ceil_div(self.tiles, self.blocks), 2))
        self.blocks = ceil_div(self.tiles, self.block_tiles)
        cdef Index band = self.axes[2].tiles * (self.axes[1].tiles if self.axes[0].outputs > 1 else 1)
        self.lead = 1 + band // self.block_tiles

    # Transforms of a strip: along the depth, the height and the width in turn, or back.

    cdef int plan_sweeps(self, const Strip* strip, Index channel, Sweep* sweeps, char* buffer) noexcept nogil:
        """Describes the sweeps over the next few channels, and returns the first axis that needs one."""
        cdef const Window* depth = &strip.windows[0]
        cdef const Window* height = &strip.windows[1]
        cdef const Window* width = &strip.windows[2]
        cdef Index channels = min(self.strip_channels, strip.channels - channel)
        cdef Index cell = round_up(channels, self.kernels.lanes) * ITEM, columns = width.last - width.first
        cdef Index row = ((strip.tiles - 1) * self.axes[2].outputs + width.size) * cell
        cdef Index slices = self.axes[0].points, rows = self.axes[1].points
        cdef char* values = strip.values + channel * ITEM + width.first * width.step
        cdef char* points = strip.points + channel * ITEM
        cdef char* middle = buffer + slices * rows * row
        cdef const float* bias = strip.bias + channel if strip.bias else NULL
        sweeps[2] = Sweep(
            Lines(buffer, cell, row, self.axes[2].outputs * cell),
            Lines(points, strip.point_step, self.axes[2].points * strip.point_step, strip.tile_step),
            slices * rows, strip.tiles, cell // ITEM, 0, width.size, NULL,
        )
        sweeps[1] = Sweep(
            Lines(values, height.step, 0, width.step), Lines(buffer + width.first * cell, row, rows * row, cell),
            slices, columns, channels, height.first, height.last if depth.first < depth.last else 0, bias,
        )
        if slices == 1:
            return 1
        sweeps[0] = Sweep(
            Lines(values + height.first * height.step, depth.step, height.step, width.step),
            Lines(middle + height.first * row, rows * row, row, cell),
            height.last - height.first, columns, channels, depth.first, depth.last, bias,
        )
        sweeps[1].values, sweeps[1].channels = Lines(middle, row, rows * row, cell), cell // ITEM
        sweeps[1].bias = NULL
        return 0

    cdef void expand(self, const Strip* strip, char* scratch) noexcept nogil:
        cdef Sweep[3] sweeps
        cdef Index i, size, points, channel = 0
        while channel < strip.channels:
            for i in range(self.plan_sweeps(strip, channel, sweeps, scratch + self.strip_at), 3):
                if i == 2:  # padding along the width is written out, so that the last sweep need not know of it
                    self.zero_margins(&sweeps[2], strip.windows[2].first, strip.windows[2].last)
                size, points = strip.windows[i].size, self.axes[i].points
                if size == points:
                    self.transforms.interpolate[points](&sweeps[i])
                else:
                    self.transforms.evaluate[points][size](&sweeps[i])
            channel += self.strip_channels

    cdef inline void zero_margins(self, const Sweep* sweep, Index first, Index last) noexcept nogil:
        cdef Index i, row = sweep.values.outer_step
        cdef Index before = first * sweep.values.step, after = last * sweep.values.step
        for i in range(sweep.outer if before else 0):
            memset(sweep.values.data + i * row, 0, before)
        for i in range(sweep.outer if after < row else 0):
            memset(sweep.values.data + i * row + after, 0, row - after)

    cdef bint contract(self, const Strip* strip, char* scratch) noexcept nogil:
        cdef Sweep[3] sweeps
        cdef Index i, channel = 0
        cdef bint finite = True, last_finite = True
        while channel < strip.channels:
            for i in reversed(range(self.plan_sweeps(strip, channel, sweeps, scratch + self.strip_at), 3)):
                last_finite = self.transforms.contract[self.axes[i].points][strip.windows[i].size](&sweeps[i])
            finite &= last_finite  # earlier sweeps also see lanes and positions that do not exist
            channel += self.strip_channels
        return finite

    # Where the strips of the source, the target and the filters are.

    cdef inline Cursor start(self, Index block) noexcept nogil:
        cdef Cursor cursor
        cursor.tile, cursor.done, cursor.length = block * self.block_tiles, 0, 0
        cursor.stop = min(cursor.tile + self.block_tiles, self.tiles)
        return cursor

    cdef bint advance(self, Cursor* cursor) noexcept nogil:
        cursor.tile += cursor.length
        cursor.done += cursor.length
        cdef Index i, grid, within, rest = cursor.tile
        cdef const Axis* axis
        for i in reversed(range(3)):
            axis = &self.axes[i]
            rest, within = rest // axis.tiles, rest % axis.tiles
            grid, within = within // axis.tiles_per_grid, within % axis.tiles_per_grid
            cursor.position[i] = grid + within * axis.outputs * axis.grid_step
            if i == 2:
                cursor.length = min(self.strip_tiles, axis.tiles_per_grid - within, cursor.stop - cursor.tile)
        cursor.image = rest
        return cursor.length > 0

    cdef Strip source_strip(self, char* source, const Cursor* cursor, Index part, char* scratch) noexcept nogil:
        cdef Strip strip
        cdef const Axis* axis
        cdef Index i, step, start, spacing, count, reach = cursor.image * self.source_steps[0] + self.part_step
        strip.values, strip.bias = source + cursor.image * self.source_steps[0], <float*>NULL
        for i in range(3):
            axis, step = &self.axes[i], self.source_steps[i + 1]
            start = cursor.position[i] * axis.source_stride + self.part_table[3 * part + i].shift
            spacing = axis.grid_step * axis.source_stride
            count = axis.points + ((cursor.length - 1) * axis.outputs if i == 2 else 0)
            strip.values += start * step
            strip.windows[i] = window(axis.points, spacing * step, start, spacing, axis.source_size, count)
            reach += (start + (strip.windows[i].last - 1) * spacing) * step
        strip.tiles, strip.channels = cursor.length, self.groups * self.inputs
        if reach <= self.batch * self.source_steps[0]:  # whole vectors load faster, and the extra lanes are never used
            strip.channels = self.part_step // ITEM
        strip.points = scratch + cursor.done * self.tile_step + part * self.part_step
        strip.point_step, strip.tile_step = self.source_plane, self.tile_step
        return strip

    cdef Strip target_strip(
        self, const Operands* operands, const Cursor* cursor, Panel panel, char* scratch
    ) noexcept nogil:
        cdef Strip strip
        cdef const Axis* axis
        cdef Index i, step, count
        strip.values = operands.target + cursor.image * self.target_steps[0] + panel.first * ITEM
        strip.bias = <float*>operands.bias + panel.first if operands.bias else NULL
        for i in range(3):
            axis, step = &self.axes[i], self.target_steps[i + 1]
            count = axis.outputs * (cursor.length if i == 2 else 1)
            strip.values += (axis.origin + cursor.position[i] * axis.target_stride) * step
            step *= axis.grid_step * axis.target_stride
            strip.windows[i] = window(axis.outputs, step, cursor.position[i], axis.grid_step, axis.positions, count)
        strip.tiles, strip.channels = cursor.length, panel.count
        strip.points = scratch + self.target_at + cursor.done * self.row_bytes
        strip.point_step, strip.tile_step = self.target_plane, self.row_bytes
        return strip

    cdef Strip filter_strip(self, Packing packed, Index part, Index first, Index count, char* filters) noexcept nogil:
        """A part of some channels' filters is a single tile, with (channel, column) for its channels."""
        cdef Strip strip
        cdef Part own
        cdef Index i, step
        strip.values, strip.bias = packed.data, <float*>NULL
        for i in range(3):
            step, own = self.tap_steps[i + 1] * packed.tap, self.part_table[3 * part + i]
            strip.values += own.tap * step
            strip.windows[i] = Window(self.axes[i].taps, self.axes[i].tap_step * step, 0, own.taps)
        strip.tiles, strip.channels = 1, count * self.width
        strip.points = filters + (part * self.inputs + first) * self.row_bytes
        strip.point_step, strip.tile_step = self.filter_plane, 0
        return strip

    cdef inline Packing packing(self, char* scratch) noexcept nogil:
        return Packing(scratch + self.taps_at, FILTER_CHANNELS * self.row_bytes, self.row_bytes, ITEM)

    # The five steps.

    cdef void load(self, const Operands* operands, Index block, char* scratch) noexcept nogil:
        cdef Cursor cursor = self.start(block)
        cdef Strip strip
        cdef Index part
        while self.advance(&cursor):
            for part in range(self.parts):
                strip = self.source_strip(operands.source, &cursor, part, scratch)
                self.expand(&strip, scratch)

    cdef void pack(self, const Operands* operands, Panel panel, char* filters, char* scratch) noexcept nogil:
        cdef Packing packed = self.packing(scratch)
        cdef Strip strip
        cdef Index part, count, first = 0
        while first < self.inputs:
            count = min(FILTER_CHANNELS, self.inputs - first)
            self.move_filters(operands.weight, panel, first, count, packed, PACK)
            for part in range(self.parts):
                strip = self.filter_strip(packed, part, first, count, filters)
                self.expand(&strip, scratch)
            first += count

    cdef bint multiply(
        self, const Operands* operands, Index block, Panel panel, char* filters, char* scratch
    ) noexcept nogil:
        cdef Cursor cursor = self.start(block)
        cdef Strip strip
        cdef bint finite = True
        self.products(operands, block, panel, filters, scratch, False)
        while self.advance(&cursor):
            strip = self.target_strip(operands, &cursor, panel, scratch)
            finite &= self.contract(&strip, scratch)
        return finite

    cdef void accumulate(
        self, const Operands* operands, Index block, Panel panel, char* sums, bint first, char* scratch
    ) noexcept nogil:
        cdef Cursor cursor = self.start(block)
        cdef Strip strip
        while self.advance(&cursor):
            strip = self.target_strip(operands, &cursor, panel, scratch)
            self.expand(&strip, scratch)
        if first and panel.count < self.width:  # the spare columns must pass for finite
            memset(sums, 0, self.filter_bytes)
        self.products(operands, block, panel, sums, scratch, not first)

    cdef bint unpack(self, const Operands* operands, Panel panel, char* sums, bint add, char* scratch) noexcept nogil:
        cdef Packing packed = self.packing(scratch)
        cdef Strip strip
        cdef Index part, count, first = 0
        cdef bint finite = True
        memset(packed.data, 0, self.taps * packed.tap)  # for the taps of other phases
        while first < self.inputs:
            count = min(FILTER_CHANNELS, self.inputs - first)
            for part in range(self.parts):
                strip = self.filter_strip(packed, part, first, count, sums)
                finite &= self.contract(&strip, scratch)
            self.move_filters(operands.weight, panel, first, count, packed, UNPACK_AND_ADD if add else UNPACK)
            first += count
        return finite

    cdef void products(
        self, const Operands* operands, Index block, Panel panel, char* filters, char* scratch, bint accumulate
    ) noexcept nogil:
        """At each point, target = source x filters or, for the weight's gradient, filters = source' x target."""
        cdef Index tiles = min(self.block_tiles, self.tiles - block * self.block_tiles)
        cdef bint for_weight = self.for_weight
        cdef Loop[4] terms, over_tiles
        cdef Product p
        cdef Index point, i, count, a, other
        cdef Index[3] index = [0, 0, 0], listed = [0, 0, 0]
        cdef bint stale
        cdef char* target
        p.rows, p.accumulate = <Offsets*>(scratch + self.rows_at), accumulate
        p.bias = NULL
        cdef Ahead[3] ahead
        cdef Index rows = self.parts * self.inputs if for_weight else tiles
        self.look_ahead(&p, ahead, operands, block, panel, self.points * rows)
        p.columns = round_up(panel.count, self.kernels.lanes)
        for point in range(self.points):
            stale = False
            for i in range(3):
                count = self.axes[i].full_parts if index[i] == self.axes[i].points - 1 else self.axes[i].parts
                stale, listed[i] = stale or count != listed[i], count
            if stale:
                terms[3] = Loop(self.inputs, ITEM, self.row_bytes)
                over_tiles[3] = Loop(tiles, self.tile_step, self.row_bytes)
                a, other = self.part_step, self.inputs * self.row_bytes
                for i in reversed(range(3)):
                    terms[i], over_tiles[i] = Loop(listed[i], a, other), Loop(1, 0, 0)
                    a, other = a * self.axes[i].parts, other * self.axes[i].parts
                p.row_count = tabulate(&terms[0] if for_weight else &over_tiles[0], <Offsets*>p.rows)
                set_runs(&p, &over_tiles[0] if for_weight else &terms[0], <Offsets*>(scratch + self.runs_at))
            p.a = scratch + point * self.source_plane + panel.first // self.outputs * self.inputs * ITEM
            target = scratch + self.target_at + point * self.target_plane
            p.b, p.c = target if for_weight else filters, filters if for_weight else target
            if for_weight and self.target_at > 4 * BLOCK_BYTES:  # out of cache, and read down its columns
                ahead[2] = stretch(scratch, self.target_at, point + 1, self.points, rows)
                p.ahead_count = 3
            self.kernels.multiply(&p)
            filters += self.filter_plane
            for i in reversed(range(3)):
                index[i] += 1
                if index[i] < self.axes[i].points:
                    break
                index[i] = 0
