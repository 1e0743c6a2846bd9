"""The scheduler protocol, the schedulers made of others, and the one that watches a metric."""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

from microdl.optim.optimizer import Optimizer


class LRScheduler:
    """Base class of schedules. A subclass defines `get_lr`, usually from `last_epoch` and `base_lrs`.

    To resume, load a `state_dict`, or pass the last finished epoch as `last_epoch` with a loaded optimizer.
    """

    optimizer: Optimizer
    last_epoch: int
    _per_batch = False  # tells the Trainer to step it after each optimizer step rather than each epoch
    _unsaved: tuple[str, ...] = ("optimizer",)
    _get_lr_called_within_step = True  # subclasses written for PyTorch warn unless this is set

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer, last_epoch)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(f"last_epoch={last_epoch} resumes a run, but group {number} has no 'initial_lr'")
            group.setdefault("initial_lr", float(group["lr"]))
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self._step_count = 0
        self.step()

    def get_lr(self) -> list[float]:
        """Compute each group's rate for `last_epoch`. To read the rates, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr()")

    def get_last_lr(self) -> list[float]:
        """The rate that this scheduler last gave each group."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Move to the next epoch, or jump to `epoch`, and set the optimizer's rates."""
        self._adopt_new_groups()
        self._step_count += 1
        resuming = self._step_count == 1 and self.last_epoch != -1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None and not resuming else self._get_closed_form_lr())

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's attributes, with the rates now in force."""
        state = {name: value for name, value in vars(self).items() if name not in self._unsaved}
        return state | {"_last_lr": self._rates()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the schedule and the optimizer's rates, so it does not matter which of the two is loaded first."""
        vars(self).update({name: copy.copy(value) for name, value in state_dict.items() if name not in self._unsaved})
        self._set_rates(self._last_lr)

    def _get_closed_form_lr(self) -> list[float]:
        """The rates for `last_epoch`, whatever the present ones. Schedules that build on those override this."""
        return self.get_lr()

    def _adopt_new_groups(self) -> None:
        """A group added since the last step joins the schedule, with the rate that it was given as its first."""
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:
            self.base_lrs.append(group.setdefault("initial_lr", float(group["lr"])))

    def _attach(self, optimizer: Optimizer, last_epoch: int) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} needs an Optimizer, got {type(optimizer).__name__}")
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self._last_lr = self._rates()

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        # State saved before a group was added has no rate for it.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = float(rate)
        self._last_lr = self._rates()


def per_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    """One value for each parameter group, from a list of them or from one that serves all."""
    groups = len(optimizer.param_groups)
    if not isinstance(value, list | tuple):
        return [value] * groups
    if len(value) != groups:
        raise ValueError(f"{name} needs one value for each of the {groups} parameter groups, got {len(value)}")
    return list(value)


def share_with_new_groups(scheduler: LRScheduler, name: str, values: list[Any]) -> list[Any]:
    """`values`, one for each group, extended to groups added since. That takes one value which has served all."""
    added = len(scheduler.optimizer.param_groups) - len(values)
    if added > 0 and any(value != values[0] for value in values):
        kind = type(scheduler).__name__
        raise ValueError(f"{kind} has a different {name} for each group and none for the one added: make a new {kind}")
    return values + values[:1] * added


def share_options(scheduler: LRScheduler, *names: str) -> None:
    """Give added groups the options that a scheduler keeps in each group, unless they bring their own."""
    groups = scheduler.optimizer.param_groups
    for name in names:
        if lacking := [group for group in groups if name not in group]:
            value = share_with_new_groups(scheduler, name, [group[name] for group in groups if name in group])[0]
            for group in lacking:
                group[name] = value


def check_choice(name: str, value: str, *choices: str) -> None:
    """Refuse a `value` that is not among `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


class _Composite(LRScheduler):
    """A schedule made of others on the same optimizer."""

    _unsaved = ("optimizer", "_schedulers", "_per_batch")

    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler], last_epoch: int) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name} needs at least one scheduler")
        self._attach(optimizer or schedulers[0].optimizer, last_epoch)
        for scheduler in schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError(f"{name} cannot hold ReduceLROnPlateau, whose step needs a metric")
            if scheduler.optimizer is not self.optimizer:
                raise ValueError(f"{name}: its {type(scheduler).__name__} belongs to a different optimizer")
        self._schedulers = list(schedulers)
        self._per_batch = any(scheduler._per_batch for scheduler in schedulers)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)
        super().load_state_dict(state_dict)


class SequentialLR(_Composite):
    """Follow each of `schedulers` in turn, starting the next from its beginning at each of `milestones`."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers, last_epoch)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, got {milestones}")
        self._milestones = list(milestones)
        self._set_rates([group["initial_lr"] for group in optimizer.param_groups])  # undo each scheduler's first step
        self.step(last_epoch + 1)

    def step(self, epoch: int | None = None) -> None:
        """Move to the next epoch, or jump to `epoch`, in the scheduler whose turn it is."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        scheduler, own_epoch = self._current()
        if epoch is None and own_epoch > 0:
            scheduler.step()
        else:
            scheduler.step(own_epoch)
        self._last_lr = self._rates()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore every scheduler, the current one last, because it may own the momentum too."""
        super().load_state_dict(state_dict)
        scheduler, _ = self._current()
        scheduler._set_rates(self._last_lr)

    def _current(self) -> tuple[LRScheduler, int]:
        turn = bisect.bisect_right(self._milestones, self.last_epoch)
        return self._schedulers[turn], self.last_epoch - [0, *self._milestones][turn]


class ChainedScheduler(_Composite):
    """Step all of `schedulers` at once, so that their factors multiply."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers, 0)
        self._first_lrs = self._rates()

    def step(self, epoch: int | None = None) -> None:
        """Move to the next epoch, or replay the schedulers up to `epoch`."""
        if epoch is not None:
            for scheduler in self._schedulers:
                scheduler.step(0)
            self._set_rates(self._first_lrs)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        for scheduler in self._schedulers * (1 if epoch is None else epoch):
            scheduler.step()
        self._last_lr = self._rates()


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by `factor` once a metric has gone more than `patience` epochs without improving."""

    def __init__(
        self, optimizer: Optimizer, mode: str = "min", factor: float = 0.1, patience: int = 10, threshold: float = 1e-4,
        threshold_mode: str = "rel", cooldown: int = 0, min_lr: float | Sequence[float] = 0, eps: float = 1e-8,
    ) -> None:  # fmt: skip
        self._attach(optimizer, 0)
        check_choice("mode", mode, "min", "max")
        check_choice("threshold_mode", threshold_mode, "rel", "abs")
        if factor >= 1:
            raise ValueError(f"factor must be below 1, got {factor}")
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = per_group(optimizer, "min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        """Record this epoch's value of the metric, and lower the rates if it has stalled."""
        value = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        rates = self._rates()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            if len(self.min_lrs) != len(rates):  # a group was added
                floor = self.min_lrs if self.default_min_lr is None else self.default_min_lr
                self.min_lrs = per_group(self.optimizer, "min_lr", floor)
            lowered = [max(rate * self.factor, floor) for rate, floor in zip(rates, self.min_lrs, strict=True)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=True)]
        self._set_rates(rates)

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        goal = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < goal if self.mode == "min" else value > goal
