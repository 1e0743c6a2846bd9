"""Which algorithm a convolution gets. A cost model of the shape decides, never a timing, so that runs repeat.

Costs are in the time of one vector multiply-add.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from microdl._kernels.cpu.correlation import Axis, Correlation
from microdl._kernels.cpu.depthwise import LONGEST_ROW, LONGEST_STRIDE
from microdl._kernels.cpu.forms import Form
from microdl._kernels.cpu.tiling import LEAST_TILES, ROUNDED_TILES, Tiling, error_gain, rounding, tilings

MOVE = 3.0  # to load a vector and store it elsewhere
PACK = 4.0  # to transpose one vector of a filter
PRODUCT = 6.0  # to start and store one vector of sums in the micro-kernel
RUN = 40.0  # to start rounding a run of terms
RAGGED = 1.7  # how much slower a transform is on channels that fill no whole vectors
STRIP = 400.0  # to set up the transforms of a row of tiles
LAUNCH = 20_000.0  # Winograd's extra set-up; it also keeps toy examples exact
CACHE_BYTES = 3 << 19  # processors with 16 lanes have a second-level cache of about this size, and a slow third
SPILL = 40.0  # there, to fetch a vector that has left it
CROWDED_SOURCE = 0.4  # the others have a smaller one, which slows the source's transform by this share,
CROWDED_PRODUCTS = 0.35  # and the products of the largest tiles by this
REVIEW = 0.8  # how much slower a pass is at MAX_ERROR, as so many of its results are then in doubt
MAX_ERROR = 1e-5  # the estimated relative error allowed to a tiling: half of what is promised
COARSE_ERROR = 7e-7  # the review doubts as many results of a coarse form as it would with this error in float32
SHORT_PHASES = 1.15  # how much slower an unpadded correlation is, as fewer pixels share each reading of the filters
MOST_UNPADDED_TAPS = 27  # every tap may add phases to it
MAX_FILTER_BYTES = 1 << 28  # of transformed filters


class Choice(NamedTuple):
    """An algorithm for a correlation. Winograd's takes the phases one by one, each with a tiling of every axis."""

    cost: float
    name: str
    correlation: Correlation
    phases: tuple[tuple[Correlation, tuple[Tiling, ...]], ...] = ()
    form: Form | None = None  # of the multiplications, unless that is float32


def direct_choices(correlation: Correlation, lanes: int, for_weight: bool) -> Iterator[Choice]:
    """The micro-kernels that can run the direct algorithm."""
    _, _, groups, inputs, outputs, _ = correlation
    sources, pixels, pairs = _count(correlation)
    gather = MOVE * sources * groups * inputs / lanes

    def cost(vectors: float, slowdown: float) -> float:
        return vectors * (pairs * inputs * slowdown + MOVE * pixels + PACK * correlation.taps * inputs)

    vectors, fold = math.ceil(outputs / lanes), correlation.fold(lanes)
    yield Choice(gather + groups * cost(vectors, 1.2 if vectors == 1 else 1), "direct", correlation)
    if groups > 1 or fold > 1:
        across = math.ceil(fold * groups * outputs / lanes) / fold
        slowdown = 2.8 if lanes == 16 and inputs > 1 else 1.3  # each product then reads a whole line of a large slab
        yield Choice(cost(across, slowdown) + 2 * MOVE * sources * inputs * across, "direct-lanewise", correlation)
    if outputs < lanes <= inputs and not for_weight:
        work = groups * outputs * (1.2 * pairs * (math.ceil(inputs / lanes) + 1) + 6 * pixels)
        yield Choice(gather + work, "direct-dot", correlation)


def unpadded_choices(correlation: Correlation, lanes: int, for_weight: bool) -> Iterator[Choice]:
    """The direct algorithm without its products with the padding, where a wide dilation makes them a large share."""
    if correlation.taps <= MOST_UNPADDED_TAPS and any(axis.shift_step > 1 for axis in correlation.axes):
        unpadded = correlation.unpadded()
        if 0 < _count(unpadded)[2] < 0.7 * _count(correlation)[2]:
            choice = next(direct_choices(unpadded, lanes, for_weight))
            yield choice._replace(cost=SHORT_PHASES * choice.cost)


def rounded_choices(correlation: Correlation, lanes: int, for_weight: bool, form: Form) -> Iterator[Choice]:
    """The direct algorithm on the matrix unit, which unfolds each block as it rounds it."""
    _, axes, _, inputs, outputs, _ = correlation
    sources, pixels, pairs = _count(correlation)
    terms, vectors = pairs / pixels * inputs, math.ceil(outputs / lanes)
    rows, depth = (terms, min(pixels, 144)) if for_weight else (pixels, terms)
    run = axes[2].phases[0].taps * inputs if inputs < 64 else inputs
    share = form.share(rows, depth, outputs) * (1 if for_weight else math.ceil(run / (2 * lanes)) * 2 * lanes / run)
    if inputs > 1 and share < math.inf:
        moves = MOVE * (sources * inputs / lanes + pixels * vectors) + PACK * correlation.taps * inputs * vectors
        yield Choice(moves + pairs * inputs * (RUN / run + share * vectors), "direct", correlation, form=form)


def depthwise_choices(correlation: Correlation, lanes: int) -> Iterator[Choice]:
    """The depthwise micro-kernel, if one is compiled for the width's taps and stride."""
    width = correlation.axes[2]
    is_depthwise = correlation.inputs == correlation.outputs == 1 and correlation.groups >= lanes
    slides = width.source_stride <= (LONGEST_STRIDE if width.shift_step == 1 else 1)
    if is_depthwise and slides and all(phase.taps <= LONGEST_ROW for phase in width.phases):
        sources, pixels, pairs = _count(correlation)
        cost = pairs + MOVE * (sources + pixels) + PACK * correlation.taps
        yield Choice(math.ceil(correlation.groups / lanes) * cost, "direct-depthwise", correlation)


def winograd_choices(
    correlation: Correlation, lanes: int, for_weight: bool, form: Form | None = None
) -> Iterator[Choice]:
    """Winograd's algorithm with the cheapest tiles that are accurate enough, if it applies at all."""
    if all(phase.taps == 1 for axis in correlation.axes for phase in axis.phases):
        return
    if math.prod(len(axis.phases) for axis in correlation.axes) > 8 or correlation.groups > correlation.inputs * 8:
        return
    total, phases = 0.0, []
    for axes in itertools.product(*map(_phases, correlation.axes)):
        phase = correlation._replace(axes=axes)
        options = itertools.product(*map(_shortlist, axes))
        cost, best = min((_winograd_cost(phase, option, lanes, for_weight, form), option) for option in options)
        total += cost
        phases.append((phase, best))
    if total < math.inf:
        largest = max(phases, key=lambda pair: math.prod(tiling.points for tiling in pair[1]))
        yield Choice(total, _name(*largest), correlation, tuple(phases), form)


def _count(correlation: Correlation) -> tuple[int, int, int]:
    """The source's pixels, the target's, and the pairs of a target pixel and a tap."""
    batch, axes = correlation.batch, correlation.axes
    sources = batch * math.prod(axis.source_size for axis in axes)
    pixels = batch * math.prod(sum(phase.positions for phase in axis.phases) for axis in axes)
    pairs = batch * math.prod(sum(phase.positions * phase.taps for phase in axis.phases) for axis in axes)
    return sources, pixels, pairs


def _phases(axis: Axis) -> list[Axis]:
    return [axis._replace(phases=(phase,)) for phase in axis.phases]


def _shortlist(axis: Axis) -> list[Tiling]:
    """The tilings that take fewer products than every smaller one."""
    kept: list[Tiling] = []
    for tiling in sorted(tilings(axis), key=lambda tiling: tiling.points):
        if all(tiling.tiles * tiling.products < other.tiles * other.products for other in kept):
            kept.append(tiling)
    return kept


def _name(phase: Correlation, option: tuple[Tiling, ...]) -> str:
    used = [tiling for axis, tiling in zip(phase.axes, option, strict=True) if axis != Axis()]
    outputs, taps = "x".join(str(tiling.outputs) for tiling in used), "x".join(str(tiling.taps) for tiling in used)
    return f"winograd F({outputs}, {taps})"


def _winograd_cost(
    phase: Correlation, option: tuple[Tiling, ...], lanes: int, for_weight: bool, form: Form | None
) -> float:
    depth, height, width = option
    parts = len(depth.parts) * len(height.parts) * len(width.parts)
    points = depth.points * height.points * width.points
    error = rounding(option, phase.inputs, for_weight) * error_gain(option)
    vectors = phase.groups * math.ceil(phase.outputs / lanes)
    filter_bytes = points * parts * phase.inputs * vectors * lanes * 4
    if error > MAX_ERROR or filter_bytes > MAX_FILTER_BYTES:
        return math.inf
    tiles, channels, share = phase.batch * depth.tiles * height.tiles * width.tiles, parts * phase.inputs, 1.0
    if form is not None:
        rows, terms = (channels, min(tiles, ROUNDED_TILES)) if for_weight else (tiles, channels)
        if form.error * error_gain(option) > form.most_error:
            return math.inf
        share = form.share(rows, terms, phase.outputs)
        error = max(error, min(form.error, COARSE_ERROR) * error_gain(option))

    def sweeps(rows: int, columns: int) -> float:
        """The cost of transforming one vector of a tile that brings this many new rows and columns."""
        lines = rows * columns if depth.points > 1 else 0, depth.points * columns, depth.points * height.points
        return sum(count * axis.points * (2 + axis.points / 3) for count, axis in zip(lines, option, strict=True))

    products = depth.products * height.products * width.products * phase.inputs * share
    source = parts * math.ceil(phase.groups * phase.inputs / lanes) * sweeps(height.points, width.outputs)
    back = sweeps(height.outputs, width.outputs) * (RAGGED if phase.outputs % lanes else 1)
    target = vectors * (products * (1.2 if phase.outputs <= lanes else 1) + back)
    stores = PRODUCT * vectors * points * (parts * phase.inputs / 40 if for_weight else 1)
    panels = phase.groups * math.ceil(phase.outputs / (2 * lanes))
    strips = STRIP * (parts + panels) / min(width.tiles_per_grid, 4)
    filters = vectors * phase.inputs * (PACK * phase.taps + 1.5 * parts * sweeps(height.taps, width.taps))
    cost = LAUNCH + filters + tiles * (source + target + stores + strips)
    if lanes == 16:
        tile_vectors = points * (parts * math.ceil(phase.groups * phase.inputs / lanes) + vectors)
        spilt = min(max((filter_bytes + LEAST_TILES * tile_vectors * 64) / CACHE_BYTES - 0.5, 0), 1)
        cost += spilt * SPILL * (tiles * tile_vectors + filter_bytes / 64 * max(tiles / (4 * LEAST_TILES), 1) / 2)
    else:
        cost += tiles * (CROWDED_SOURCE * source + CROWDED_PRODUCTS * min(points / 64, 1) * vectors * products)
    return cost * (1 + REVIEW * (error / MAX_ERROR) ** 3)
