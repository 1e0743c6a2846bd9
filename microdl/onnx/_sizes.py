"""Numbers that follow the free axes, and the search for the formula that gives each of them.

A model does its arithmetic on sizes in Python, where no tracer sees it. So it is traced at many sizes, and a number
that differs between the traces is explained by the simplest formula that fits them all, in sizes that the graph
already has.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Recipe = Callable[[], Any]  # adds the nodes for a number, and returns its int64 Value
_Term = tuple[np.ndarray, Recipe]

_DIVISORS = [*range(2, 17), 20, 24, 28, 32, 64, 128, 256]
_MOST_SIZES = 96  # compound terms are made of this many of the latest sizes; products of fewer


def _lifted(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (
        lambda self, other: number(function(self.samples, samples_of(other))),
        lambda self, other: number(function(other, self.samples)),
    )


class Free:
    """A number that differs from trace to trace. Arithmetic whose result does not gives a plain number."""

    def __init__(self, samples: np.ndarray) -> None:
        self.samples = samples

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Free) and np.array_equal(self.samples, other.samples)

    def __hash__(self) -> int:
        return hash(tuple(self.samples.tolist()))

    __add__, __radd__ = _lifted(operator.add)
    __sub__, __rsub__ = _lifted(operator.sub)
    __mul__, __rmul__ = _lifted(operator.mul)
    __floordiv__, __rfloordiv__ = _lifted(operator.floordiv)


def number(samples: Any) -> Any:
    """A Free, or the plain number if it is the same in every trace."""
    samples = np.asarray(samples)
    return samples[0].item() if samples.tobytes() == samples[:1].tobytes() * len(samples) else Free(samples)


def samples_of(value: Any) -> np.ndarray:
    """The values of a Free or of a plain number."""
    return value.samples if isinstance(value, Free) else np.asarray(value)


def is_free(*values: Any) -> bool:
    """Whether any of the values, or of the items in those that are lists or tuples, is a Free."""
    return any(is_free(*each) if isinstance(each, list | tuple) else isinstance(each, Free) for each in values)


class Formulas:
    """The sizes that the graph can compute so far."""

    def __init__(self) -> None:
        self._known: dict[Free, Recipe] = {}

    def learn(self, size: Free, recipe: Recipe) -> None:
        """Of sizes that are equal in every trace, the latest stands for all: it is likely the one that was meant."""
        self._known.pop(size, None)
        self._known[size] = recipe

    def knows(self, size: Free) -> bool:
        """Whether it needs no search."""
        return size in self._known

    def explain(self, wanted: Free) -> Any:
        """The Value that computes `wanted`, or None."""
        samples = wanted.samples.astype(np.float64)
        if (whole := _whole(samples, 0)) is not None:
            return self._integer(whole)
        with np.errstate(all="ignore"):  # fractions come from dividing by a size or its root, or dividing one
            for power, scale in itertools.product((1, -1, 2, -2), (1, 2, 4)):
                whole = _whole(scale * samples**power, 3e-7)
                if whole is not None and (samples > 0).all() and (found := self._integer(whole)) is not None:
                    return (found.cast(np.float64) / scale)("Pow", 1 / power)
        return None

    def _integer(self, samples: np.ndarray) -> Any:
        if (wanted := Free(samples)) not in self._known:
            for terms, divisors in self._candidates(samples):
                if recipe := _fitted(samples, terms, divisors):
                    self._known[wanted] = functools.cache(recipe)
                    break
            else:
                return None
        return self._known[wanted]()

    def _candidates(self, wanted: np.ndarray) -> Iterator[tuple[list[_Term], Sequence[int]]]:
        """Terms to fit, and the divisors to try with them, from the simplest on."""
        sizes = [(size.samples, recipe) for size, recipe in reversed(self._known.items())]
        latest = sizes[:_MOST_SIZES]
        yield sizes, [1]
        groups = [group for count in (2, 3, 4) for group in itertools.combinations(latest[: 192 // count**2], count)]
        products = [_combined(operator.mul, *group) for group in (*groups, *zip(latest, latest, strict=True))]
        yield products, [1]
        yield sizes, _DIVISORS
        pairs = itertools.product((operator.sub, operator.add), itertools.combinations(latest, 2))
        yield [_combined(function, *pair) for function, pair in pairs], [1, 2]
        yield [_remainder(*each) for each in itertools.product(latest, (1, -1), _DIVISORS)], [1, 2]
        yield [_rounded(*each) for each in itertools.product(latest, (1, -1), _DIVISORS)], [1]
        yield products, _DIVISORS
        yield [_clamped(size, upward, np.ptp(wanted)) for size in sizes for upward in (False, True)], [1]


def _whole(samples: np.ndarray, tolerance: float) -> np.ndarray | None:
    nearest = samples.round()
    fits = (abs(nearest) < 2**48).all() and (abs(samples - nearest) <= tolerance * abs(nearest)).all()
    return nearest.astype(np.int64) if fits else None


def _combined(function: Callable[[Any, Any], Any], *terms: _Term) -> _Term:
    samples, recipes = zip(*terms, strict=True)
    return functools.reduce(function, samples), lambda: functools.reduce(function, (each() for each in recipes))


def _remainder(term: _Term, sign: int, divisor: int) -> _Term:
    return sign * term[0] % divisor, lambda: term[1]() * sign % divisor


def _rounded(term: _Term, sign: int, divisor: int) -> _Term:
    return sign * term[0] // divisor, lambda: term[1]() * sign // divisor


def _clamped(term: _Term, upward: bool, spread: int) -> _Term:
    samples, recipe = term
    limit = int(samples.max() - spread if upward else samples.min() + spread)
    clamped = np.maximum(samples, limit) if upward else np.minimum(samples, limit)
    return clamped, lambda: recipe().cast(np.float64)("Max" if upward else "Min", limit).cast(np.int64)


def _fitted(wanted: np.ndarray, terms: list[_Term], divisors: Sequence[int]) -> Recipe | None:
    """The plainest `(slope * term + offset) // divisor` that gives `wanted` in every trace."""
    if not terms:
        return None
    table, rows = np.array([samples for samples, _ in terms]), np.arange(len(terms))  # (terms, traces)
    top, bottom = table.argmax(1), table.argmin(1)
    rise, run = wanted[top] - wanted[bottom], np.maximum(table[rows, top] - table[rows, bottom], 1)
    fits = []
    for divisor in divisors:
        slopes = np.rint(rise * divisor / run).astype(np.int64)
        rests = divisor * wanted - slopes[:, None] * table
        least, most = rests.max(1), rests.min(1) + divisor - 1
        for row in np.flatnonzero((least <= most) & (np.gcd(slopes, divisor) == 1)):
            slope, offsets = int(slopes[row]), range(least[row], most[row] + 1)
            oddness, offset = min(({0: 0, divisor - 1: 1}.get(each % divisor, 2), each) for each in offsets)
            fits.append((oddness, abs(slope), divisor, abs(offset), row, slope, offset))
    if not fits:
        return None
    *_, divisor, _, row, slope, offset = min(fits)

    def recipe() -> Any:
        value = terms[row][1]()
        value = value if slope == 1 else value * slope
        value = value + offset if offset else value
        return value if divisor == 1 else value // divisor

    return recipe
