"""The uniform distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from microdl._ops.sampling import rand
from microdl._tensor import Tensor
from microdl.distributions.distribution import Distribution, broadcast_all


class Uniform(Distribution):
    """The uniform distribution on [low, high)."""

    has_rsample, _parameters = True, ("low", "high")
    mean = property(lambda self: (self.low + self.high) / 2, doc="The middle.")
    variance = property(lambda self: (self.high - self.low).square() / 12, doc="A twelfth of the squared width.")

    def __init__(self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._require(self.low < self.high, "a high above its low", self.high)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shares = rand(self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device)
        return self.low + shares * (self.high - self.low)

    def log_prob(self, value: Tensor) -> Tensor:
        self._require((self.low <= value) & (value <= self.high), "values from low to high", value)
        return (-self.entropy()).where((self.low <= value) & (value < self.high), -math.inf)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()
