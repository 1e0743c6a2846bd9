"""A step length that meets the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and Wright, 2006."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from microdl._tensor import Tensor

_DECREASE = 1e-4  # the loss must fall by this share of what the first slope promises
_FLATTENING = 0.9  # and the slope must shrink to this share of the first


class Trial(NamedTuple):
    """The loss, and its slope along the line, after a step of some length."""

    length: float
    loss: float
    slope: float
    gradient: Tensor


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, length: float, least_length: float, retries: int
) -> tuple[Trial, int]:
    """The trial to accept, and how many were made. The first has `length`, and at most `retries` follow it."""

    def is_too_far(trial: Trial) -> bool:
        # Near a minimum the fall may be too small for the loss's type to show, and is then not asked for.
        highest = start.gradient.new_tensor(start.loss + _DECREASE * trial.length * start.slope).item()
        return not trial.loss <= highest  # NaN is too far as well

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_FLATTENING * start.slope

    # Go further and further, until an acceptable length lies between two trials.
    near, far, made = start, attempt(length), 1
    while made <= retries and not (is_too_far(far) or (made > 2 and far.loss >= near.loss)):
        if is_flat(far):
            return far, made
        if far.slope >= 0:
            break
        further = _minimum(near, far, far.length + (far.length - near.length) / 100, 10 * far.length)
        near, far, made = far, attempt(further), made + 1
    near = start if made > retries else near

    # Close in on it.
    best, other = (far, near) if far.loss < near.loss else (near, far)
    was_at_edge = False
    while made <= retries and abs(best.length - other.length) >= least_length:
        low, high = sorted((best.length, other.length))
        length, margin = _minimum(best, other, low, high), (high - low) / 10
        inward = min(max(length, low + margin), high - margin)
        if inward != length and (was_at_edge or not low < length < high):  # or else it might creep along an edge
            length = inward
        was_at_edge = inward != length
        trial, made = attempt(length), made + 1
        if is_too_far(trial) or trial.loss >= best.loss:
            best, other = (trial, best) if trial.loss < best.loss else (best, trial)
        elif is_flat(trial):
            return trial, made
        else:
            best, other = trial, best if trial.slope * (other.length - best.length) >= 0 else other
    return best, made


def _minimum(first: Trial, second: Trial, low: float, high: float) -> float:
    """Where in [low, high] the cubic through two trials has its minimum; the middle if it has none."""
    left, right = (first, second) if first.length <= second.length else (second, first)
    width = right.length - left.length
    try:
        bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width
        root = math.sqrt(bend * bend - left.slope * right.slope)
        length = right.length - width * (right.slope + root - bend) / (right.slope - left.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        length = math.nan
    return (low + high) / 2 if math.isnan(length) else min(max(length, low), high)
