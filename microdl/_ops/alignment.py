"""Connectionist temporal classification (Graves et al., 2006): the likelihood of labels, over all their alignments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from microdl._engine import derived, fused
from microdl._errors import ShapeError
from microdl._ops.creation import arange
from microdl._ops.join import constant_pad, stack
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

_NEVER = -1e30  # stands for log(0), whose gradients would be NaN


def _loss_shape(
    log_probs: Shape, targets: Shape, input_lengths: Shape, target_lengths: Shape, blank: int, *_: Any
) -> Shape:
    if len(log_probs) != 3 or len(targets) != 2 or not log_probs[1:2] == targets[:1] == input_lengths == target_lengths:
        found = f"{log_probs}, {targets}, {input_lengths} and {target_lengths}"
        raise ShapeError(f"ctc_loss needs log_probs (T, N, C), targets (N, S) and two lengths (N,), got {found}")
    if not 0 <= blank < log_probs[2]:
        raise ShapeError(f"ctc_loss needs a blank among the {log_probs[2]} classes, got {blank}")
    return input_lengths


@fused("ctc_loss", _loss_shape, floating=True, log_probs=derived)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int, zero_infinity: bool
) -> Tensor:
    """Each sample's -log(likelihood). A path goes through the states blank, label 0, blank, label 1, ..., blank."""
    steps, batch, _ = log_probs.shape
    labels = targets.masked_fill(arange(targets.size(1), device=targets.device) >= target_lengths.unsqueeze(1), blank)
    states = constant_pad(constant_pad(labels.unsqueeze(2), (1, 0), blank).flatten(1), (0, 1), blank)  # (N, 2 S + 1)
    may_skip = states != constant_pad(states, (2, 0), blank)[:, :-2]  # the blank between two different labels
    running = (arange(steps, device=targets.device).unsqueeze(1) < input_lengths).unsqueeze(2)  # (T, N, 1)
    log_probs = log_probs.masked_fill(~running, 0)
    emissions = log_probs.gather(2, states.expand(steps, -1, -1)).clamp_min(_NEVER)

    totals = constant_pad(log_probs.new_zeros(batch, 1), (0, states.size(1) - 1), _NEVER)  # of the paths to each state
    for emitted, is_running in zip(emissions, running, strict=True):
        before = constant_pad(totals, (2, 0), _NEVER)
        arriving = stack([totals, before[:, 1:-1], before[:, :-2].where(may_skip, _NEVER)]).logsumexp(0)
        totals = (arriving + emitted).where(is_running, totals)
    ends = stack([2 * target_lengths, 2 * target_lengths + 1], 1)  # the last label and the last blank
    losses = -constant_pad(totals, (1, 0), _NEVER).gather(1, ends).logsumexp(1)

    # PyTorch's gradient also holds that of the probabilities' sum, which log_softmax's own gradient cancels.
    mass = log_probs.exp().sum((0, 2))
    impossible, nothing = losses > -_NEVER / 2, mass - mass.detach()
    if zero_infinity:
        return (losses + nothing).masked_fill(impossible, 0)
    return losses + nothing - (0 * nothing + ~impossible).log()  # an impossible one is inf, with gradients of NaN
