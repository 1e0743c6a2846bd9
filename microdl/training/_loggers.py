"""Callbacks that write a run's results to files."""

from __future__ import annotations

import csv
import io
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from microdl.serialization._files import atomic_write
from microdl.training._callbacks import Callback
from microdl.training._history import flattened
from microdl.training._plots import with_folder
from microdl.utils.tensorboard import SummaryWriter, _tensorboardx

if TYPE_CHECKING:
    from microdl.training._trainer import Trainer


class CSVLogger(Callback):
    """Write the history to a CSV file after every epoch. It is written whole, so a resumed run repeats no row."""

    _runs_last = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path

    def on_epoch_end(self, trainer: Trainer, results: dict[str, Any]) -> None:
        if not trainer.is_main:
            return
        rows, text = trainer.history._rows(), io.StringIO()
        names = list({name: None for row in reversed(rows) for name in row})
        lines = [names, *([row.get(name, math.nan) for name in names] for row in rows)]
        csv.writer(text).writerows(map(_inert, line) for line in lines)
        with atomic_write(with_folder(self.path)) as file:
            file.write(text.getvalue().encode())


def _inert(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from running a text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


class TensorBoardLogger(Callback):
    """Write each epoch's results, and as "step/loss" and so on those of every `every`th step, for TensorBoard.

    All are plotted against the step. By default `log_dir` is "tensorboard" in the Trainer's `checkpoint_dir`, or else
    a new folder in "runs". Needs tensorboardX.
    """

    _runs_last = True

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, every: int = 10) -> None:
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"TensorBoardLogger needs a positive integer for every, got {every!r}")
        _tensorboardx()  # better to miss it now than after the first epoch
        self.log_dir, self.every = log_dir, every
        self._writer: SummaryWriter | None = None
        self._trainer: Trainer | None = None

    @property
    def writer(self) -> SummaryWriter:
        """The `SummaryWriter`, for a callback of your own to add pictures and histograms."""
        if self._writer is None:
            trainer = self._trainer
            # What a killed run wrote past its checkpoint is hidden, since it is about to be written again.
            purge_step = None if trainer is None else trainer._events.first_new_step
            self._writer = SummaryWriter(self.log_dir, purge_step=purge_step, flush_secs=10)
            self.log_dir = self._writer.log_dir
        return self._writer

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.step % self.every == 0:
            self._write(trainer, {f"step/{name}": value for name, value in trainer.step_results.items()})

    def on_epoch_end(self, trainer: Trainer, results: dict[str, Any]) -> None:
        self._write(trainer, results)
        if self._writer is not None:
            self._writer.flush()  # before the checkpoint, after which this epoch will not be logged again

    @contextmanager
    def _attend(self, trainer: Trainer) -> Iterator[None]:
        if self.log_dir is None and trainer.checkpoint_dir is not None:
            self.log_dir = trainer.checkpoint_dir / "tensorboard"
        self._trainer = trainer
        try:
            yield
        finally:
            if self._writer is not None:
                self._writer.close()
            self._writer = self._trainer = None

    def _write(self, trainer: Trainer, results: Mapping[str, Any]) -> None:
        for name, value in flattened(results).items() if trainer.is_main else ():
            add: Any = self.writer.add_text if isinstance(value, str) else self.writer.add_scalar
            add(name, value, trainer.step)
