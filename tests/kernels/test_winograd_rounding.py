"""Winograd's rounding is relative to a tile. These are the results that must not feel the rest of theirs."""

from unittest import mock

import numpy as np
import pytest

from microdl._kernels.cpu import convolution, runtime
from microdl._kernels.cpu.convolution import PASSES, choices
from tests.kernels.conv_oracle import geometry_of, operands, oracle, random_geometry
from tests.kernels.test_convolution import EXAMPLES, start_with, with_random_tiles

LAYERS = {
    "3x3": geometry_of((2, 24, 19, 22), (37, 24, 3, 3), padding=1),
    "stem": geometry_of((1, 3, 40, 44), (32, 3, 7, 7), stride=2, padding=3),
    "few filters": geometry_of((2, 16, 18, 18), (2, 16, 3, 3)),
    "dilated and grouped": geometry_of((1, 32, 24, 24), (32, 16, 3, 3), padding=2, dilation=2, groups=2),
    "bundled groups": geometry_of((1, 160, 12, 14), (160, 16, 3, 3), padding=1, groups=10),
    "1-D": geometry_of((2, 32, 200), (32, 32, 5), padding=2),
    "3-D": geometry_of((1, 16, 9, 10, 12), (16, 16, 3, 3, 3), padding=1),
}


def check(arrays, geometry, passes=PASSES, tiles=lambda choice: choice, tolerance=1e-3):
    """Each result must be right to a share of the norm of its own terms, and so exact if they are all zero."""
    expected = oracle(*arrays, geometry)
    squares = oracle(*(array.astype(float) ** 2 for array in arrays), geometry)
    checked = 0
    for name in passes:
        for choice in choices(geometry, 4, name):
            if choice.phases:
                actual, _ = start_with(tiles(choice), name, *arrays, geometry)
                wrong = ~(abs(actual - expected[name]) <= tolerance * np.sqrt(squares[name]))
                assert not wrong.any(), (name, geometry, actual[wrong][:3], expected[name][wrong][:3], wrong.sum())
                checked += 1
    return checked


def region(array):
    """A slanted part of the space, for all images and channels."""
    places = np.indices(array.shape[2:])
    return ..., places[-1] + places[:-1].sum(0) // 3 < 0.45 * array.shape[-1]


def readers(x, weight, grad, geometry):
    """Where in the output the region of x is read."""
    marks = np.zeros_like(x)
    marks[region(x)] = 1
    return oracle(marks, np.ones_like(weight), grad, geometry)["forward"] > 0


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("no_data", [0, 300, -9999, 1e20])
def test_a_no_data_region_spoils_nothing_that_does_not_read_it(name, no_data):
    geometry = LAYERS[name]
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    x[region(x)] = no_data
    assert check((x, weight, np.where(readers(x, weight, grad, geometry), 0, grad)), geometry)
    grad[region(grad)] = no_data
    assert check((x, weight, grad), geometry, ["input_grad"])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("size", [1e6, 1e30])
@pytest.mark.parametrize("operand", range(3))
def test_one_outlier_spoils_nothing_that_meets_it_with_a_zero(name, size, operand):
    geometry, rng = LAYERS[name], np.random.default_rng(operand)
    arrays = [np.maximum(array, 0) for array in operands(rng, geometry)]
    arrays[operand].flat[arrays[operand].size * 4 // 7] = size
    assert check(arrays, geometry)


@pytest.mark.parametrize("name", LAYERS)
def test_masked_filters_do_not_feel_what_they_mask(name, isa):
    geometry, rng = LAYERS[name], np.random.default_rng(0)
    x, weight, grad = operands(rng, geometry)
    weight *= rng.random((len(weight), 1, *weight.shape[2:])) < 0.6  # each filter has a mask of its own
    x[region(x)] *= 1000
    grad[region(grad)] = 0
    grad[:, 1:] = 0
    assert check((x, weight, grad), geometry, ["forward", "input_grad"])


def test_sparse_operands_give_exact_zeros_with_any_geometry_and_tiles(isa):
    rng, checked = np.random.default_rng(runtime.INSTRUCTION_SETS.index(isa)), 0
    for _ in range(EXAMPLES):
        geometry = random_geometry(rng)
        runtime.set_num_threads(rng.choice([1, 2, 3]))
        arrays = [
            (np.sign(array) + array) * (rng.random(array.shape) < rng.choice([0.01, 0.2, 1]))
            for array in operands(rng, geometry)
        ]
        checked += check(arrays, geometry, tiles=lambda choice: with_random_tiles(rng, choice))
    assert checked > EXAMPLES


def test_a_blank_window_gives_the_bias_itself(isa):
    geometry = LAYERS["3x3"]
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    x[..., 5:11, 5:11] = -0.0
    bias = weight[:, 0, 0, 0] / 1000
    (choice,) = (choice for choice in choices(geometry, 4, "forward") if choice.phases)
    y, _ = start_with(choice, "forward", x * x, np.exp(weight), grad, geometry, bias)
    assert (y[..., 6:10, 6:10] == bias[:, None, None]).all()


@pytest.mark.parametrize("name", LAYERS)
def test_ordinary_data_is_not_done_twice(name, isa):
    geometry = LAYERS[name]
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    x[region(x)] = 0
    with mock.patch.object(convolution, "_mender", wraps=convolution._mender) as mender:
        for pass_name in PASSES:
            for choice in choices(geometry, 4, pass_name):
                assert not start_with(choice, pass_name, np.maximum(x, 0), weight, grad, geometry)[1]
    assert sum(call.args[1] for call in mender.call_args_list) <= grad[:, 0].size / 50
