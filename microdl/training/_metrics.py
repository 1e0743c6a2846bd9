"""Metrics, and averaging them exactly over batches and ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from microdl._engine import array_of
from microdl._errors import ShapeError
from microdl._tensor import Tensor
from microdl.distributed._job import current_job

Metric = Callable[[Any, Any], Tensor | float]  # (output, target) -> the mean over the batch
Metrics = Mapping[str, Metric] | Iterable[Metric | str]
Values = Mapping[str, Tensor | float]


def accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The fraction of right answers among class scores of shape (N, classes, ...).

    `target` holds class numbers, or probabilities shaped like `output`. A single score is a binary logit.
    """
    if output.dim() == 1 or output.shape[1] == 1:
        return ((output > 0) == (target.reshape(output.shape) > 0.5)).double().mean()
    predicted, labels = output.argmax(1), target.argmax(1) if target.shape == output.shape else target
    if predicted.shape != labels.shape:
        raise ShapeError(
            f"accuracy: scores {tuple(output.shape)} need labels {tuple(predicted.shape)}, got {tuple(target.shape)}"
        )
    return (predicted == labels).double().mean()


def name_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Each metric under its name: its key in a dict, or else the function's own."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        functions: list[Any] = [accuracy if metric == "accuracy" else metric for metric in metrics]
        pairs = [(getattr(function, "__name__", type(function).__name__), function) for function in functions]
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not callable(metric):
            raise TypeError(f"a metric is 'accuracy' or a function of (output, target), got {metric!r}")
        if name in (*named, "loss", "epoch", "lr", "seconds"):
            raise ValueError(f"the metric name {name!r} is taken: pass the metrics as a dict with names of your own")
        named[name] = metric
    return named


def as_values(values: Any, method: str) -> Values:
    """What a step `method` returned, as a dict."""
    if isinstance(values, Tensor):
        return {"loss": values}
    if not isinstance(values, Mapping):
        raise TypeError(f"{method} must return the loss or a dict of values to log, got {type(values).__name__}")
    return values


class Averages:
    """Means of per-batch values, weighted by batch size. The sums stay on the device until they are read."""

    def __init__(self, totals: Mapping[str, tuple[float, int]] | None = None) -> None:
        self._totals: dict[str, tuple[Any, int]] = dict(totals or {})

    def add(self, values: Values, samples: int) -> None:
        """Count one batch."""
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ShapeError(f"{name} must be one number, its mean over the batch, got shape {tuple(value.shape)}")
            total, count = self._totals.get(name, (0.0, 0))
            number = array_of(value).reshape(()).astype(float) if isinstance(value, Tensor) else float(value)
            self._totals[name] = number * samples + total, count + samples

    def totals(self) -> dict[str, tuple[float, int]]:
        """This rank's sum and number of samples for each name."""
        return {name: (float(total), count) for name, (total, count) in self._totals.items()}

    def local_means(self) -> dict[str, float]:
        """The means so far on this rank."""
        return {name: total / count for name, (total, count) in self.totals().items()}

    def means(self) -> dict[str, float]:
        """The means over all ranks, each of which must ask for them."""
        combined: dict[str, tuple[float, int]] = {}
        for totals in current_job().gather(self.totals(), "combining metrics"):
            for name, (total, count) in totals.items():
                total_so_far, count_so_far = combined.get(name, (0.0, 0))
                combined[name] = total_so_far + total, count_so_far + count
        return Averages(combined).local_means()
