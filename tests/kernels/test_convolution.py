import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import microdl
from microdl._kernels.cpu import KERNELS, conv_algorithm, convolution, runtime
from microdl._kernels.cpu.convolution import PASSES, _find_recipe, build, choices
from microdl._kernels.cpu.tiling import tilings
from microdl._kernels.geometry import ConvGeometry
from microdl.backends.cpu import force_direct
from tests.kernels.conv_oracle import geometry_of, operands, oracle, random_geometry, relative_error

EXAMPLES = int(os.environ.get("MICRODL_TEST_EXAMPLES", 40))
BOUND = {np.float32: 2e-5, np.float64: 1e-13}


def run(pass_name, x, weight, grad, geometry, bias=None, kernels=KERNELS):
    if pass_name == "weight_grad":
        return kernels["conv_weight_grad"](x, grad, geometry)
    if pass_name == "input_grad":
        return kernels["conv_input_grad"](grad, weight, bias, geometry)
    return kernels["conv"](x, weight, bias, geometry)


def start_with(choice, pass_name, *arguments):
    """Runs a pass with the given algorithm on all threads, and tells whether it had to start again directly."""
    item = arguments[0].itemsize
    recipes = build(choice._replace(cost=np.inf), item, pass_name), _find_recipe(arguments[3], item, pass_name, True)
    with mock.patch.object(convolution, "_find_recipe", side_effect=recipes) as find:
        return run(pass_name, *arguments, kernels=vars(convolution)), find.call_count > 1


def run_choice(*arguments):
    result, restarted = start_with(*arguments)
    assert not restarted
    return result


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
    seen, restarts = set(), 0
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
                actual, restarted = start_with(choice, pass_name, *arrays, geometry, bias)
                restarts += restarted  # a tap that meets little but padding can look like an outlier's neighbour
                assert relative_error(actual, expected) <= BOUND[dtype], (geometry, pass_name, choice)
                seen.add(choice.name.split()[0])
    assert restarts <= EXAMPLES / 5
    seen.discard("direct-depthwise")  # few of these geometries suit it, so it has a test of its own
    assert seen == {"direct", "direct-lanewise", "direct-dot"} | ({"winograd"} if dtype is np.float32 else set())


@pytest.mark.parametrize(
    ("space", "stride", "padding", "dilation"),
    [((14, 15), 1, 12, 12), ((33, 20), 1, 18, 18), ((16, 17), 2, 12, 11), ((9, 9), 3, 20, 8), ((90,), 1, 70, 70)],
)
def test_a_wide_dilation_multiplies_no_padding(space, stride, padding, dilation, isa):
    geometry = geometry_of((3, 128, *space), (40, 128, *[3] * len(space)), stride, padding, dilation)
    arrays = operands(np.random.default_rng(0), geometry)
    for name, expected in oracle(*arrays, geometry).items():
        unpadded = [
            each for each in choices(geometry, 4, name) if not any(x.meets_padding for x in each.correlation.axes)
        ]
        assert unpadded
        for choice, threads in itertools.product(unpadded, (1, 3)):
            runtime.set_num_threads(threads)
            assert relative_error(run_choice(choice, name, *arrays, geometry), expected) < 1e-6, choice


def test_depthwise_agrees_with_the_oracle_for_every_compiled_shape(isa):
    rng = np.random.default_rng(0)
    for taps, (stride, dilation) in itertools.product(range(1, 8), [(1, 1), (2, 1), (1, 3)]):
        channels, rank = int(rng.integers(16, 50)), int(rng.integers(1, 4))
        space = *[5, 6][: rank - 1], int(rng.integers(19, 90 if rank > 1 else 450))
        padding = tuple(map(tuple, rng.integers(0, 5, (rank, 2)).tolist()))
        shapes = (2, channels, *space), (channels, 1, *[2, 3][: rank - 1], taps)
        geometry = ConvGeometry(*shapes, (stride,) * rank, padding, (1,) * (rank - 1) + (dilation,), channels)
        arrays = operands(rng, geometry)
        for pass_name, expected in oracle(*arrays, geometry).items():
            runtime.set_num_threads(rng.choice([1, 2, 3]))
            options = [choice for choice in choices(geometry, 4, pass_name) if choice.name == "direct-depthwise"]
            errors = [relative_error(run_choice(each, pass_name, *arrays, geometry), expected) for each in options]
            assert max(errors) < 1e-6, (geometry, pass_name)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(37, 8, 8), (19, 15, 30), (4, 70, 9), (67, 4, 3)])
@pytest.mark.parametrize(("size", "stride", "threads"), [(3, 1, 5), (21, 1, 2), (20, 2, 1)])
def test_many_groups_agree_with_the_oracle_when_loaded_in_bundles(groups, inputs, outputs, size, stride, threads, isa):
    runtime.set_num_threads(threads)
    geometry = geometry_of((2, groups * inputs, size, size), (groups * outputs, inputs, 3, 3), stride, 1, groups=groups)
    arrays = operands(np.random.default_rng(0), geometry)
    for name, expected in oracle(*arrays, geometry).items():
        for choice in choices(geometry, 4, name):
            assert relative_error(start_with(choice, name, *arrays, geometry)[0], expected) < 2e-5, choice


@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(257, 530, 1), (531, 300, 2), (800, 261, 1)])
def test_one_small_image_with_many_channels_agrees_with_the_oracle(inputs, outputs, stride, isa):
    runtime.set_num_threads(2)
    geometry = geometry_of((1, inputs, 9, 10), (outputs, inputs, 3, 3), stride, padding=1)
    arrays = operands(np.random.default_rng(0), geometry)
    for pass_name, expected in oracle(*arrays, geometry).items():
        options = [choice for choice in choices(geometry, 4, pass_name) if choice.phases]
        errors = [relative_error(run_choice(each, pass_name, *arrays, geometry), expected) for each in options]
        assert max(errors) < 2e-5, pass_name


@pytest.mark.parametrize("threads", [7, 12, 16])
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(70, 256, 6), (33, 200, 6), (50, 130, 34), (97, 40, 30)])
def test_more_threads_than_blocks_or_panels_agree_with_the_oracle(inputs, outputs, size, threads, isa):
    runtime.set_num_threads(threads)
    geometry = geometry_of((2, inputs, size, size), (outputs, inputs, 3, 3), padding=1)
    arrays = operands(np.random.default_rng(0), geometry)
    bias = np.linspace(-1, 1, outputs, dtype=np.float32)
    for name, expected in oracle(*arrays, geometry).items():
        given = bias if name == "forward" else None
        expected += 0 if given is None else bias[:, None, None]
        for choice in choices(geometry, 4, name):
            assert relative_error(start_with(choice, name, *arrays, geometry, given)[0], expected) < 2e-5, choice


@pytest.mark.parametrize("channel", [0, 17, 20])
def test_an_infinity_in_a_depthwise_input_reaches_only_the_taps_that_meet_it(channel, isa):
    geometry = geometry_of((1, 21, 3, 12), (21, 1, 3, 3), groups=21)
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    x[0, channel, 1, 11] = np.inf
    spoilt = ~np.isfinite(run("weight_grad", x, weight, grad, geometry))
    assert np.argwhere(spoilt).tolist() == [[channel, 0, 1, 2]]


WINOGRAD_LAYERS = {
    "3x3": geometry_of((3, 64, 19, 22), (40, 64, 3, 3), padding=1),
    "5x5": geometry_of((4, 24, 16, 16), (32, 24, 5, 5), padding=2),
    "dilated": geometry_of((2, 32, 24, 24), (32, 32, 3, 3), padding=2, dilation=2),
    "strided": geometry_of((8, 64, 16, 16), (64, 64, 4, 4), stride=2, padding=1),
    "grouped": geometry_of((2, 96, 16, 16), (64, 48, 3, 3), padding=1, groups=2),
    "1-D": geometry_of((2, 64, 500), (64, 64, 5), padding=2),
    "3-D": geometry_of((1, 32, 12, 12, 12), (32, 32, 3, 3, 3), padding=1),
}


@pytest.mark.parametrize("name", WINOGRAD_LAYERS)
def test_winograd_is_chosen_and_can_be_turned_off(name):
    geometry = WINOGRAD_LAYERS[name]
    for pass_name in PASSES:
        assert conv_algorithm(geometry, np.float32, pass_name).startswith("winograd")
        assert conv_algorithm(geometry, np.float64, pass_name) == "direct"
        with force_direct():
            assert conv_algorithm(geometry, np.float32, pass_name) == "direct"


def test_groups_of_eight_channels_do_not_share_a_vector(isa):
    geometry = geometry_of((8, 256, 28, 28), (256, 8, 3, 3), padding=1, groups=32)
    assert "direct-lanewise" not in {conv_algorithm(geometry, np.float32, pass_name) for pass_name in PASSES}


@pytest.mark.parametrize("name", WINOGRAD_LAYERS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_value_spoils_only_what_it_would_directly(name, poison):
    geometry, rng = WINOGRAD_LAYERS[name], np.random.default_rng(0)
    for index in range(3):
        arrays = operands(rng, geometry)
        arrays[index].flat[rng.integers(arrays[index].size)] = poison
        for pass_name in PASSES:
            actual = run(pass_name, *arrays, geometry)
            with force_direct():
                np.testing.assert_allclose(actual, run(pass_name, *arrays, geometry), atol=1e-2)


def test_one_nan_spoils_its_neighbourhood():
    geometry = WINOGRAD_LAYERS["3x3"]
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    x[1, 5, 8, 9] = np.nan
    expected = np.zeros(grad.shape, bool)
    expected[1, :, 7:10, 8:11] = True
    np.testing.assert_array_equal(np.isnan(run("forward", x, weight, grad, geometry)), expected)


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize(
    "geometry",
    [
        *(geometry_of((2, channels, 24, 24), (channels, channels, 3, 3), padding=1) for channels in (63, 64, 65)),
        geometry_of((6, 1024, 12, 12), (16, 1024, 3, 3), padding=1),  # a long sum over channels
        geometry_of((3, 8, 300, 300), (16, 8, 3, 3), padding=1),  # and one over pixels, taken in several rounds
        geometry_of((6, 16, 300, 300), (16, 1, 3, 3), padding=1, groups=16),
        geometry_of((1, 40, 12, 12, 12), (24, 40, 5, 5, 5), padding=2),
    ],
)
def test_float32_meets_the_error_bound(geometry, offset):
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    for pass_name, expected in oracle(x + offset, weight, grad, geometry).items():
        assert relative_error(run(pass_name, x + offset, weight, grad, geometry), expected) < 2e-5


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("groups", [1, 16])
def test_results_repeat_bit_for_bit(threads, groups):
    runtime.set_num_threads(threads)
    geometry = geometry_of((24, 16, 32, 32), (16, 16 // groups, 3, 3), padding=1, groups=groups)
    arrays = operands(np.random.default_rng(0), geometry)
    for pass_name in PASSES:
        assert len({run(pass_name, *arrays, geometry).tobytes() for _ in range(5)}) == 1


def test_on_request_the_bits_do_not_depend_on_the_threads(monkeypatch):
    monkeypatch.setattr(convolution, "same_bits", False)  # to be put back
    microdl.use_deterministic_algorithms(True)
    others = [
        geometry_of((1, 300, 7, 7), (260, 300, 3, 3), padding=1),
        geometry_of((6, 3, 32, 32), (16, 3, 3, 3), padding=1),
        geometry_of((6, 32, 28, 28), (32, 1, 3, 3), stride=2, groups=32),
        geometry_of((6, 32, 16, 16), (48, 32, 1, 1)),
    ]
    for geometry, pass_name in itertools.product([*WINOGRAD_LAYERS.values(), *others], PASSES):
        arrays, results = operands(np.random.default_rng(0), geometry), set()
        for threads in (1, 2, 3, 16):
            runtime.set_num_threads(threads)
            results.add(run(pass_name, *arrays, geometry).tobytes())
        assert len(results) == 1, (geometry, pass_name)


def test_python_threads_can_share_a_plan():
    runtime.set_num_threads(2)
    geometry = WINOGRAD_LAYERS["3x3"]
    jobs = [(name, *operands(np.random.default_rng(seed), geometry), geometry) for seed in range(4) for name in PASSES]
    with ThreadPoolExecutor(3) as executor:
        for job, result in zip(jobs, executor.map(lambda job: run(*job), jobs), strict=True):
            np.testing.assert_array_equal(result, run(*job))


def test_same_padding_with_an_even_kernel_ends_with_the_odd_cell():
    geometry = ConvGeometry((1, 1, 4), (1, 1, 2), (1,), ((0, 1),), (1,))
    y = KERNELS["conv"](np.float32([[[1, 2, 3, 4]]]), np.float32([[[1, 10]]]), None, geometry)
    assert y.tolist() == [[[21, 32, 43, 4]]]


def test_groups_are_separate_convolutions():
    geometry, half = geometry_of((3, 6, 7, 5), (4, 3, 3, 2), groups=2), geometry_of((3, 3, 7, 5), (2, 3, 3, 2))
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    halves = list(zip(np.split(x, 2, 1), np.split(weight, 2), np.split(grad, 2, 1), strict=True))
    for pass_name, axis in zip(PASSES, (1, 1, 0), strict=True):
        joined = np.concatenate([run(pass_name, *arrays, half) for arrays in halves], axis)
        np.testing.assert_allclose(run(pass_name, x, weight, grad, geometry), joined, atol=1e-5)


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "layout",
    [
        lambda a: a[::-1],
        lambda a: a[:, ::-1],
        lambda a: a.repeat(2, -1)[..., ::2],
        lambda a: np.broadcast_to(a[:1, :1], a.shape),
        lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1)[::-1],
        np.asfortranarray,
        unaligned,
    ],
)
def test_any_strides_give_the_result_of_a_copy(layout, batch):
    geometry = geometry_of((batch, 5, 6, 7), (4, 5, 3, 2), padding=1)
    arrays = [layout(array) for array in operands(np.random.default_rng(0), geometry)]
    for pass_name in PASSES:
        expected = run(pass_name, *(array.copy() for array in arrays), geometry)
        np.testing.assert_array_equal(run(pass_name, *arrays, geometry), expected)


def test_activations_come_back_channels_last_unless_the_channels_are_few():
    geometry = geometry_of((2, 3, 8, 8), (4, 3, 3, 3))
    y, dx, dw = (run(name, *operands(np.random.default_rng(0), geometry), geometry) for name in PASSES)
    assert all(array.flags.c_contiguous for array in (np.moveaxis(y, 1, -1), dx, dw))


def test_an_empty_batch_has_a_zero_weight_gradient():
    geometry = geometry_of((0, 3, 8, 8), (4, 3, 3, 3))
    y, dx, dw = (run(name, *operands(np.random.default_rng(0), geometry), geometry) for name in PASSES)
    assert (y.shape, dx.shape, dw.shape, dw.any()) == ((0, 4, 6, 6), (0, 3, 8, 8), (4, 3, 3, 3), False)


@pytest.mark.parametrize("options", [(2**30, 0, 1), (1, 2**29, 2**29), (2**29, 2**29, 1), (2**29, 2**29, 2**28)])
def test_enormous_stride_padding_and_dilation_cost_nothing(options):
    stride, padding, dilation = options
    geometry = geometry_of((2, 3, 4, 4), (5, 3, 3, 3), stride, padding, dilation)
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    places = np.arange(grad.shape[2])[:, None] * stride + np.arange(3) * dilation - padding
    meets = (places[..., None] == np.arange(4)).astype(float)  # (output, tap, input)
    expected = np.einsum("ncij,kcst,asi,btj->nkab", x, weight, meets, meets, optimize=True)
    np.testing.assert_allclose(run("forward", x, weight, grad, geometry), expected, atol=1e-5)
    for pass_name, operand in ("input_grad", x), ("weight_grad", weight):
        product = (run(pass_name, x, weight, grad, geometry) * operand).sum()
        assert product == pytest.approx((expected * grad).sum(), abs=1e-3)


def test_offsets_reach_past_four_gigabytes():
    geometry = geometry_of((1, 8, 520, 520, 520), (2, 8, 3, 3, 3), stride=517)
    x = np.moveaxis(np.zeros((1, 520, 520, 520, 8), np.float32), -1, 1)  # untouched pages take no memory
    _, weight, grad = operands(np.random.default_rng(0), geometry_of((1, 8, 4, 4, 4), geometry.weight_shape))
    x[0, :, -3:, -3:, -3:] = corner = np.random.default_rng(1).standard_normal(weight.shape[1:], np.float32)
    y, dw = (run(name, x, weight, grad, geometry) for name in ("forward", "weight_grad"))
    np.testing.assert_allclose(y[0, :, 1, 1, 1], np.tensordot(weight, corner, 4), atol=1e-4)
    np.testing.assert_allclose(dw, np.multiply.outer(grad[0, :, 1, 1, 1], corner), atol=1e-6)


def test_the_far_corner_of_a_large_volume_matches_a_crop():
    # Unfolded, this input would have 2.6 billion elements.
    large, small = (geometry_of((1, 32, size, size, size), (1, 32, 3, 3, 3), padding=1) for size in (144, 6))
    crop, weight, _ = operands(np.random.default_rng(0), small)
    x = np.moveaxis(np.zeros((1, 144, 144, 144, 32), np.float32), -1, 1)
    x[..., -6:, -6:, -6:] = crop
    y = KERNELS["conv"](x, weight, None, large)
    np.testing.assert_allclose(y[..., -6:, -6:, -6:], KERNELS["conv"](crop, weight, None, small), atol=1e-3)


def test_arrays_that_do_not_fit_the_geometry_never_reach_native_code():
    geometry = geometry_of((2, 3, 8, 8), (4, 3, 3, 3))
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    assert run("forward", x.astype(np.float16), weight.astype(np.float16), grad, geometry) is NotImplemented
    for arrays in (x[:1], weight, grad), (x, weight.astype(float), grad):
        with pytest.raises(ValueError, match="convolution expected float32 of shape"):
            run("forward", *arrays, geometry)
