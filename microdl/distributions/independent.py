"""Treating a batch of distributions as one."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._tensor import Tensor
from microdl.distributions.distribution import Distribution


class Independent(Distribution):
    """`base_distribution` with its last `reinterpreted_batch_ndims` batch axes as one event."""

    mean = property(lambda self: self.base_dist.mean, doc="That of the base.")
    variance = property(lambda self: self.base_dist.variance, doc="That of the base.")

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        shape, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(shape):
            raise ValueError(f"Independent cannot take {count} axes from a batch of shape {tuple(shape)}")
        kept = len(shape) - count
        super().__init__(shape[:kept], shape[kept:] + base_distribution.event_shape, validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample = base_distribution.has_rsample

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._summed(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._summed(self.base_dist.entropy())

    def _summed(self, terms: Tensor) -> Tensor:
        return terms.unsqueeze(-1).sum(list(range(-self.reinterpreted_batch_ndims - 1, 0)))

    def __repr__(self) -> str:
        return f"Independent({self.base_dist}, {self.reinterpreted_batch_ndims})"
