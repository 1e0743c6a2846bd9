import numpy as np
import pytest

from microdl._kernels.cpu import KERNELS, runtime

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
