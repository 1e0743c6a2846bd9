"""L-BFGS, which treats all the parameters as one vector."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from microdl._dtype import dtype as DType
from microdl._dtype import float32, promote_types
from microdl._engine import enable_grad, no_grad
from microdl._ops.join import cat
from microdl._tensor import Tensor
from microdl.optim._line_search import Trial, strong_wolfe
from microdl.optim.optimizer import Optimizer, Params

_LEAST_CURVATURE = 1e-10  # a step that shows less is not remembered


class LBFGS(Optimizer):
    """Limited-memory BFGS, for smooth problems without noise such as style transfer.

    Each `step(closure)` makes up to `max_iter` moves, and calls `closure` for the loss and its gradient after each.
    A move's length is `lr`, or with `line_search_fn="strong_wolfe"` a search starts there.
    """

    def __init__(
        self, params: Params, lr: float = 1, max_iter: int = 20, max_eval: int | None = None,
        tolerance_grad: float = 1e-7, tolerance_change: float = 1e-9, history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:  # fmt: skip
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS needs a line_search_fn of None or 'strong_wolfe', got {line_search_fn!r}")
        if lr < 0 or history_size < 1:
            raise ValueError(f"LBFGS needs an lr of at least 0 and a positive history_size, got {lr}, {history_size}")
        defaults = {
            "lr": lr, "max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change, "history_size": history_size,
            "line_search_fn": line_search_fn,
        }  # fmt: skip
        super().__init__(params, defaults)
        if len(self.param_groups) > 1:
            raise ValueError(f"LBFGS takes one parameter group, got {len(self.param_groups)}")

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:
        """Move toward a minimum, and return the loss at the start."""
        group = self.param_groups[0]
        state, least_change = self.state[group["params"][0]], group["tolerance_change"]
        first_loss, gradient = self._evaluate(closure)
        loss, evaluations = float(first_loss), 1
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
            start = Trial(0.0, loss, float(gradient.dot(direction)), gradient)
            if start.slope > -least_change:
                break
            origin = self._joined(group["params"])
            attempt = functools.partial(self._attempt, closure, origin, direction)
            if group["line_search_fn"]:
                least_length = least_change / float(direction.abs().max())
                end, count = strong_wolfe(attempt, start, length, least_length, group["max_eval"] - evaluations)
                state["move"] = direction * end.length
                self._go_to(origin + state["move"])
            elif moves < group["max_iter"]:
                end, count = attempt(length), 1
            else:  # the next step evaluates the loss there
                self._go_to(origin + state["move"])
                break
            loss, gradient, evaluations = end.loss, end.gradient, evaluations + count
            stalled = state["move"].abs().max() <= least_change or abs(loss - start.loss) < least_change
            if stalled or evaluations >= group["max_eval"]:
                break
        return first_loss

    def _state_dtype(self, parameter: Tensor) -> DType:
        return promote_types(parameter.dtype, float32)

    def _joined(self, tensors: Iterable[Tensor]) -> Tensor:
        return cat([each.flatten().to(self._state_dtype(each)) for each in tensors])

    def _go_to(self, point: Tensor) -> None:
        parameters = self._parameters()
        for each, part in zip(parameters, point.split([each.numel() for each in parameters]), strict=True):
            each.copy_(part.view_as(each))

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, Tensor]:
        with enable_grad():
            loss = closure()
        parts = (each.new_zeros(each.shape) if each.grad is None else each.grad for each in self._parameters())
        return loss, self._joined(parts)

    def _attempt(self, closure: Callable[[], Any], origin: Tensor, direction: Tensor, length: float) -> Trial:
        self._go_to(origin + direction * length)
        loss, gradient = self._evaluate(closure)
        return Trial(length, float(loss), float(gradient.dot(direction)), gradient)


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
