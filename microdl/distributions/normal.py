"""The normal distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from microdl._ops.sampling import randn
from microdl._tensor import Tensor
from microdl.distributions.distribution import Distribution, broadcast_all

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    has_rsample, _parameters = True, ("loc", "scale")
    mean = mode = property(lambda self: self.loc, doc="`loc`.")
    stddev = property(lambda self: self.scale, doc="`scale`.")
    variance = property(lambda self: self.scale.square(), doc="The square of `scale`.")

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require(~self.loc.isnan(), "a number for loc", self.loc)
        self._require(self.scale > 0, "a positive scale", self.scale)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + noise * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return -((value - self.loc) / self.scale).square() / 2 - self.scale.log() - _LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TAU)

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        return ((self.loc - value) / (self.scale * math.sqrt(2))).erfc() / 2

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self.loc + self.scale * math.sqrt(2) * (2 * value - 1).erfinv()
