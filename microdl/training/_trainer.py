"""The training loop."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from microdl._device import DeviceLike
from microdl._engine import enable_grad
from microdl._ops.random import get_rng_state, manual_seed, set_rng_state
from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.distributed._tensors import broadcast_tensors
from microdl.nn.modules.module import Module
from microdl.optim import Optimizer
from microdl.optim.lr_scheduler import LRScheduler
from microdl.training._callbacks import Callback
from microdl.training._checkpoint import Checkpoint, Position
from microdl.training._evaluator import Evaluator
from microdl.training._feed import WHY_EMPTY, Feed, moved, never_idle
from microdl.training._guard import Guard, NonFiniteError
from microdl.training._history import History
from microdl.training._metrics import Averages, Metrics, Values, as_values
from microdl.training._progress import Progress, describe, print_clear_of_bars
from microdl.training._schedules import Schedules
from microdl.training._stepping import Step
from microdl.utils.data._seeding import derive_seed, random_state, set_random_state
from microdl.utils.data.dataloader import Part


class Trainer(Evaluator):
    """Trains a model, in one process or on every rank of an MPI job.

    Args:
        model: the network. For several, as in a GAN, pass an `nn.ModuleDict` and override `train_step`.
        optimizer: one optimizer, or a list of them.
        loss_fn: maps (output, target) to the mean loss of a batch.
        scheduler: one scheduler, or a list. `OneCycleLR` and `CyclicLR` step with the optimizer, the rest each epoch.
        metrics: functions from (output, target) to a mean over the batch, in a list or in a dict by name.
        callbacks: `Callback` objects, run in order.
        device: where the model and the batches go; by default, where the model is.
        checkpoint_dir: save here after every epoch and on Ctrl-C or SIGTERM, and resume from here.
        clip_grad_norm: scale the gradients down to this total norm.
        accumulate: the number of batches whose gradients make one step.
        scheduler_interval: "step" or "epoch", in place of each scheduler's own.
        share_data: under MPI, divide the data among the ranks. Pass False if each rank loads its own.
        progress: show a bar, and a line for each epoch.
    """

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
        scheduler_interval: str | None = None,
        share_data: bool = True,
        progress: bool = True,
    ) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate must be a positive integer, got {accumulate!r}")
        if clip_grad_norm is not None and not clip_grad_norm > 0:
            raise ValueError(f"clip_grad_norm must be positive, got {clip_grad_norm!r}")
        super().__init__(model, loss_fn, metrics, device, share_data, progress)
        self.optimizers: list[Optimizer] = _listed(optimizer)
        self.schedulers: list[LRScheduler] = _listed(scheduler)
        self.callbacks = list(callbacks or ())
        self.history = History()

        self._clip_grad_norm, self._accumulate = clip_grad_norm, accumulate
        self._schedules = Schedules(self.schedulers, scheduler_interval)
        self._checkpoint = None if checkpoint_dir is None else Checkpoint(checkpoint_dir)
        self._position, self._averages = Position(), Averages()
        self._fits = 0  # calls of `fit` that have returned
        self._step: Step | None = None
        self._guard = Guard()
        self._copy_model()

    # What a subclass overrides, and what it and the callbacks call

    def train_step(self, batch: Any) -> Values:
        """Learn from one batch by calling `optimize`, and return the values to log: each a mean over the batch."""
        if self.loss_fn is None:
            raise TypeError("to train, the Trainer needs a loss_fn, or a subclass that overrides train_step")
        values = self._measure(batch)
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
        if not self.optimizers:
            raise TypeError("to train, the Trainer needs an optimizer")
        feed = Feed(train, self._share_data)
        val_feed = None if val is None else Feed(val, self._share_data, exact=True)
        last_epoch = self._begin(feed, epochs)
        if not self.model.training:  # otherwise, layers that the user put in eval mode stay so
            self.model.train()

        with ExitStack() as stack:
            if self._checkpoint is not None:
                stack.enter_context(self._signals.held())
            self._notify("on_fit_start")
            while self.epoch < last_epoch and (self._position.batch or not self._position.stopped):
                title = f"epoch {self.epoch + 1}/{last_epoch}"
                speed = self._train_epoch(feed, title)
                self._finish_epoch(val_feed, title, speed)
        self._notify("on_fit_end")
        self._fits += 1
        if current_job().size > 1:  # the script goes on as one: with the same model and the same random numbers
            self._copy_model()
            set_rng_state(current_job().share(get_rng_state(), "finishing fit"))
        return self.history

    def _begin(self, feed: Feed, epochs: int) -> int:
        """Take up the position to train from, and return the epoch to end at."""
        job = current_job()
        seed, layout = job.share(feed.loader._draw_seed(), "starting fit"), (job.size, feed.batches)
        if self._position.fit < self._fits:
            self._position = Position(self._fits, self.epoch, seed, self.epoch, step=self.step, layout=layout)
            self._copy_model()
            if job.rank > 0:  # or every rank would draw the same dropout masks and noise
                manual_seed(derive_seed(seed, job.rank))
        checkpoint = self._checkpoint if self._checkpoint is not None and self._checkpoint.resume(self) else None
        position = self._position
        if position.fit > self._fits:  # the checkpoint is from a later call
            return 0
        last_epoch = position.first_epoch + epochs

        if position.batch and position.layout != layout:
            warnings.warn(
                "the data or the number of ranks has changed, so the unfinished epoch starts over", stacklevel=3
            )
            position.batch, self._averages = 0, Averages()
        position.layout = layout
        if (steps := feed.steps(self._accumulate)) and epochs:
            self._schedules.fit_cycles(len(feed.loader), steps, self._accumulate, epochs)
        if checkpoint is not None:
            finished = self.epoch >= last_epoch or (position.stopped and not position.batch)
            place = "training has finished" if finished else f"epoch {self.epoch + 1}, after step {self.step}"
            self.print(f"resuming from {checkpoint.path}: {place}")
        return last_epoch

    def _train_epoch(self, feed: Feed, title: str) -> str:
        """Train on the rest of the epoch's batches, and return the speed."""
        position, job = self._position, current_job()
        if position.batch == 0:
            self._stop_if_signalled()
            self._notify("on_epoch_start")
        parts = feed.parts(position.seed, position.epoch, position.batch)
        with closing(parts), Progress(title, feed.batches, position.batch, self._shown) as progress:
            while True:
                started = time.perf_counter()
                window = list(islice(parts, self._accumulate))
                counts = job.gather([part.samples for part in window], "starting a step")
                batches, samples = max(map(len, counts)), sum(map(sum, counts))
                if not samples:
                    break
                self._take_step(never_idle(window, counts), samples)
                position.batch += batches
                position.step += 1
                self._schedules.after_step()
                self._notify("on_step_end")
                position.seconds += time.perf_counter() - started
                progress.advance(batches, samples, self._means_so_far)
                self._stop_if_signalled()
        if position.batch == 0:
            raise ValueError(f"the training data is empty in {title}: {WHY_EMPTY}")
        return progress.speed()

    def _take_step(self, window: list[Part], samples: int) -> None:
        name = f"step {self.step + 1} (epoch {self.epoch + 1})"
        step = self._step = Step(name, self._guard, self._clip_grad_norm)
        try:
            with self._guard.keeping(self.model.buffers()):  # batch norm takes a batch in before its loss is known
                for step.batch, part in enumerate(window):
                    step.weight, step.last = part.samples / samples, part is window[-1]
                    with enable_grad():
                        values = self.train_step(moved(part.batch, self.device))
                    values = as_values(values, "train_step")
                    if not step.optimized:
                        self._check_own_step(step, values)
                    if part.samples:
                        self._averages.add(values, part.samples)
        finally:
            self._step = None

    def _check_own_step(self, step: Step, values: Values) -> None:
        """Do what can still be done for a `train_step` that stepped its optimizers itself."""
        if current_job().size > 1 or self._accumulate > 1 or self._clip_grad_norm is not None:
            raise RuntimeError("with MPI, accumulate or clip_grad_norm, train_step must call self.optimize(loss)")
        for name, value in values.items():
            if "loss" in name:
                self._guard.check(name, step.name, value)

    def _means_so_far(self) -> dict[str, float]:
        self._guard.read()
        return self._averages.local_means()

    def _finish_epoch(self, val: Feed | None, title: str, speed: str) -> None:
        position, started = self._position, time.perf_counter()
        self._check_weights()
        results, before = self._averages.means(), random_state()
        with ExitStack() as stack:
            for callback in self.callbacks:
                stack.enter_context(callback.evaluating(self))
            self._copy_model(parameters=False)
            if val is not None:
                results |= {f"val_{name}": value for name, value in self._evaluate(val).items()}
                if received := self._signal():  # save the run as it was before validation, which will be redone
                    stack.close()
                    set_random_state(before)
                    self._save_and_stop(received)
            seconds, rate = position.seconds + time.perf_counter() - started, self.optimizers[0].param_groups[0]["lr"]
            if self._shown:
                self.print(f"{title}  {describe(results)}  {speed}  {seconds:.1f} s")
            self._schedules.after_epoch(results, list(self.metrics))
            position.epoch, position.batch, position.seconds, self._averages = self.epoch + 1, 0, 0.0, Averages()
            results = {"epoch": self.epoch, **results, "lr": float(rate), "seconds": seconds}
            self.history._append(results)
            self._notify("on_epoch_end", results)
        position.stopped = any(current_job().gather(position.stopped, "finishing an epoch"))
        if self._checkpoint is not None:
            self._checkpoint.write(self)

    def _signal(self) -> int:
        """The signal that any rank has received, or 0."""
        return 0 if self._checkpoint is None else max(current_job().gather(self._signals.received, "checking signals"))

    def _stop_if_signalled(self) -> None:
        if received := self._signal():
            self._save_and_stop(received)

    def _save_and_stop(self, received: int) -> None:
        assert self._checkpoint is not None
        self._check_weights()
        self._checkpoint.write(self)
        self.print(f"interrupted after step {self.step}; saved {self._checkpoint.path}, from which a rerun resumes")
        self._signals.deliver(received)

    def _check_weights(self) -> None:
        """A finite loss can still have an infinite gradient, and the weights it spoils must not be saved."""
        self._guard.read()
        for name, parameter in self.model.named_parameters():
            if not parameter.detach().isfinite().all():
                raise NonFiniteError(f"{name} is not finite after step {self.step}, so training stops without saving")

    def _copy_model(self, parameters: bool = True) -> None:
        """Give every rank the model of rank 0."""
        weights = [*self.model.parameters(), *self._other_parameters()] if parameters else []
        broadcast_tensors([*weights, *self.model.buffers()], 0, "copying the model")

    def _other_parameters(self) -> list[Tensor]:
        """What the optimizers train outside the model, such as the weights of a loss."""
        inside = set(map(id, self.model.parameters()))
        return [each for optimizer in self.optimizers for each in optimizer._parameters() if id(each) not in inside]

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *arguments)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
