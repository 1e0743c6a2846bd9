"""Batch norm over the batches of all the ranks."""

from __future__ import annotations

from typing import Any

from microdl import _dtype, distributed
from microdl._device import DeviceLike
from microdl._engine import no_grad
from microdl._errors import ShapeError
from microdl._ops.join import constant_pad, stack
from microdl._tensor import Tensor
from microdl.autograd import Function
from microdl.distributed._tensors import reduce_tensors
from microdl.nn.modules.batchnorm import _BatchNorm
from microdl.nn.modules.module import Module


class _SumOverRanks(Function):
    """Every rank's loss reads the sum, so its gradient is a sum over the ranks too."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        reduce_tensors([total := input.clone()], "SUM", "SyncBatchNorm, which needs every rank to have a batch")
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


class SyncBatchNorm(_BatchNorm):
    """Batch norm of (N, C, ...) that in training takes its statistics from the batches of all the ranks together."""

    _ranks = (2, 3, 4, 5)

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True,
        track_running_stats: bool = True, process_group: None = None, device: DeviceLike | None = None,
        dtype: _dtype.dtype | None = None, *, bias: bool = True,
    ) -> None:  # fmt: skip
        if process_group is not None:
            raise NotImplementedError("SyncBatchNorm: process groups are not supported; it spans all ranks")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = None

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and distributed.is_initialized() and distributed.get_world_size() > 1):
            return super().forward(input)
        self._check_input_dim(input)
        if input.size(1) != self.num_features:
            raise ShapeError(f"SyncBatchNorm needs {self.num_features} channels, got shape {tuple(input.shape)}")
        values = input.movedim(1, -1).to(_dtype.promote_types(input.dtype, _dtype.float32))
        count, mean, variance = _pooled_statistics(values.reshape(-1, self.num_features))
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        scale = (variance + self.eps).rsqrt()
        output = (values - mean) * (scale if self.weight is None else scale * self.weight)
        return (output if self.bias is None else output + self.bias).to(input.dtype).movedim(-1, 1)

    @no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked.add_(1)
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean), momentum)
        self.running_var.lerp_(variance.to(self.running_var), momentum)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        """Replace every batch norm in `module` by a SyncBatchNorm with the same tensors, and return the result."""
        converted = module
        if isinstance(module, _BatchNorm):
            options = module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(module.num_features, *options, process_group).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
        for name, child in list(module.named_children()):
            converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted


def _pooled_statistics(samples: Tensor) -> tuple[float, Tensor, Tensor]:
    """The number, mean and variance of the rows that all the ranks hold, from one exchange. A rank may hold none."""
    mean = samples.sum(0) / max(len(samples), 1)
    own = stack([mean.new_full(mean.shape, len(samples)), mean, (samples - mean).square().sum(0)])
    rank, size = distributed.get_rank(), distributed.get_world_size()
    # Each rank fills its own row, so the sum is a table of them all: (ranks, 3, C).
    counts, means, squares = _SumOverRanks.apply(constant_pad(own[None], (0, 0, 0, 0, rank, size - rank - 1))).unbind(1)
    if (count := float(counts[:, 0].detach().sum())) < 2:
        raise ShapeError(f"SyncBatchNorm needs more than one value for each channel in training, got {count:.0f}")
    mean = (counts * means).sum(0) / count
    return count, mean, (squares + counts * (means - mean).square()).sum(0) / count
