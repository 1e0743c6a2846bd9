import os
from unittest import mock

import numpy as np
import pytest

from microdl._kernels.cpu import KERNELS, conv_algorithm, convolution, runtime
from microdl._kernels.cpu.convolution import PASSES, build, choices
from microdl._kernels.cpu.tiling import tilings
from microdl._kernels.geometry import ConvGeometry
from tests.kernels.conv_oracle import geometry_of, operands, oracle, random_geometry, relative_error

EXAMPLES = int(os.environ.get("MICRODL_TEST_EXAMPLES", 40))
BOUND = {np.float32: 2e-5, np.float64: 1e-13}


def run(pass_name, x, weight, grad, geometry, bias=None):
    if pass_name == "weight_grad":
        return KERNELS["conv_weight_grad"](x, grad, geometry)
    if pass_name == "input_grad":
        return KERNELS["conv_input_grad"](grad, weight, bias, geometry)
    return KERNELS["conv"](x, weight, bias, geometry)


def run_choice(choice, pass_name, *arguments):
    """Runs a pass with the given algorithm on all threads. Falling back to another is an error."""
    recipe = build(choice._replace(cost=np.inf), arguments[0].itemsize, pass_name)
    with mock.patch.object(convolution, "_find_recipe", side_effect=[recipe]):
        return run(pass_name, *arguments)


def with_random_tiles(rng, choice):
    def pick(axis, most_points):
        options = [tiling for tiling in tilings(axis) if tiling.points <= most_points]
        return options[rng.integers(len(options))]

    return choice._replace(
        phases=tuple(
            (phase, tuple(pick(axis, 8 if phase.axes[0].kernel == 1 else 6) for axis in phase.axes))
            for phase, _ in choice.phases
        )
    )


@pytest.mark.parametrize("dtype", BOUND)
def test_every_algorithm_agrees_with_the_oracle_on_random_geometries(isa, dtype):
    rng = np.random.default_rng(runtime.INSTRUCTION_SETS.index(isa))
    seen = set()
    for _ in range(EXAMPLES):
        geometry = random_geometry(rng)
        arrays = operands(rng, geometry, dtype)
        for pass_name, expected in oracle(*arrays, geometry).items():
            runtime.set_num_threads(rng.choice([1, 2, 3, 5]))
            bias = None
            if pass_name != "weight_grad" and rng.integers(2):
                bias = rng.standard_normal(expected.shape[1]).astype(dtype)
                expected += bias.reshape(-1, *[1] * geometry.rank)
            actual = run(pass_name, *arrays, geometry, bias)
            assert actual.dtype == dtype
            assert relative_error(actual, expected) <= BOUND[dtype], (geometry, pass_name)
            options = choices(geometry, actual.itemsize, pass_name)
            for choice in options + [with_random_tiles(rng, choice) for choice in options if choice.phases]:
                actual.fill(np.nan)  # its memory may come back from the pool
                actual = run_choice(choice, pass_name, *arrays, geometry, bias)
                assert relative_error(actual, expected) <= BOUND[dtype], (geometry, pass_name, choice)
                seen.add(choice.name.split()[0])
    assert seen == {"direct", "direct-lanewise", "direct-dot"} | ({"winograd"} if dtype is np.float32 else set())
