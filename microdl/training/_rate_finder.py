"""The range test for a learning rate (Smith, 2015): train briefly while the rate grows, and watch the loss."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from microdl.nn.modules.module import Module
from microdl.training._feed import WHY_EMPTY, Feed
from microdl.training._guard import NonFiniteError
from microdl.training._plots import plot_rates
from microdl.training._progress import Progress, notebook
from microdl.utils.data._seeding import random_state, set_random_state
from microdl.utils.data.dataloader import Part

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from microdl.training._trainer import Trainer

_MEMORY = 0.8  # of the moving average that smooths the losses
_DIVERGED = 3  # how far the loss may rise above its lowest, in units of the first loss


@dataclass
class RateCurve:
    """What `Trainer.find_rate` saw. The `suggestion` is a tenth of the rate at which the smoothed loss was lowest."""

    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)
    suggestion: float

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the loss against the rate, and save the figure to `path` if given. Needs matplotlib."""
        return plot_rates(self.rates, self.losses, self.suggestion, path)


def find_rate(
    trainer: Trainer, feed: Feed, path: str | os.PathLike[str] | None, start: float, end: float, steps: int
) -> RateCurve:
    """`Trainer.find_rate`."""
    if not (0 < start < end < math.inf and isinstance(steps, int) and steps > 1):
        raise ValueError(f"find_rate needs 0 < start < end and at least 2 steps, got {start=}, {end=} and {steps=}")
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    ratios = [float(group["lr"] / groups[0]["lr"]) if groups[0]["lr"] else 1.0 for group in groups]
    rates: list[float] = []
    losses: list[float] = []
    with (
        _undone(trainer),
        closing(_endless(feed)) as parts,
        Progress("finding a rate", steps, 0, trainer._shown) as progress,
        suppress(NonFiniteError),
    ):
        average = 0.0
        for step, (window, _, samples) in zip(range(steps), trainer._windows(parts), strict=False):
            rate = start * (end / start) ** (step / (steps - 1))
            for group, ratio in zip(groups, ratios, strict=True):
                group["lr"] = rate * ratio
            values = trainer._take_step(window, samples, None, [])[0].of_all_ranks().means()
            trainer._guard.read()
            if (loss := values.get("loss")) is None:
                raise ValueError(f"find_rate needs train_step to return a 'loss', got {list(values)}")
            if math.isfinite(loss):  # a batch whose targets are all ignored has none
                average = _MEMORY * average + (1 - _MEMORY) * loss
                rates.append(rate)
                losses.append(average / (1 - _MEMORY ** len(rates)))
                progress.advance(1, samples, lambda: {"lr": rates[-1], "loss": losses[-1]})
                if losses[-1] - min(losses) > _DIVERGED * abs(losses[0]):
                    break
    if not losses:
        raise ValueError(f"find_rate saw no finite loss: look for NaN in the data, or perhaps {WHY_EMPTY}")

    curve = RateCurve(rates, losses, rates[losses.index(min(losses))] / 10)
    if trainer._shown:
        trainer.print(f"the loss was lowest at a rate of {10 * curve.suggestion:.2g}: try {curve.suggestion:.2g}")
    if path is not None or notebook() is not None:
        curve.plot(path)
    return curve


def _endless(feed: Feed) -> Generator[Part, None, None]:
    for epoch in count():
        empty = True
        with closing(feed.parts(0, epoch)) as parts:
            for part in parts:
                empty = False
                yield part
        if empty:
            return


@contextmanager
def _undone(trainer: Trainer) -> Iterator[None]:
    """Train in the block, then put back the weights, gradients, modes, optimizers and random numbers."""
    modules = [each for each in (trainer.model, trainer.loss_fn) if isinstance(each, Module)]
    parameters = [*(each for module in modules for each in module.parameters()), *trainer._other_parameters()]
    buffers = [each for module in modules for each in module.buffers()]
    values = [(tensor, tensor.detach().clone()) for tensor in (*parameters, *buffers)]
    gradients = [parameter.grad for parameter in parameters]
    holders: list[Any] = [*trainer.optimizers, *modules]
    states = [(holder, copy.deepcopy(holder.state_dict())) for holder in holders]
    generators = random_state()
    trainer._modes.note()
    with trainer._modes.evaluating():  # for its lock, and because it puts each layer's mode back
        try:
            trainer._modes.train()
            for parameter in parameters:
                parameter.grad = None
            yield
        finally:
            for holder, state in states:
                holder.load_state_dict(state)
            for tensor, value in values:
                tensor.detach().copy_(value)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            set_random_state(generators)
