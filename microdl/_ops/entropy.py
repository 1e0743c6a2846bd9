"""The cross-entropies that are ops: of probabilities, and of scores against class labels."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import derived, fused, general, is_tensor, pointwise
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import Array, check_range
from microdl._ops.conventions import same_shape
from microdl._ops.softmax import log_softmax
from microdl._size import Shape, resized

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_LOWEST_LOG, _LEAST_VARIANCE = -100, 1e-12  # PyTorch's limits, which keep a saturated sigmoid's loss and slope finite


def _binary_kernel(xp: Any, input: Array, target: Array) -> Array:
    for role, values in (("input", input), ("target", target)):
        strays = (~xp.asarray((values >= 0) & (values <= 1))).sum(None, "int64")
        complaint = (
            f"binary_cross_entropy needs all elements of {role} between 0 and 1, got {{}} outside that range; "
            "binary_cross_entropy_with_logits takes raw scores"
        )
        check_range(xp, strays, 0, 1, complaint, ShapeError)
    return (target - 1) * xp.maximum(xp.log1p(-input), _LOWEST_LOG) - target * xp.maximum(xp.log(input), _LOWEST_LOG)


# An op because, at 0 and 1, its slope is not that of its formula.
binary_entropy = pointwise(
    "binary_entropy", _binary_kernel, floating=True,
    input=lambda g, input, target: g * (input - target) / (input * (1 - input)).clamp_min(_LEAST_VARIANCE),
    target=lambda g, input: g * ((-input).log1p() - input.log()),
)  # fmt: skip


def _labels_kernel(xp: Any, target: Array, classes: int, ignore_index: int) -> Array:
    labels = xp.where(target == ignore_index, 0, target)
    check_range(xp, labels, 0, classes, f"Target {{}} is out of bounds: {classes} classes need 0 to {classes - 1}")
    return labels


_labels = general("labels", _labels_kernel, same_shape, target=None)  # checked, with 0 for those ignored


def _check_labels(name: str, input: Shape, target: Shape, weight: Shape | None, reduction: str) -> Shape:
    if len(input) < 2 or target != resized(input, 1):
        raise ShapeError(f"{name} needs input (N, C, ...) and class indices (N, ...), got {input} and {target}")
    if weight not in (None, input[1:2]):
        raise ShapeError(f"{name} needs a weight for each of the {input[1]} classes, got shape {weight}")
    if reduction not in ("none", "mean", "sum"):
        raise ShapeError(f"{name} needs a reduction of 'none', 'mean' or 'sum', got {reduction!r}")
    return target if reduction == "none" else ()


def _loss_shape(input: Shape, target: Shape, weight: Any, ignore_index: int, reduction: str, smoothing: float) -> Shape:
    if not 0 <= smoothing <= 1:
        raise ShapeError(f"cross_entropy needs a label_smoothing in [0, 1], got {smoothing}")
    return _check_labels("cross_entropy", input, target, weight, reduction)


def _nll_shape(input: Shape, target: Shape, weight: Any, ignore_index: int, reduction: str) -> Shape:
    return _check_labels("nll_loss", input, target, weight, reduction)


def _likelihood_loss(
    logs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    classes, ignored = logs.size(1), target == ignore_index
    labels = _labels(target, classes, ignore_index)
    weight = logs.new_ones(classes) if weight is None else weight.detach()
    shares = weight.take(labels).masked_fill(ignored, 0)
    losses = -logs.gather(1, labels.unsqueeze(1)).squeeze(1) * shares
    if smoothing:
        everywhere = (logs * weight.view(classes, *[1] * (logs.ndim - 2))).mean(1)
        losses = losses * (1 - smoothing) - everywhere * smoothing
    losses = losses.masked_fill(ignored, 0)
    if reduction == "none":
        return losses
    return losses.sum() / shares.sum() if reduction == "mean" else losses.sum()


@fused("cross_entropy", _loss_shape, floating=True, input=derived, weight=None)
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """The loss of scores (N, C, ...) against int64 classes (N, ...)."""
    return _likelihood_loss(log_softmax(input, 1), target, weight, ignore_index, reduction, smoothing)


@fused("nll_loss", _nll_shape, floating=True, input=derived, weight=None)
def nll_loss(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str) -> Tensor:
    """The loss of log-probabilities (N, C, ...) against int64 classes (N, ...)."""
    return _likelihood_loss(input, target, weight, ignore_index, reduction, 0)


def _class_indices(name: str, input: Tensor, target: Tensor) -> Tensor:
    if not (is_tensor(input) and is_tensor(target)):
        raise TypeError(f"{name} needs Tensors, got {type(input).__name__} and {type(target).__name__}")
    if target.dtype is _dtype.int64:
        return target
    if target.dtype is not _dtype.uint8:
        raise DTypeError(f"{name} needs int64 class indices, got {target.dtype}; call .long() first")
    return target.long()


def class_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log(softmax(input)[target]), for scores (N, C, ...) and classes (N, ...), or for scores (C,) and one class.

    Each loss is scaled by its class's `weight`, and the "mean" divides by the sum of those weights.
    """
    target, ignore_index = _class_indices("cross_entropy", input, target), operator.index(ignore_index)
    if input._array.ndim == 1:
        options = weight, ignore_index, reduction, label_smoothing
        return cross_entropy(input.unsqueeze(0), target.flatten(), *options).view(())
    return cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


def class_nll(
    input: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`class_cross_entropy` for an input that holds log-probabilities already."""
    target = _class_indices("nll_loss", input, target)
    if input.ndim == 1:
        return class_nll(input.unsqueeze(0), target.flatten(), weight, ignore_index, reduction).view(())
    weight = None if weight is None else weight.to(input.dtype)
    return nll_loss(input, target, weight, operator.index(ignore_index), reduction)
