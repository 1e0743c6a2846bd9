"""Callbacks: code that the Trainer runs at fixed points."""

from __future__ import annotations

import csv
import io
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from microdl._dtype import float32
from microdl._tensor import Tensor
from microdl.optim.swa_utils import _take_in, get_ema_multi_avg_fn
from microdl.serialization import save
from microdl.serialization._files import atomic_write

if TYPE_CHECKING:
    from microdl.nn.modules.module import Module
    from microdl.training._trainer import Trainer


class Callback:
    """Base class of callbacks; every method does nothing until overridden. Under MPI they run on all ranks.

    Whatever `state_dict` returns goes into checkpoints. By default, that is the attributes named in `saved`.
    """

    saved: tuple[str, ...] = ()

    def on_fit_start(self, trainer: Trainer) -> None:
        """Called at the start of `fit`, after any checkpoint has been loaded."""

    def on_epoch_start(self, trainer: Trainer) -> None:
        """Called before an epoch's first batch, and not again if the epoch is resumed halfway."""

    def on_step_end(self, trainer: Trainer) -> None:
        """Called after each optimizer step."""

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        """A context that surrounds each epoch's validation and every callback's `on_epoch_end`."""
        return nullcontext()

    def on_epoch_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        """Called with the epoch's row of the history, before its checkpoint is written."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Called when `fit` ends without an error, after the last checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: tensors and plain values."""
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        vars(self).update(state_dict)


class _Watcher(Callback):
    """A callback that follows the best value of one result."""

    def __init__(self, monitor: str, mode: str | None) -> None:
        mode = mode or ("min" if monitor.endswith("loss") else "max" if monitor.endswith("accuracy") else None)
        if mode not in ("min", "max"):
            raise ValueError(f"{type(self).__name__} needs mode='min' or 'max' to watch {monitor!r}, got {mode!r}")
        self.monitor, self._sign = monitor, 1 if mode == "min" else -1
        self.best, self.best_epoch = self._sign * math.inf, 0

    def _improves(self, trainer: Trainer, results: dict[str, float], margin: float = 0) -> bool:
        if self.monitor not in results:
            raise ValueError(f"{type(self).__name__} watches {self.monitor!r}, but the results are {list(results)}")
        improves = self._sign * results[self.monitor] < self._sign * self.best - margin
        if improves:
            self.best, self.best_epoch = results[self.monitor], trainer.epoch
        return improves


class EarlyStopping(_Watcher):
    """Stop once `monitor` has gone `patience` epochs without beating its best by more than `min_delta`.

    `mode` is "min" or "max"; for a name that ends in "loss" or "accuracy" it may be left out.
    """

    saved = ("best", "best_epoch")

    def __init__(
        self, monitor: str = "val_loss", *, patience: int = 3, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        super().__init__(monitor, mode)
        self.patience, self.min_delta = patience, min_delta

    def on_epoch_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        if not self._improves(trainer, results, self.min_delta) and trainer.epoch - self.best_epoch >= self.patience:
            trainer.print(f"stopping early: {self.monitor} was best, {self.best:.4g}, in epoch {self.best_epoch}")
            trainer.stop()


class BestModel(_Watcher):
    """Keep the weights of the epoch with the best `monitor`, whose `mode` is as in `EarlyStopping`.

    They are saved to `path`, if given, as a `state_dict`. With `restore`, the model has them when `fit` returns.
    """

    saved = ("best", "best_epoch", "weights")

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
        self.weights: dict[str, Any] | None = None

    def on_epoch_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        if self._improves(trainer, results):
            self.weights = {
                name: value.cpu().clone() if isinstance(value, Tensor) else value
                for name, value in trainer.model.state_dict().items()
            }
            if self.path is not None and trainer.is_main:
                save(self.weights, _with_folder(self.path))

    def on_fit_end(self, trainer: Trainer) -> None:
        if self.restore and self.weights is not None:
            trainer.model.load_state_dict(self.weights)


class EMA(Callback):
    """Keep an exponential moving average of the weights and buffers: average += (1 - d) (weight - average).

    After n steps, d is the smaller of `decay` and (1 + n) / (10 + n), so the initial weights soon fade.
    The model holds the average during validation and `on_epoch_end`, and when `fit` returns.
    """

    saved = ("average", "updates")

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"EMA: decay must be in [0, 1], got {decay}")
        self.decay, self.updates = decay, 0
        self.average: dict[str, Tensor] = {}

    def on_fit_start(self, trainer: Trainer) -> None:
        self.average = {
            name: self.average.get(name, live).to(live.device).to(_wide(live)).clone()
            for name, live in _tensors(trainer.model).items()
        }

    def on_step_end(self, trainer: Trainer) -> None:
        self.updates += 1
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        averages = list(self.average.values())
        _take_in(averages, trainer.model, get_ema_multi_avg_fn(decay), self.updates, use_buffers=True)

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        trained = {name: live.clone() for name, live in _tensors(trainer.model).items()}
        try:
            _overwrite(trainer.model, self.average)
            yield
        finally:
            _overwrite(trainer.model, trained)

    def on_fit_end(self, trainer: Trainer) -> None:
        # A best model is the average of its own epoch, and wins in whichever order the callbacks come.
        if not any(isinstance(other, BestModel) and other.restore for other in trainer.callbacks):
            _overwrite(trainer.model, self.average)


class CSVLogger(Callback):
    """Write the history to a CSV file after every epoch. It is written whole, so a resumed run repeats no row."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path

    def on_epoch_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        if not trainer.is_main:
            return
        text = io.StringIO()
        writer = csv.writer(text)
        # A leading quote keeps a spreadsheet from running a name as a formula.
        writer.writerow(f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in trainer.history)
        writer.writerows(zip(*trainer.history.values(), strict=True))
        with atomic_write(_with_folder(self.path)) as file:
            file.write(text.getvalue().encode())


def _tensors(model: Module) -> dict[str, Tensor]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.detach() for name, tensor in tensors}


def _wide(tensor: Tensor) -> Any:
    """The type to average in: 16 bits would round small updates away."""
    return tensor.dtype if tensor.element_size() >= 4 or not tensor.is_floating_point() else float32


def _overwrite(model: Module, values: dict[str, Tensor]) -> None:
    for name, live in _tensors(model).items():
        live.copy_(values[name])


def _with_folder(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
