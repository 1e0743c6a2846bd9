import math

import numpy as np
import pytest
from scipy import stats

import microdl
from microdl import nn
from microdl.nn import functional as F
from microdl.nn import init

SHAPE, FAN_IN, FAN_OUT = (40, 10, 3, 3), 90, 360


def uniform(bound):
    return stats.uniform(-bound, 2 * bound)


def follows(tensor, distribution):
    return stats.kstest(tensor.detach().numpy().ravel(), distribution.cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("fill", "options", "distribution"),
    [
        (init.uniform_, {"a": -1, "b": 3}, stats.uniform(-1, 4)),
        (init.normal_, {"mean": 1, "std": 0.02}, stats.norm(1, 0.02)),
        (init.trunc_normal_, {"mean": 1, "std": 2, "a": 0, "b": 5}, stats.truncnorm(-0.5, 2, 1, 2)),
        (init.trunc_normal_, {"std": 0.02}, stats.norm(0, 0.02)),
        (init.xavier_uniform_, {"gain": 2}, uniform(2 * math.sqrt(6 / (FAN_IN + FAN_OUT)))),
        (init.xavier_normal_, {}, stats.norm(0, math.sqrt(2 / (FAN_IN + FAN_OUT)))),
        (init.kaiming_uniform_, {"a": math.sqrt(5)}, uniform(FAN_IN**-0.5)),
        (init.kaiming_normal_, {"mode": "fan_out", "nonlinearity": "relu"}, stats.norm(0, math.sqrt(2 / FAN_OUT))),
        (init.kaiming_normal_, {"nonlinearity": "tanh"}, stats.norm(0, 5 / 3 * FAN_IN**-0.5)),
    ],
)
def test_random_fills(fill, options, distribution):
    weight, again = nn.Parameter(microdl.empty(SHAPE)), microdl.empty(SHAPE)
    assert fill(weight, **options, generator=microdl.Generator().manual_seed(1)) is weight and weight.is_leaf
    assert follows(weight, distribution)
    assert microdl.equal(weight, fill(again, **options, generator=microdl.Generator().manual_seed(1)))


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [
        (lambda: nn.Linear(8, 900), 8),
        (lambda: nn.Conv2d(4, 900, 3, groups=2), 18),
        (lambda: nn.ConvTranspose1d(2, 900, 2), 1800),
    ],
)
def test_default_initialisation(layer, fan_in):
    assert all(follows(parameter, uniform(fan_in**-0.5)) for parameter in layer().parameters())


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 3, 3)])
def test_orthogonal(shape):
    matrix = init.orthogonal_(microdl.empty(shape), gain=2).flatten(1).numpy()
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


def test_dirac_and_eye_pass_the_input_through():
    x = microdl.randn(1, 4, 5, 5)
    output = F.conv2d(x, init.dirac_(microdl.empty(6, 2, 3, 3), groups=2), padding=1, groups=2)
    assert microdl.allclose(output[:, [0, 1, 3, 4]], x, atol=1e-5) and not output[:, [2, 5]].any()
    assert init.eye_(microdl.empty(2, 3)).tolist() == [[1, 0, 0], [0, 1, 0]]


def test_a_slice_of_a_parameter_can_be_filled():
    weight = nn.Parameter(microdl.zeros(3))
    init.constant_(weight[1:], 2)
    init.ones_(weight.data[:1])
    assert weight.tolist() == [1, 2, 2]


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least 2 axes"):
        init.xavier_normal_(microdl.empty(3))
    with pytest.raises(ValueError, match="'swish'"):
        init.calculate_gain("swish")
    with pytest.raises(ValueError, match="'fan_avg'"):
        init.kaiming_normal_(microdl.empty(3, 3), mode="fan_avg")
