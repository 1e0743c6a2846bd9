"""Metrics of classification and segmentation. Each is a ratio of counts, and counts add up over batches and ranks."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from microdl._engine import array_of, wrap
from microdl._kernels.backend import Array, Backend
from microdl._tensor import Tensor
from microdl.nn.functional._listening import announce
from microdl.training._plots import plot_confusion
from microdl.training._readings import Reading, count_right_on_gpu, read

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Counts = dict[str, tuple[Tensor, Tensor | None]]  # for each view of the batches: its counts, and if it is ruled out


class Accumulator:
    """Counts what a metric needs, on the batches' device. A subclass says what to count, and what follows from it."""

    __name__: str

    def __init__(self, *, ignore_index: int | None = None) -> None:
        self.ignore_index = ignore_index
        self.reset()

    def reset(self) -> None:
        """Forget all batches."""
        self._counts: Counts = {}

    def update(self, output: Tensor, target: Tensor) -> None:
        """Count one batch."""
        readings = read(type(self).__name__, output, target, self.ignore_index)
        backend = output._backend
        for view, reading in readings.items():
            objection = None if reading.objection is False else wrap(backend.xp.asarray(reading.objection), backend)
            self._add({view: (wrap(self._count(reading, backend), backend), objection)})

    def compute(self) -> Tensor:
        """The metric over all batches since `reset`."""
        for view, (counts, ruled_out) in self._counts.items():
            if not ruled_out:
                return self._result(counts.cpu(), view != "classes")
        raise RuntimeError(f"{type(self).__name__} has seen no data: call update, or evaluate with a Trainer, first")

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        """Count one batch, and return the metric of that batch alone."""
        batch = copy.copy(self)
        batch.reset()
        batch.update(output, target)
        self._add(batch._counts)
        return batch.compute()

    def _add(self, more: Counts) -> None:
        for view, (counts, ruled_out) in more.items():
            if view in self._counts:
                earlier, already = self._counts[view]
                counts = _padded_sum(earlier.to(counts.device), counts)
                if already is not None:
                    ruled_out = already if ruled_out is None else already.to(counts.device) | ruled_out
            self._counts[view] = counts, ruled_out

    def _count(self, reading: Reading, backend: Backend) -> Array:
        raise NotImplementedError

    def _result(self, counts: Tensor, binary: bool) -> Tensor:
        raise NotImplementedError


class Accuracy(Accumulator):
    """The counts behind `accuracy`."""

    def update(self, output: Tensor, target: Tensor) -> None:
        """Count one batch."""
        if type(self) is Accuracy and (counts := count_right_on_gpu(output, target, self.ignore_index)) is not None:
            self._add({"classes": (wrap(counts, output._backend), None)})
        else:
            super().update(output, target)

    def _count(self, reading: Reading, backend: Backend) -> Array:
        right = self._right(reading, backend) & reading.valid
        return _rows([each.sum(None, "int64") for each in (right, reading.valid)], backend)

    def _right(self, reading: Reading, backend: Backend) -> Array:
        return reading.guess == reading.truth

    def _result(self, counts: Tensor, binary: bool) -> Tensor:
        right, total = array_of(counts)
        with np.errstate(invalid="ignore"):  # no target counts
            return wrap(counts._backend.xp.asarray(right / total), counts._backend)


class Counted(NamedTuple):
    """Tells the Trainer the counts behind a batch's `value`, so that it adds those up and does not average."""

    value: Tensor
    accumulator: Accumulator


def accuracy(output: Tensor, target: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """The fraction of right answers, among classes, pixels or yes-or-no labels. Ignored targets are left out.

    `output` holds scores (N, C, ...). `target` holds classes (N, ...), or has the same shape: shares of the classes,
    or a 0 or 1 for each label.
    """
    counter = Accuracy(ignore_index=ignore_index)
    counter.update(output, target)
    *narrower, (chosen, _) = counter._counts.values()
    for counts, ruled_out in reversed(narrower):  # as `compute` chooses, but with no wait for the device
        chosen = counts if ruled_out is None else chosen.where(ruled_out, counts)
    value = counter._result(chosen, False)
    announce(Counted(value, counter))
    return value


class TopK(Accuracy):
    """The fraction of targets that are among the `k` highest scores. Its name in the results is "top5", for 5."""

    def __init__(self, k: int = 5, *, ignore_index: int | None = None) -> None:
        if not isinstance(k, int) or k < 1:
            raise ValueError(f"TopK needs a positive integer k, got {k!r}")
        super().__init__(ignore_index=ignore_index)
        self.k, self.__name__ = k, f"top{k}"

    def _right(self, reading: Reading, backend: Backend) -> Array:
        if reading.scores is None:
            return super()._right(reading, backend)
        best = wrap(reading.scores, backend).topk(min(self.k, reading.scores.shape[1]), 1)[1]
        return (array_of(best) == reading.truth).sum(1, "int64", keepdims=True) > 0

    def _result(self, counts: Tensor, binary: bool) -> Tensor:
        if binary:
            raise ValueError("TopK needs scores (N, C, ...) of classes that exclude each other, got yes-or-no labels")
        return super()._result(counts, binary)


class _Score(Accumulator):
    """A ratio of each class's right guesses, guesses and targets, averaged over the classes."""

    def __init__(self, average: str | None = "macro", *, ignore_index: int | None = None) -> None:
        if average not in ("macro", "micro", "weighted", "none", None):
            raise ValueError(
                f"{type(self).__name__} needs an average of 'macro', 'micro', 'weighted' or None, got {average!r}"
            )
        super().__init__(ignore_index=ignore_index)
        self.average, self.__name__ = average, type(self).__name__.lower()

    def _count(self, reading: Reading, backend: Backend) -> Array:  # (3, classes or labels)
        guess, truth, valid = reading[:3]
        if reading.classes is None:
            return _rows([_per_label(each) for each in (guess & truth, guess, truth)], backend)
        _check_classes(self, reading)
        pairs = (truth, valid & (guess == truth)), (guess, valid), (truth, valid)
        return _rows([_histogram(index, counts, reading.classes, backend) for index, counts in pairs], backend)

    def _result(self, counts: Tensor, binary: bool) -> Tensor:
        right, guessed, actual = counts.double().sum(1, keepdim=True) if self.average == "micro" else counts.double()
        present = guessed + actual > 0
        scores = self._ratio(right, guessed, actual).nan_to_num(0)
        if self.average in ("none", None):
            return scores.masked_fill(~present, float("nan"))
        weights = actual if self.average == "weighted" else present.double()
        return (scores * weights).sum() / weights.sum()

    def _ratio(self, right: Tensor, guessed: Tensor, actual: Tensor) -> Tensor:
        raise NotImplementedError


class Precision(_Score):
    """The share of a class's guesses that are right. `average` is as in `F1`."""

    def _ratio(self, right: Tensor, guessed: Tensor, actual: Tensor) -> Tensor:
        return right / guessed


class Recall(_Score):
    """The share of a class's targets that are found. `average` is as in `F1`."""

    def _ratio(self, right: Tensor, guessed: Tensor, actual: Tensor) -> Tensor:
        return right / actual


class F1(_Score):
    """The harmonic mean of precision and recall.

    `average` is "macro" (over the classes that are in the targets or the guesses), "weighted" (by their targets),
    "micro" (of the pooled counts), or None for each class's own. For yes-or-no labels, each label's "yes" is a class.
    """

    def _ratio(self, right: Tensor, guessed: Tensor, actual: Tensor) -> Tensor:
        return 2 * right / (guessed + actual)


class Dice(F1):
    """Twice the overlap of guess and target, over the sum of their sizes: the `F1` of pixels."""


class IoU(_Score):
    """The overlap of guess and target, over their union. `average` is as in `F1`."""

    def _ratio(self, right: Tensor, guessed: Tensor, actual: Tensor) -> Tensor:
        return right / (guessed + actual - right)


class ConfusionMatrix(Accumulator):
    """How often each class (a row) is taken for each class (a column). Several yes-or-no labels give (labels, 2, 2)."""

    def __init__(self, classes: Sequence[str] | None = None, *, ignore_index: int | None = None) -> None:
        if isinstance(classes, int):
            raise TypeError(f"ConfusionMatrix takes the classes' names, and finds their number itself; got {classes}")
        super().__init__(ignore_index=ignore_index)
        self.classes, self.__name__ = classes, "confusion_matrix"

    def plot(self, path: str | os.PathLike[str] | None = None, classes: Sequence[str] | None = None) -> Figure:
        """Draw the matrix of the last evaluation, and save the figure to `path` if given. Needs matplotlib."""
        return plot_confusion(self.compute().numpy(), self.classes if classes is None else classes, path)

    def _count(self, reading: Reading, backend: Backend) -> Array:
        guess, truth, valid, _, classes, _ = reading
        if classes is None:
            cells = [_per_label(row & column) for row in (valid & ~truth, truth) for column in (~guess, guess)]
            return _rows(cells, backend).T.reshape(-1, 2, 2)
        _check_classes(self, reading)
        return _histogram(truth * classes + guess, valid, classes**2, backend).reshape(classes, classes)

    def _result(self, counts: Tensor, binary: bool) -> Tensor:
        return (counts.squeeze(0) if binary else counts).clone()


def _rows(arrays: list[Array], backend: Backend) -> Array:
    return backend.xp.concatenate([each.reshape(1, *each.shape) for each in arrays], 0)


def _per_label(flags: Array) -> Array:
    return flags.sum((0, *range(2, flags.ndim)), "int64")


def _histogram(index: Array, counts: Array, size: int, backend: Backend) -> Array:
    places, ones = (wrap(each.astype("int64").reshape(-1), backend) for each in (index, counts))
    return array_of(places.new_zeros(size).index_add_(0, places, ones))  # bincount would wait for a GPU


def _check_classes(metric: Accumulator, reading: Reading) -> None:
    truth, classes = reading.truth, reading.classes or 0
    if isinstance(truth, np.ndarray) and (largest := truth.max(initial=0)) >= classes:  # on a GPU, index_add checks
        raise IndexError(
            f"{type(metric).__name__}: {classes} classes need targets from 0 to {classes - 1}, got {largest}. "
            f"To leave those out, pass ignore_index={largest}"
        )


def _padded_sum(first: Tensor, second: Tensor) -> Tensor:
    """The sum of counts, one of which may know more classes: an output that holds classes does not say how many."""
    if first.shape == second.shape:
        return first + second
    total = first.new_zeros([max(sizes) for sizes in zip(first.shape, second.shape, strict=True)])
    for counts in (first, second):
        corner: Any = tuple(slice(size) for size in counts.shape)
        total[corner] += counts
    return total
