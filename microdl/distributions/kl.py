"""The Kullback-Leibler divergence between two distributions of one kind."""

from __future__ import annotations

import math

from microdl._tensor import Tensor
from microdl.distributions.bernoulli import Bernoulli
from microdl.distributions.categorical import Categorical
from microdl.distributions.distribution import Distribution
from microdl.distributions.independent import Independent
from microdl.distributions.normal import Normal
from microdl.distributions.uniform import Uniform
from microdl.nn.functional import logsigmoid


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of log p(x) - log q(x) over the draws of `p`, for each distribution of the batch."""
    match p, q:
        case Normal(), Normal():
            ratio = p.scale / q.scale
            return (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) / 2 - ratio.log()
        case Uniform(), Uniform():
            return (q.entropy() - p.entropy()).masked_fill((q.low > p.low) | (q.high < p.high), math.inf)
        case Categorical(), Categorical():
            return _term(p.probs, q.probs, p.logits - q.logits).sum(-1)
        case Bernoulli(), Bernoulli():
            ones = _term(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
            return ones + _term(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))
        case Independent(), Independent() if p.reinterpreted_batch_ndims == q.reinterpreted_batch_ndims:
            return p._summed(kl_divergence(p.base_dist, q.base_dist))
    raise NotImplementedError(f"kl_divergence has no formula for {p} and {q}")


def _term(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's part: none if it never happens, and infinite if only `q` rules it out."""
    return (p * log_ratio.masked_fill(p == 0, 0)).masked_fill((q == 0) & (p != 0), math.inf)
