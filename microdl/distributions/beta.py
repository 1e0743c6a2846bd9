"""The beta distribution."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._ops.random import default_generator
from microdl._ops.special import lgamma
from microdl._tensor import Tensor
from microdl.distributions.distribution import Distribution, broadcast_all


class Beta(Distribution):
    """A share x in [0, 1], of density in proportion to x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)."""

    _parameters = ("concentration1", "concentration0")
    _total = property(lambda self: self.concentration1 + self.concentration0)
    mean = property(lambda self: self.concentration1 / self._total, doc="The first concentration's share of the two.")
    variance = property(lambda self: self.mean * (1 - self.mean) / (self._total + 1), doc="The variance.")

    def __init__(
        self, concentration1: Tensor | float, concentration0: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.concentration1, self.concentration0 = pair = broadcast_all(concentration1, concentration0)
        super().__init__(pair[0].shape, (), validate_args)
        for each in pair:
            self._require(each > 0, "positive concentrations", each)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        first, second = (each.double().numpy(force=True) for each in (self.concentration1, self.concentration0))
        return self.mean.new_tensor(default_generator._numpy.beta(first, second, self._extended_shape(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """`sample`, for constant concentrations. It raises if they need a gradient."""
        if self.mean.requires_grad:
            raise NotImplementedError("Beta.rsample has no gradient for its concentrations; detach them, or use sample")
        return self.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        self._require((value >= 0) & (value <= 1), "values from 0 to 1", value)
        first, second = self.concentration1, self.concentration0
        area = lgamma(first) + lgamma(second) - lgamma(self._total)
        return (first - 1).xlogy(value) + (second - 1).xlogy(1 - value) - area
