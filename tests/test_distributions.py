import numpy as np
import pytest

import microdl
from microdl import distributions as D
from tests.parity import agree

MAKERS = {
    "Normal": lambda D, run: D.Normal(run.normal(2, 3), run.normal(3).exp()),
    "Uniform": lambda D, run: D.Uniform(-run.normal(2, 3).exp(), 2),
    "Bernoulli of probs": lambda D, run: D.Bernoulli(run.normal(2, 3).sigmoid()),
    "Bernoulli of logits": lambda D, run: D.Bernoulli(logits=run.normal(2, 3)),
    "Categorical of probs": lambda D, run: D.Categorical(run.normal(2, 3, 4).exp()),
    "Categorical of logits": lambda D, run: D.Categorical(logits=run.normal(2, 3, 4)),
    "Independent": lambda D, run: D.Independent(D.Normal(run.normal(2, 3), 0.5), 1),
}


@pytest.mark.parametrize("name", MAKERS)
def test_formulas_agree_with_pytorch(name):
    def program(run):
        p, q = (MAKERS[name](run.fw.distributions, run) for _ in range(2))
        values, draws = run.fw.tensor(run.rng.integers(0, 2, (5, 2, 3))).double(), p.sample((4,))
        moments = () if "Categorical" in name else (p.mean, p.variance, p.stddev)
        shapes = p.batch_shape, p.event_shape, draws.shape, str(draws.dtype)[-5:], draws.requires_grad, p.has_rsample
        divergence = run.fw.distributions.kl_divergence(p, q)
        return p.log_prob(values), p.log_prob(values[0, 0]), p.entropy(), divergence, moments, shapes

    agree(program)


def test_the_normal_cdf_and_the_beta_density_agree_with_pytorch():
    def program(run):
        normal = MAKERS["Normal"](run.fw.distributions, run)
        beta, shares = run.fw.distributions.Beta(run.normal(3).exp(), 2), run.normal(2, 3).sigmoid()
        return normal.cdf(run.normal(3)), normal.icdf(shares), beta.log_prob(shares)

    agree(program)


@pytest.mark.parametrize(
    ("distribution", "mean", "variance"),
    [
        (D.Normal(1, 2), 1, 4),
        (D.Uniform(-1, 5), 2, 3),
        (D.Bernoulli(0.25), 0.25, 3 / 16),
        (D.Beta(microdl.tensor([0.2, 3]), 1), [1 / 6, 0.75], [0.2 / 1.44 / 2.2, 3 / 80]),
        (D.Categorical(microdl.tensor([[1.0, 0, 1], [0, 1, 3]])), [1, 1.75], [1, 3 / 16]),
    ],
    ids=repr,
)
def test_draws_have_the_right_moments_and_follow_the_seed(distribution, mean, variance):
    draws = distribution.sample((20_000,)).double()
    np.testing.assert_allclose([draws.mean(0).tolist(), draws.var(0).tolist()], [mean, variance], 0.04)
    if not isinstance(distribution, D.Categorical):
        np.testing.assert_allclose([distribution.mean.tolist(), distribution.variance.tolist()], [mean, variance], 1e-5)
    microdl.manual_seed(0)
    assert microdl.equal(distribution.sample((20_000,)).double(), draws)


def test_a_gradient_flows_through_rsample():
    loc, scale = microdl.zeros(3, requires_grad=True), microdl.ones(3, requires_grad=True)
    (draws := D.Independent(D.Normal(loc, scale), 1).rsample((2,))).sum().backward()
    assert loc.grad.tolist() == [2, 2, 2] and microdl.allclose(scale.grad, draws.sum(0))


def test_impossible_outcomes():
    some, every = D.Categorical(logits=microdl.tensor([0, -microdl.inf])), D.Categorical(microdl.ones(2))
    assert some.entropy() == 0 and D.kl_divergence(every, some) == microdl.inf
    assert D.kl_divergence(some, every).item() == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: D.Normal(0, microdl.tensor([1, -2.0])), "Normal needs a positive scale, got -2.0"),
        (lambda: D.Normal(microdl.nan, 1), "a number for loc"),
        (lambda: D.Uniform(1, 1), "a high above its low"),
        (lambda: D.Beta(0, 1), "positive concentrations"),
        (lambda: D.Bernoulli(), "either probs or logits"),
        (lambda: D.Bernoulli(0.5).log_prob(microdl.tensor(0.5)), "validate_args=False"),
        (lambda: D.Categorical(microdl.ones(2)).log_prob(microdl.tensor(2)), "below 2, got 2"),
        (lambda: D.Independent(D.Normal(0, 1), 1), "cannot take 1 axes"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
