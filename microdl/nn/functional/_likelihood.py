"""Losses that are the negative log-likelihood of a target, under a distribution that the network predicts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from microdl import _dtype
from microdl._engine import rounded_once, widened
from microdl._errors import ShapeError
from microdl._ops import alignment
from microdl._ops.creation import arange, as_tensor
from microdl._tensor import Tensor
from microdl.nn.functional._loss import _reduce, reduction_of
from microdl.nn.functional._variants import check_rank


@rounded_once
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """(log(var) + (input - target) ** 2 / var) / 2, with `var` at least `eps`; `full` adds the constant term.

    `var` is a number, or has the input's shape, perhaps without the last axis or with one axis of size 1.
    """
    var = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    var = var.unsqueeze(-1) if input.ndim and var.shape == input.shape[:-1] else var
    differing = [own for own, size in zip(var.shape, input.shape, strict=False) if own != size]
    if var.ndim != input.ndim or differing not in ([], [1]):
        raise ShapeError(f"gaussian_nll_loss needs a var that fits {tuple(input.shape)}, got {tuple(var.shape)}")
    if not var.is_meta and (var < 0).any():
        raise ShapeError(f"gaussian_nll_loss needs a var of at least 0, got {var.min().item()}")
    var = var.detach().clamp_min(eps) + (var - var.detach())  # the floor lets the gradient through
    return _reduce((var.log() + (input - target).square() / var + full * math.log(math.tau)) / 2, reduction)


@rounded_once
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool = True, full: bool = False, size_average: bool | None = None,
    eps: float = 1e-8, reduce: bool | None = None, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """rate - target * log(rate), where `input` is log(rate) or else the rate. `full` adds Stirling's log(target!)."""
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        counts = target.clamp_min(1)
        losses = losses + (counts * counts.log() - counts + (math.tau * counts).log() / 2).masked_fill(target <= 1, 0)
    return _reduce(losses, reduction_of(size_average, reduce, reduction))


@widened
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor | Sequence[int], target_lengths: Tensor | Sequence[int],
    blank: int = 0, reduction: str = "mean", zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """The loss of reading labels from log-probabilities (T, [N,] C), by merging repeats and then dropping blanks.

    `targets` is (N, S) with any padding, or all the labels in one vector. The "mean" first divides each loss by its
    target's length. A target that cannot fit in its input has an infinite loss, or with `zero_infinity` none.
    """
    check_rank("ctc_loss", log_probs, 2, 3)
    check_rank("ctc_loss", targets, 1, 2)
    batched = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    steps = _lengths("input_lengths", input_lengths, batched.size(1), len(batched))
    counts = _lengths("target_lengths", target_lengths, batched.size(1), targets.size(-1))
    labels = targets.to(batched.device, _dtype.int64)
    if labels.ndim == 1:
        if sum(counts) != len(labels):
            raise ShapeError(f"ctc_loss needs target_lengths that sum to {len(labels)}, got {counts}")
        starts = labels.new_tensor([0, *itertools.accumulate(counts[:-1])]).unsqueeze(1)
        labels = labels.take((starts + arange(max(counts), device=labels.device)).clamp_max(len(labels) - 1))
    lengths = labels.new_tensor(steps), labels.new_tensor(counts)
    losses = alignment.ctc_loss(batched, labels, *lengths, blank, bool(zero_infinity))
    if reduction == "mean":
        return (losses / losses.new_tensor([max(count, 1) for count in counts])).mean()
    return _reduce(losses if log_probs.ndim == 3 else losses[0], reduction)


def _lengths(name: str, given: Tensor | Sequence[int], batch: int, limit: int) -> list[int]:
    lengths = as_tensor(given).flatten().tolist()
    if len(lengths) != batch or not batch or not all(type(each) is int and 0 <= each <= limit for each in lengths):
        raise ShapeError(f"ctc_loss needs {name} to be {batch} integers from 0 to {limit}, got {lengths}")
    return lengths
