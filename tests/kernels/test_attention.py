import numpy as np
import pytest

from microdl._kernels.cpu import KERNELS, runtime
from microdl.backends import cpu
from tests.kernels.test_product import scattered


def both_passes(g, *arguments):
    result, statistics = KERNELS["attention"](*arguments)
    return result, *KERNELS["attention_backward"](g, *arguments, result, statistics, needs=(0, 1, 2), overwrite=False)


def oracle(g, query, key, value, mask, causal, scale):
    g, query, key, value = (each.astype(float) for each in (g, query, key, value))
    scores = scale * query @ key.mT + (0 if mask is None else mask)
    scores = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    shares = powers / powers.sum(-1, keepdims=True).clip(1e-300)
    slopes = g @ value.mT
    slopes = scale * shares * (slopes - (shares * slopes).sum(-1, keepdims=True))
    return shares @ value, slopes @ key, slopes.mT @ query, shares.mT @ g


def test_attention_agrees_with_float64_for_any_sizes_strides_and_masks(isa):
    rng = np.random.default_rng(0)
    for _ in range(40):
        heads = tuple(rng.integers(1, 3, rng.integers(3)))
        queries, keys = rng.choice([1, 2, 17, 64, 73, 80, 81, 150, 400], 2)
        features, outputs = rng.choice([1, 3, 16, 40, 100], 2)
        shapes = (queries, outputs), (queries, features), (keys, features), (keys, outputs)
        mask = scattered(rng, [size if rng.integers(3) else 1 for size in (*heads, queries, keys)])
        mask[mask < rng.choice([-1, 2])] = -np.inf  # some queries see no key at all
        arguments = [scattered(rng, (*heads, *shape)) for shape in shapes]
        arguments += mask if rng.integers(2) else None, bool(rng.integers(2)), features**-0.5
        runtime.set_num_threads(1)
        found = both_passes(*arguments)
        for actual, expected in zip(found, oracle(*arguments), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5 * max(np.abs(expected).max(), queries**0.5))
        runtime.set_num_threads(3)
        assert all(map(np.array_equal, found, both_passes(*arguments)))


def test_a_huge_finite_mask_on_every_key_gives_even_shares(isa):
    g, query, key, value = np.random.default_rng(0).standard_normal((4, 100, 8), np.float32)
    mask = np.full((1, 1), np.finfo(np.float32).min)
    result, _, _, value_grad = both_passes(g, query, key, value, mask, False, 1.0)
    np.testing.assert_allclose(result, np.tile(value.mean(0), (100, 1)), atol=1e-6)
    np.testing.assert_allclose(value_grad, np.tile(g.mean(0), (100, 1)), atol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_query_spoils_its_own_row_alone(isa, bad):
    query, key, value = np.random.default_rng(0).standard_normal((3, 100, 8), np.float32)
    query[70, 0] = bad
    result, _ = KERNELS["attention"](query, key, value, None, False, 1.0)
    assert np.array_equal(np.isnan(result), np.broadcast_to(np.arange(100)[:, None] == 70, result.shape))


def test_the_whole_of_the_scores_is_never_held():
    runtime.set_num_threads(1)
    x = np.random.default_rng(0).standard_normal((3000, 8), np.float32)
    cpu.empty_pool()
    before = sum(cpu.pool_usage()[:2])
    both_passes(x, x, x, x, None, True, 1.0)
    assert sum(cpu.pool_usage()[:2]) - before < 3000 * 3000  # a quarter of their bytes


def test_other_arguments_are_declined():
    x = np.ones((2, 2), np.float32)
    assert KERNELS["attention"](x, x, x.astype(float), None, False, 1.0) is NotImplemented
    assert KERNELS["attention"](x, x[:0], x[:0], None, False, 1.0) is NotImplemented
