"""L-BFGS, which treats all the parameters as one vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from microdl._engine import enable_grad, no_grad
from microdl._ops.join import cat
from microdl._tensor import Tensor
from microdl.optim.optimizer import Optimizer, Params

_LEAST_CURVATURE = 1e-10  # a step that shows less is not remembered


class LBFGS(Optimizer):
    """Limited-memory BFGS with steps of a fixed length, for smooth problems without noise such as style transfer.

    Each `step(closure)` makes up to `max_iter` moves, and calls `closure` for the loss and its gradient after each.
    """

    def __init__(
        self, params: Params, lr: float = 1, max_iter: int = 20, max_eval: int | None = None,
        tolerance_grad: float = 1e-7, tolerance_change: float = 1e-9, history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:  # fmt: skip
        if line_search_fn is not None:
            raise NotImplementedError(f"LBFGS has no line search, got {line_search_fn!r}: pass None, and tune lr")
        if lr < 0 or history_size < 1:
            raise ValueError(f"LBFGS needs an lr of at least 0 and a positive history_size, got {lr}, {history_size}")
        defaults = {
            "lr": lr, "max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change, "history_size": history_size,
            "line_search_fn": None,
        }  # fmt: skip
        super().__init__(params, defaults)
        if len(self.param_groups) > 1:
            raise ValueError(f"LBFGS takes one parameter group, got {len(self.param_groups)}")

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:
        """Move toward a minimum, and return the loss at the start."""
        group, parameters = self.param_groups[0], self._parameters()
        state, least_change = self.state[parameters[0]], group["tolerance_change"]
        first_loss, gradient = self._evaluate(closure)
        loss = float(first_loss)
        for moves in range(1, group["max_iter"] + 1):
            if gradient.abs().max() <= group["tolerance_grad"]:
                break
            length = float(group["lr"])
            if "move" not in state:
                state["history"], length = [], length * min(1, 1 / float(gradient.abs().sum()))
            elif (change := gradient - state["gradient"]).dot(state["move"]) > _LEAST_CURVATURE:
                state["history"] = [*state["history"], (state["move"], change)][-group["history_size"] :]
            direction = _direction(gradient, state["history"])
            state["move"], state["gradient"] = direction * length, gradient
            if gradient.dot(direction) > -least_change:
                break
            for each, part in zip(parameters, state["move"].split([each.numel() for each in parameters]), strict=True):
                each.add_(part.view_as(each))
            if moves == group["max_iter"]:
                break
            earlier, (value, gradient) = loss, self._evaluate(closure)
            loss = float(value)
            stalled = state["move"].abs().max() <= least_change or abs(loss - earlier) < least_change
            if stalled or moves + 1 >= group["max_eval"]:
                break
        return first_loss

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, Tensor]:
        with enable_grad():
            loss = closure()
        parts = (each.new_zeros(each.shape) if each.grad is None else each.grad for each in self._parameters())
        return loss, cat([part.flatten() for part in parts])


def _direction(gradient: Tensor, history: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """-gradient times the inverse Hessian that past moves, and the changes in gradient over them, imply.

    This is the two-loop recursion of Nocedal, 1980.
    """
    direction, steps = -gradient, []
    for move, change in reversed(history):
        curvature = move.dot(change)
        share = move.dot(direction) / curvature
        direction -= share * change
        steps.append((move, change, curvature, share))
    if steps:
        _, change, curvature, _ = steps[0]
        direction *= curvature / change.dot(change)
    for move, change, curvature, share in reversed(steps):
        direction += (share - change.dot(direction) / curvature) * move
    return direction
