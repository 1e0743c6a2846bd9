"""Callbacks: code that the Trainer runs at fixed points."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from microdl._dtype import float32
from microdl._tensor import Tensor
from microdl.optim.swa_utils import _take_in, get_ema_multi_avg_fn
from microdl.serialization import save
from microdl.training._plots import with_folder

if TYPE_CHECKING:
    from microdl.nn.modules.module import Module
    from microdl.training._trainer import Trainer


class Callback:
    """Base class of callbacks; every method does nothing until overridden. Under MPI they run on all ranks.

    Whatever `state_dict` returns goes into checkpoints. By default, that is the attributes named in `saved`.
    """

    saved: tuple[str, ...] = ()
    _settings: tuple[str, ...] = ()  # the attributes that a rerun must not change
    _runs_last = False

    def on_fit_start(self, trainer: Trainer) -> None:
        """Called at the start of `fit`. In a resumed run it sees the saved progress, and its changes are not kept."""

    def on_epoch_start(self, trainer: Trainer) -> None:
        """Called before an epoch's first batch, and not again if the epoch is resumed halfway."""

    def on_step_end(self, trainer: Trainer) -> None:
        """Called after each optimizer step, whose loss and rate are in `trainer.step_results`."""

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        """A context that surrounds each epoch's validation and every callback's `on_epoch_end`."""
        return nullcontext()

    def on_epoch_end(self, trainer: Trainer, results: dict[str, Any]) -> None:
        """Called in eval mode, before the epoch's checkpoint. What it adds to `results` goes into the history."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Called in eval mode when `fit` ends without an error, after the last checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: tensors and plain values."""
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        vars(self).update(state_dict)

    def _attend(self, trainer: Trainer) -> AbstractContextManager[Any]:
        """A context that surrounds each call of `fit`, however it ends."""
        return nullcontext()


class _OfOneRun(Callback):
    """A callback whose state means nothing for another model or other data."""

    _run: object = None

    def _attend(self, trainer: Trainer) -> AbstractContextManager[Any]:
        if self._run not in (None, trainer._events.run):
            self._start_afresh()
        self._run = trainer._events.run
        return nullcontext()

    def _start_afresh(self) -> None:
        raise NotImplementedError


class _Watcher(_OfOneRun):
    """A callback that follows the best value of one result."""

    def __init__(self, monitor: str, mode: str | None) -> None:
        rises = re.search(r"(accuracy|(^|_)(f1|precision|recall|iou|dice|top\d+))$", monitor)
        mode = mode or ("min" if monitor.endswith("loss") else "max" if rises else None)
        if mode not in ("min", "max"):
            raise ValueError(f"{type(self).__name__} needs mode='min' or 'max' to watch {monitor!r}, got {mode!r}")
        self.monitor, self.mode = monitor, mode
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.best, self.best_epoch = math.inf if self.mode == "min" else -math.inf, 0

    def _improves(self, trainer: Trainer, results: dict[str, Any], margin: float = 0) -> bool:
        if self.monitor not in results:
            raise ValueError(
                f"{type(self).__name__} watches {self.monitor!r}, but the results are {list(results)}. "
                "Those of validation need fit(train, val), and a callback that adds one must come earlier in the list"
            )
        if isinstance(results[self.monitor], list):
            raise ValueError(f"{type(self).__name__} needs one number to watch, but {self.monitor!r} is a list")
        value = float(results[self.monitor])
        improves = value < self.best - margin if self.mode == "min" else value > self.best + margin
        if improves:
            self.best, self.best_epoch = value, trainer.epoch
        return improves


class EarlyStopping(_Watcher):
    """Stop once `monitor` has gone `patience` epochs without beating its best by more than `min_delta`.

    `mode` is "min" or "max". It may be left out for a loss, an accuracy or a built-in metric.
    """

    saved = ("best", "best_epoch")
    _settings = ("monitor", "mode", "patience", "min_delta")

    def __init__(
        self, monitor: str = "val_loss", *, patience: int = 3, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        super().__init__(monitor, mode)
        self.patience, self.min_delta = patience, min_delta

    def on_epoch_end(self, trainer: Trainer, results: dict[str, Any]) -> None:
        waited = trainer.epoch - max(self.best_epoch, trainer._position.first_epoch)  # each fit has its own patience
        if not self._improves(trainer, results, self.min_delta) and waited >= self.patience:
            trainer.print(f"stopping early: {self.monitor} was best, {self.best:.4g}, in epoch {self.best_epoch}")
            trainer.stop()


class BestModel(_Watcher):
    """Keep the weights of the epoch with the best `monitor`, whose `mode` is as in `EarlyStopping`.

    They are saved to `path`, if given, as a `state_dict`. With `restore`, the model has them when `fit` returns.
    """

    saved = ("best", "best_epoch", "weights")
    _settings = ("monitor", "mode")

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        monitor: str = "val_loss",
        *,
        mode: str | None = None,
        restore: bool = True,
    ) -> None:
        super().__init__(monitor, mode)
        self.path, self.restore = path, restore

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self.weights: dict[str, Any] | None = None

    def on_fit_start(self, trainer: Trainer) -> None:
        if self.path is not None and trainer.is_main:
            with_folder(self.path)  # a bad path should fail now, not after an epoch

    def on_epoch_end(self, trainer: Trainer, results: dict[str, Any]) -> None:
        if self._improves(trainer, results):
            self.weights = {
                name: value.cpu().clone() if isinstance(value, Tensor) else value
                for name, value in trainer.model.state_dict().items()
            }
            if self.path is not None and trainer.is_main:
                save(self.weights, with_folder(self.path))

    def on_fit_end(self, trainer: Trainer) -> None:
        if self.restore and self.weights is not None:
            trainer.model.load_state_dict(self.weights)


class EMA(_OfOneRun):
    """Keep an exponential moving average of the weights and buffers: average += (1 - d) (weight - average).

    After n steps, d is the smaller of `decay` and (1 + n) / (10 + n), so the initial weights soon fade.
    The model holds the average during validation and `on_epoch_end`, and when `fit` returns.
    """

    saved = ("average", "updates")
    _settings = ("decay",)

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"EMA: decay must be in [0, 1], got {decay}")
        self.decay = decay
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.updates = 0
        self.average: dict[str, Tensor] = {}

    def on_fit_start(self, trainer: Trainer) -> None:
        self._follow(trainer.model)

    def on_step_end(self, trainer: Trainer) -> None:
        self.updates += 1
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        _take_in(self._follow(trainer.model), trainer.model, get_ema_multi_avg_fn(decay), self.updates, True)

    def _follow(self, model: Module) -> list[Tensor]:
        """Have an average for each tensor that the model has now, on its device."""
        averages = {}
        for name, live in _tensors(model).items():
            average = self.average.get(name)
            if average is None or average.shape != live.shape:
                average = live.clone()
            averages[name] = average.to(live.device, _wide(live))
        self.average = averages
        return list(averages.values())

    @staticmethod
    def _overwrite(model: Module, values: dict[str, Tensor]) -> None:
        for name, live in _tensors(model).items():
            if name in values and values[name].shape == live.shape:
                live.copy_(values[name])

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        trained = {name: live.clone() for name, live in _tensors(trainer.model).items()}
        try:
            self._overwrite(trainer.model, self.average)
            yield
        finally:
            self._overwrite(trainer.model, trained)

    def on_fit_end(self, trainer: Trainer) -> None:
        # A best model is the average of its own epoch, and wins in whichever order the callbacks come.
        if not any(isinstance(other, BestModel) and other.restore for other in trainer.callbacks):
            self._overwrite(trainer.model, self.average)


def by_name(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Names by class, so that adding or dropping one callback leaves the others their state."""
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind} {seen[kind]}"] = callback
        seen[kind] += 1
    return named


def _tensors(model: Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def _wide(tensor: Tensor) -> Any:
    """The type to average in: 16 bits would round small updates away."""
    return float32 if tensor.is_floating_point() and tensor.element_size() < 4 else tensor.dtype
