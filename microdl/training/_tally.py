"""Adding up losses and metrics, so that the result depends neither on the batch size nor on the ranks."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from microdl._engine import array_of, no_grad, wrap
from microdl._errors import ShapeError
from microdl._tensor import Tensor
from microdl._tree import leaves_of, rebuilt
from microdl.distributed._job import current_job
from microdl.nn.functional._listening import LossCall, announce, heard
from microdl.training._feed import moved
from microdl.training._metrics import Accumulator, Accuracy, Counted, accuracy
from microdl.training._numbers import Number, plus, weighted

Metric = Callable[[Any, Any], Tensor | float] | Any  # a mean over the batch, or an object that `accumulates`
Metrics = Mapping[str, Metric] | Iterable[Metric]
Values = Mapping[str, Tensor | float]


def accumulates(metric: Any) -> bool:
    """Whether this is a metric with state, by torchmetrics' protocol."""
    return all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))


def name_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """Each metric under its name: its key in a dict, or else its own."""
    if isinstance(metrics, str) or callable(metrics) or accumulates(metrics):
        metrics = [metrics]
    given = metrics.items() if isinstance(metrics, Mapping) else ((None, metric) for metric in metrics or ())
    named: dict[str, Metric] = {}
    for key, metric in given:
        metric = accuracy if isinstance(metric, str) and metric == "accuracy" else metric
        metric = metric() if isinstance(metric, type) else metric
        if not (callable(metric) or accumulates(metric)):
            raise TypeError(
                "a metric is 'accuracy', a function of (output, target), or an object with update, compute and reset, "
                f"got {metric!r}"
            )
        name = key or getattr(metric, "__name__", type(metric).__name__)
        if name in (*named, "loss", "epoch", "lr", "seconds"):
            raise ValueError(f"the metric name {name!r} is taken: pass the metrics as a dict with names of your own")
        if accumulates(metric) and any(metric is other for other in named.values()):
            raise ValueError(f"the metric {name!r} is listed twice, so it would count each batch twice")
        named[name] = metric
    return named


def as_values(values: Any, method: str) -> Values:
    """What a step `method` returned, as a dict."""
    if isinstance(values, Tensor):
        return {"loss": values}
    if not isinstance(values, Mapping):
        raise TypeError(f"{method} must return the loss or a dict of values to log, got {type(values).__name__}")
    return values


def plain(value: Any) -> Any:
    """A tensor or an array as a number or nested lists; anything else as it is."""
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


class Summed(NamedTuple):
    """Tells the Trainer that `value` is a sum over the batch, not a mean."""

    value: Tensor


def is_summed(value: Any) -> bool:
    """Whether the present step said so of `value`."""
    return any(event.value is value for event in heard(Summed))


class _Targets(NamedTuple):
    """What a loss divided by, kept so that it is counted once."""

    call: LossCall
    count: Number


def count_targets(calls: Iterable[LossCall]) -> tuple[Number, int] | None:
    """What these cross-entropies divided by, and how many targets they had; None if they took no mean of classes."""
    count: Number = 0.0
    targets = 0
    for call in calls:
        if call.reads == "classes" and call.reduction == "mean" and not call.target.is_floating_point():
            if (known := next((each for each in heard(_Targets) if each.call is call), None)) is None:
                announce(known := _Targets(call, _count(call.target.long(), call.weight, call.ignore_index)))
            count, targets = plus(count, known.count), targets + call.target.numel()
    return (count, targets) if targets else None


def _count(target: Tensor, weight: Tensor | None, ignore_index: int | None) -> Number:
    backend, labels = target._backend, array_of(target)
    if target.is_cuda:
        weights = None if weight is None else array_of(weight)
        return wrap(backend.kernels["count_targets"](labels, weights, ignore_index), backend)
    counted = labels != ignore_index
    if weight is not None:
        counted = array_of(weight.detach().double().take(wrap(labels * counted, backend))) * counted
    return float(counted.sum(None, "float64"))


class Sums:
    """The values that steps return, each summed with the weight of what it is a mean of."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[Number, Number]] = {}
        self.counters: dict[str, Accumulator] = {}  # for the values that came from `accuracy`

    def add_batch(self, values: Values, samples: int) -> None:
        """Count the values of the batch that is being listened to."""
        counters = {id(event.value): event.accumulator for event in heard(Counted)}
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ShapeError(f"{name} must be one number, its mean over the batch, got shape {tuple(value.shape)}")
            count = ((count_targets(heard(LossCall)) if name == "loss" else None) or (samples,))[0]
            total = weighted(value, 1 if is_summed(value) else count)
            self._add(name, total, count, counters[id(value)]._counts if id(value) in counters else None)

    def add(self, state: Mapping[str, Any]) -> None:
        """Take in what another's `state` gave."""
        for name, (total, count) in state["totals"].items():
            self._add(name, total, count, state.get("counts", {}).get(name))

    def state(self) -> dict[str, Any]:
        """The sums, on their device."""
        return {"totals": dict(self.totals), "counts": {name: each._counts for name, each in self.counters.items()}}

    def means(self) -> dict[str, float]:
        """Each value over all that was added."""
        means = {
            name: float(total) / float(count) if count else math.nan for name, (total, count) in self.totals.items()
        }
        return means | {name: float(counter.compute()) for name, counter in self.counters.items()}

    def of_all_ranks(self) -> Sums:
        """The sums over the ranks, each of which must ask for them."""
        if current_job().size == 1:
            return self
        combined = Sums()
        for state in current_job().gather(moved(self.state(), "cpu"), "combining results"):
            combined.add(state)
        return combined

    def _add(self, name: str, total: Number, count: Number, counts: Any) -> None:
        if counts and (name in self.counters or name not in self.totals):
            self.counters.setdefault(name, Accuracy())._add(counts)
        else:  # counts serve only if they cover every batch, and a checkpoint of version 1 has none
            self.counters.pop(name, None)
        total_so_far, count_so_far = self.totals.get(name, (0.0, 0))
        self.totals[name] = plus(total_so_far, total), plus(count_so_far, count)


class Tally:
    """The results of one pass over the data."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.sums = Sums()
        self.final: dict[str, Any] | None = None
        self._objects: dict[str, Any] = {name: metric for name, metric in metrics.items() if accumulates(metric)}
        self._updated = self._copied = False
        self._unsent: list[Any] = []
        for metric in self._objects.values():
            metric.reset()

    def update(self, output: Any, target: Any) -> None:
        """Give a batch to the metrics that have state."""
        alone = current_job().size == 1
        for metric in self._objects.values():
            if alone or isinstance(metric, Accumulator):
                metric.update(output, target)
        if alone:
            self._updated = True
        elif self._foreign():
            self._unsent.append(moved((output, target), "cpu"))

    def exchange(self, device: Any, finished: bool = True) -> bool:
        """Give the users' own metrics all ranks' batches, as their states cannot be added. True if all are finished."""
        if current_job().size == 1 or not self._foreign():
            return True
        ranks, self._unsent = current_job().gather((self._unsent, finished), "exchanging outputs"), []
        with no_grad():
            for pair in (moved(pair, device) for pairs, _ in ranks for pair in pairs):
                self._updated = True
                for metric in self._foreign():
                    metric.update(*pair)
        return all(done for _, done in ranks)

    def step_aside(self) -> None:
        """Go on with copies of the metrics, so that an evaluation in mid-epoch can use the originals."""
        if self.final is None and not self._copied:
            self._objects, self._copied = copy.deepcopy(self._objects), True

    def finish(self) -> dict[str, Any]:
        """The results over all ranks, each of which must ask for them."""
        if self.final is not None:
            return dict(self.final)
        results: dict[str, Any] = self.sums.of_all_ranks().means()
        for name, metric in self._objects.items():
            if isinstance(metric, Accumulator):
                ranks = current_job().gather(moved(metric._counts, "cpu"), "combining metrics")
                metric.reset()
                for counts in ranks:
                    metric._add(counts)
            if metric._counts if isinstance(metric, Accumulator) else self._updated:
                result = metric.compute()
                parts = {f"{name}_{key}": part for key, part in result.items()} if isinstance(result, Mapping) else {}
                results |= {key: plain(part) for key, part in (parts or {name: result}).items()}
        self.final = results
        return dict(results)

    def state(self) -> dict[str, Any]:
        """What a pass that is resumed halfway needs."""
        objects = {name: _state_of(metric) for name, metric in self._objects.items()}
        return moved(self.sums.state() | {"metrics": objects, "updated": self._updated, "final": self.final}, "cpu")

    def load(self, state: Mapping[str, Any], device: Any) -> None:
        """Go on from `state`."""
        state = moved(state, device)
        self.sums.add(state)
        self._updated, self.final = state.get("updated", False), state.get("final")
        for name, saved in state.get("metrics", {}).items():
            if name in self._objects:
                _load_into(self._objects[name], saved)

    def _foreign(self) -> list[Any]:
        return [metric for metric in self._objects.values() if not isinstance(metric, Accumulator)]


def detached(tree: Any) -> Any:
    """`tree` with its tensors cut from the graph. Containers of other kinds than Python's own are left whole."""
    if type(tree) not in (tuple, list, dict):
        return tree.detach() if isinstance(tree, Tensor) else tree
    return rebuilt(tree, (leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(tree)))


def _state_of(metric: Any) -> dict[str, Any]:
    """The attributes that a file can hold, and those of the metrics among them. The protocol has no `state_dict`."""
    if isinstance(metric, Accumulator):
        return {"_counts": metric._counts}
    storable = (Tensor, np.ndarray, np.number, int, float, str, set, type(None))
    return {
        name: _state_of(value) if accumulates(value) else value
        for name, value in getattr(metric, "__dict__", {}).items()
        if accumulates(value) or all(isinstance(leaf, storable) for leaf in leaves_of(value))
    }


def _load_into(metric: Any, state: Mapping[str, Any]) -> None:
    for name, saved in state.items():
        live = getattr(metric, name, None)
        if accumulates(live):
            _load_into(live, saved)
        elif isinstance(live, dict) and isinstance(saved, dict):  # it may be a defaultdict or a Counter
            dict.update(live, saved)
        else:
            vars(metric)[name] = saved
