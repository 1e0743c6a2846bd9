"""The Bernoulli distribution."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._ops.views import broadcast_tensors
from microdl._tensor import Tensor
from microdl.distributions.distribution import Distribution, inside_unit_interval, one_of
from microdl.nn.functional import binary_cross_entropy_with_logits


class Bernoulli(Distribution):
    """1 with probability `probs`, which is sigmoid(logits), and otherwise 0."""

    _parameters = ("probs",)
    mean = property(lambda self: self.probs, doc="`probs`.")
    variance = property(lambda self: self.probs * (1 - self.probs), doc="probs (1 - probs).")

    def __init__(
        self, probs: Tensor | float | None = None, logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        given = one_of("Bernoulli", probs, logits)
        super().__init__(given.shape, (), validate_args)
        if probs is None:
            self.probs, self.logits = given.sigmoid(), given
        else:
            inside = inside_unit_interval(given)
            self.probs, self.logits = given, inside.log() - (-inside).log1p()
        self._require((self.probs >= 0) & (self.probs <= 1), "probabilities from 0 to 1", given)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        self._require((value == 0) | (value == 1), "values of 0 and 1, unless validate_args=False", value)
        logits, value = broadcast_tensors(self.logits, value)
        return -binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")
