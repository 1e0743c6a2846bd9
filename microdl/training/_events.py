"""Telling a Trainer's callbacks what happens, with the model in the mode that each event promises."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from microdl.distributed._job import current_job
from microdl.training._callbacks import Callback
from microdl.training._identity import DataMark, fingerprint

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer


class Events:
    """The callbacks' side of one Trainer.

    `run` stays the same object while each call of `fit` has the data that the one before had, and finds the weights
    that it left.
    """

    def __init__(self) -> None:
        self.run, self.fitting = object(), False
        self.first_new_step: int | None = None  # of the present call of `fit`, if it has any to take
        self._started: list[Callback] = []  # those that have seen the present call start, even if it was interrupted
        self._data: DataMark | None = None
        self._weights_left: int | None = None

    @contextmanager
    def attended(self, trainer: Trainer, data: DataMark) -> Iterator[None]:
        """Surround a call of `fit` on this data."""
        replaced = self._weights_left is not None and self._weights_left != fingerprint(trainer.model.parameters())
        other_data = self._data is not None and not self._data.same_data(data)
        if any(current_job().gather(replaced or other_data, "comparing with the last fit")):
            self.run = object()
        self._data, self.fitting = data, True
        try:
            with ExitStack() as stack:
                for callback in trainer.callbacks:
                    stack.enter_context(callback._attend(trainer))
                yield
        finally:
            self.fitting = False
            self.mark_weights(trainer)

    def mark_weights(self, trainer: Trainer) -> None:
        """Take the model's present weights for the run's own."""
        self._weights_left = fingerprint(trainer.model.parameters()) if trainer.callbacks else None

    def fit_start(self, trainer: Trainer, has_work: bool) -> None:
        self.first_new_step = trainer.step + 1 if has_work else None
        for callback in _in_order(trainer):
            if not any(callback is other for other in self._started):
                _letting_freeze_and_thaw(trainer, callback.on_fit_start)
                self._started.append(callback)

    def epoch_start(self, trainer: Trainer) -> None:
        for callback in _in_order(trainer):
            _letting_freeze_and_thaw(trainer, callback.on_epoch_start)

    def step_end(self, trainer: Trainer) -> None:
        with trainer._modes.only_freezing():
            for callback in _in_order(trainer):
                callback.on_step_end(trainer)

    def epoch_end(self, trainer: Trainer, results: dict[str, Any]) -> None:
        """Add the epoch's row to the history, and keep it as the callbacks leave it."""
        row = len(trainer.history.get("epoch", ()))
        trainer.history._record(row, results)
        for callback in _in_order(trainer):
            callback.on_epoch_end(trainer, results)
            trainer._modes.rest_again()
            trainer.history._record(row, results)

    def fit_end(self, trainer: Trainer) -> None:
        with trainer._modes.resting():
            for callback in _in_order(trainer):
                callback.on_fit_end(trainer)
                trainer._modes.rest_again()
        self._started = []


def _in_order(trainer: Trainer) -> list[Callback]:
    """Loggers come last, so that they see what the others add to the results."""
    return sorted(trainer.callbacks, key=lambda callback: callback._runs_last)


def _letting_freeze_and_thaw(trainer: Trainer, method: Callable[[Trainer], None]) -> None:
    method(trainer)
    trainer._modes.note()
    trainer._modes.train()
