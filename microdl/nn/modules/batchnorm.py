"""Batch normalisation layers."""

from __future__ import annotations

from typing import Any, ClassVar

from microdl import _dtype
from microdl._device import DeviceLike
from microdl._ops.creation import ones, zeros
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.functional._variants import check_rank
from microdl.nn.modules.normalization import _Affine


class _NormBase(_Affine):
    """A norm that can keep running statistics."""

    _version = 2  # the first with `num_batches_tracked`
    _ranks: ClassVar[tuple[int, ...]] = ()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: _dtype.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        statistics = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=_dtype.int64),
        }
        for name, start in statistics.items():
            self.register_buffer(name, start if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Start afresh: a weight of 1, a bias of 0, and no batches seen."""
        super().reset_parameters()
        self.reset_running_stats()

    def _check_input_dim(self, input: Tensor) -> None:
        check_rank(type(self).__name__, input, *self._ranks)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any, **named: Any
    ) -> None:
        counter, key = self.num_batches_tracked, f"{prefix}num_batches_tracked"
        if counter is not None and f"{prefix}running_mean" in state_dict:  # many published weights are older than it
            state_dict.setdefault(key, zeros((), dtype=_dtype.int64))
        elif counter is not None and not counter.is_meta and (local_metadata.get("version") or 1) < 2:
            state_dict.setdefault(key, counter)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **named)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, momentum={self.momentum}, affine={self.affine}, bias={self.bias is not None}"
        return f"{self.num_features}, {options}, track_running_stats={self.track_running_stats}"


class _BatchNorm(_NormBase):
    """The base of the batch norm layers. A `momentum` of None gives every batch the same weight."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = variance = None
        counter = self.num_batches_tracked if self.training and self.track_running_stats else None
        if momentum is None:
            momentum = 0.0 if counter is None or counter.is_meta else 1 / (int(counter) + 1)
        from_batch = self.training or (mean is None and variance is None)
        output = F.batch_norm(input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps)
        if counter is not None:
            counter.add_(1)
        return output


class BatchNorm1d(_BatchNorm):
    """Standardize each channel of (N, C) or (N, C, L): by the batch in training, by running statistics otherwise."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Standardize each channel of (N, C, H, W): by the batch in training, by running statistics otherwise."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Standardize each channel of (N, C, D, H, W): by the batch in training, by running statistics otherwise."""

    _ranks = (5,)
