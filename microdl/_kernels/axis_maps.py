"""Linear maps along one axis of space: the windows of a pooling, an interpolation, a padding.

A map is a small record of plain values, so that it can key a cache and be stored in a graph. It expands to a sparse
table, and the kernels know only tables.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Rows = tuple[np.ndarray, np.ndarray]  # sources and weights, which broadcast to (length, taps)
MAX_TAPS = 2**26  # along one axis; its table then takes about 2 GB


@dataclass(frozen=True)
class AxisMap:
    """From `size` positions to `length` positions, each a weighted sum of a few sources."""

    size: int
    length: int

    def rows(self) -> Rows:
        """Each position's sources and their weights. A tap whose weight is 0 is not read."""
        raise NotImplementedError

    def taps(self) -> int:
        """How many entries `rows` has in all, to within a small factor."""
        return self.size + self.length


@dataclass(frozen=True)
class Sliding(AxisMap):
    """Evenly spaced windows. Their sums are divided by a number, or by the count of taps "inside" or "padded"."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool  # already accounted for in `length`
    divisor: int | str

    def rows(self) -> Rows:
        sources = np.arange(self.length)[:, None] * self.stride - self.padding + np.arange(self.kernel) * self.dilation
        inside = (sources >= 0) & (sources < self.size)
        if isinstance(self.divisor, int):
            return sources, inside / self.divisor
        counted = inside if self.divisor == "inside" else sources < self.size + self.padding
        return sources, inside / np.maximum(counted.sum(1, keepdims=True), 1)

    def taps(self) -> int:
        return self.size + self.length * self.kernel


@dataclass(frozen=True)
class Adaptive(AxisMap):
    """The averages of `length` windows that cover the axis as evenly as whole positions allow."""

    def rows(self) -> Rows:
        edges = np.arange(self.length + 1)[:, None] * self.size
        start, stop = edges[:-1] // self.length, -(-edges[1:] // self.length)
        sources = start + np.arange((stop - start).max())
        return sources, (sources < stop) / (stop - start)


@dataclass(frozen=True)
class Padding(AxisMap):
    """The axis, begun `before` positions early and continued by the mode "reflect", "replicate" or "circular"."""

    before: int
    mode: str

    def rows(self) -> Rows:
        sources, last = np.arange(self.length)[:, None] - self.before, self.size - 1
        if self.mode == "reflect":
            sources = last - abs(last - abs(sources))
        elif self.mode == "circular":  # what is cropped does not come round again
            start, stop = max(-self.before, 0), min(self.length - self.before, self.size)
            sources = start + (sources - start) % (stop - start)
        return sources.clip(0, last), np.ones(1)


@dataclass(frozen=True)
class Interpolation(AxisMap):
    """Samples taken `step` apart, by the mode "nearest", "nearest-exact", "linear" or "cubic"."""

    step: float
    mode: str
    align_corners: bool
    antialias: bool

    def rows(self) -> Rows:
        position = np.arange(self.length)[:, None]
        if self.mode.startswith("nearest"):  # in float32, so that a tie falls on the side it does in PyTorch
            centre = (position + 0.5 * (self.mode == "nearest-exact")).astype(np.float32) * np.float32(self.step)
            return centre.astype(np.int64).clip(0, self.size - 1), np.ones(1)
        centre = (
            position * self.step if self.align_corners and not self.antialias else (position + 0.5) * self.step - 0.5
        )
        width = max(self.step, 1.0) if self.antialias else 1.0  # a wider filter takes out what the result cannot hold
        reach = int(np.ceil(width * (1 if self.mode == "linear" else 2)))
        sources = np.floor(centre).astype(np.int64) + np.arange(1 - reach, 1 + reach)
        weights = self._filter(abs(sources - centre) / width)
        if self.antialias:
            weights *= (sources >= 0) & (sources < self.size)
            weights /= weights.sum(1, keepdims=True)
        return sources.clip(0, self.size - 1), weights

    def _filter(self, distance: np.ndarray) -> np.ndarray:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        slope = -0.5 if self.antialias else -0.75  # of Keys' cubic, at a distance of 1
        near = (distance - 1) * ((slope + 2) * distance**2 - distance - 1)
        far = slope * (distance - 1) * (distance - 2) ** 2
        return np.where(distance <= 1, near, far * (distance < 2))


class Table(NamedTuple):
    """A sparse matrix by rows: row i has the entries from starts[i] up to starts[i + 1]."""

    starts: np.ndarray  # (rows + 1,) int64
    sources: np.ndarray  # (entries,) int64
    weights: np.ndarray  # (entries,) float64
    taps: np.ndarray  # (entries,) int64: each entry's place in its row, before any transposing
    width: int  # the most entries in a row, before any transposing
    longest: int  # the same, as the table stands

    def padded(self) -> Rows:
        """Sources and weights as (rows, taps). A short row repeats its last source, with a weight of 0."""
        entries = self.starts[:-1, None] + np.arange(max(self.longest, 1))
        stops = self.starts[1:, None]
        kept = np.minimum(entries, stops - 1)
        return np.append(self.sources, 0)[kept], np.append(self.weights, 0)[kept] * (entries < stops)


def _expand(axis: AxisMap, transposed: bool) -> Table:
    sources, weights = np.broadcast_arrays(*axis.rows())
    read = (weights != 0) & (sources >= 0) & (sources < axis.size)  # native code trusts the table
    rows, sources, weights, taps = read.nonzero()[0], sources[read], weights[read], read.cumsum(1)[read] - 1
    if transposed:
        order = sources.argsort(kind="stable")
        rows, sources, weights, taps = sources[order], rows[order], weights[order], taps[order]
    starts = rows.searchsorted(np.arange((axis.size if transposed else axis.length) + 1))
    return Table(starts, sources, weights, taps, int(taps.max(initial=0)) + 1, int(np.diff(starts).max()))


# The longer the tables, the fewer are kept, so that ever-changing sizes cannot fill the memory.
_short, _long, _vast = (functools.lru_cache(count)(_expand) for count in (256, 16, 2))


def table_of(axis: AxisMap, transposed: bool = False) -> Table:
    """The map's matrix, or its transpose."""
    taps = axis.taps()
    return (_short if taps < 2**13 else _long if taps < 2**19 else _vast)(axis, transposed)
