import itertools

import numpy as np
import pytest

from microdl._kernels.cpu import KERNELS, runtime
from tests.kernels.conv_oracle import geometry_of

matmul, linear = KERNELS["matmul"], KERNELS["linear"]
SIZES = [1, 2, 3, 5, 8, 9, 16, 17, 33, 64, 70, 200, 300]


def scattered(rng, shape):
    """Normal float32 data with its axes in any order in memory, some of them reversed or with gaps."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, 1, -1, 2], len(shape))
    array = rng.standard_normal([shape[axis] * abs(steps[axis]) for axis in order], np.float32)
    return array.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


def test_matmul_agrees_with_float64_for_any_strides(isa):
    rng = np.random.default_rng(0)
    for _ in range(150):
        runtime.set_num_threads(rng.integers(1, 4))
        rows, depth, columns = rng.choice(SIZES, 3)
        batch = tuple(rng.integers(1, 3, rng.integers(3)))
        a = scattered(rng, (*batch, rows, depth))
        b = np.broadcast_to(scattered(rng, (*batch[rng.integers(2) :], depth, columns)), (*batch, depth, columns))
        np.testing.assert_allclose(matmul(a, b), a.astype(float) @ b, atol=2e-4)


@pytest.mark.parametrize("shape", [(1, 5000, 7), (32, 64, 10), (7, 600, 130), (250, 40, 3), (3, 2, 1)])
def test_linear_adds_its_bias_once(isa, shape):
    rng = np.random.default_rng(0)
    batch, inputs, outputs = shape
    x, weight = (rng.standard_normal((size, inputs), np.float32) for size in (batch, outputs))
    bias = rng.standard_normal(outputs, np.float32)[::-1]
    expected = x.astype(float) @ weight.T
    np.testing.assert_allclose(linear(x, weight, bias), expected + bias, atol=3e-4)
    np.testing.assert_allclose(linear(x, weight, None), expected, atol=3e-4)


def test_other_arguments_are_declined():
    square = np.ones((2, 2), np.float32)
    assert matmul(square.astype(float), square.astype(float)) is NotImplemented
    assert matmul(square[:, :0], square[:0]) is NotImplemented
    assert matmul(square, square[:1]) is NotImplemented
    assert linear(square, square, np.ones(3, np.float32)) is NotImplemented


# Each takes another way: shares, slices, steps, flipping, a packed a, a few rows, writing past the cache, own sums.
LARGE = [
    (24, 5000, 144), (144, 5000, 24), (500, 1100, 200), (16, 700, 300), (600, 200, 530), (2, 3000, 700), (9, 20000, 3),
    (30000, 5, 96), (3, 17, 9000), (203, 3100, 310), (40, 3300, 430), (430, 900, 72), (128, 800, 520),
]  # fmt: skip


@pytest.mark.parametrize("shape", LARGE)
def test_large_products_are_right_and_the_same_on_any_threads(isa, shape):
    rng = np.random.default_rng(0)
    rows, depth, columns = shape
    a, b, bias = (rng.standard_normal(size, np.float32) for size in ((rows, depth), (columns, depth), columns))
    expected = a.astype(float) @ b.T + bias
    for left, right in itertools.product((a, np.asfortranarray(a)), (b, np.asfortranarray(b))):
        runtime.set_num_threads(1)
        first = linear(left, right, bias)
        assert np.abs(first - expected).max() < 1e-5 * depth**0.5
        for threads in (3, 16):
            runtime.set_num_threads(threads)
            assert np.array_equal(linear(left, right, bias), first)


def test_batches_of_long_sums_keep_their_items_apart():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 3, 5, 4000), np.float32), rng.standard_normal((2, 3, 40, 4000), np.float32)
    np.testing.assert_allclose(matmul(a, b.swapaxes(2, 3)), a.astype(float) @ b.swapaxes(2, 3), atol=1e-3)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 6), (6, 1), (6, 6)])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_long_sums_do_not_drift(isa, rows, columns, orders):
    terms = 1_000_000
    a, b = np.full((rows, terms), 0.7, np.float32, orders[0]), np.ones((terms, columns), np.float32, orders[1])
    np.testing.assert_allclose(matmul(a, b), 0.7 * terms, rtol=1e-5)


@pytest.mark.parametrize(("channels", "space", "stride"), [(20, (9,), 1), (7, (3, 4, 5), 1), (370, (5, 4), 2)])
def test_a_convolution_with_one_tap_is_a_product(channels, space, stride):
    rng = np.random.default_rng(0)
    geometry = geometry_of((2, channels, *space), (channels + 1, channels, *[1] * len(space)), stride=stride)
    x, weight, grad = (scattered(rng, s) for s in (geometry.input_shape, geometry.weight_shape, geometry.output_shape))
    bias, read = scattered(rng, (channels + 1,)), (..., *[slice(None, None, stride)] * len(space))
    matrix = weight.reshape(weight.shape[:2]).astype(float)
    y = np.einsum("kc,nc...->nk...", matrix, x[read]) + bias.reshape(-1, *[1] * len(space))
    x_grad = np.zeros(x.shape)
    x_grad[read] = np.einsum("kc,nk...->nc...", matrix, grad)
    weight_grad = np.tensordot(grad.astype(float), x[read], [(0, *range(2, x.ndim))] * 2).reshape(weight.shape)
    np.testing.assert_allclose(KERNELS["conv"](x, weight, bias, geometry), y, atol=2e-4)
    np.testing.assert_allclose(KERNELS["conv_input_grad"](grad, weight, None, geometry), x_grad, atol=2e-4)
    np.testing.assert_allclose(KERNELS["conv_weight_grad"](x, grad, geometry), weight_grad, atol=2e-4)
