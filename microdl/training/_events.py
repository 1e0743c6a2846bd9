"""Telling a Trainer's callbacks what happens, with the model in the mode that each event promises."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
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

    def __init__(self, trainer: Trainer) -> None:
        self.run, self.fitting = object(), False
        self.first_new_step: int | None = None  # of the present call of `fit`, if it has any to take
        self._trainer = trainer
        self._started: list[Callback] = []  # those that have seen the present call start, even if it was interrupted
        self._data: DataMark | None = None
        self._weights_left: int | None = None

    @contextmanager
    def attended(self, data: DataMark) -> Iterator[None]:
        """Surround a call of `fit` on this data."""
        trainer = self._trainer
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
            self.mark_weights()

    def mark_weights(self) -> None:
        """Take the model's present weights for the run's own."""
        self._weights_left = fingerprint(self._trainer.model.parameters()) if self._trainer.callbacks else None

    def fit_start(self, has_work: bool) -> None:
        self.first_new_step = self._trainer.step + 1 if has_work else None
        for callback in self._in_order():
            if not any(callback is other for other in self._started):
                self._letting_freeze_and_thaw(callback.on_fit_start)
                self._started.append(callback)

    def epoch_start(self) -> None:
        for callback in self._in_order():
            self._letting_freeze_and_thaw(callback.on_epoch_start)

    def step_end(self) -> None:
        with self._trainer._modes.only_freezing():
            for callback in self._in_order():
                callback.on_step_end(self._trainer)

    def epoch_end(self, results: dict[str, Any]) -> None:
        """Add the epoch's row to the history, and keep it as the callbacks leave it."""
        trainer, row = self._trainer, len(self._trainer.history.get("epoch", ()))
        trainer.history._record(row, results)
        for callback in self._in_order():
            trainer._modes.eval()
            callback.on_epoch_end(trainer, results)
            trainer.history._record(row, results)

    def fit_end(self) -> None:
        with self._trainer._modes.resting():
            for callback in self._in_order():
                self._trainer._modes.eval()
                callback.on_fit_end(self._trainer)
        self._started = []

    def named(self) -> dict[str, Callback]:
        """The callbacks by their classes' names, so that adding or dropping one leaves the others their state."""
        named, seen = {}, Counter[str]()
        for callback in self._trainer.callbacks:
            kind = type(callback).__name__
            named[f"{kind} {seen[kind]}"] = callback
            seen[kind] += 1
        return named

    def _in_order(self) -> list[Callback]:
        """Loggers come last, so that they see what the others add to the results."""
        return sorted(self._trainer.callbacks, key=lambda callback: callback._runs_last)

    def _letting_freeze_and_thaw(self, method: Any) -> None:
        method(self._trainer)
        self._trainer._modes.note()
        self._trainer._modes.train()
