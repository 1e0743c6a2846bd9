"""When the Trainer steps each learning-rate scheduler."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from microdl.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer

_LENGTHS = ("total_steps", "T_max", "total_iters")  # what schedules that come to an end call their length
_MARGIN = 10  # a schedule that outlasts a fit by fewer epochs is taken to span several


class Schedules:
    """The Trainer's schedulers, each stepped as it needs."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._planned = trainer, trainer._planned_lengths

    def note_lengths(self) -> None:
        """Remember the lengths as the script gives them, which loading a checkpoint overwrites."""
        for scheduler in self._trainer.schedulers:
            for name in _LENGTHS:
                if type(scheduler).__module__.startswith("microdl.") and hasattr(scheduler, name):
                    self._planned.setdefault(scheduler, (name, getattr(scheduler, name)))

    def check(self, batches: int, steps: int, epochs: int) -> None:
        """Speak up about a schedule that is stepped by the epoch, but whose length looks like a number of steps."""
        for scheduler in self._stepped(by_step=False) if self._trainer.scheduler_interval is None else ():
            length = _length(scheduler) or _probed_length(scheduler, epochs, (epochs * batches, epochs * steps))
            if length and not scheduler.last_epoch and epochs + _MARGIN <= length <= epochs * batches:
                message = (
                    f"{type(scheduler).__name__} takes {length} steps, but is stepped once in each of {epochs} epochs. "
                    f"If that counts the optimizer's steps, pass scheduler_interval='step'; if epochs, pass 'epoch'"
                )
                if length in (epochs * batches, epochs * steps):
                    raise ValueError(message)
                warnings.warn(message, stacklevel=4)

    def fit_lengths(self, batches: int, steps: int, epochs: int) -> None:
        """Shorten each schedule that was sized for one process, or by the batch, to the steps of this run."""
        oversized = (epochs * batches, epochs * math.ceil(batches / self._trainer.accumulate))
        for scheduler in self._stepped(by_step=True):
            if scheduler in self._planned:
                name, planned = self._planned[scheduler]
                length = epochs * steps if planned in oversized else planned
                if length != getattr(scheduler, name) and length >= scheduler.last_epoch:
                    setattr(scheduler, name, length)
                    if scheduler.last_epoch or isinstance(scheduler, OneCycleLR):
                        scheduler.step(scheduler.last_epoch)
            elif steps != batches and not scheduler.last_epoch and _length(scheduler) == epochs * batches:
                raise ValueError(
                    f"{type(scheduler).__name__} takes {epochs * batches} steps, but with accumulation or ranks this "
                    f"run has {epochs * steps}: size it with microdl.training.steps_per_epoch"
                )

    def check_enough(self, steps_left: int) -> None:
        """Do not start a run that its one-cycle schedule would end with an error, unless a callback may stop it."""
        for cycle in self._stepped(by_step=True) if not self._trainer.callbacks else ():
            if isinstance(cycle, OneCycleLR) and (left := cycle.total_steps - cycle.last_epoch) < steps_left:
                raise ValueError(
                    f"OneCycleLR has {left} of its total_steps left, but this fit takes {steps_left}: "
                    "set trainer.scheduler to one of epochs * len(train) steps"
                )

    def after_step(self) -> None:
        for scheduler in self._stepped(by_step=True):
            scheduler.step()

    def after_epoch(self, results: Mapping[str, float], metrics: Sequence[str]) -> None:
        for scheduler in self._stepped(by_step=False):
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
                continue
            name = "loss" if scheduler.mode == "min" else next(iter(metrics), "a metric")
            if not isinstance(value := results.get(f"val_{name}", results.get(name)), int | float):
                numbers = [key for key, result in results.items() if isinstance(result, int | float)]
                raise ValueError(f"ReduceLROnPlateau(mode={scheduler.mode!r}) watches {name}, but got {numbers}")
            scheduler.step(value)

    def _stepped(self, by_step: bool) -> list[Any]:
        return [scheduler for scheduler in self._trainer.schedulers if self._by_step(scheduler) == by_step]

    def _by_step(self, scheduler: Any) -> bool:
        interval = self._trainer.scheduler_interval
        wanted = interval == "step" if interval else getattr(scheduler, "_per_batch", False)
        return wanted and not isinstance(scheduler, ReduceLROnPlateau)


def _length(scheduler: Any) -> int:
    """How many steps the schedule takes to end, or to make its one period or its last drop; 0 if that is unknown."""
    if parts := getattr(scheduler, "_schedulers", None):
        milestones = getattr(scheduler, "_milestones", None)
        return milestones[-1] + _length(parts[-1]) if milestones else max(map(_length, parts))
    if not type(scheduler).__module__.startswith("microdl."):
        return 0
    lengths = (getattr(scheduler, name, 0) for name in (*_LENGTHS, "T_0", "step_size", "anneal_epochs"))
    return max(*lengths, *getattr(scheduler, "milestones", ()))


def _probed_length(scheduler: Any, epochs: int, totals: Sequence[int]) -> int:
    """For a `LambdaLR`: the one of `totals` at which it has just faded out, or a step at which it still warms up."""
    function = scheduler.lr_lambdas[0] if type(scheduler) is LambdaLR else None
    if not inspect.isroutine(getattr(function, "func", function)):  # an object may count its calls
        return 0
    with suppress(Exception):  # it need not be defined past the last epoch
        factor, peak = scheduler.lr_lambdas[0], max(map(scheduler.lr_lambdas[0], range(epochs + 1)))
        for total in totals:
            halfway = factor(total // 2)
            if halfway > 0.2 * peak and abs(factor(total)) < 0.02 * halfway:
                return total
        return next((step for step in (min(totals) - 1, min(totals) // 2) if factor(step) > 2 * peak), 0)
    return 0
