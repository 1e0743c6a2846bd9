"""Losses. Each takes a `reduction` of "mean", "sum" or "none", or the older `size_average` and `reduce` for it."""

from __future__ import annotations

import warnings

from microdl._engine import is_tensor, rounded_once
from microdl._errors import ShapeError
from microdl._ops.activation import huber, logsigmoid, relu
from microdl._ops.compare import where
from microdl._ops.entropy import binary_entropy, class_cross_entropy, class_nll
from microdl._ops.softmax import log_softmax
from microdl._size import broadcast
from microdl._tensor import Tensor
from microdl.nn.functional._distance import cosine_similarity, pairwise_distance
from microdl.nn.functional._listening import LossCall, announce


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The reduction that the arguments, old or new, ask for."""
    if size_average is None and reduce is None:
        return "mean" if reduction == "elementwise_mean" else reduction
    reduction = "none" if reduce not in (None, True) else "sum" if size_average not in (None, True) else "mean"
    warnings.warn(f"size_average and reduce are deprecated; use reduction={reduction!r}", stacklevel=3)
    return reduction


def _reduce(losses: Tensor, reduction: str, weight: Tensor | None = None, weighted_mean: bool = False) -> Tensor:
    if weight is not None:
        if broadcast("a loss's weight", losses.shape, weight.shape) != losses.shape:
            raise ShapeError(
                f"a loss needs a weight that broadcasts to {tuple(losses.shape)}, got {tuple(weight.shape)}"
            )
        losses = losses * weight
    if reduction == "mean":
        return losses.sum() / weight.expand_as(losses).sum() if weighted_mean and weight is not None else losses.mean()
    if reduction not in ("sum", "none"):
        raise ShapeError(f"a loss needs a reduction of 'none', 'mean' or 'sum', got {reduction!r}")
    return losses.sum() if reduction == "sum" else losses


def _check_pair(name: str, input: Tensor, target: Tensor, may_broadcast: bool = False) -> None:
    if not (is_tensor(input) and is_tensor(target)):
        raise TypeError(f"{name} needs Tensors, got {type(input).__name__} and {type(target).__name__}")
    if input.shape != target.shape:
        message = (
            f"{name} got a target size {tuple(target.shape)} that is different to the input size {tuple(input.shape)}"
        )
        if not may_broadcast:
            raise ShapeError(message)
        broadcast(name, tuple(input.shape), tuple(target.shape))
        warnings.warn(f"{message}. They are broadcast together, which is probably not what you want", stacklevel=6)


def _error(name: str, input: Tensor, target: Tensor) -> Tensor:
    _check_pair(name, input, target, may_broadcast=True)
    return input - target


# Regression


@rounded_once
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """(input - target) ** 2."""
    losses = _error("mse_loss", input, target).square()
    return _reduce(losses, reduction_of(size_average, reduce, reduction), weight, weighted_mean=True)


@rounded_once
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """|input - target|."""
    losses = _error("l1_loss", input, target).abs()
    return _reduce(losses, reduction_of(size_average, reduce, reduction), weight, weighted_mean=True)


def _huber(error: Tensor, delta: float) -> Tensor:
    if error.is_floating_point() and not is_tensor(delta):
        return huber(error, delta)
    slope = error.clamp(-delta, delta)
    return slope * (error - 0.5 * slope)


@rounded_once
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line beyond."""
    if delta <= 0:
        raise ShapeError(f"huber_loss needs a positive delta, got {delta}")
    return _reduce(_huber(_error("huber_loss", input, target), delta), reduction, weight)


@rounded_once
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`l1_loss`, rounded into a parabola for errors below `beta`."""
    if beta < 0:
        raise ShapeError(f"smooth_l1_loss needs a beta of at least 0, got {beta}")
    error = _error("smooth_l1_loss", input, target)
    return _reduce(_huber(error, beta) / beta if beta else error.abs(), reduction_of(size_average, reduce, reduction))


# Classification


@rounded_once
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log(softmax(input)) at the target class, for scores (N, C, ...) or (C,).

    `target` holds class indices (N, ...), or probabilities shaped like `input`. `weight` has an entry for each class.
    """
    reduction = reduction_of(size_average, reduce, reduction)
    announce(LossCall("classes", input, target, reduction, weight, ignore_index))
    if not (is_tensor(input) and is_tensor(target) and input._array.shape == target._array.shape) or (
        not target.is_floating_point()
    ):
        return class_cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)
    axis = min(1, input.ndim - 1)
    classes = input.size(axis)
    if ignore_index >= 0 or not 0 <= label_smoothing <= 1:
        found = f"ignore_index={ignore_index} and label_smoothing={label_smoothing}"
        raise ShapeError(f"cross_entropy of probabilities needs no ignore_index and smoothing in [0, 1], got {found}")
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / classes
    if weight is not None:
        if weight.shape != (classes,):
            raise ShapeError(f"cross_entropy needs a weight for each of {classes} classes, got {tuple(weight.shape)}")
        target = target * weight.view(classes, *[1] * (input.ndim - 2))
    return _reduce(-(log_softmax(input, axis) * target).sum(axis), reduction)


@rounded_once
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """-input at the target class, for log-probabilities (N, C, ...) and class indices (N, ...)."""
    reduction = reduction_of(size_average, reduce, reduction)
    announce(LossCall("classes", input, target, reduction, weight, ignore_index))
    return class_nll(input, target, weight, ignore_index, reduction)


@rounded_once
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """-target * log(input) - (1 - target) * log(1 - input), for probabilities. Each logarithm stops at -100."""
    _check_pair("binary_cross_entropy", input, target)
    announce(LossCall("probabilities", input, target))
    return _reduce(binary_entropy(input, target), reduction_of(size_average, reduce, reduction), weight)


@rounded_once
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(input), without overflow. `pos_weight` scales the term of the positives."""
    _check_pair("binary_cross_entropy_with_logits", input, target)
    announce(LossCall("logits", input, target))
    logs = logsigmoid(input)
    if pos_weight is not None:
        logs = logs * (1 + (pos_weight - 1) * target)
    return _reduce((1 - target) * input - logs, reduction_of(size_average, reduce, reduction), weight)


@rounded_once
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """target * (log(target) - input), for log-probabilities `input`. The true divergence is "batchmean"."""
    reduction = reduction_of(size_average, reduce, reduction)
    losses = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    if reduction == "batchmean":
        return losses.sum() / (len(input) if input.ndim else 1)
    return _reduce(losses, reduction)


@rounded_once
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """log(1 + exp(-target * input)), for targets of 1 and -1."""
    return _reduce(-logsigmoid(target * input), reduction_of(size_average, reduce, reduction))


@rounded_once
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the classes of each sample."""
    losses = binary_cross_entropy_with_logits(input, target, weight, reduction="none").mean(-1)
    return _reduce(losses, reduction_of(size_average, reduce, reduction))


# Similarity


@rounded_once
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """max(0, margin - target * (input1 - input2)), for targets of 1 and -1."""
    return _reduce((margin - target * (input1 - input2)).clamp_min(0), reduction_of(size_average, reduce, reduction))


@rounded_once
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """1 - cosine where the target is 1, and max(0, cosine - margin) where it is -1."""
    cosine = cosine_similarity(input1, input2, -1)
    losses = where(target == 1, 1 - cosine, where(target == -1, relu(cosine - margin), 0))
    return _reduce(losses, reduction_of(size_average, reduce, reduction))


@rounded_once
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """max(0, margin + distance to the positive - distance to the negative)."""
    if margin <= 0:
        raise ValueError(f"triplet_margin_loss needs a positive margin, got {margin}")
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return _reduce((margin + near - far).clamp_min(0), reduction_of(size_average, reduce, reduction))
