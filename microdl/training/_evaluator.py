"""The half of the Trainer that runs a model without changing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import zip_longest
from typing import Any

from microdl import amp
from microdl._device import DeviceLike
from microdl._device import device as Device
from microdl._engine import no_grad
from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.nn.functional._listening import announce, listening
from microdl.nn.modules.loss import _Loss
from microdl.nn.modules.module import Module
from microdl.nn.parallel import DistributedDataParallel
from microdl.training._feed import WHY_EMPTY, Feed, class_numbers, moved
from microdl.training._joining import join
from microdl.training._modes import modes_of
from microdl.training._progress import Progress
from microdl.training._signals import Signals
from microdl.training._tally import (
    Metric,
    Metrics,
    Summed,
    Tally,
    Values,
    accumulates,
    as_values,
    detached,
    name_metrics,
)  # fmt: skip


class Evaluator:
    """Evaluation and prediction. `Trainer` documents the arguments."""

    def __init__(
        self,
        model: Module,
        loss_fn: Callable[[Any, Any], Tensor] | None,
        metrics: Metrics | None,
        device: DeviceLike | None,
        autocast: bool,
        share_data: bool,
        progress: bool,
    ) -> None:
        self.model, self.loss_fn, self.metrics = model, loss_fn, metrics
        self.autocast, self.share_data, self.progress = autocast, share_data, progress
        self.is_main = current_job().rank == 0
        self._device = Device("cpu")
        self._tally: Tally | None = None  # of the pass that the present batch belongs to
        self._epoch_tally: Tally | None = None  # of the training epoch under way
        self._class_numbers: Mapping[str, int] = {}  # of the training data
        if device is not None:
            self.device = device

    @property
    def model(self) -> Module:
        """The network."""
        return self._modes.model

    @model.setter
    def model(self, model: Module) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"the model must be an nn.Module, got {type(model).__name__}")
        self._modes = modes_of(model.module if isinstance(model, DistributedDataParallel) else model)

    @property
    def device(self) -> Device:
        """Where the model is, and the batches go. Setting it moves the model and the loss."""
        placed = next(self.model.parameters(), None)
        return self._device if placed is None else placed.device

    @device.setter
    def device(self, device: DeviceLike) -> None:
        self._device = Device(device)
        for module in (getattr(self, name, None) for name in ("model", "loss_fn")):  # a subclass may set it first
            if isinstance(module, Module):
                module.to(device)

    @property
    def metrics(self) -> dict[str, Metric]:
        """Each metric under its name in the results."""
        return self._metrics

    @metrics.setter
    def metrics(self, metrics: Metrics | None) -> None:
        self._metrics = name_metrics(metrics)

    def eval_step(self, batch: Any) -> Values:
        """The loss and metrics of one batch: each a mean over the batch."""
        return self._loss_and_metrics(batch)

    def predict_step(self, batch: Any) -> Any:
        """The model's output for one batch, which is the input or a sequence that starts with it."""
        return self.model(batch[0] if isinstance(batch, list | tuple) else batch)

    def measure(self, output: Any, target: Any) -> dict[str, Any]:
        """In a step of your own, give a batch to the metrics. Return what this returns, along with your losses."""
        with no_grad():
            output = detached(output) if self.metrics else output
            if self._tally is not None:
                self._tally.update(output, target)
            return {name: metric(output, target) for name, metric in self.metrics.items() if not accumulates(metric)}

    def evaluate(self, data: Iterable[Any]) -> dict[str, Any]:
        """The loss and metrics over all samples, in eval mode. Under MPI, every rank must call it."""
        with self._modes.lock:
            self._check_trained("evaluate")
            return self._evaluate(self._checked_classes(Feed(data, self.share_data, exact=True)))

    def predict(self, data: Iterable[Any]) -> Any:
        """The output for every sample in the dataset's order, in eval mode, on the CPU. Tuples and dicts stay so.

        Under MPI, every rank must call it.
        """
        with self._modes.evaluating(), no_grad(), self._autocast():
            self._check_trained("predict")
            feed, device = Feed(data, self.share_data, exact=True, ordered=True), self.device
            with closing(feed.parts(seed=0)) as parts:
                outputs = [
                    (moved(self.predict_step(moved(batch, device)), "cpu"), size) if size else None
                    for batch, size in parts
                ]
        by_rank = current_job().gather(outputs, "joining predictions") if feed.shared else [outputs]
        in_order = [output for step in zip_longest(*by_rank) for output in step if output is not None]
        if not in_order:
            raise ValueError(f"the data to predict is empty: {WHY_EMPTY}")
        return join(*zip(*in_order, strict=True))

    def _check_trained(self, method: str) -> None:
        """Raise if the model is not the one that the user means."""

    def _checked_classes(self, feed: Feed) -> Feed:
        trained, given = self._class_numbers, class_numbers(feed)
        names = {number: name for name, number in trained.items()}
        for name, number in given.items() if trained.keys() & given.keys() else ():
            if trained.get(name, number) != number or names.get(number, name) != name:
                there = f"{name!r} is {trained[name]}" if name in trained else f"{number} is {names[number]!r}"
                raise ValueError(
                    f"the class {name!r} has the label {number} in the data to evaluate, but {there} in the training "
                    "data. Number them alike, as with ImageFolder(root, classes=train_set.classes)"
                )
        return feed

    def _evaluate(self, feed: Feed, signals: Signals | None = None) -> dict[str, Any]:
        """The results, which are void if one of `signals` has come."""
        job, signals, seen = current_job(), signals or Signals(), False
        progress = Progress("evaluating", feed.batches, 0, self._shown)
        with progress, self._modes.evaluating(), no_grad(), closing(feed.parts(seed=0)) as parts:
            if self._epoch_tally is not None:
                self._epoch_tally.step_aside()
            tally, device = Tally(self.metrics), self.device
            while part := signals.unless_received(lambda: next(parts, None)):
                seen = True
                if part.samples:
                    with self._counting(tally):
                        values = as_values(self.eval_step(moved(part.batch, device)), "eval_step")
                        tally.sums.add_batch(values, part.samples)
                tally.exchange(device, finished=False)
                progress.advance(1, part.samples * job.size, tally.sums.means)
            while not tally.exchange(device):  # another rank has more batches
                pass
            ranks = job.gather((seen, signals.received), "finishing an evaluation")
            if any(received for _, received in ranks):
                return {}
            if not any(seen for seen, _ in ranks):
                raise ValueError(f"the data to evaluate is empty: {WHY_EMPTY}")
            return tally.finish()

    @property
    def _shown(self) -> bool:
        return self.progress and self.is_main

    def _autocast(self) -> AbstractContextManager[Any]:
        return amp.autocast(self.device.type) if self.autocast else nullcontext()

    @contextmanager
    def _counting(self, tally: Tally | None) -> Iterator[None]:
        """Surround the step of one batch."""
        outer, self._tally = self._tally, tally
        try:
            with listening(), self._autocast():
                yield
        finally:
            self._tally = outer

    def _loss_and_metrics(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            got = f"{len(batch)} items" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
            raise TypeError(f"expected a batch of (input, target), got {got}: override train_step and eval_step")
        output, target = self.model(batch[0]), batch[1]
        loss = {} if self.loss_fn is None else {"loss": self.loss_fn(output, target)}
        if isinstance(self.loss_fn, _Loss) and getattr(self.loss_fn, "reduction", None) == "sum":
            announce(Summed(loss["loss"]))
        return loss | Evaluator.measure(self, output, target)  # a subclass may have its own use for that name
