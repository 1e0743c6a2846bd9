"""Choosing the sizes at which to trace a model.

They must tell apart the formulas that the model's sizes might follow, so they cover every remainder near the example
and reach well beyond it. A size at which the model raises is none that it will be given: a U-Net may take only
multiples of 16.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from microdl.onnx._builder import OnnxExporterError

Sizes = dict[str, int]  # for each free axis, by its label

_BATCH_SIZES = (2, 3, 5, 7, 11)  # not 1, at which broadcasting and squeezing behave differently
_STEPS = [*(2**power for power in range(9)), 3, 5, 7, 14]
_REMAINDERS = 16
_LEAST_SIZES = 4


def traces_of(
    trace_at: Callable[[Sizes], Any], example: Sizes, axes: Mapping[str, int], batch: str | None
) -> list[Any]:
    """The model's traces at the example's sizes and many others. `axes` has each label's place in its input.

    The axis `batch`, each step along which is costly, takes only a few small sizes.
    """
    prober = _Prober(trace_at, example, {batch: _BATCH_SIZES[0]} if batch else {})
    choices = [[{batch: size} for size in _BATCH_SIZES]] if batch else []
    prober.works(example)
    # Axes that cannot change alone may together, as those of a picture and its mask do.
    stuck = [label for label in example if label != batch]
    for kinds in ({label: label for label in axes}, axes, dict.fromkeys(axes)):
        for kind in dict.fromkeys(kinds.values()):
            group = [label for label in stuck if kinds[label] == kind]
            if group and (found := prober.choices(group)):
                choices.append(found)
                stuck = [label for label in stuck if label not in group]
    stream = random.Random(0)
    rounds = max(map(len, choices), default=0) * (2 if len(choices) > 1 and max(map(len, choices)) < 8 else 1)
    columns = [stream.sample((each * rounds)[:rounds], rounds) for each in choices]
    for row in zip(*columns, strict=True):
        prober.works({label: size for sizes in row for label, size in sizes.items()})
    traced = {sizes: trace for sizes, trace in prober.traces.items() if trace is not None}
    for label, sizes in zip(example, zip(*traced, strict=True), strict=True):
        if len(set(sizes)) < _LEAST_SIZES:
            raise OnnxExporterError(
                f"the axis {label!r} cannot be free: the model ran only where it was one of {sorted(set(sizes))}"
            ) from prober.failure
    return list(traced.values())


class _Prober:
    def __init__(self, trace_at: Callable[[Sizes], Any], example: Sizes, usual: Sizes) -> None:
        self.trace_at = trace_at
        self.failure: Exception | None = None
        self.base = {label: max(size, 2) for label, size in example.items()} | usual
        self.traces: dict[tuple[int, ...], Any] = {}
        if not self.works({}):
            trace_at(example)  # if the model fails on the example itself, that is the error to show
            raise OnnxExporterError(f"the model does not run at the sizes {self.base}") from self.failure

    def works(self, changes: Sizes) -> bool:
        sizes = self.base | changes
        if (key := tuple(sizes.values())) not in self.traces:
            self.traces[key] = None
            try:
                self.traces[key] = self.trace_at(sizes) if min(key, default=2) > 1 else None
            except (OnnxExporterError, MemoryError):
                raise
            except Exception as error:
                self.failure = error.with_traceback(None)  # whose frames would hold the activations
        return self.traces[key] is not None

    def choices(self, labels: Sequence[str]) -> list[Sizes]:
        """Sizes near the example that axes may take, in proportion. A few far from it are traced on the way."""
        middle = math.gcd(*(self.base[label] for label in labels))

        def moved(offset: int) -> Sizes:
            return {label: self.base[label] // middle * (middle + offset) for label in labels}

        for step in _STEPS:
            count = max(_REMAINDERS // step, _LEAST_SIZES)
            down, up = (self.works(moved(sign * step)) for sign in (-1, 1))
            if up and self.works(moved(2 * step)) and self.works(moved(3 * step)):
                for far in (middle // 2 + 37, middle + 98):  # so that even the most shrunken size changes
                    self.works(moved(-(-far // step) * step))
                first = -min(count // 2, middle // 2 // step) * down
                stream, reach = random.Random(str(labels)), max(max(middle // 2, 64) // step, count)
                scattered = [stream.randint(first, reach) for _ in range(count // 2)]  # for the larger remainders
                return [moved(step * each) for each in (*range(first, first + count), *scattered)]
            if down and self.works(moved(-2 * step)) and self.works(moved(-3 * step)):  # the example is near a limit
                self.works(moved(-(middle // 2 // step) * step))
                return [moved(-step * each) for each in range(count) if middle - step * each > 1]
        return []
