"""The ziggurat, against NumPy's and against the distribution itself."""

import numpy as np
import pytest
from scipy import stats

import microdl


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1000, 1001)])
def test_a_seed_gives_the_numbers_that_numpy_draws(shape):
    ours, theirs = microdl.Generator().manual_seed(5), np.random.default_rng(5)
    assert np.array_equal(microdl.randn(shape, generator=ours), theirs.standard_normal(shape, np.float32))
    assert microdl.rand((), generator=ours).item() == theirs.random(dtype=np.float32)


def test_the_numbers_are_normal_out_into_the_tails():
    values = microdl.randn(2_000_000, generator=microdl.Generator().manual_seed(0)).numpy()
    edges = np.array([-np.inf, *np.linspace(-4, 4, 41), np.inf])
    assert stats.chisquare(np.histogram(values, edges)[0], np.diff(stats.norm.cdf(edges)) * len(values)).pvalue > 0.01
