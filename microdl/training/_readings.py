"""Reading a model's output as answers, to be compared with the target.

This runs in every step, so it works on the device's arrays, which cost a fraction of what small tensors do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from microdl._engine import array_of
from microdl._errors import ShapeError
from microdl._kernels.backend import Array
from microdl._tensor import Tensor
from microdl.nn.functional._listening import LossCall, heard

_VOID = 255  # what segmentation masks hold where there is no label


class Reading(NamedTuple):
    """A batch's answers, under one view of what its numbers mean."""

    guess: Array  # (N, 1, ...) classes, or (N, labels, ...) booleans
    truth: Array  # the same, with 0 where it is not valid
    valid: Array  # the same shape: where the target counts
    objection: Any = False  # one boolean, perhaps on the device: whether the batch rules this view out
    classes: int | None = None  # None for booleans
    scores: Array | None = None  # (N, classes, ...)


def read(name: str, output: Tensor, target: Tensor, ignore_index: int | None) -> dict[str, Reading]:
    """The batch under each view that its shapes and the step's loss allow, the narrowest first.

    One batch may not tell logits from probabilities, or labels that exclude each other from those that do not. So
    metrics count under every view, and choose when they have seen all the data: the batch size then does not matter.
    """
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        raise TypeError(f"{name} needs Tensors, got {type(output).__name__} and {type(target).__name__}")
    scores, labels = _values(output), _values(target if target.device == output.device else target.to(output.device))
    scores = scores if scores.ndim > 1 else scores.reshape(-1, 1)
    calls, ignore_index = _losses_of(scores, ignore_index)
    if _has_one_label_each(scores, labels):
        return {"classes": _classes(scores.argmax(1, keepdims=True), labels, ignore_index, scores)}
    if [size for size in scores.shape if size != 1] != [size for size in labels.shape if size != 1]:
        raise ShapeError(
            f"{name} needs scores (N, C, ...) with labels (N, ...) or with targets in the same shape, "
            f"got {tuple(output.shape)} and {tuple(target.shape)}"
        )
    labels = labels.reshape(scores.shape)
    if scores.dtype.kind in "iu":  # the classes themselves
        return {"classes": _classes(scores.astype("int64").reshape(-1, 1), labels, ignore_index)}

    readings, yes_or_no = {}, [call for call in calls if call.reads != "classes"]
    if scores.shape[1] > 1 and scores.dtype.kind == "f" and not yes_or_no:
        totals, told = labels.sum(1, "float32", keepdims=True), any(call.target.shape == target.shape for call in calls)
        objection = not told and ((totals < 0.98) | (totals > 1.02)).any()
        guess, truth = (each.argmax(1, keepdims=True) for each in (scores, labels))
        readings["classes"] = Reading(guess, truth, totals > 0, objection, scores.shape[1], scores)
    return readings | _yes_or_no(scores, labels.astype("float32"), ignore_index, yes_or_no)


def count_right_on_gpu(output: Any, target: Any, ignore_index: int | None) -> Array | None:
    """For scores and class labels on a GPU: in one launch, how many of `read`'s guesses are right, and are valid."""
    if not all(isinstance(each, Tensor) and each.is_cuda and each.numel() for each in (output, target)):
        return None
    scores, labels = array_of(output), array_of(target)
    if not (output.is_floating_point() and scores.ndim > 1 and _has_one_label_each(scores, labels)):
        return None
    ignored = _ignored(scores, _losses_of(scores, ignore_index)[1])
    return output._backend.kernels["count_right"](scores, labels, *[*ignored, -1, -1][:2])


def _losses_of(scores: Array, ignore_index: int | None) -> tuple[list[LossCall], int | None]:
    """The step's losses that may have read these scores, and unless it is given, the label that they ignored."""
    calls = heard(LossCall)
    calls = [call for call in calls if call.input.numel() == scores.size] or calls
    if ignore_index is None:
        ignore_index = next((call.ignore_index for call in calls if call.reads == "classes"), None)
    return calls, ignore_index


def _has_one_label_each(scores: Array, labels: Array) -> bool:
    one_each = (len(scores), 1, *scores.shape[2:])
    return scores.shape[1] > 1 and labels.shape in (one_each, one_each[:1] + one_each[2:])


def _ignored(scores: Array | None, ignore_index: int | None) -> list[int]:
    """The labels that do not count, besides the negative ones."""
    void = [_VOID] if scores is not None and scores.shape[1] <= _VOID else []
    return void if ignore_index is None or ignore_index < 0 else [*void, ignore_index]


def _values(tensor: Tensor) -> Array:
    return array_of(tensor.detach().float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor)


def _classes(guess: Array, labels: Array, ignore_index: int | None, scores: Array | None = None) -> Reading:
    truth = labels.astype("int64").reshape(guess.shape)
    valid = truth >= 0
    for label in _ignored(scores, ignore_index):
        valid &= truth != label
    truth = truth * valid
    if scores is None:
        return Reading(guess, truth, valid, False, 1 + max(int(x.max(None, keepdims=False)) for x in (guess, truth)))
    return Reading(guess, truth, valid, False, scores.shape[1], scores)


def _yes_or_no(scores: Array, labels: Array, ignore_index: int | None, calls: list[LossCall]) -> dict[str, Reading]:
    valid = (labels >= (0 if calls else -1)) & (labels <= 1)  # margin losses write "no" as -1
    if ignore_index is not None:
        valid &= labels != ignore_index
    truth, unlikely = (labels > 0.5) & valid, ((scores < 0) | (scores > 1)).any()
    if calls and calls[0].input.numel() == scores.size:  # the loss saw these numbers, or a sigmoid lies between
        same = (_values(calls[0].input).reshape(scores.shape) == scores).all()
        unlikely = unlikely | (same if calls[0].reads == "logits" else ~same)
    return {
        "probabilities": Reading((scores > 0.5) & valid, truth, valid, unlikely),
        "logits": Reading((scores > 0) & valid, truth, valid),
    }
