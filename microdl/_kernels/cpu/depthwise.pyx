"""Depthwise convolution in float32, straight from the source to the target.

There is so little arithmetic that a padded copy would cost as much again, so the micro-kernel skips the padding. A
block is a run of segments, each a few dozen positions of one row. The one panel holds every channel.
"""

cimport cython

from microdl._kernels.cpu.plan cimport Plan, Work, spread
from microdl._kernels.cpu.product cimport Ahead, Index, Matrix, Offsets
from microdl._kernels.cpu.runtime cimport ceil_div, isa, round_up

import numpy as np


cdef extern from "simd/depthwise.h" nogil:
    enum: MOST_TAPS, MOST_STRIDE

    struct Strand:
        const char* source
        char* target
        char* filters
        const float* bias
        const Offsets* lines
        Index line_count, pixels, channels, first, last, source_step, target_step, tap_step
        Ahead* ahead

    ctypedef void (*Slide)(const Strand*) noexcept nogil

    struct Slides:
        Slide[2][2][7] by_shape

    const Slides* slides(int isa)


LONGEST_ROW, LONGEST_STRIDE = MOST_TAPS, MOST_STRIDE

cdef Index ITEM = 4  # bytes in a float32
cdef Index SEGMENT = 64  # positions, for each grid that dilation makes
cdef Index BLOCK_BYTES = 16 << 10  # of the target
cdef Index ROUND_ADDITIONS = 768


cdef struct Phase:  # as in correlation.py
    Index origin, positions, tap, taps, shift


cdef struct Axis:
    Index source_size, source_stride, target_stride, tap_step, shift_step, positions, phase_count
    const Phase* phases


@cython.final
cdef class Depthwise(Plan):
    # In filters: (tap, channel)
    cdef const Slides* slides
    cdef Axis[3] axes
    cdef Index pitch  # from tap to tap in the filters
    cdef Index segment, row_segments, segments, block_segments

    def __init__(self, correlation, int threads, bint for_weight):
        Plan.__init__(self, correlation, ITEM, threads, for_weight, True)
        cdef Index i, phases = 1
        for i, axis in enumerate(correlation.axes):
            self.axes[i] = Axis(
                axis.source_size, axis.source_stride, axis.target_stride, axis.tap_step, axis.shift_step,
                axis.positions, len(axis.phases), <Phase*>self.keep(axis.phases, np.intp),
            )
            phases *= len(axis.phases)
        self.slides, self.width, self.panels = slides(isa()), self.groups, 1
        self.pitch = spread(round_up(self.groups * ITEM, 64))
        self.filter_bytes = self.taps * self.pitch
        self.scratch_bytes = round_up(self.taps * sizeof(Offsets), 64)

        depth, height, width = correlation.axes
        self.segment = min(SEGMENT * width.shift_step, width.positions)
        self.row_segments = ceil_div(width.positions, self.segment)
        self.segments = self.batch * depth.positions * height.positions * self.row_segments
        self.block_segments = ceil_div(BLOCK_BYTES, self.segment * phases * self.groups * ITEM)
        self.blocks = ceil_div(self.segments, self.block_segments)
        additions = self.block_segments * phases * ceil_div(self.segment, 8)  # to each of the sums, in a block
        self.round_blocks = max(min(self.round_blocks, ceil_div(ROUND_ADDITIONS, additions)), 1)
        rows_ahead = depth.reach * height.positions + height.reach
        self.lead = 1 + ceil_div(min(rows_ahead * self.row_segments, self.segments), self.block_segments)

    cdef void pack(self, const Work* work) noexcept nogil:
        cdef Matrix plain = Matrix(work.weight, ITEM, self.taps * ITEM), packed = Matrix(work.filters, self.pitch, ITEM)
        self.kernels.copy(&plain, &packed, self.taps, self.groups, False)

    cdef bint unpack(self, const Work* work, bint add) noexcept nogil:
        cdef Matrix plain = Matrix(work.weight, ITEM, self.taps * ITEM), packed = Matrix(work.filters, self.pitch, ITEM)
        self.kernels.copy(&packed, &plain, self.taps, self.groups, add)
        return True

    cdef bint multiply(self, const Work* work) noexcept nogil:
        cdef const Axis* depth = &self.axes[0]
        cdef const Axis* height = &self.axes[1]
        cdef Index segment, row, layer, image, i, j, first = work.block * self.block_segments
        cdef Ahead[2] ahead
        cdef Strand strand
        self.look_ahead(work, ahead)
        strand.ahead, strand.lines, strand.bias = ahead, <Offsets*>work.scratch, <float*>work.bias
        strand.channels = self.groups
        for segment in range(first, min(first + self.block_segments, self.segments)):
            row = segment // self.row_segments % height.positions
            layer = segment // self.row_segments // height.positions % depth.positions
            image = segment // self.row_segments // height.positions // depth.positions
            for i in range(depth.phase_count):
                for j in range(height.phase_count):
                    if layer < depth.phases[i].positions and row < height.phases[j].positions:
                        strand.line_count = self.list_lines(depth.phases[i], layer, height.phases[j], row, work.scratch)
                        strand.source = work.source + image * self.source_steps[0]
                        strand.target = work.target + image * self.target_steps[0]
                        strand.target += (depth.phases[i].origin + layer * depth.target_stride) * self.target_steps[1]
                        strand.target += (height.phases[j].origin + row * height.target_stride) * self.target_steps[2]
                        self.slide(strand, work.filters, segment % self.row_segments * self.segment)
        return True

    cdef Index list_lines(self, Phase deep, Index layer, Phase high, Index row, char* table) noexcept nogil:
        """Lists the rows of the kernel that meet the source, and returns how many there are."""
        cdef const Axis* depth = &self.axes[0]
        cdef const Axis* height = &self.axes[1]
        cdef Index i, j, z, y, tap, count = 0
        for i in range(deep.taps):
            z = deep.shift + layer * depth.source_stride + i * depth.shift_step
            for j in range(high.taps):
                y = high.shift + row * height.source_stride + j * height.shift_step
                if 0 <= z < depth.source_size and 0 <= y < height.source_size:
                    tap = (deep.tap + i * depth.tap_step) * self.tap_steps[1]
                    tap += (high.tap + j * height.tap_step) * self.tap_steps[2]
                    (<Offsets*>table)[count] = Offsets(
                        z * self.source_steps[1] + y * self.source_steps[2], tap * self.pitch
                    )
                    count += 1
        return count

    cdef void slide(self, Strand row, char* filters, Index start) noexcept nogil:
        """Does a segment of a row: a strand for each phase of the width, and for each grid that dilation makes."""
        cdef const Axis* axis = &self.axes[2]
        cdef Index position, stop, column, grids = axis.shift_step, pixel_bytes = self.groups * ITEM
        cdef Strand strand = row
        cdef Phase phase
        strand.source_step, strand.target_step = grids * pixel_bytes, grids * axis.target_stride * pixel_bytes
        strand.tap_step = axis.tap_step * self.pitch
        for phase in axis.phases[:axis.phase_count]:
            stop = min(start + self.segment, phase.positions)
            for position in range(start, min(start + grids, stop)):
                column = phase.shift + position * axis.source_stride
                strand.source = row.source + column * pixel_bytes
                strand.target = row.target + (phase.origin + position * axis.target_stride) * pixel_bytes
                strand.filters, strand.pixels = filters + phase.tap * self.pitch, ceil_div(stop - position, grids)
                strand.first, strand.last = ceil_div(-column, grids), ceil_div(axis.source_size - column, grids)
                self.slides.by_shape[<int>self.for_weight][axis.source_stride - 1][phase.taps - 1](&strand)
