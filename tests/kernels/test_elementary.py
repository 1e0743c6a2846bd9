"""The elementary functions, over the whole of float32."""

import numpy as np
import pytest
from scipy import special

import microdl
from microdl._dtype import from_numpy_dtype
from microdl._kernels.cpu import KERNELS

EDGES = np.array([0, 1e-45, 1e-39, 1e-20, 0.3, 0.5, 1, 1.0000001, 2, 3, 7.5, 1e6, 2**24, 3e38, np.inf, np.nan], "f")
EDGES = np.concatenate([EDGES, -EDGES])


def assert_close(actual, expected):
    expected = expected.astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=3e-7, atol=2e-45)
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(("name", "slope"), [("sin", np.cos), ("cos", lambda x: -np.sin(x))])
def test_sines_keep_their_relative_accuracy(isa, name, slope):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(20_000) * 10 ** rng.uniform(-6, 8, 20_000)
    x = np.concatenate([EDGES, spread, np.arange(-50_000, 50_000, 7) * np.pi / 2]).astype(np.float32)
    with np.errstate(invalid="ignore"):
        assert_close(KERNELS[name](x), getattr(np, name)(x.astype(float)))
        (gradient,) = KERNELS[f"{name}_backward"](np.ones_like(x), x, None, needs=(True,), overwrite=False)
        assert_close(gradient, slope(x.astype(float)))


def test_powers_agree_with_float64(isa):
    rng = np.random.default_rng(0)
    bases = np.concatenate([10 ** rng.uniform(-30, 30, 5000), rng.uniform(0.9, 1.1, 5000)]).astype(np.float32)
    exponents = np.concatenate([rng.uniform(-2, 2, 5000), rng.uniform(-900, 900, 5000)]).astype(np.float32)
    with np.errstate(all="ignore"):
        for x, y in ((bases, exponents), (-bases, exponents.round()), (EDGES[:, None], EDGES), (EDGES, 5), (2, EDGES)):
            assert_close(KERNELS["pow"](x, y), np.power(np.float64(x), np.float64(y)))


def spread(rng, decades):
    return np.concatenate([EDGES, rng.standard_normal(20_000) * 10 ** rng.uniform(*decades, 20_000)]).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "function"), [("atan", np.arctan), ("erf", special.erf), ("expm1", np.expm1), ("log1p", np.log1p)]
)
@pytest.mark.parametrize("decades", [(-40, 37), (-1, 1)])
def test_functions_of_one_number_keep_their_relative_accuracy(isa, name, function, decades):
    x = spread(np.random.default_rng(0), decades)
    with np.errstate(all="ignore"):
        assert_close(KERNELS[name](x), function(x.astype(float)))


def test_erfinv_is_accurate_from_zero_to_its_poles(isa):
    rng = np.random.default_rng(0)
    near_one = (1 - 10 ** rng.uniform(-8, 0, 20_000)).astype(np.float32)
    x = np.concatenate([spread(rng, (-40, 0)), spread(rng, (-1, 0)), near_one, -near_one])
    x = x[~(abs(x) > 1) | np.isin(x, EDGES)]  # SciPy is slow to refuse
    np.testing.assert_allclose(KERNELS["erfinv"](x), special.erfinv(x.astype(float)), rtol=4e-7, atol=3e-45)


@pytest.mark.parametrize(
    ("name", "function"), [("atan2", np.arctan2), ("remainder", np.remainder), ("fmod", np.fmod), ("hypot", np.hypot)]
)
@pytest.mark.parametrize("decades", [(-40, 37), (-5, 5), (0, 0.5)])
def test_functions_of_two_numbers_agree_with_float64(isa, name, function, decades):
    rng = np.random.default_rng(0)
    x, y = spread(rng, decades), spread(rng, decades)
    with np.errstate(all="ignore"):
        for left, right in ((x, y), (x.round(), y.round()), (EDGES[:, None], EDGES), (x, 3)):
            assert_close(KERNELS[name](left, right), function(np.float64(left), np.float64(right)))


@pytest.mark.parametrize("decades", [(-40, 37), (-3, 3), (0, 0.5)])
def test_floored_quotients_and_sums_of_exponentials(isa, decades):
    rng = np.random.default_rng(0)
    x, y = spread(rng, decades), spread(rng, decades)
    with np.errstate(all="ignore"):
        for left, right in ((x, y), (x.round(), y.round()), (EDGES[:, None], EDGES), (x.round(), np.float32(0.1))):
            assert_close(KERNELS["floor_divide"](left, right), np.float64(left) // np.float64(right))
            assert np.array_equal(KERNELS["floor_divide"](left, right), left // right, equal_nan=True)
            exact = np.logaddexp(np.float64(left), np.float64(right))
            np.testing.assert_allclose(KERNELS["logaddexp"](left, right), exact, rtol=3e-7, atol=3e-7)
        assert_close(KERNELS["logaddexp"](-abs(x), 0), np.logaddexp(-abs(np.float64(x)), 0))


def test_whole_quotients_and_hypotenuses_are_exact(isa):
    x = np.arange(2**22, 2**25, 701, np.float32)
    assert np.array_equal(KERNELS["floor_divide"](x, 3), x // 3)
    m, n = np.indices((50, 50), np.float32)
    assert np.array_equal(KERNELS["hypot"](m * m - n * n, 2 * m * n), m * m + n * n)


@pytest.mark.parametrize(("size", "divisor", "upstream"), [(1e-20, 1e-5, 1e-20), (1e25, 1e20, 1e20), (1e-30, 1e-25, 1)])
def test_a_divisors_gradient_keeps_its_range(size, divisor, upstream):
    x, y = microdl.full((64, 64), size, requires_grad=True), microdl.full((64,), divisor, requires_grad=True)
    (x / y).backward(microdl.full((64, 64), upstream))
    np.testing.assert_allclose(y.grad, -64 * upstream * size / divisor**2, rtol=1e-5)


def gelu_slope(x):
    return special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def silu_slope(x):
    return special.expit(x) * (1 + x * special.expit(-x))


@pytest.mark.parametrize(
    ("name", "gate", "slope"), [("gelu", special.ndtr, gelu_slope), ("silu", special.expit, silu_slope)]
)
def test_smooth_activations_are_accurate_into_their_tails(isa, name, gate, slope):
    x = np.concatenate([np.linspace(-12, 12, 50_001, dtype=np.float32), spread(np.random.default_rng(0), (-30, 37))])
    exact = x.astype(float)
    with np.errstate(all="ignore"):
        result, expected = KERNELS[name](x), exact * gate(exact)
        (gradient,) = KERNELS[f"{name}_backward"](np.ones_like(x), x, None, needs=(0,), overwrite=False)
        np.testing.assert_allclose(result, expected, rtol=5e-7, atol=1e-7)
        np.testing.assert_allclose(result, expected, rtol=3e-5, atol=1e-35)
        np.testing.assert_allclose(gradient, slope(exact), rtol=0, atol=5e-7 if name == "gelu" else 1.5e-6)


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "round"])
def test_rounding_is_exact(isa, name):
    halves = np.concatenate([np.arange(-9, 9, 0.5), 2**23 + np.arange(-4, 4, 0.5), [0.49999997]]).astype(np.float32)
    x = np.concatenate([spread(np.random.default_rng(0), (-3, 10)), halves, -halves])
    actual, expected = KERNELS[name](x, *[0] * (name == "round")), getattr(np, name)(x)
    assert np.array_equal(actual, expected, equal_nan=True)
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(("source", "target"), [("f4", "f8"), ("f8", "f4"), ("u1", "f4"), ("?", "f4")])
def test_casts_give_numpys_numbers(isa, source, target):
    rng = np.random.default_rng(0)
    numbers = rng.integers(0, 256, 70_001) // 2 * 2 if source in "u1?" else spread(rng, (-46, 37)) * np.float64(1.1)
    with np.errstate(all="ignore"):
        x = numbers.astype(source)
        expected = x.astype(target)
    actual = KERNELS["cast"](x, from_numpy_dtype(expected.dtype))
    assert actual.dtype == expected.dtype
    assert np.array_equal(actual, expected, equal_nan=True)
