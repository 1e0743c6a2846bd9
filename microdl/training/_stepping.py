"""From losses to new weights: accumulating, checking, averaging over ranks and clipping."""

from __future__ import annotations

from dataclasses import dataclass, field

from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.distributed._tensors import sum_gradients
from microdl.nn.utils import clip_grad_norm_
from microdl.optim import Optimizer
from microdl.training._guard import Guard


@dataclass
class Step:
    """One optimizer step in the making, from one batch or several."""

    name: str  # for errors
    guard: Guard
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

        self.guard.check("the loss", self.name, total)
        if current_job().size > 1:
            sum_gradients(parameters)
        if self.clip_grad_norm is not None:
            clip_grad_norm_(parameters, self.clip_grad_norm)
        with self.guard.updating(parameters):
            for optimizer in optimizers:
                optimizer.step()
