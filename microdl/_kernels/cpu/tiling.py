"""How one axis of one phase is cut up for Winograd's algorithm."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from microdl._kernels.cpu.correlation import Axis
from microdl._kernels.cpu.transform import SIZES

# By the number of points: about how much a transform multiplies rounding errors by.
ERROR_GAIN = {1: 1.0, 3: 1.2, 4: 1.3, 5: 1.7, 6: 2.3, 7: 3.4, 8: 4.7}
LEAST_TILES = 24  # in a block, to pay for reading the filters
ROUNDED_TILES = 96  # and for the weight's gradient on the matrix unit, to pay for ending each sum


class Part(NamedTuple):
    """Taps that, taken alone, are a filter with no stride or dilation on a regular subset of the source."""

    tap: int
    taps: int
    shift: int


class Tiling(NamedTuple):
    """The transform F(outputs, taps) along an axis.

    Dilation splits the positions into independent `grids`. Stride, or a kernel longer than `taps`, splits the filter
    into `parts` whose results add up, as those of different channels do.
    """

    outputs: int
    taps: int
    grids: int
    grid_step: int  # from position to position within a grid
    tiles_per_grid: int
    tap_step: int  # from tap to tap within a part
    parts: tuple[Part, ...]  # the longest first
    full_parts: int  # those with all their taps; the others are zero at the last point, and are left out there

    @property
    def products(self) -> int:
        """The multiplications for a tile and a pair of channels."""
        return (self.points - 1) * len(self.parts) + self.full_parts

    @property
    def points(self) -> int:
        """The length of a transformed tile."""
        return self.outputs + self.taps - 1

    @property
    def tiles(self) -> int:
        """The tiles along the axis."""
        return self.grids * self.tiles_per_grid


def rounding(option: Sequence[Tiling], inputs: int, for_weight: bool) -> float:
    """The typical relative error of the products at a point, which grows with the root of their sum's length."""
    terms = 400 if for_weight else inputs * math.prod(len(tiling.parts) for tiling in option)
    return 2.5e-8 * math.sqrt(10 + terms / 2)


def error_gain(option: Sequence[Tiling]) -> float:
    """By about how much the transforms multiply the products' relative error."""
    return math.prod(ERROR_GAIN[tiling.points] for tiling in option)


def noise(option: Sequence[Tiling], error: float) -> float:
    """From that error: that of a tile's worst result, as a share of its largest product. It is alike for all sizes."""
    return error * 1.5 ** (sum(tiling.points > 1 for tiling in option) - 1)


def tilings(axis: Axis) -> Iterator[Tiling]:
    """The ways to tile an axis that has a single phase."""
    ((_, positions, tap, taps, shift),) = axis.phases
    common = math.gcd(axis.source_stride, axis.shift_step)
    period, grid_step = axis.source_stride // common, axis.shift_step // common
    longest = math.ceil(taps / period)

    def tiling(outputs: int, size: int, grid_step: int) -> Tiling:
        parts = [
            Part(tap + i * axis.tap_step, min(size, len(range(i, taps, period))), shift + i * axis.shift_step)
            for first in range(min(period, taps))
            for i in range(first, taps, period * size)
        ]
        parts.sort(key=lambda part: -part.taps)
        grids, tiles = min(grid_step, positions), math.ceil(positions / grid_step / outputs)
        full_parts = sum(part.taps == size for part in parts)
        return Tiling(outputs, size, grids, grid_step, tiles, period * axis.tap_step, tuple(parts), full_parts)

    yield tiling(1, 1, 1)
    for outputs, size in SIZES:
        if 1 < outputs <= math.ceil(positions / grid_step) and (size == longest or 3 <= size <= 5 < longest):
            yield tiling(outputs, size, grid_step)
