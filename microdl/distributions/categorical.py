"""The categorical distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from microdl import _dtype
from microdl._tensor import Tensor
from microdl.distributions.distribution import Distribution, inside_unit_interval, one_of


class Categorical(Distribution):
    """An index along the last axis of `probs`, which are scaled to sum to 1, or of softmax(logits)."""

    _parameters = ("probs",)
    mode = property(lambda self: self.probs.argmax(-1), doc="The likeliest index.")

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        if not (given := one_of("Categorical", probs, logits)).ndim:
            raise ValueError("Categorical needs an axis of categories, got one number")
        super().__init__(given.shape[:-1], (), validate_args)
        if probs is None:
            self.probs, self.logits = given.softmax(-1), given.log_softmax(-1)
        else:
            self.probs = given / given.sum(-1, keepdim=True)
            self.logits = inside_unit_interval(self.probs).log()
        self._require(self.probs >= 0, "probabilities from 0 to 1", self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.probs.detach().reshape(-1, self.probs.size(-1))
        return rows.multinomial(math.prod(sample_shape), True).t().reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        index, count = value.long(), self.probs.size(-1)
        self._require((index == value) & (index >= 0) & (index < count), f"whole values below {count}", value)
        logits = self.logits[(None,) * (index.ndim - len(self.batch_shape))]
        return logits.take_along_dim(index[(None,) * (logits.ndim - index.ndim - 1)].unsqueeze(-1), -1).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits.clamp_min(_dtype.finfo(self.logits.dtype).min)).sum(-1)
