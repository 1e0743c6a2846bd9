"""Schedules that swing the rate between two values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from microdl.optim.lr_scheduler._base import LRScheduler, check_choice, per_group, share_options, share_with_new_groups
from microdl.optim.optimizer import Optimizer

PerGroup = float | Sequence[float]


def _line(start: float, end: float, done: float) -> float:
    return start + (end - start) * done


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


class CosineAnnealingLR(LRScheduler):
    """Lower the rate to `eta_min` along half a cosine wave of `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        if T_max <= 0:
            raise ValueError(f"T_max must be positive, got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        # Built on the present rates, so that schedules combine and a rate set by hand carries on.
        if self.last_epoch == 0:
            return self._rates()
        now, before = (_cosine(1, 0, epoch / self.T_max) for epoch in (self.last_epoch, self.last_epoch - 1))
        if before == 0:  # climbing out of a trough, where no ratio exists
            return [rate + (base - self.eta_min) * now for rate, base in zip(self._rates(), self.base_lrs, strict=True)]
        return [_line(self.eta_min, rate, now / before) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine decay that starts again after `T_0` epochs, each period `T_mult` times as long as the last.

    `step` also takes a fractional epoch.
    """

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not all(isinstance(count, int) and count >= 1 for count in (T_0, T_mult)):
            raise ValueError(f"T_0 and T_mult must be positive integers, got {T_0} and {T_mult}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        self.T_i, self.T_cur = self.T_0, self.last_epoch % self.T_0 if self.T_mult == 1 else self.last_epoch
        while self.T_cur >= self.T_i:
            self.T_i, self.T_cur = self.T_i * self.T_mult, self.T_cur - self.T_i
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]


class SWALR(LRScheduler):
    """Move the rate to `swa_lr` over `anneal_epochs`, along a "cos" or "linear" curve, and hold it there."""

    def __init__(
        self, optimizer: Optimizer, swa_lr: PerGroup, anneal_epochs: int = 10, anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._attach(optimizer, last_epoch)
        check_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be an integer of at least 0, got {anneal_epochs}")
        self.anneal_epochs, self.anneal_strategy = anneal_epochs, anneal_strategy
        for group, rate in zip(optimizer.param_groups, per_group(optimizer, "swa_lr", swa_lr), strict=True):
            group["swa_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        # Built on the present rates, as it takes over from another schedule.
        now, before = self._left(self.last_epoch), self._left(max(self.last_epoch - 1, 0))
        return [_line(group["swa_lr"], group["lr"], now and now / before) for group in self.optimizer.param_groups]

    def _adopt_new_groups(self) -> None:
        share_options(self, "swa_lr")
        super()._adopt_new_groups()

    def _left(self, epoch: int) -> float:
        """The share of the way that remains."""
        curve = _cosine if self.anneal_strategy == "cos" else _line
        return curve(1, 0, epoch / self.anneal_epochs) if epoch < self.anneal_epochs else 0


class _Cycle(LRScheduler):
    """A per-batch schedule that can move the momentum, or Adam's first beta, against the rate."""

    _per_batch = True

    def __init__(
        self, optimizer: Optimizer, last_epoch: int, cycle_momentum: bool, base_momentum: PerGroup,
        max_momentum: PerGroup, **bounds: Sequence[float],
    ) -> None:  # fmt: skip
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            if not {"momentum", "betas"} & optimizer.defaults.keys():
                raise ValueError(f"{type(optimizer).__name__} has no momentum to cycle: pass cycle_momentum=False")
            bounds["base_momentum"] = per_group(optimizer, "base_momentum", base_momentum)
            bounds["max_momentum"] = per_group(optimizer, "max_momentum", max_momentum)
        if last_epoch == -1:
            for number, group in enumerate(optimizer.param_groups):
                group.update({name: values[number] for name, values in bounds.items()})
        super().__init__(optimizer, last_epoch)

    def _momentum(self, base: float, peak: float) -> float:
        raise NotImplementedError

    def _set_rates(self, rates: Sequence[float]) -> None:
        super()._set_rates(rates)
        if self.cycle_momentum:
            share_options(self, "base_momentum", "max_momentum")
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = self._momentum(group["base_momentum"], group["max_momentum"])
            if "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum


class OneCycleLR(_Cycle):
    """Raise the rate from max_lr / div_factor to `max_lr`, then lower it to its first value / final_div_factor.

    Step it after every batch. The run has `total_steps`, or `epochs` times `steps_per_epoch`, and the rise takes the
    first `pct_start` of them. With `three_phase`, a fall as long as the rise comes before the final one.
    """

    def __init__(
        self, optimizer: Optimizer, max_lr: PerGroup, total_steps: int | None = None, epochs: int | None = None,
        steps_per_epoch: int | None = None, pct_start: float = 0.3, anneal_strategy: str = "cos",
        cycle_momentum: bool = True, base_momentum: PerGroup = 0.85, max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0, final_div_factor: float = 1e4, three_phase: bool = False, last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._attach(optimizer, last_epoch)
        counts = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise ValueError(f"give total_steps, or epochs and steps_per_epoch, as positive integers; got {counts}")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be in [0, 1], got {pct_start}")
        check_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        self.total_steps = math.prod(count for count in counts if count)
        self.pct_start, self.anneal_strategy, self.three_phase = pct_start, anneal_strategy, three_phase
        peaks = per_group(optimizer, "max_lr", max_lr)
        firsts = [peak / div_factor for peak in peaks]
        lasts = [first / final_div_factor for first in firsts]
        super().__init__(
            optimizer, last_epoch, cycle_momentum, base_momentum, max_momentum,
            initial_lr=firsts, max_lr=peaks, min_lr=lasts,
        )  # fmt: skip

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR was stepped {self.last_epoch} times, but total_steps is {self.total_steps}")
        return [
            self._at(group["initial_lr"], group["max_lr"], group["min_lr"]) for group in self.optimizer.param_groups
        ]

    def _adopt_new_groups(self) -> None:
        share_options(self, "initial_lr", "max_lr", "min_lr")
        super()._adopt_new_groups()

    def _momentum(self, base: float, peak: float) -> float:
        return self._at(peak, base, peak)

    def _at(self, first: float, middle: float, last: float) -> float:
        """The present value on the curve from `first` through `middle` to `last`."""
        rise = self.pct_start * self.total_steps - 1
        knots = [(0, first), (rise, middle), *[(2 * rise, first)] * self.three_phase, (self.total_steps - 1, last)]
        while len(knots) > 2 and self.last_epoch > knots[1][0]:
            del knots[0]
        (start, start_value), (end, end_value) = knots[:2]
        done = (self.last_epoch - start) / (end - start) if end != start else 1
        return (_cosine if self.anneal_strategy == "cos" else _line)(start_value, end_value, done)


class CyclicLR(_Cycle):
    """Move the rate between `base_lr` and `max_lr` in a triangle wave. Step it after every batch.

    The wave's height is constant ("triangular"), halves each cycle ("triangular2"), shrinks by `gamma` each step
    ("exp_range"), or is `scale_fn` of the cycle or step number, as `scale_mode` says.
    """

    _unsaved = ("optimizer", "scale_fn")

    def __init__(
        self, optimizer: Optimizer, base_lr: PerGroup, max_lr: PerGroup, step_size_up: int = 2000,
        step_size_down: int | None = None, mode: str = "triangular", gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None, scale_mode: str = "cycle", cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8, max_momentum: PerGroup = 0.9, last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._attach(optimizer, last_epoch)
        if scale_fn is None:
            check_choice("mode", mode, "triangular", "triangular2", "exp_range")
        check_choice("scale_mode", scale_mode, "cycle", "iterations")
        self.mode, self.gamma, self.scale_fn, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self.total_size = step_size_up + (step_size_up if step_size_down is None else step_size_down)
        self.step_ratio = step_size_up / self.total_size
        self.max_lrs = per_group(optimizer, "max_lr", max_lr)
        firsts = per_group(optimizer, "base_lr", base_lr)
        super().__init__(optimizer, last_epoch, cycle_momentum, base_momentum, max_momentum, initial_lr=firsts)

    def get_lr(self) -> list[float]:
        return [_line(base, peak, self._height()) for base, peak in zip(self.base_lrs, self.max_lrs, strict=True)]

    def _adopt_new_groups(self) -> None:
        self.max_lrs = share_with_new_groups(self, "max_lr", self.max_lrs)
        share_options(self, "initial_lr")
        super()._adopt_new_groups()

    def _momentum(self, base: float, peak: float) -> float:
        return _line(peak, base, self._height())

    def _height(self) -> float:
        cycles, done = divmod(self.last_epoch / self.total_size, 1)
        height = done / self.step_ratio if done <= self.step_ratio else (1 - done) / (1 - self.step_ratio)
        if self.scale_fn is not None:
            return height * self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        return (
            height * {"triangular": 1, "triangular2": 0.5**cycles, "exp_range": self.gamma**self.last_epoch}[self.mode]
        )
