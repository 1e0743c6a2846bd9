import importlib
import os

import numpy as np
import pytest

import microdl
from microdl._device import backend_of
from microdl._errors import ShapeError
from microdl._kernels.geometry import ConvGeometry
from tests.kernels.conv_oracle import geometry_of, operands, oracle, random_geometry, relative_error

EXAMPLES = int(os.environ.get("MICRODL_TEST_EXAMPLES", 40)) // 4
# The 16-bit bounds allow for rounding the result once, and so for no 16-bit sums.
BOUNDS = {microdl.float64: 1e-13, microdl.float32: 2e-6, microdl.float16: 2**-11, microdl.bfloat16: 2**-8}
ALGORITHMS = [(128, 128), (64, 64), (128, 32), "direct"]


@pytest.fixture
def convolution(device):
    backend_of(device)
    return importlib.import_module("microdl._kernels.cuda.convolution")


def passes(geometry, x, weight, grad, biases=(None, None)):
    kernels = backend_of("cuda").kernels
    return {
        "forward": kernels["conv"](x, weight, biases[0], geometry),
        "input_grad": kernels["conv_input_grad"](grad, weight, biases[1], geometry),
        "weight_grad": kernels["conv_weight_grad"](x, grad, geometry),
    }


def scattered(rng, array):
    """On the GPU: in C order, channels-last, or channels-last and one element off alignment."""
    upload, choice = backend_of("cuda").upload, rng.integers(3)
    if choice == 0:
        return upload(array)
    last = np.moveaxis(array, 1, -1)
    memory = upload(np.concatenate([np.zeros(choice - 1, array.dtype), last.ravel()]))
    return memory[int(choice) - 1 :].reshape(last.shape).transpose(0, array.ndim - 1, *range(1, array.ndim - 1))


def check(rng, geometry, dtype):
    arrays = operands(rng, geometry, dtype.numpy)
    expected, biases = oracle(*arrays, geometry), []
    for name in ("forward", "input_grad"):
        bias = rng.normal(size=expected[name].shape[1]).astype(dtype.numpy) if rng.integers(2) else None
        expected[name] += 0 if bias is None else bias.astype(float).reshape(-1, *[1] * geometry.rank)
        biases.append(None if bias is None else backend_of("cuda").upload(bias))
    for name, found in passes(geometry, *(scattered(rng, array) for array in arrays), biases).items():
        assert found.dtype == dtype.numpy
        assert relative_error(found.get().astype(float), expected[name]) <= BOUNDS[dtype], (name, geometry)
        order = range(found.ndim) if name == "weight_grad" else (0, *range(2, found.ndim), 1)
        assert found.transpose(*order).flags.c_contiguous


def affordable_geometry(rng):
    """Every phase and group takes a block at least, and the shim runs only a few thousand a second."""
    while True:
        geometry = random_geometry(rng)
        if geometry.multiply_adds < 3e6 and np.prod(geometry.stride) * geometry.groups < 100:
            return geometry


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=str)
def test_cuda_convolution_agrees_with_the_oracle_on_random_geometries(convolution, monkeypatch, algorithm, dtype):
    if algorithm != "direct" and algorithm not in convolution.tiles_for(dtype.itemsize):
        pytest.skip("this tile does not fit in shared memory")
    monkeypatch.setattr(convolution, "is_direct", lambda geometry: algorithm == "direct")
    monkeypatch.setattr(convolution, "choose_tile", lambda *sizes: algorithm)
    rng = np.random.default_rng([ALGORITHMS.index(algorithm), list(BOUNDS).index(dtype)])
    for _ in range(EXAMPLES):
        check(rng, affordable_geometry(rng), dtype)
    check(rng, geometry_of((2, 133, 70), (137, 133, 2)), dtype)  # several tiles each way, in every pass


@pytest.mark.parametrize(
    "geometry",
    [
        geometry_of((4, 8, 17, 17), (8, 8, 3, 3), padding=1),  # several partial sums
        geometry_of((4, 40, 17, 17), (40, 1, 5, 5), stride=2, padding=2, groups=40),
        geometry_of((2, 6, 9), (12, 1, 3), groups=6),
        geometry_of((1, 3, 2, 3), (5, 3, 1, 1), stride=7),  # fewer positions than phases
        geometry_of((1, 4, 20), (4, 4, 7), stride=4, dilation=6, padding=10),  # phases that no tap reaches
        geometry_of((0, 3, 5, 5), (4, 3, 3, 3)),
        geometry_of((0, 4, 5, 5), (4, 1, 3, 3), groups=4),
    ],
    ids=lambda geometry: f"{geometry.input_shape}*{geometry.weight_shape}",
)
def test_cuda_convolution_with_its_own_choice_of_algorithm(device, geometry):
    rng = np.random.default_rng(0)
    if geometry.input_shape[0]:
        check(rng, geometry, microdl.float32)
    arrays = [backend_of(device).upload(array) for array in operands(rng, geometry)]
    first, second = (passes(geometry, *arrays) for _ in range(2))
    for name in first:
        assert first[name].get().tobytes() == second[name].get().tobytes()
    assert first["weight_grad"].get().any() == bool(geometry.input_shape[0])


@pytest.mark.parametrize("groups", [1, 2])
def test_cuda_convolution_at_the_limits_of_an_int(device, groups):
    """Of two outputs with two taps each, only the last tap of the last output is in the input, at its start."""
    geometry = ConvGeometry((1, 2, 5), (2, 2 // groups, 2), (2**30,), ((2**31 - 2, -4),), (2**30 - 2,), groups)
    x, weight, grad = operands(np.random.default_rng(0), geometry, np.float64)
    found = passes(geometry, *map(backend_of(device).upload, (x, weight, grad)))
    small = ConvGeometry((1, 2, 5), (2, 2 // groups, 2), (9,), ((16, -4),), (7,), groups)
    for name, expected in oracle(x, weight, grad, small).items():
        assert expected.any()
        assert relative_error(found[name].get(), expected) < 1e-13


def test_cuda_convolution_refuses_more_pixels_than_it_can_count(device):
    x = microdl.zeros(1, device=device).expand(2**11, 1, 2**10, 2**10)
    with pytest.raises(ShapeError, match=r"conv2d on a GPU needs at most 2147483647 pixels"):
        microdl.nn.functional.conv2d(x, microdl.ones(1, 1, 1, 1, device=device))


def test_cuda_tiles_suit_the_layer(convolution):
    assert convolution.choose_tile(128 * 16 * 16, 256, 1, 4) == (128, 128)
    assert convolution.choose_tile(128 * 16 * 16, 256, 1, 8) == (64, 64)
    assert convolution.choose_tile(16 * 16, 256, 1, 4) == (64, 64)
    assert convolution.choose_tile(128 * 32 * 32, 16, 1, 4) == (128, 32)
