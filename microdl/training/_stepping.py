"""From losses to new weights: accumulation, the check for non-finite values, averaging, clipping, schedules."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.distributed._tensors import sum_gradients
from microdl.nn.utils import clip_grad_norm_
from microdl.optim import Optimizer
from microdl.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau


class NonFiniteError(FloatingPointError, RuntimeError):
    """Training stopped because a loss, a gradient or a weight became NaN or infinite."""


@dataclass
class Step:
    """One optimizer step in the making, from one batch or several."""

    name: str  # for errors
    clip_grad_norm: float | None
    weight: float = 1.0  # the present batch's share of the step's samples on all ranks
    last: bool = True  # whether the present batch is this rank's last in the step
    batch: int = 0  # its number in the step
    _losses: dict[tuple[Optimizer, ...], tuple[int, Tensor]] = field(default_factory=dict)  # last batch, and the sum

    @property
    def optimized(self) -> bool:
        return bool(self._losses)

    def optimize(self, loss: Tensor, optimizers: tuple[Optimizer, ...], only: bool, retain_graph: bool) -> None:
        """Add the gradient of `loss`, and step after the last batch. `only` keeps it from other parameters."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"the loss must be a Tensor of one number, its mean over the batch, got {got}")
        batch, earlier = self._losses.get(optimizers, (-1, None))
        if batch == self.batch and not (self.last and batch == 0):
            raise RuntimeError("with accumulate above 1, each optimizer can be given only one loss for each batch")
        if earlier is None or batch == self.batch:
            earlier = None
            for optimizer in optimizers:
                optimizer.zero_grad()
        parameters = [parameter for each in optimizers for parameter in each._parameters() if parameter.requires_grad]
        loss = loss if self.weight == 1 else loss * self.weight
        loss.backward(retain_graph=retain_graph, inputs=parameters if only else None)
        total = loss.detach() if earlier is None else earlier + loss.detach()
        self._losses[optimizers] = self.batch, total
        if not self.last:
            return

        job = current_job()
        self.check("the loss", sum(job.gather(total.item(), "checking the loss")))  # the step's one read of the device
        if job.size > 1:
            sum_gradients(parameters)
        if self.clip_grad_norm is not None:
            clip_grad_norm_(parameters, self.clip_grad_norm)
        for optimizer in optimizers:
            optimizer.step()

    def check(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise NonFiniteError(
                f"{what} is {value} at {self.name}, so training stops. "
                "Look for a learning rate that is too high, or for NaN in the data"
            )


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
