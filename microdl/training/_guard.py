"""Keeping a loss that is NaN or infinite from the weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from microdl._engine import array_of, wrap
from microdl._tensor import Tensor
from microdl.distributed._job import current_job


class NonFiniteError(FloatingPointError, RuntimeError):
    """Training stopped because a loss, a gradient or a weight became NaN or infinite."""


class Guard:
    """Checks the Trainer's losses.

    To read a loss from a GPU is to wait for it. So there a bad loss only sets a flag on the device, which undoes that
    step and every later one until `read` raises the error.
    """

    def __init__(self) -> None:
        self._unread: list[tuple[str, str, Tensor]] = []  # the arguments of each `check` that was put off
        self._failed: Tensor | None = None  # whether any of those losses is bad

    def check(self, name: str, when: str, loss: Tensor | float) -> None:
        """Raise on all ranks unless each one's `loss` is finite: now, or for a loss on a GPU at the next `read`."""
        job = current_job()
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        if isinstance(loss, Tensor) and loss.is_cuda and job.size == 1:  # ranks read their gradients back in any case
            bad = ~loss.reshape(()).isfinite()
            self._failed = bad if self._failed is None else self._failed | bad
            self._unread.append((name, when, loss))
        else:
            _require_finite(name, when, sum(job.gather(float(loss), "checking the loss")))

    def read(self) -> None:
        """Wait for the checks that were put off, and raise for the first that failed."""
        failed, unread, self._failed, self._unread = self._failed, self._unread, None, []
        if failed is not None and failed.item():
            for name, when, loss in unread:
                _require_finite(name, when, float(loss))

    @contextmanager
    def keeping(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Undo what the block does to `tensors` if a loss, in it or before it, is bad."""
        copies = [(tensor, array_of(tensor).copy()) for tensor in tensors]  # in every step, where `clone` would show
        try:
            yield
        except NonFiniteError:
            for tensor, before in copies:
                tensor.detach().copy_(wrap(before, tensor._backend))
            raise
        finally:
            if self._failed is not None:
                for tensor, before in copies:
                    live = tensor.detach()
                    live.copy_(wrap(before, live._backend).where(self._failed.to(live.device), live))

    @contextmanager
    def updating(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Surround an optimizer's step. After a bad loss, it sees zero gradients, so its state stays finite too."""
        at_risk = []
        if self._failed is not None:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(self._failed.to(parameter.device), 0)
                    at_risk.append(parameter)
        with self.keeping(at_risk):
            yield


def _require_finite(name: str, when: str, value: float) -> None:
    if not math.isfinite(value):
        raise NonFiniteError(
            f"{name} is {value} at {when}, so training stops. "
            "Look for a learning rate that is too high, or for NaN in the data"
        )
