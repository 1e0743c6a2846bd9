"""Ops that take several operands in one pass, at the edges where separate steps would differ."""

import numpy as np
import pytest

import microdl
from microdl.backends import cpu


@pytest.mark.parametrize("bounds", [(0.2, 0.4), (np.float32(0.2), np.float32(0.4)), (0.2, microdl.tensor(0.4))])
def test_clamping_in_place_can_be_differentiated(bounds):
    x = microdl.tensor([0.1, 0.3, 0.5], requires_grad=True)
    y = (x * 1).clamp_(*bounds)
    y.sum().backward()
    assert y.tolist() == pytest.approx([0.2, 0.3, 0.4])
    assert x.grad.tolist() == [0, 1, 0]


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize(
    ("name", "first", "second", "value", "slope"),
    [("addcdiv", 1, 1e-3, 1e-3, -1000), ("addcmul", 1e4, 1e4, 1e-8, 1e-4)],
)
def test_half_precision_gradients_stay_in_range(name, suffix, first, second, value, slope):
    start, first, second = (microdl.tensor([each], dtype=microdl.half) for each in (1, first, second))
    result = getattr(start, name + suffix)(first, second.requires_grad_(), value=value)
    result.backward()
    assert (result.dtype, result is start) == (microdl.half, bool(suffix))
    assert result.item() == pytest.approx(2, rel=2e-3)
    assert second.grad.item() == pytest.approx(slope, rel=2e-3)


def test_a_factor_counts_by_its_value_not_its_type():
    counts = microdl.tensor([1, 2])
    assert counts.addcmul_(counts.clone(), counts.clone(), value=2.0).tolist() == [3, 10]
    assert microdl.ones(1).sub(microdl.ones(1), alpha=np.uint8(2)).item() == -1


@pytest.mark.parametrize(("weights", "drawn"), [([1e308, 1e308], {0, 1}), ([5e-324, 0], {0})])
def test_multinomial_takes_weights_of_any_size(weights, drawn):
    microdl.manual_seed(0)
    assert set(microdl.tensor(weights, dtype=microdl.double).multinomial(64, True).tolist()) == drawn


@pytest.mark.parametrize("dim", [0, 1])
def test_a_gradient_cut_from_a_larger_one_does_not_keep_it_alive(dim):
    token = microdl.full((1, 1, 64), 3.0, requires_grad=True)
    rest = microdl.ones(5000, 1, 64) if dim == 0 else microdl.ones(1, 5000, 64)
    before = cpu.pool_usage().in_use
    microdl.cat([token, rest], dim).square().sum().backward()
    assert cpu.pool_usage().in_use <= before
    assert token.grad.unique().tolist() == [6]


@pytest.mark.parametrize("dtype", [microdl.half, microdl.bfloat16])
def test_a_number_is_compared_as_a_16_bit_tensor_would_hold_it(dtype):
    x = microdl.tensor([0.3, 0.7], dtype=dtype, requires_grad=True)
    assert [(x == 0.3).tolist(), (x > 0.3).tolist(), (x <= 0.7).tolist()] == [
        [True, False],
        [False, True],
        [True, True],
    ]
    for bounds, slopes in {(0.3, 0.7): [1, 1], (0.7, None): [0, 1], (None, 0.3): [1, 0]}.items():
        assert microdl.autograd.grad(x.clamp(*bounds).sum(), x)[0].tolist() == slopes


@pytest.mark.parametrize(("name", "expected"), [("add", 1.25 + 0.3), ("sub", 1.25 - 0.3)])
@pytest.mark.parametrize("dtype", [microdl.half, microdl.double])
def test_scaled_integers_take_the_type_of_the_floats_that_they_join(name, expected, dtype):
    result = getattr(microdl.full((2,), 1.25, dtype=dtype), name)(microdl.ones(2, dtype=microdl.long), alpha=0.3)
    assert result.dtype == dtype
    assert result.tolist() == microdl.full((2,), expected, dtype=dtype).tolist()
