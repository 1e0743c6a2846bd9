"""Reading a model's output as answers, to be compared with the target."""

from __future__ import annotations

from typing import NamedTuple

from microdl import _dtype
from microdl._errors import ShapeError
from microdl._tensor import Tensor
from microdl.nn.functional._listening import LossCall, heard

_VOID = 255  # what segmentation masks hold where there is no label


class Reading(NamedTuple):
    """A batch's answers, under one view of what its numbers mean."""

    guess: Tensor  # (N, 1, ...) classes, or (N, labels, ...) booleans
    truth: Tensor  # the same, with 0 where it is not valid
    valid: Tensor  # the same shape: where the target counts
    objection: Tensor  # one boolean: whether the batch rules this view out
    classes: int | None = None  # None for booleans
    scores: Tensor | None = None  # (N, classes, ...)


def read(name: str, output: Tensor, target: Tensor, ignore_index: int | None) -> dict[str, Reading]:
    """The batch under each view that its shapes and the step's loss allow, the narrowest first.

    One batch may not tell logits from probabilities, or labels that exclude each other from those that do not. So
    metrics count under every view, and choose when they have seen all the data: the batch size then does not matter.
    """
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        raise TypeError(f"{name} needs Tensors, got {type(output).__name__} and {type(target).__name__}")
    shapes = f"output {tuple(output.shape)} and target {tuple(target.shape)}"
    output, target = output.detach(), target.detach()
    output = output if output.dim() > 1 else output.reshape(-1, 1)
    calls = heard(LossCall)
    calls = [call for call in calls if call.input.numel() == output.numel()] or calls
    ignored = [call.ignore_index for call in calls if call.reads == "classes"]
    ignore_index = next(iter(ignored), None) if ignore_index is None else ignore_index

    if output.numel() != target.numel():
        one_each = (len(output), 1, *output.shape[2:])
        if output.shape[1] == 1 or tuple(target.shape) not in (one_each, one_each[:1] + one_each[2:]):
            raise ShapeError(f"{name} needs scores (N, C, ...) and labels (N, ...) or (N, C, ...), got {shapes}")
        return {"classes": _classes(output.argmax(1, keepdim=True), target, ignore_index, output)}
    if output.squeeze().shape != target.squeeze().shape:
        raise ShapeError(f"{name} needs a target for each output, in the same shape, got {shapes}")
    target = target.reshape(output.shape)
    if not output.is_floating_point() and output.dtype is not _dtype.bool:  # the classes themselves
        return {"classes": _classes(output.long().reshape(-1, 1), target, ignore_index)}

    readings = {}
    yes_or_no = [call for call in calls if call.reads != "classes"]
    if output.shape[1] > 1 and output.is_floating_point() and not yes_or_no:
        shares, told = target.double(), any(call.target.shape == target.shape for call in calls)
        totals = shares.sum(1, keepdim=True)
        objection = ((totals - 1).abs() > 0.02).any() & (not told)
        guess, truth = output.argmax(1, keepdim=True), shares.argmax(1, keepdim=True)
        readings["classes"] = Reading(guess, truth, totals > 0, objection, output.shape[1], output)
    return readings | _labels(output.float(), target.float(), ignore_index, yes_or_no)


def _classes(guess: Tensor, target: Tensor, ignore_index: int | None, scores: Tensor | None = None) -> Reading:
    truth = target.long().reshape(guess.shape)
    valid = truth >= 0
    if scores is not None and scores.shape[1] <= _VOID:
        valid &= truth != _VOID
    if ignore_index is not None:
        valid &= truth != ignore_index
    truth = truth * valid
    classes = int(guess.maximum(truth).max()) + 1 if scores is None else scores.shape[1]
    return Reading(guess, truth, valid, valid.new_zeros(()), classes, scores)


def _labels(output: Tensor, target: Tensor, ignore_index: int | None, calls: list[LossCall]) -> dict[str, Reading]:
    valid = (target >= (0 if calls else -1)) & (target <= 1)  # margin losses write "no" as -1
    if ignore_index is not None:
        valid &= target != ignore_index
    truth, unlikely = (target > 0.5) & valid, ((output < 0) | (output > 1)).any()
    if (
        calls and calls[0].input.numel() == output.numel()
    ):  # either the loss saw these numbers, or a sigmoid lies between
        same = (calls[0].input.detach().float().reshape(output.shape) == output).all()
        unlikely |= same if calls[0].reads == "logits" else ~same
    return {
        "probabilities": Reading((output > 0.5) & valid, truth, valid, unlikely),
        "logits": Reading((output > 0) & valid, truth, valid, valid.new_zeros(())),
    }
