"""Schedules that scale the rate by a factor."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from microdl.optim.lr_scheduler._base import LRScheduler, per_group, share_with_new_groups
from microdl.optim.optimizer import Optimizer


class _Scaling(LRScheduler):
    """Each epoch multiplies the present rate by a ratio, so schedules combine and a rate set by hand carries on."""

    def _ratio(self, epoch: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        return [rate * self._ratio(self.last_epoch) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        factor = math.prod(map(self._ratio, range(int(self.last_epoch) + 1)))
        return [base * factor for base in self.base_lrs]


class StepLR(_Scaling):
    """Multiply the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        if step_size <= 0:
            raise ValueError(f"step_size must be positive, got {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch > 0 and epoch % self.step_size == 0 else 1


class MultiStepLR(_Scaling):
    """Multiply the rate by `gamma` at each epoch in `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Scaling):
    """Multiply the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch > 0 else 1


class ConstantLR(_Scaling):
    """Hold the rate at `factor` times its value for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 < factor <= 1:
            raise ValueError(f"factor must be in (0, 1], got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        return self.factor ** ((epoch == 0) - (epoch == self.total_iters))


class LinearLR(_Scaling):
    """Move the rate in a line from `start_factor` to `end_factor` times its value, over `total_iters` epochs."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:  # fmt: skip
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"start_factor must be in (0, 1] and end_factor in [0, 1], got {start_factor}, {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        if epoch == 0:
            return self.start_factor
        return self._factor(epoch) / self._factor(epoch - 1) if epoch <= self.total_iters else 1

    def _factor(self, epoch: int) -> float:
        done = epoch / self.total_iters
        return self.start_factor * (1 - done) + self.end_factor * done


class PolynomialLR(_Scaling):
    """Scale the rate by (1 - epoch / total_iters) ** power, which reaches zero at `total_iters`."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _ratio(self, epoch: int) -> float:
        left = self.total_iters - epoch
        return (left / (left + 1)) ** self.power if epoch > 0 and left >= 0 else 1


class LambdaLR(LRScheduler):
    """Set the rate to its first value times `lr_lambda(epoch)`. A list gives each group its own function.

    The functions are not saved, but the attributes of callable objects are.
    """

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = per_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]

    def _adopt_new_groups(self) -> None:
        self.lr_lambdas = share_with_new_groups(self, "lr_lambda", self.lr_lambdas)
        super()._adopt_new_groups()

    def state_dict(self) -> dict[str, Any]:
        saved = [None if inspect.isroutine(each) else dict(getattr(each, "__dict__", {})) for each in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=False):
            if attributes:
                vars(function).update(attributes)
        super().load_state_dict(state_dict)


class MultiplicativeLR(LambdaLR):
    """Multiply the rate by `lr_lambda(epoch)` every epoch."""

    def get_lr(self) -> list[float]:
        if self._step_count == 1:
            return self._rates()
        return [rate * ratio(self.last_epoch) for rate, ratio in zip(self._rates(), self.lr_lambdas, strict=True)]

    def _get_closed_form_lr(self) -> list[float]:
        if self._step_count > 1:  # not resuming, but taking over in a SequentialLR: it builds on the present rates
            return self.get_lr()
        epochs = range(1, self.last_epoch + 1)
        return [
            base * math.prod(map(ratio, epochs)) for base, ratio in zip(self.base_lrs, self.lr_lambdas, strict=True)
        ]
