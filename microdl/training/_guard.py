"""Keeping a loss that is NaN or infinite from the weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from microdl._device import backend_of
from microdl._engine import array_of, wrap
from microdl._kernels.backend import Array
from microdl._ops.updates import watched_loss
from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.optim import Optimizer
from microdl.optim._algorithms import only_updates
from microdl.training._numbers import Number, as_number, plus


class NonFiniteError(FloatingPointError, RuntimeError):
    """Training stopped because a loss, a gradient or a weight became NaN or infinite."""


class Guard:
    """Checks the Trainer's losses.

    To read a loss from a GPU is to wait for it. So there the losses are only added up. A bad one spoils the sum, and
    the kernels that would change the weights see that and do nothing, until `read` raises the error.
    """

    def __init__(self) -> None:
        self._unread: list[tuple[str, str, Tensor]] = []  # the arguments of each `check` that was put off
        self._total: Number = 0.0  # of those losses

    def check(self, name: str, when: str, loss: Tensor | float) -> None:
        """Raise on all ranks unless each one's `loss` is finite: now, or for a loss on a GPU at the next `read`."""
        job, loss = current_job(), as_number(loss)
        if isinstance(loss, Tensor) and job.size == 1:  # ranks read their gradients back in any case
            self._total = plus(self._total, loss)
            self._unread.append((name, when, loss))
        else:
            _require_finite(name, when, sum(job.gather(float(loss), "checking the loss")))

    def read(self) -> None:
        """Wait for the checks that were put off, and raise for the first that failed."""
        total, unread, self._total, self._unread = self._total, self._unread, 0.0, []
        if not math.isfinite(total):
            so_far = 0.0
            for name, when, loss in unread:
                _require_finite(name, when, so_far := so_far + float(loss))

    @contextmanager
    def keeping(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Undo what the block does to `tensors` if a loss, in it or before it, is bad."""
        copies = _copies(tensors)
        try:
            yield
        except NonFiniteError:
            for tensor, before in zip(tensors, copies, strict=True):
                tensor.detach().copy_(wrap(before, tensor._backend))
            raise
        finally:
            if self._unread:
                self._overwrite_if_failed(zip(tensors, copies, strict=True))

    def step(self, optimizer: Optimizer) -> None:
        """Take the optimizer's step, unless a loss that is still unread is bad."""
        if not self._unread:
            optimizer.step()
            return
        at_risk = [each for each in optimizer._parameters() if each.grad is not None]
        if only_updates(optimizer):
            at_risk = [each for each in at_risk if not each.is_cuda]
        # Any other optimizer is shown zero gradients, so that its state stays finite, and then its step is undone.
        self._overwrite_if_failed((each.grad, None) for each in at_risk)
        watching = watched_loss.set(array_of(self._total))
        try:
            with self.keeping(at_risk):
                optimizer.step()
        finally:
            watched_loss.reset(watching)

    def _overwrite_if_failed(self, pairs: Iterable[tuple[Any, Array | None]]) -> None:
        """Give each tensor the values of its array, or zeros for None."""
        backend, on_gpu = self._total._backend, []
        for tensor, source in pairs:
            target = array_of(tensor)
            if source is not None and (source.shape, source.dtype) != (target.shape, target.dtype):
                continue  # its `.data` has become another tensor altogether
            if tensor._backend is backend:
                on_gpu.append((target, source))
            elif not math.isfinite(self._total):
                tensor.detach().copy_(0 if source is None else wrap(source, tensor._backend))
        backend.kernels["copy_each"](on_gpu, array_of(self._total))


def _copies(tensors: Sequence[Tensor]) -> list[Array]:
    """Of arrays, as this is done in every step, where `clone` would show. Those on a GPU share one launch."""
    copies, on_gpu = [], []
    for tensor in tensors:
        array = array_of(tensor)
        copies.append(tensor._backend.xp.empty(array.shape, array.dtype) if tensor.is_cuda else array.copy())
        if tensor.is_cuda:
            on_gpu.append((copies[-1], array))
    if on_gpu:
        backend_of("cuda").kernels["copy_each"](on_gpu)
    return copies


def _require_finite(name: str, when: str, value: float) -> None:
    if not math.isfinite(value):
        raise NonFiniteError(
            f"{name} is {value} at {when}, so training stops. "
            "Look for a learning rate that is too high, or for NaN in the data"
        )
