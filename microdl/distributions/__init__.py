"""The probability distributions that autoencoders and augmentations use."""

from microdl._errors import explain_missing_names
from microdl.distributions.bernoulli import Bernoulli
from microdl.distributions.beta import Beta
from microdl.distributions.categorical import Categorical
from microdl.distributions.distribution import Distribution
from microdl.distributions.independent import Independent
from microdl.distributions.kl import kl_divergence
from microdl.distributions.normal import Normal
from microdl.distributions.uniform import Uniform

__all__ = ["Bernoulli", "Beta", "Categorical", "Distribution", "Independent", "Normal", "Uniform", "kl_divergence"]
explain_missing_names(__name__)
