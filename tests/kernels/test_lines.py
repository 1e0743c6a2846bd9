"""Running sums, sorting and scattering along an axis, against NumPy in float64."""

import itertools

import numpy as np
import pytest

import microdl
from microdl._kernels.cpu import KERNELS

SHAPES = [((1,), 0), ((3000,), 0), ((70, 300), 0), ((70, 300), 1), ((3, 90, 5, 60), 1), ((40, 2, 9), 2)]
each_shape = pytest.mark.parametrize(("shape", "axis"), SHAPES)


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape[::-1], np.float32).T  # not in the order that they want


@each_shape
def test_cumsum(shape, axis):
    x = normal(shape) + 100
    np.testing.assert_allclose(KERNELS["cumsum"](x, axis), x.cumsum(axis, np.float64), rtol=1e-7)


@each_shape
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_and_puts_nan_beyond_infinity(shape, axis, descending):
    values = np.array([0, -0.0, 1e-45, -1e-45, 1, -1, 2.5, -3e38, np.inf, -np.inf, np.nan, -np.nan], np.float32)
    x = np.random.default_rng(0).choice(values, shape)
    keys = np.nan_to_num(x.astype(np.float64), nan=1e300, posinf=1e200, neginf=-1e200)
    expected = np.argsort(-keys if descending else keys, axis, kind="stable")
    assert np.array_equal(KERNELS["argsort"](x, axis, descending), expected)
    for count in {1, shape[axis] // 9 + 1, shape[axis] // 2 + 1}:
        assert np.array_equal(KERNELS["topk"](x, axis, descending, count), expected.take(range(count), axis))


@each_shape
@pytest.mark.parametrize("slots", [1, 7, 500])
def test_scatter_add(shape, axis, slots):
    x, values = normal((*shape[:axis], slots, *shape[axis + 1 :])), normal(shape) + 10
    index, expected = np.random.default_rng(1).integers(slots, size=shape, dtype=np.int32), x.astype(np.float64)
    places = list(np.indices(shape))
    places[axis] = index
    np.add.at(expected, tuple(places), values)
    np.testing.assert_allclose(KERNELS["scatter_add"](x, values, axis, False, index), expected, rtol=1e-6, atol=1e-5)
    assert KERNELS["scatter_add"](x, values, axis, False, index + slots) is NotImplemented


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("count", [1, 7])
def test_gather_and_its_gradient_in_any_order_of_memory(order, count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 300, 11), np.float32).transpose(order)
    for axis in range(3):
        index = rng.integers(x.shape[axis], size=(*x.shape[:axis], count, *x.shape[axis + 1 :]))
        index = index.transpose(np.argsort(order)).copy().transpose(order)
        picked = KERNELS["gather"](x, axis, False, index)
        assert np.array_equal(picked, np.take_along_axis(x, index, axis))
        expected, places = x.astype(float), list(np.indices(index.shape))
        places[axis] = index
        np.add.at(expected, tuple(places), picked)
        np.testing.assert_allclose(KERNELS["scatter_add"](x, picked, axis, False, index), expected, rtol=1e-6)
        for stray in (-1, x.shape[axis]):
            index.flat[-1] = stray
            assert KERNELS["gather"](x, axis, False, index) is NotImplemented


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((70, 300), 0), ((3, 4, 5, 600), 1), ((40, 2, 9), 1), ((900, 3), 1), ((70, 37), 1)]
)
def test_a_search_finds_the_first_nan_or_the_first_extreme(isa, name, shape, axis):
    values = np.array([0, -0.0, 1e-45, -1e-45, 1, -1, np.inf, -np.inf, np.nan], np.float32)
    for count in (4, 8, 9):
        x = np.random.default_rng(0).choice(values[:count], shape)
        assert np.array_equal(KERNELS[name](x, axis), getattr(x, name)(axis, keepdims=True))
        assert np.array_equal(KERNELS[name](x.T, x.ndim - 1 - axis).T, getattr(x, name)(axis, keepdims=True))


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_sums_extremes_and_slices_in_any_order_of_memory(order):
    x = np.random.default_rng(0).standard_normal((9, 16, 11, 13), np.float32).transpose(order)
    for count in (1, 2, 3):
        for axes in itertools.combinations(range(4), count):
            np.testing.assert_allclose(microdl.from_numpy(x).sum(axes), x.sum(axes, np.float64), atol=3e-5)
            assert np.array_equal(microdl.from_numpy(x).amax(axes), x.max(axes))
    for axis, index in itertools.product(range(4), (np.arange(40) % 17 - 8, np.array([[0, 3], [8, 3]]))):
        found = microdl.from_numpy(x)[(slice(None),) * axis + (microdl.tensor(index),)]
        assert np.array_equal(found, x.take(index, axis))
