"""Averaging a model's weights over the steps of training: equally (Izmailov et al., 2018) or exponentially."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from microdl._device import DeviceLike
from microdl._engine import no_grad
from microdl._ops.creation import tensor
from microdl._tensor import Tensor
from microdl.nn.modules.batchnorm import _BatchNorm
from microdl.nn.modules.module import Module
from microdl.optim.lr_scheduler._cycles import SWALR

__all__ = ["SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "update_bn"]

Average = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the average so far, the new value and the count so far
AverageAll = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]  # the same for lists, in place


def _equal_average(average: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return average + (new - average) / (count + 1)


def _in_place(avg_fn: Average) -> AverageAll:
    @no_grad()
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor) -> None:
        for average, new in zip(averages, values, strict=True):
            average.copy_(avg_fn(average, new, count))

    return update


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that keeps the share `decay` of the average at each update."""
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be in [0, 1], got {decay}")
    return lambda average, new, count: average.lerp(new, 1 - decay)


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageAll:
    """`get_ema_avg_fn`, as a `multi_avg_fn`."""
    return _in_place(get_ema_avg_fn(decay))


@no_grad()
def _take_in(averages: Sequence[Tensor], model: Module, update: AverageAll, count: Any, use_buffers: bool) -> None:
    """Take the model's parameters and then its buffers into `averages`. What cannot be averaged is copied."""
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    blended, values, kept, started = [], [], [], bool(count)
    names = [None] * len(parameters) + list(buffers)
    for name, average, live in zip(names, averages, [*parameters.values(), *buffers.values()], strict=True):
        new = live.detach().to(average.device, average.dtype)
        if not (started and average.is_floating_point() and (name is None or use_buffers)):
            average.copy_(new)
            continue
        blended.append(average)
        values.append(new)
        if name is not None:
            kept.append((name, average, new, average == new))
    if blended:
        update(blended, values, count)
    for name, average, new, constant in kept:
        if _is_direction(name, parameters):  # a shorter vector would understate the singular value
            average.div_(average.norm().clamp_min(1e-12))
        average.copy_(new.where(constant, average))  # rounding must not move a constant, nor an infinite mask turn NaN


def _is_direction(name: str, parameters: Container[str]) -> bool:
    """Whether this buffer is one of spectral norm's unit vectors, in its older form or as a parametrization."""
    return name.endswith(("._u", "._v")) or (name.endswith(("_u", "_v")) and f"{name[:-2]}_orig" in parameters)


class AveragedModel(Module):
    """A copy of `model`, as `module`, whose parameters are the average of those given to `update_parameters`.

    The average is equal unless there is an `avg_fn(average, new, count)` or its in-place form for lists,
    `multi_avg_fn`. Buffers are copied, or with `use_buffers` averaged too; integers and constants stay exact.
    """

    def __init__(
        self,
        model: Module,
        device: DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageAll | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel takes avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model).to(device=device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take the model's present values into the average."""
        update = self.multi_avg_fn or _in_place(self.avg_fn or _equal_average)
        averages = [*self.module.parameters(), *self.module.buffers()]
        _take_in(averages, model, update, self.n_averaged, self.use_buffers)
        self.n_averaged += 1


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike | None = None) -> None:
    """Measure the batch norms' statistics afresh, over the batches of `loader` or the first part of each."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    was_training = model.training
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        for batch in loader if momenta else ():
            model((batch[0] if isinstance(batch, (list, tuple)) else batch).to(device=device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)
