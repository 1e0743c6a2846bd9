"""The half of the Trainer that runs a model without changing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import zip_longest
from typing import Any

from microdl._device import DeviceLike
from microdl._device import device as Device
from microdl._engine import no_grad
from microdl._ops.join import cat
from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.nn.modules.module import Module
from microdl.nn.parallel import DistributedDataParallel
from microdl.training._feed import WHY_EMPTY, Feed, moved
from microdl.training._metrics import Averages, Metrics, Values, as_values, name_metrics
from microdl.training._progress import Progress
from microdl.training._signals import Signals


class Evaluator:
    """Evaluation and prediction. `Trainer` documents the arguments."""

    def __init__(
        self,
        model: Module,
        loss_fn: Callable[[Any, Any], Tensor] | None,
        metrics: Metrics | None,
        device: DeviceLike | None,
        share_data: bool,
        progress: bool,
    ) -> None:
        self.model = model.module if isinstance(model, DistributedDataParallel) else model
        if device is not None:
            self.model.to(device)
            if isinstance(loss_fn, Module):
                loss_fn.to(device)
        placed = next(self.model.parameters(), None)
        self.device: Device = Device(device or "cpu") if placed is None else placed.device
        self.loss_fn = loss_fn
        self.metrics = name_metrics(metrics or ())
        self.is_main = current_job().rank == 0
        self._share_data, self._shown = share_data, progress and self.is_main
        self._signals = Signals()

    def eval_step(self, batch: Any) -> Values:
        """The loss and metrics of one batch: each a mean over the batch."""
        return self._measure(batch)

    def predict_step(self, batch: Any) -> Tensor:
        """The model's output for one batch, which is the input or a sequence that starts with it."""
        return self.model(batch[0] if isinstance(batch, list | tuple) else batch)

    def evaluate(self, data: Iterable[Any]) -> dict[str, float]:
        """The loss and metrics in eval mode, averaged over all samples. Under MPI, every rank must call it."""
        return self._evaluate(Feed(data, self._share_data, exact=True))

    def predict(self, data: Iterable[Any]) -> Tensor:
        """The outputs in eval mode, joined in order, on the CPU. Under MPI, every rank must call it."""
        feed = Feed(data, self._share_data, exact=True)
        with self._eval_mode(), closing(feed.parts(seed=0)) as parts:
            outputs = [self.predict_step(moved(batch, self.device)).cpu() if size else None for batch, size in parts]
        by_rank = current_job().gather(outputs, "joining predictions") if feed.shared else [outputs]
        in_order = [output for step in zip_longest(*by_rank) for output in step if output is not None]
        if not in_order:
            raise ValueError(f"the data to predict is empty: {WHY_EMPTY}")
        return cat(in_order)

    def _evaluate(self, feed: Feed) -> dict[str, float]:
        averages, seen = Averages(), False
        progress = Progress("evaluating", feed.batches, 0, self._shown)
        with progress, self._eval_mode(), closing(feed.parts(seed=0)) as parts:
            for batch, samples in parts:
                seen = True
                if self._signals.received:
                    break
                if samples:
                    averages.add(as_values(self.eval_step(moved(batch, self.device)), "eval_step"), samples)
                progress.advance(1, samples * current_job().size, averages.local_means)
        if not any(current_job().gather(seen, "finishing an evaluation")):
            raise ValueError(f"the data to evaluate is empty: {WHY_EMPTY}")
        return averages.means()

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            self.model.eval()
            with no_grad():
                yield
        finally:
            for module, training in modes:
                module.training = training

    def _measure(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            got = f"{len(batch)} items" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
            raise TypeError(f"expected a batch of (input, target), got {got}: override train_step and eval_step")
        output, target = self.model(batch[0]), batch[1]
        loss = {} if self.loss_fn is None else {"loss": self.loss_fn(output, target)}
        with no_grad():
            output = output.detach() if isinstance(output, Tensor) else output
            return loss | {name: metric(output, target) for name, metric in self.metrics.items()}
