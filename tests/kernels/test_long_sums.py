"""Adding 0.7 a million times over in float32 ends 1% out. No kernel's sum may drift so."""

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F
from microdl._kernels.cpu import KERNELS

SIDE = 512
COUNT = SIDE * SIDE


def terms(*shape):
    return microdl.full(shape, 0.7)


def gradient(function, *shape):
    x = microdl.ones(shape, requires_grad=True)
    result = function(x)
    result.backward(microdl.full_like(result, 0.7))
    return x.grad


def images(channels, margin=0):
    return microdl.ones(1, channels, SIDE + margin, SIDE + margin)


SUMS = {
    "sum": lambda: terms(COUNT, 3).sum(0),
    "avg_pool1d": lambda: F.avg_pool1d(terms(1, 2, COUNT), COUNT) * COUNT,
    "avg_pool2d": lambda: F.avg_pool2d(terms(1, 5, SIDE, SIDE), SIDE, divisor_override=1),
    "adaptive_avg_pool3d": lambda: F.adaptive_avg_pool3d(terms(1, 1, 128, 64, 64), (2, 1, 1)) * COUNT,
    "upsampling": lambda: gradient(lambda x: F.interpolate(x, SIDE), 1, 1, 1, 1),
    "padding": lambda: gradient(lambda x: F.pad(x, (COUNT - 1, 0), "replicate"), 1, 1, 1),
    "max pooling": lambda: gradient(lambda x: F.adaptive_max_pool2d(x, SIDE), 1, 1, 1, 1),
    "index_add": lambda: microdl.zeros(1, 3).index_add(0, microdl.zeros(COUNT, dtype=microdl.long), terms(COUNT, 3)),
    "layer_norm": lambda: gradient(lambda bias: F.layer_norm(terms(COUNT, 2), (2,), None, bias), 2),
    "batch_norm": lambda: gradient(lambda bias: F.batch_norm(terms(COUNT, 2), None, None, None, bias, True), 2),
    "convolution": lambda: gradient(lambda weight: F.conv2d(images(2, 2), weight), 2, 2, 3, 3),
    "depthwise": lambda: gradient(lambda weight: F.conv2d(images(16, 2), weight, groups=16), 16, 1, 3, 3),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift(name, isa):
    assert (SUMS[name]().double() / (0.7 * COUNT) - 1).abs().max().item() < 1e-5


def test_crowded_and_quiet_slots_are_both_added_to():
    index = microdl.cat([microdl.randint(3, (600,)) * 2, microdl.tensor([1, 1, 5])])
    x, values = microdl.randn(2, 7, 1030), microdl.randn(2, 603, 1030)
    assert (x.index_add(1, index, values) - x.double().index_add(1, index, values.double())).abs().max() < 1e-5


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("count", [2, 7])
def test_a_large_sum_of_a_few_terms_each(order, axis, count):
    shape = [count if each == axis else 17 for each in range(4)]
    x = np.random.default_rng(0).standard_normal([shape[each] for each in order], np.float32)
    x = x.transpose(np.argsort(order))
    np.testing.assert_allclose(KERNELS["sum"](x, (axis,), False), x.sum(axis, float), atol=2e-6)
