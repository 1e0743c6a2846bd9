"""When the Trainer steps each learning-rate scheduler."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from microdl.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau


class Schedules:
    """The Trainer's schedulers, each stepped as it needs."""

    def __init__(self, schedulers: Sequence[LRScheduler], interval: str | None) -> None:
        if interval not in (None, "step", "epoch"):
            raise ValueError(f"scheduler_interval must be 'step', 'epoch' or None, got {interval!r}")
        self._per_step: list[Any] = []
        self._per_epoch: list[Any] = []
        for scheduler in schedulers:
            wanted = interval == "step" if interval else getattr(scheduler, "_per_batch", False)
            per_step = wanted and not isinstance(scheduler, ReduceLROnPlateau)
            (self._per_step if per_step else self._per_epoch).append(scheduler)
        # The lengths as the script gives them, which loading a checkpoint overwrites.
        self._cycles = {each: each.total_steps for each in self._per_step if isinstance(each, OneCycleLR)}

    def fit_cycles(self, batches: int, steps: int, accumulate: int, epochs: int) -> None:
        """Shorten each one-cycle schedule that was sized for one process, or by the batch, to the steps of this run."""
        for cycle, planned in self._cycles.items():
            oversized = planned in (epochs * batches, epochs * math.ceil(batches / accumulate))
            total_steps = epochs * steps if oversized else planned
            if total_steps != cycle.total_steps and total_steps >= cycle.last_epoch:
                cycle.total_steps = total_steps
                cycle.step(cycle.last_epoch)

    def after_step(self) -> None:
        for scheduler in self._per_step:
            scheduler.step()

    def after_epoch(self, results: Mapping[str, float], metrics: Sequence[str]) -> None:
        for scheduler in self._per_epoch:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
                continue
            name = "loss" if scheduler.mode == "min" else next(iter(metrics), "a metric")
            if (value := results.get(f"val_{name}", results.get(name))) is None:
                raise ValueError(f"ReduceLROnPlateau(mode={scheduler.mode!r}) watches {name}, but got {list(results)}")
            scheduler.step(value)
