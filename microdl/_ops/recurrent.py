"""A long short-term memory: one step, and a sweep through many that a device may take in one kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from microdl._engine import derived, fused
from microdl._errors import ShapeError
from microdl._ops.join import cat, stack
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def lstm_step(scores: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    """From the scores of the four gates (..., 4 size): the next h and c, and the gates."""
    admit, keep, candidate, reveal = scores.chunk(4, -1)
    admit, keep, candidate, reveal = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), reveal.sigmoid()
    cell = (keep * cell).addcmul(admit, candidate)
    return reveal * cell.tanh(), cell, admit, keep, candidate, reveal


def _sweep_shape(scores: Shape, hidden: Shape, cell: Shape, weight: Shape) -> Shape:
    size = hidden[-1] if len(hidden) == 2 else -1
    if cell != hidden or scores[1:] != (*hidden[:1], 4 * size) or weight != (4 * size, size) or not scores[0]:
        found = f"{scores}, {hidden}, {cell} and {weight}"
        raise ShapeError(f"lstm needs scores (T, N, 4 H), an h and a c (N, H) and a weight (4 H, H), got {found}")
    return scores[0] + 1, *hidden


@fused(
    "lstm", _sweep_shape, floating=True, extras=("history",),
    scores=derived, hidden=derived, cell=derived, weight=derived,
)  # fmt: skip
def lstm_sweep(scores: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's h and then the last c, (T + 1, N, H), where `scores` lack only the share of h.

    The history (T, N, 6 H) has the h and c that each step met, and its gates.
    """
    hiddens, history = [], []
    for given in scores.unbind():
        before = hidden, cell
        hidden, cell, *gates = lstm_step(given + hidden @ weight.T, cell)
        hiddens.append(hidden)
        history.append(cat([each.detach() for each in (*before, *gates)], -1))
    return stack([*hiddens, cell]), stack(history)
