"""The op table on "cuda", and the native kernels at sizes that the table does not reach."""

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F
from tests.ops import test_table
from tests.ops.test_table import assert_close, values

# The rest of the table runs with `pytest tests/ops --device shim`.
test_cuda_value = test_table.test_value
test_cuda_16_bit_value = test_table.test_16_bit_value
test_cuda_reverse_mode = test_table.test_reverse_mode


@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cuda_division_of_floats_is_pythons(device, name, dtype):
    numbers = np.array([1, 0.1, -0.1, -7, 0.7, 3e4, 0, np.inf, np.nan], dtype)
    for pair in (numbers[:, None], numbers), (numbers, 0.1), (-1.0, numbers):
        found = getattr(microdl, name)(*(microdl.tensor(x, device=device) if np.ndim(x) else x for x in pair))
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(found.cpu().numpy(), getattr(np, name)(*pair), strict=True)


@pytest.mark.parametrize("reduction", ["amax", "amin"])
def test_cuda_scattered_extremes_keep_nan(device, reduction):
    x, source = (microdl.tensor(each, device=device) for each in ([np.nan, 1, 2], [0, np.nan, 5, 2]))
    found = x.scatter_reduce(0, microdl.tensor([0, 1, 1, 2], device=device), source, reduction)
    np.testing.assert_array_equal(values(found), [np.nan, np.nan, 2])


def assert_same_on_both(function, *arrays, tolerance=1e-6):
    """The result and the gradients in float32 on "cuda", against float64 on the CPU."""
    found = []
    for device, dtype in (("cuda", microdl.float32), ("cpu", microdl.float64)):
        inputs = [microdl.tensor(array.astype("float32")).to(device, dtype).requires_grad_() for array in arrays]
        result = function(*inputs)
        result.backward(result.new_tensor(np.random.default_rng(0).normal(size=result.shape).astype("float32")))
        found.append([values(each) for each in (result, *(x.grad for x in inputs))])
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected, tolerance)


@pytest.mark.parametrize("shape", [(7, 3), (3, 1, 900), (4, 37, 9, 11), (2, 300, 2, 1, 3)], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_cuda_batch_norm_far_from_zero(device, shape, training):
    rng = np.random.default_rng(0)
    x, weight, bias = rng.normal(1e4, size=shape), *rng.normal(size=(2, shape[1]))

    def normalize(x, weight=None, bias=None):
        mean, variance = x.new_full(shape[1:2], 1e4), x.new_full(shape[1:2], 2.0)
        result = F.batch_norm(x, mean, variance, weight, bias, training)
        return microdl.cat([result.flatten(), variance, mean / 1e4])

    assert_same_on_both(normalize, x, weight, bias)
    assert_same_on_both(normalize, x)
    assert_same_on_both(lambda weight: normalize(weight.new_tensor(x.astype("float32")), weight), weight)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.max_pool1d(x, 4, 3, 2, 2, ceil_mode=True), (2, 5, 700)),
        (lambda x: F.max_pool2d(x, 3, 2, 1), (3, 35, 13, 12)),
        (lambda x: F.max_pool3d(x, (2, 3, 2), 1, (1, 1, 0)), (2, 3, 4, 5, 6)),
        (lambda x: F.max_pool2d(x, 16), (1, 2, 16, 33)),  # the most taps that a byte holds
        (lambda x: F.adaptive_max_pool2d(x, (1, 2)), (1, 2, 20, 33)),  # and more
        (lambda x: F.adaptive_max_pool2d(x, (3, 7)), (2, 3, 10, 5)),
        (lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False), (2, 33, 5, 6, 7)),
        (lambda x: F.interpolate(x, (23, 4), mode="bicubic"), (2, 3, 9, 14)),
        (lambda x: F.pad(x, (3, -1, 0, 2), "reflect"), (2, 3, 9, 14)),
    ],
)
def test_cuda_windows(device, function, shape):
    x = np.random.default_rng(0).normal(size=shape)
    assert_same_on_both(function, x)
    assert_same_on_both(function, x.round())  # ties
    assert function(microdl.zeros(0, *shape[1:], device=device)).shape == function(microdl.zeros(0, *shape[1:])).shape


def test_cuda_max_pool_of_values_that_are_not_finite(device):
    x = microdl.tensor([[[1, np.nan, 5, -np.inf, -np.inf, -np.inf, 2, np.inf, np.nan]]], device=device)
    result, indices = F.max_pool1d(x, 3, return_indices=True)
    np.testing.assert_array_equal(values(result), [[[np.nan, -np.inf, np.nan]]])
    assert indices.tolist() == [[[1, 3, 8]]]


@pytest.mark.parametrize("layout", [microdl.contiguous_format, microdl.channels_last], ids=str)
@pytest.mark.parametrize("drop", [F.dropout, F.dropout2d])
@pytest.mark.parametrize("inplace", [False, True])
def test_cuda_dropout_draws_the_same_mask_as_the_cpu(device, drop, layout, inplace):
    def dropped(x):
        microdl.manual_seed(5)
        return drop(x.clone(memory_format=layout), 0.3, inplace=inplace)

    assert_same_on_both(dropped, np.random.default_rng(0).normal(size=(4, 6, 5, 7)))


def test_cuda_activations_stay_channels_last(device):
    x = F.conv2d(microdl.randn(2, 3, 6, 6, device=device), microdl.randn(4, 3, 3, 3, device=device))
    scale = microdl.randn(4, 1, 1, device=device)
    for function in (
        F.relu,
        F.silu,
        lambda x: x * scale.to(x) + 1,
        lambda x: x.clone().add_(x).relu_(),
        lambda x: microdl.cat([x, x.contiguous()], 1)[:, 2:].tanh(),
        lambda x: microdl.cat([x, x], 3),
        lambda x: F.pad(x, (1, 1)),
        lambda x: F.max_pool2d(x, 2),
    ):
        assert function(x).movedim(1, -1)._array.flags.c_contiguous
        assert_close(values(function(x)), values(function(x.cpu())), 1e-6)


def test_cuda_adds_into_narrow_integers(device):
    counts = microdl.zeros(3, dtype=microdl.uint8, device=device)
    counts = counts.index_add(0, microdl.tensor([2, 0, 2], device=device), counts + 100)
    assert (counts.tolist(), counts.dtype) == ([100, 0, 200], microdl.uint8)
