"""Data parallelism for hand-written training loops. The Trainer needs none of this."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from microdl._engine import after_backward, no_grad
from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.distributed._tensors import BUCKET_BYTES, broadcast_tensors, sum_gradients
from microdl.nn.modules.module import Module

__all__ = ["DataParallel", "DistributedDataParallel"]


class DataParallel(Module):
    """Runs `module` as it is, on one device. It exists so that scripts and their "module." keys carry over."""

    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0
    ) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)


class DistributedDataParallel(Module):
    """Keeps one copy of `module` on each MPI rank, all equal.

    The copies start from rank 0's weights. Each backward pass through the output ends by averaging the gradients over
    the ranks, in buckets of `bucket_cap_mb`, and by copying rank 0's buffers to the rest unless `broadcast_buffers` is
    false. With one device in `device_ids`, tensor arguments are moved to it. Unused parameters are always allowed,
    and the other options, which tune PyTorch's speed, have no effect.
    """

    def __init__(
        self, module: Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0,
        broadcast_buffers: bool | None = None, init_sync: bool = True, process_group: None = None,
        bucket_cap_mb: float | None = None, find_unused_parameters: bool = False, check_reduction: bool = False,
        gradient_as_bucket_view: bool = False, static_graph: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        if process_group is not None:
            raise NotImplementedError("DistributedDataParallel: process groups are not supported; it spans all ranks")
        if device_ids and len(device_ids) > 1:
            raise ValueError(f"DistributedDataParallel runs on one device for each rank, got {device_ids}")
        self.module = module
        self.device_ids = device_ids
        self.broadcast_buffers = broadcast_buffers is None or broadcast_buffers
        self.require_backward_grad_sync = True
        self._bucket_bytes = BUCKET_BYTES if bucket_cap_mb is None else bucket_cap_mb * 2**20
        self._count_joined_ranks = True
        self._due = False
        self._last_source = 0
        if init_sync:
            self._copy_from(0)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            inputs = tuple(map(self._placed, inputs))
            kwargs = {name: self._placed(value) for name, value in kwargs.items()}
        output = self.module(*inputs, **kwargs)
        if self.require_backward_grad_sync and current_job().size > 1:
            for tensor in _tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._schedule)
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let the gradients of forward passes made inside add up on this rank, until the next one made outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @contextmanager
    def join(self, divide_by_initial_world_size: bool = True, enable: bool = True) -> Iterator[None]:
        """Wrap a training loop in which the ranks have unequal numbers of batches.

        A rank that runs out contributes zeros until all have. Then all take the weights of the last to finish.
        """
        self._count_joined_ranks = divide_by_initial_world_size
        yield
        if enable:
            while self._average(active=False):
                pass
            self._copy_from(self._last_source)

    def _placed(self, value: Any) -> Any:
        return value.to(self.device_ids[0]) if self.device_ids and isinstance(value, Tensor) else value

    def _copy_from(self, source: int) -> None:
        buffers = self.module.buffers() if self.broadcast_buffers else []
        broadcast_tensors([*self.module.parameters(), *buffers], source, "copying the model")

    def _schedule(self, gradient: Tensor) -> None:
        self._due = True
        after_backward(self._finish_backward)

    def _finish_backward(self) -> None:
        if self._due:  # once, however many outputs the pass went through
            self._due = False
            self._average(active=True)

    def _average(self, active: bool) -> bool:
        """Take part in one round of averaging. False if no rank is active any more."""
        actives = current_job().gather(active, "DistributedDataParallel's backward (for uneven data, use its join())")
        if not any(actives):
            return False
        self._last_source = actives.index(True)
        parameters = list(self.module.parameters())
        with no_grad():
            for parameter in parameters:
                if not active:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.div_(len(actives) if self._count_joined_ranks else sum(actives))
        sum_gradients(parameters, self._bucket_bytes)
        if self.broadcast_buffers:  # through `.data`: another pass that saved a buffer may still be to come
            broadcast_tensors([buffer.data for buffer in self.module.buffers()], self._last_source, "copying buffers")
        return True


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
