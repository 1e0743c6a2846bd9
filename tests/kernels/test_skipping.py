"""Products that skip zeros give the very numbers that the plain ones do."""

import itertools

import numpy as np
import pytest

from microdl._kernels.cpu import KERNELS, runtime, skipping

matmul, linear = KERNELS["matmul"], KERNELS["linear"]


@pytest.fixture(autouse=True)
def in_float32_and_unforced(isa):
    if isa == "amx":
        pytest.skip("the matrix unit skips nothing")
    yield
    skipping.force(None)


def rectified(rng, *shape, shift=0):
    return np.maximum(rng.standard_normal(shape, np.float32) + np.float32(shift), 0)


def jobs_of(function, *args):
    runtime.log_jobs(log := [])
    try:
        function(*args)
    finally:
        runtime.log_jobs(None)
    return {name for name, *_ in log}


def both_ways(function, *args):
    skipping.force(False)
    plain = function(*args)
    skipping.force(True)
    return plain, function(*args)


def test_any_shape_and_order_gives_the_plain_bits():
    rng = np.random.default_rng(0)
    skipped = 0
    for _ in range(120):
        runtime.set_num_threads(rng.integers(1, 5))
        rows, columns = rng.choice([1, 3, 7, 16, 33, 96, 97, 130, 410], 2)
        depth = rng.choice([1, 5, 63, 64, 65, 160, 513, 1100])
        a, b = (rectified(rng, count, depth, shift=rng.choice([-9, -1, 0, 9])) for count in (rows, columns))
        a, b = (np.asfortranarray(each) if rng.integers(2) else each[:: rng.choice([1, -1])] for each in (a, -b))
        bias = rng.standard_normal(columns, np.float32) if rng.integers(2) else None
        plain, quick = both_ways(linear, a, b, bias)
        assert np.array_equal(plain, quick)
        np.testing.assert_allclose(quick, a.astype(float) @ b.T + (0 if bias is None else bias), 2e-5, 2e-5)
        skipped += "Skipping" in jobs_of(linear, a, b, bias)
    assert skipped > 60


@pytest.mark.parametrize("shape", [(70, 5000, 100), (30, 700, 1300), (900, 200, 50)])
def test_a_weight_gradient_skips_the_zeros_of_either_side(shape):
    rng = np.random.default_rng(0)
    rows, depth, columns = shape
    for shifts, threads in itertools.product([(0, 9), (9, 0)], (1, 3, 16)):
        runtime.set_num_threads(threads)
        g, x = rectified(rng, depth, rows, shift=shifts[0]), rectified(rng, depth, columns, shift=shifts[1])
        plain, quick = both_ways(matmul, g.T, x)
        assert np.array_equal(plain, quick)
        np.testing.assert_allclose(quick, g.T.astype(float) @ x, 2e-5)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("place", [(0, 0), (44, 99), (17, 64)])
def test_zero_times_what_is_not_finite_is_still_nan(odd, place):
    rng = np.random.default_rng(0)
    x, weight = rectified(rng, 200, 100), rng.standard_normal((45, 100), np.float32)
    weight[place], x[5, 7] = odd, odd
    plain, quick = both_ways(linear, x, weight, None)
    assert np.isnan(quick[x[:, place[1]] == 0, place[0]]).all()
    assert not np.isfinite(quick[5]).any()
    assert np.array_equal(plain, quick, equal_nan=True)


def test_only_large_products_with_enough_zeros_skip():
    rng = np.random.default_rng(0)
    weight, g = rng.standard_normal((256, 256), np.float32), rng.standard_normal((400, 256), np.float32)
    sparse, dense = rectified(rng, 400, 256, shift=-1), rectified(rng, 400, 256, shift=2)
    assert "Skipping" in jobs_of(linear, sparse, weight, None) & jobs_of(matmul, g.T, sparse)
    assert "Skipping" not in jobs_of(linear, dense, weight, None) | jobs_of(matmul, g.T, dense)
    assert "Skipping" not in jobs_of(linear, sparse[:8], weight, None) | jobs_of(linear, sparse, weight[:8], None)
