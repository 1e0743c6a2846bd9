"""From losses to new weights: accumulating, checking, averaging over ranks and clipping."""

from __future__ import annotations

import math
from dataclasses import dataclass

from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.distributed._tensors import sum_gradients
from microdl.nn.functional._listening import LossCall, heard
from microdl.nn.utils import clip_grad_norm_
from microdl.optim import Optimizer
from microdl.training._guard import Guard
from microdl.training._numbers import Number, plus, weighted
from microdl.training._tally import count_targets, is_summed

_Optimizers = tuple[Optimizer, ...]


@dataclass
class _Pending:
    """The gradient that some optimizers have gathered so far."""

    unit: float  # the targets in a sample, by which shares are kept near 1
    batch: int = -1  # the last that added to it
    loss: Number = 0.0  # a sum, only to see if it is finite
    shares: Number = 0.0
    is_mean: bool = True


class Step:
    """One optimizer step in the making, from one batch or several.

    Each batch's loss counts by what it is a mean of. With class weights or ignored targets, the step's total of that
    is known only after its last batch, so the gradient is scaled once more then.
    """

    def __init__(self, name: str, guard: Guard, clip_grad_norm: float | None, samples: int, batches: int) -> None:
        """`name` is for errors. `samples` counts those of all ranks, and `batches` this rank's."""
        self.name, self.optimized = name, False
        self._guard, self._clip_grad_norm, self._all_samples, self._batches = guard, clip_grad_norm, samples, batches
        self._batch = -1
        self._pending: dict[_Optimizers, _Pending] = {}

    def next_batch(self, samples: int) -> None:
        """Move on to a batch of this many samples."""
        self._batch, self._samples, self._calls_used = self._batch + 1, samples, 0

    def optimize(self, loss: Tensor, optimizers: _Optimizers, only: bool, retain_graph: bool) -> None:
        """Add the gradient of `loss`, and step after the last batch. `only` keeps it from other parameters."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"the loss must be a Tensor of one number, its mean over the batch, got {got}")
        calls, self.optimized = heard(LossCall), True
        count, targets = count_targets(calls[self._calls_used :]) or (self._samples, self._samples)
        self._calls_used = len(calls)
        if optimizers not in self._pending:
            self._pending[optimizers] = _Pending(targets / self._samples if self._samples else 1)
            for optimizer in optimizers:
                optimizer.zero_grad()
        pending = self._pending[optimizers]
        if pending.batch == self._batch:
            raise RuntimeError("with accumulate above 1, each optimizer can be given only one loss for each batch")

        alone = current_job().size == 1
        pending.batch, pending.is_mean = self._batch, not (is_summed(loss) or (alone and self._batches == 1))
        count = count if self._samples else 0  # a borrowed batch
        share = count / (pending.unit * self._all_samples) if pending.is_mean else count != 0
        pending.loss, pending.shares = plus(pending.loss, weighted(loss, count)), plus(pending.shares, share)
        if isinstance(share, Tensor) or share or not alone:  # other ranks may wait for this one inside backward
            inputs = _trained(optimizers) if only else None
            loss.backward(_seed(loss, share), retain_graph=retain_graph, inputs=inputs)
        if self._batch == self._batches - 1:
            self._update(optimizers)

    def finish(self) -> None:
        """Step the optimizers that had a loss, but none for the last batch."""
        for optimizers in list(self._pending):
            self._update(optimizers)

    def _update(self, optimizers: _Optimizers) -> None:
        pending, parameters, job = self._pending.pop(optimizers), _trained(optimizers), current_job()
        self._guard.check("the loss", self.name, pending.loss)
        if pending.is_mean:
            total = pending.shares
            if job.size > 1:
                total = sum(job.gather(float(total) * pending.unit, "adding weights")) / pending.unit
            if isinstance(total, Tensor):
                _divide_gradients(parameters, total.masked_fill(total == 0, 1))
            elif total and not math.isclose(total, 1):
                _divide_gradients(parameters, total)
        if job.size > 1:
            sum_gradients(parameters)
        if self._clip_grad_norm is not None:
            clip_grad_norm_(parameters, self._clip_grad_norm)
        for optimizer in optimizers:
            self._guard.step(optimizer)


def _seed(loss: Tensor, share: Number) -> Tensor | None:
    """The gradient of the loss itself, by which all the others are scaled."""
    if isinstance(share, Tensor):
        return share.to(loss).view(loss.shape)
    return None if share == 1 else loss.new_full(loss.shape, share)


def _trained(optimizers: _Optimizers) -> list[Tensor]:
    return [parameter for each in optimizers for parameter in each._parameters() if parameter.requires_grad]


def _divide_gradients(parameters: list[Tensor], divisor: Number) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.div_(divisor)
