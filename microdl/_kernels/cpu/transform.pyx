"""Winograd's transforms of a strip of tiles: one-dimensional sweeps along the depth, height and width, or back.

Neighbouring tiles overlap, so the first two sweeps cover the strip's columns once for all its tiles.
"""

from libc.string cimport memset

from microdl._kernels.cpu.product cimport kernels_for
from microdl._kernels.cpu.runtime cimport isa, round_up


cdef extern from "simd/transform.h" nogil:
    struct Lines:
        char* data
        Index step, outer_step, inner_step

    struct Sweep:
        Lines values, points
        Index outer, inner, channels, first, last
        const float* bias
        float* peaks
        const Judge* judge
        Index tile_lines
        unsigned long long sampled

    ctypedef void (*Expand)(const Sweep*) noexcept nogil
    ctypedef float (*Contract)(const Sweep*) noexcept nogil

    struct Transforms:
        Expand[9] interpolate
        Expand[9][9] evaluate
        Contract[9][9] contract
        bint (*is_blank)(const float* values, Index count) noexcept nogil

    const Transforms* transforms(int isa)


cdef Index ITEM = 4  # bytes in a float32
cdef Index STRIP_BYTES = 32 << 10  # a strip that is half transformed stays in the first-level cache

# The pairs (m, r) for which F(m, r) is compiled.
SIZES = [(m, n - m + 1) for n in range(1, 9) for m in range(1, n + 1) if transforms(isa()).contract[n][m] != NULL]


cdef class Transformer:
    """Transforms strips of at most `tiles` tiles of the given tilings, `channels` channels at a time."""

    def __init__(self, tilings, Index most_channels):
        depth, height, width = tilings
        self.table, self.lanes = transforms(isa()), kernels_for(ITEM).lanes
        self.channels = 64 if depth.points == 1 else 16
        column = depth.points * height.points * min(self.channels, round_up(most_channels, self.lanes)) * ITEM
        self.tiles = max(1, (STRIP_BYTES // column - width.taps + 1) // width.outputs)
        columns = self.tiles * width.outputs + width.taps
        # What is large at a point is about as large at its negative, so along each axis one of each pair will do.
        depths, heights = [{*range(0, tiling.points, 2), tiling.points - 1} for tiling in tilings[:2]]
        self.sampled = sum([2 ** (depth * tilings[1].points + height) for depth in depths for height in heights])
        self.peaks_at = 2 * depth.points * height.points * columns * self.channels * ITEM
        self.scratch_bytes = self.peaks_at + self.tiles * self.channels * ITEM

    cdef void expand(self, const Strip* strip, char* scratch) noexcept nogil:
        """From values to points: inputs if a tile has as many of one as of the other, else taps or gradients."""
        cdef const Transforms* table = <const Transforms*>self.table
        cdef Sweep[3] sweeps
        cdef const Window* window
        cdef Index axis, channel = 0
        while channel < strip.channels:
            for axis in range(describe(self, strip, channel, sweeps, scratch), 3):
                window = &strip.windows[axis]
                if axis == 2:  # padding along the width is written out, so that the last sweep need not know of it
                    zero_margins(&sweeps[2], window)
                if window.size == window.points:
                    table.interpolate[window.points](&sweeps[axis])
                else:
                    table.evaluate[window.points][window.size](&sweeps[axis])
            channel += self.channels

    cdef float contract(self, const Strip* strip, const Judge* judge, char* scratch) noexcept nogil:
        """From points to values, of which the judge hears the doubtful.

        Returns the largest product of any tile and channel that has a faint value, or infinity if any is not finite.
        """
        cdef const Transforms* table = <const Transforms*>self.table
        cdef Sweep[3] sweeps
        cdef Index axis, last, channel = 0
        cdef float* peaks = <float*>(scratch + self.peaks_at)
        cdef float found = 0, suspect = 0
        while channel < strip.channels:
            last = describe(self, strip, channel, sweeps, scratch)
            memset(peaks, 0, strip.tiles * sweeps[2].channels * ITEM)
            sweeps[2].peaks, sweeps[2].sampled, sweeps[last].peaks = peaks, self.sampled, peaks
            sweeps[last].judge, sweeps[last].tile_lines = judge, strip.windows[2].size
            for axis in reversed(range(last, 3)):
                found = table.contract[strip.windows[axis].points][strip.windows[axis].size](&sweeps[axis])
            suspect, channel = max(suspect, found), channel + self.channels
        return suspect


cdef bint is_blank(const float* values, Index count) noexcept nogil:
    return transforms(isa()).is_blank(values, count)


cdef int describe(Transformer owner, const Strip* strip, Index channel, Sweep* sweeps, char* near) noexcept nogil:
    """Fills in the sweeps over the next few channels, and returns the first axis that needs one.

    Data moves between the values, `far` (in three dimensions only), `near` and the points. Both of those buffers
    are (depth point, height, width, channel).
    """
    cdef Window depth = strip.windows[0], height = strip.windows[1], width = strip.windows[2]
    cdef Index channels = min(owner.channels, strip.channels - channel), padded = round_up(channels, owner.lanes)
    cdef Index cell = padded * ITEM, row = ((strip.tiles - 1) * strip.advance + width.size) * cell
    cdef Index plane = height.points * row, columns = width.last - width.first
    cdef char* values = strip.values + channel * ITEM + width.first * width.step
    cdef char* far = near + depth.points * plane
    cdef const float* bias = strip.bias + channel if strip.bias else NULL
    cdef char* inside = near + width.first * cell
    sweeps[2] = Sweep(
        Lines(near, cell, row, strip.advance * cell),
        Lines(strip.points + channel * ITEM, strip.point_step, width.points * strip.point_step, strip.tile_step),
        depth.points * height.points, strip.tiles, padded, 0, width.size, NULL, NULL, NULL, 0, 0,
    )
    if depth.points == 1:
        sweeps[1] = Sweep(
            Lines(values, height.step, 0, width.step), Lines(inside, row, plane, cell),
            1, columns, channels, height.first, height.last if depth.first < depth.last else 0, bias, NULL, NULL, 0, 0,
        )
        return 1
    sweeps[1] = Sweep(
        Lines(far, row, plane, cell), Lines(inside, row, plane, cell),
        depth.points, columns, padded, height.first, height.last, NULL, NULL, NULL, 0, 0,
    )
    sweeps[0] = Sweep(
        Lines(values + height.first * height.step, depth.step, height.step, width.step),
        Lines(far + height.first * row, plane, row, cell),
        height.last - height.first, columns, channels, depth.first, depth.last, bias, NULL, NULL, 0, 0,
    )
    return 0


cdef inline void zero_margins(const Sweep* sweep, const Window* window) noexcept nogil:
    cdef Index i, row = sweep.values.outer_step
    cdef Index before = window.first * sweep.values.step, after = window.last * sweep.values.step
    for i in range(sweep.outer if before else 0):
        memset(sweep.values.data + i * row, 0, before)
    for i in range(sweep.outer if after < row else 0):
        memset(sweep.values.data + i * row + after, 0, row - after)
