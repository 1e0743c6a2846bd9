"""The training loop."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from microdl._device import DeviceLike
from microdl._engine import enable_grad
from microdl._ops.random import get_rng_state, set_rng_state
from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.distributed._tensors import broadcast_tensors
from microdl.nn.modules.module import Module
from microdl.optim import Optimizer
from microdl.optim.lr_scheduler import LRScheduler
from microdl.training import _checks, _resuming
from microdl.training._callbacks import Callback
from microdl.training._checkpoint import Checkpoint
from microdl.training._evaluator import Evaluator
from microdl.training._events import Events
from microdl.training._feed import WHY_EMPTY, Feed, class_numbers, moved, never_idle
from microdl.training._guard import Guard
from microdl.training._history import History
from microdl.training._identity import DataMark
from microdl.training._progress import Progress, describe, print_clear_of_bars
from microdl.training._rate_finder import RateCurve, find_rate
from microdl.training._schedules import Schedules
from microdl.training._signals import Signals
from microdl.training._state import Position, capture, load_the_rest
from microdl.training._stepping import Step
from microdl.training._tally import Metrics, Sums, Tally, Values, as_values
from microdl.utils.data._seeding import random_state, set_random_state
from microdl.utils.data.dataloader import Part

# What other libraries' trainers call their settings. Subclasses and callbacks may use these names for their own ends.
_NOT_SETTINGS = {
    **dict.fromkeys(("lr", "learning_rate"), "set trainer.optimizer.param_groups[0]['lr']"),
    **dict.fromkeys(("loss", "criterion"), "set trainer.loss_fn"),
    **dict.fromkeys(("epochs", "max_epochs"), "pass epochs to fit"),
}


class Trainer(Evaluator):
    """Trains a model, in one process or on every rank of an MPI job. Each argument is an attribute that can be set.

    Args:
        model: the network. For several, as in a GAN, pass an `nn.ModuleDict` and override `train_step`.
        optimizer: one optimizer, or a list of them.
        loss_fn: maps (output, target) to the mean loss of a batch.
        scheduler: one scheduler, or a list. `OneCycleLR` and `CyclicLR` step with the optimizer, the rest each epoch.
        metrics: in a list or a dict by name: objects with `update`, `compute` and `reset`, such as `F1()`, and
            functions from (output, target) to a mean over the batch, such as `accuracy`.
        callbacks: `Callback` objects, run in order.
        device: where the model and the batches go; by default, where the model is.
        checkpoint_dir: save here after every epoch and on Ctrl-C or SIGTERM, and resume from here.
        clip_grad_norm: scale the gradients down to this total norm.
        accumulate: the number of batches whose gradients make one step.
        autocast: run every step under `microdl.autocast`, which lets products be less precise.
        scheduler_interval: "step" or "epoch", in place of each scheduler's own.
        share_data: under MPI, divide the data among the ranks. Pass False if each rank loads its own.
        progress: show a bar, and a line for each epoch.
    """

    _checkpoint: Checkpoint | None = None

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        *,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        metrics: Metrics | None = None,
        callbacks: Iterable[Callback] | None = None,
        device: DeviceLike | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        clip_grad_norm: float | None = None,
        accumulate: int = 1,
        autocast: bool = False,
        scheduler_interval: str | None = None,
        share_data: bool = True,
        progress: bool = True,
    ) -> None:
        super().__init__(model, loss_fn, metrics, device, autocast, share_data, progress)
        self.optimizers: list[Optimizer] = _listed(optimizer)
        self.schedulers: list[LRScheduler] = _listed(scheduler)
        self.callbacks: list[Callback] = _listed(callbacks)
        self.clip_grad_norm, self.accumulate, self.scheduler_interval = clip_grad_norm, accumulate, scheduler_interval
        self.history = History()
        _checks.check_options(self)

        self._events, self._guard, self._signals = Events(), Guard(), Signals()
        self._planned_lengths: dict[Any, tuple[str, int]] = {}
        self._attributes_at_start: dict[str, dict[str, float]] = {}
        self._position, self._fits = Position(), 0  # calls of `fit` that have returned
        self._step: Step | None = None
        self._last_step = Sums(), math.nan
        self._steps_work = type(self).train_step is Trainer.train_step  # or an epoch must show that they do
        self._finite_buffers = _checks.FiniteBuffers(self.model)
        self._evaluated_first, self._replays_exactly = False, True
        self._copy_model()
        self.checkpoint_dir = checkpoint_dir

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the list if there are several. `optimizers` is always a list."""
        return self.optimizers[0] if len(self.optimizers) == 1 else self.optimizers or None

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | Sequence[Optimizer] | None) -> None:
        self.optimizers = _listed(optimizer)

    @property
    def scheduler(self) -> Any:
        """The scheduler, or the list if there are several. `schedulers` is always a list."""
        return self.schedulers[0] if len(self.schedulers) == 1 else self.schedulers or None

    @scheduler.setter
    def scheduler(self, scheduler: LRScheduler | Sequence[LRScheduler] | None) -> None:
        self.schedulers = _listed(scheduler)

    @property
    def checkpoint_dir(self) -> Path | None:
        """Where checkpoints go."""
        return None if self._checkpoint is None else self._checkpoint.directory

    @checkpoint_dir.setter
    def checkpoint_dir(self, directory: str | os.PathLike[str] | None) -> None:
        if "_events" not in vars(self):  # a subclass may set it before `__init__`, whose argument counts
            return
        if self._events.fitting:
            raise RuntimeError("checkpoint_dir cannot be set during fit")
        checkpoint = None if directory is None else Checkpoint(directory)
        if checkpoint is None or self._checkpoint is None or checkpoint.path != self._checkpoint.path:
            self._checkpoint = checkpoint
            self._fresh_weights = _resuming.mark_fresh(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_SETTINGS and type(self) is Trainer and not self._events.fitting:
            raise AttributeError(f"a Trainer has no {name}, so setting it would change nothing: {_NOT_SETTINGS[name]}")
        super().__setattr__(name, value)

    # What a subclass overrides, and what it and the callbacks call

    def train_step(self, batch: Any) -> Values:
        """Learn from one batch by calling `optimize`, and return the values to log: each a mean over the batch."""
        if self.loss_fn is None:
            raise TypeError("to train, the Trainer needs a loss_fn, or a subclass that overrides train_step")
        values = self._loss_and_metrics(batch)
        self.optimize(values["loss"])
        return values

    def optimize(self, loss: Tensor, optimizer: Optimizer | None = None, *, retain_graph: bool = False) -> None:
        """In `train_step`, lower `loss` with `optimizer`, or with all of them.

        This stands for zero_grad, backward and step, and also accumulates, checks, averages over ranks and clips.
        """
        if self._step is None:
            raise RuntimeError("optimize works only inside train_step, during fit")
        optimizers = tuple(self.optimizers if optimizer is None else [optimizer])
        self._step.optimize(loss, optimizers, len(optimizers) < len(self.optimizers), retain_graph)

    @property
    def epoch(self) -> int:
        """The number of epochs finished."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """The number of optimizer steps finished."""
        return self._position.step

    @property
    def step_results(self) -> dict[str, float]:
        """The last step's loss, its other values, and as "lr" its rate. On a GPU, reading it waits for the step."""
        sums, rate = self._last_step
        return sums.means() | {"lr": rate}

    def stop(self) -> None:
        """Make the present epoch the last of this `fit`."""
        self._position.stopped = True

    def print(self, *values: object) -> None:
        """Print a line, on rank 0 only and clear of the progress bar."""
        if self.is_main:
            print_clear_of_bars(*values)

    # Training

    def fit(self, train: Iterable[Any], val: Iterable[Any] | None = None, *, epochs: int) -> History:
        """Train for `epochs` passes over `train`, evaluating on `val` after each, and return the history.

        A call that follows a finished one trains for `epochs` more. One that follows an interrupted call, in this
        process or through `checkpoint_dir`, completes it.
        """
        if not isinstance(epochs, int) or epochs < 0:
            raise ValueError(f"epochs must be a non-negative integer, got {epochs!r}")
        _checks.check_ready(self)
        feed = Feed(train, self.share_data)
        self._class_numbers = class_numbers(feed)
        val_feed = None if val is None else self._checked_classes(Feed(val, self.share_data, exact=True))
        steps = feed.steps(self.accumulate) if epochs else None
        self._schedules.note_lengths()
        if steps:
            self._schedules.check(len(feed.loader), steps, epochs)
        self._modes.note()
        self._modes.train()

        with ExitStack() as stack:
            saved = _resuming.begin(self, feed, DataMark(feed, val_feed), epochs, stack)
            with self._signals.held(to_save=self._checkpoint is not None):
                try:
                    self._events.fit_start(self, self._position.has_work(epochs))
                finally:  # half of a checkpoint must not pass for the live state
                    if saved is not None:
                        load_the_rest(self, saved)
                        saved = None
                if steps:
                    self._schedules.fit_lengths(len(feed.loader), steps, epochs)
                    if self._position.has_work(epochs):
                        self._schedules.check_enough((epochs - self._position.reached) * steps)
                while self._position.has_work(epochs):
                    title = f"epoch {self.epoch + 1}/{self._position.first_epoch + epochs}"
                    self._finish_epoch(val_feed, title, self._train_epoch(feed, title))
                if self._checkpoint is not None and self._checkpoint.latest < self._fits:
                    self._save()  # a call that trained nothing
            self._events.fit_end(self)
            self._fits, self._epoch_tally = self._fits + 1, None
            if current_job().size > 1:  # the script goes on as one: with the same model and the same random numbers
                self._copy_model()
                set_rng_state(current_job().share(get_rng_state(), "finishing fit"))
        return self.history

    def restore(self, which: str = "last") -> None:
        """Give the model the "best" weights of `BestModel`, the "average" ones of `EMA`, or the checkpoint's "last".

        Before any `fit`, this also takes up the saved run, so that `fit` goes on with it under whatever you change.
        """
        with self._modes.lock:
            _resuming.restore(self, which)

    def find_rate(
        self,
        data: Iterable[Any],
        path: str | os.PathLike[str] | None = None,
        *,
        start: float = 1e-6,
        end: float = 10.0,
        steps: int = 100,
    ) -> RateCurve:
        """Take up to `steps` steps at rates that grow from `start` to `end`, then put everything back as it was.

        The plot of loss against rate is shown in a notebook, and saved to `path` if given.
        """
        _checks.check_ready(self)
        return find_rate(self, Feed(data, self.share_data), path, start, end, steps)

    def _train_epoch(self, feed: Feed, title: str) -> str:
        """Train on the rest of the epoch's batches, and return the speed."""
        position = self._position
        if not position.begun:
            self._stop_if_signalled()
            self._events.epoch_start(self)
            position.begun = True
        if position.batch == 0 or self._epoch_tally is None:
            self._epoch_tally = Tally(self.metrics)
        _checks.check_ready(self)
        tally, watch = self._epoch_tally, _checks.EpochWatch(self, whole=position.batch == 0)
        buffers = list(self.model.buffers())
        parts = feed.parts(position.seed, position.epoch, position.batch)
        with closing(parts), Progress(title, feed.batches, position.batch, self._shown) as progress:
            started = time.perf_counter()
            for window, batches, samples in self._windows(parts):
                rate = self._rate()
                sums, optimized = self._take_step(window, samples, tally, buffers)
                tally.sums.add(sums.state())
                tally.exchange(self.device)
                position.batch, position.step = position.batch + batches, position.step + 1
                watch.after_step(optimized)
                self._schedules.after_step()
                if self.callbacks:
                    self._last_step = sums.of_all_ranks(), rate
                    self._events.step_end(self)
                now = time.perf_counter()
                position.seconds, started = position.seconds + now - started, now
                progress.advance(batches, samples, self._means_so_far)
        self._stop_if_signalled()
        if position.batch == 0:
            raise ValueError(f"the training data is empty in {title}: {WHY_EMPTY}")
        watch.after_epoch()
        return progress.speed()

    def _windows(self, parts: Iterator[Part]) -> Iterator[tuple[list[Part], int, int]]:
        """Until a signal comes: each step's batches on this rank, the most that any rank has, and all their samples."""
        while True:
            window = self._signals.unless_received(lambda: list(islice(parts, self.accumulate)))
            sizes = None if window is None else [part.samples for part in window]
            counts = current_job().gather(sizes, "starting a step")
            if window is None or None in counts or not any(map(any, counts)):
                return
            yield never_idle(window, counts), max(map(len, counts)), sum(map(sum, counts))

    def _take_step(
        self, window: list[Part], samples: int, tally: Tally | None, buffers: list[Tensor]
    ) -> tuple[Sums, bool]:
        """The step's values, and whether it called `optimize`."""
        name, sums, device = f"step {self.step + 1} (epoch {self.epoch + 1})", Sums(), self.device
        step = self._step = Step(name, self._guard, self.clip_grad_norm, samples, len(window))
        try:
            # Batch norm takes a batch in before its loss is known.
            with self._modes.lock, self._guard.keeping(buffers):
                for part in window:
                    step.next_batch(part.samples)
                    with self._counting(tally if part.samples else None), enable_grad():
                        values = as_values(self.train_step(moved(part.batch, device)), "train_step")
                        if part.samples:
                            sums.add_batch(values, part.samples)
                step.finish()
                if not step.optimized:
                    _checks.check_own_step(self, step.name, values)
        finally:
            self._step = None
        return sums, step.optimized

    def _means_so_far(self) -> dict[str, float]:
        self._guard.read()
        return {} if self._epoch_tally is None else self._epoch_tally.sums.means()

    def _finish_epoch(self, val: Feed | None, title: str, speed: str) -> None:
        position, started = self._position, time.perf_counter()
        self._check_weights()
        assert self._epoch_tally is not None
        results, before = self._epoch_tally.finish(), random_state()
        with self._modes.resting() as stack:
            with self._modes.lock:
                for callback in self.callbacks:
                    stack.enter_context(callback.evaluating(self))
                self._copy_model(parameters=False)
            if val is not None:
                results |= {f"val_{name}": value for name, value in self._evaluate(val, self._signals).items()}
                if received := self._signal():  # save the run as it was before validation, which will be redone
                    stack.close()
                    set_random_state(before)
                    self._save_and_stop(received)
            _checks.check_measured(self, results)
            seconds, rate = position.seconds + time.perf_counter() - started, self._rate()
            if self._shown:
                self.print(f"{title}  {describe(results)}  {speed}  {seconds:.1f} s")
            self._schedules.after_epoch(results, list(self.metrics))
            position.epoch, position.batch, position.seconds, position.begun = self.epoch + 1, 0, 0.0, False
            self._epoch_tally = None
            self._events.epoch_end(self, {"epoch": self.epoch, **results, "lr": rate, "seconds": seconds})
        position.stopped = any(current_job().gather(position.stopped, "finishing an epoch"))
        self._save()

    @property
    def _schedules(self) -> Schedules:
        return Schedules(self)

    def _rate(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr", math.nan))

    # Saving and stopping

    def _signal(self) -> int:
        """The signal that any rank has received, or 0."""
        return max(current_job().gather(self._signals.received, "checking signals"))

    def _stop_if_signalled(self) -> None:
        if received := self._signal():
            self._save_and_stop(received)

    def _save_and_stop(self, received: int) -> None:
        self._save()
        if self._checkpoint is not None:
            self.print(f"interrupted after step {self.step}; saved {self._checkpoint.path}, from which a rerun resumes")
        self._signals.deliver(received)

    def _save(self) -> None:
        if self._checkpoint is not None:
            with self._modes.lock:
                self._check_weights()
                self._checkpoint.write(capture(self), self._position.fit)

    def _check_weights(self) -> None:
        self._guard.read()
        _checks.check_finite(self)

    def _check_trained(self, method: str) -> None:
        _resuming.check_unread(self, method)

    def _copy_model(self, parameters: bool = True) -> None:
        """Give every rank the model of rank 0."""
        weights = [*self.model.parameters(), *self._other_parameters()] if parameters else []
        broadcast_tensors([*weights, *self.model.buffers()], 0, "copying the model")

    def _other_parameters(self) -> list[Tensor]:
        """What the optimizers train outside the model, such as the weights of a loss."""
        inside = set(map(id, self.model.parameters()))
        return [each for optimizer in self.optimizers for each in optimizer._parameters() if id(each) not in inside]


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Iterable) else [value]
