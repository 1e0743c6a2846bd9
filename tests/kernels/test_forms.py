"""Products in bfloat16 pieces, against plain arithmetic. Unless `MICRODL_ISA=amx`, they run on a model of the unit."""

import numpy as np
import pytest

import microdl
from microdl._kernels.cpu import KERNELS, forms, runtime
from microdl._kernels.cpu.convolution import PASSES, choices
from microdl._kernels.mode import mode
from tests.kernels import test_attention
from tests.kernels.conv_oracle import geometry_of, operands, oracle, random_geometry, relative_error
from tests.kernels.test_convolution import EXAMPLES, run, start_with
from tests.kernels.test_product import SIZES, scattered
from tests.kernels.test_winograd_rounding import LAYERS, readers, region

matmul, linear = KERNELS["matmul"], KERNELS["linear"]
BOUNDS, WINOGRAD_BOUNDS = {3: 1e-6, 2: 1e-5, 1: 4e-3}, {3: 2e-5, 2: 1e-4, 1: 4e-3}  # by the pieces
PLAIN_LAYERS = [name for name, geometry in LAYERS.items() if geometry.groups == 1]


@pytest.fixture(params=BOUNDS)
def form(request, isa):
    if isa == "amx" and not forms.real_forms():
        pytest.skip("the system refuses the matrix unit")
    form = forms.Form(request.param, modelled=isa != "amx")
    forms.offer((form,), free=True)
    with mode.holding(precision="medium"):
        yield form
    forms.offer(None)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def both_ways(a, b):
    """The product with a's terms adjacent, as in a forward pass, and with its rows so, as in a weight's gradient."""
    return matmul(np.ascontiguousarray(a), b), matmul(np.asfortranarray(a), b)


def results_in(form, name, arrays, geometry):
    options = [choice for choice in choices(geometry, 4, name, allowed=(form,)) if choice.form]
    return [start_with(choice, name, *arrays, geometry)[0] for choice in options]


def test_products_agree_with_float64_for_any_sizes_and_strides(form):
    rng = np.random.default_rng(0)
    for _ in range(EXAMPLES):
        runtime.set_num_threads(rng.integers(1, 4))
        rows, columns, depth = *rng.choice(SIZES, 2), rng.choice([*SIZES, 1100, 3300])
        a, b, bias = scattered(rng, (rows, depth)), scattered(rng, (depth, columns)), scattered(rng, (columns,))
        error = abs(linear(a, b.T, bias) - (a.astype(float) @ b + bias))
        assert (error <= 4 * BOUNDS[form.pieces] * np.sqrt(a**2 @ b**2 + bias**2 + 0.1)).all(), (rows, depth, columns)


def test_a_form_has_the_error_that_the_planner_expects(form):
    a, b = normal(96, 256), normal(256, 96, seed=1)
    for actual in both_ways(a, b):
        assert form.error / 2 <= relative_error(actual, a.astype(float) @ b) <= 1.2 * form.error + 3e-7


@pytest.mark.parametrize("form", [1], indirect=True)
def test_one_piece_is_the_product_of_the_nearest_bfloat16s(form):
    def nearest(array):
        fraction, exponent = np.frexp(array.astype(float))
        return np.ldexp(np.trunc(fraction * 256 + np.sign(fraction) / 2), exponent - 8)

    a, b = normal(50, 70), normal(70, 45, seed=1)
    assert relative_error(matmul(a, b), nearest(a) @ nearest(b)) < 3e-7


@pytest.mark.parametrize("form", [3], indirect=True)
def test_three_pieces_times_the_identity_are_exact_at_any_size(form):
    a = normal(70, 48) * np.float32(10) ** np.random.default_rng(1).integers(-9, 9, (70, 48)).astype(np.float32)
    a[:5, 3] = 3.4e38, -1e20, 1e-30, 1.3e-38, 0
    for actual in (*both_ways(a, np.eye(48, dtype=np.float32)), *both_ways(np.eye(70, dtype=np.float32), a)):
        np.testing.assert_array_equal(actual, a)


@pytest.mark.parametrize("value", [0, 1e-30, 1e30, np.inf, np.nan])
def test_an_odd_row_or_column_gives_what_float32_does_and_spoils_no_other(form, value):
    a, b = normal(40, 64), normal(64, 100, seed=1)
    with np.errstate(all="ignore"):
        a[7] *= np.float32(value)
        a[20, 5] = b[9, 3] = value
        expected, sizes = a.astype(float) @ b, np.sqrt(a.astype(float) ** 2 @ b.astype(float) ** 2)
        finite = np.isfinite(expected.astype(np.float32))
        for actual in both_ways(a, b):
            np.testing.assert_array_equal(actual[~finite], expected.astype(np.float32)[~finite])
            assert (abs(actual - expected) <= 4 * BOUNDS[form.pieces] * sizes)[finite].all()


@pytest.mark.parametrize("no_data", [-9999, 1e6])
def test_scattered_outliers_reach_through_no_mask_on_either_side(form, no_data):
    x, mask = normal(64, 512), np.tril(normal(512, 512, seed=1))
    x[np.arange(64), np.random.default_rng(0).integers(0, 512, 64)] = no_data
    expected, sizes = x.astype(float) @ mask.T, np.sqrt(x.astype(float) ** 2 @ mask.T**2)
    for actual in (linear(x, mask, None), *both_ways(x, mask.T), *(each.T for each in both_ways(mask, x.T))):
        assert (abs(actual - expected) <= 0.02 * sizes + 2e-3).all()


def test_tiny_operands_lose_nothing_to_underflow(form):
    a, b = normal(40, 64) * np.float32(1e-18), normal(64, 48, seed=1) * np.float32(1e-18)
    actual = matmul(a, b).astype(float)
    forms.offer(None)
    assert relative_error(actual, matmul(a, b).astype(float)) < 1e-6


def test_convolutions_agree_with_the_oracle_on_random_geometries(form):
    rng, checked = np.random.default_rng(0), 0
    while checked < 2 * EXAMPLES:
        geometry = random_geometry(rng)
        if geometry.groups > 1 or np.prod(geometry.output_shape) < 30:
            continue
        arrays = operands(rng, geometry)
        for name, expected in oracle(*arrays, geometry).items():
            runtime.set_num_threads(rng.choice([1, 2, 3, 5]))
            for actual in results_in(form, name, arrays, geometry):
                assert relative_error(actual, expected) <= WINOGRAD_BOUNDS[form.pieces], (geometry, name)
                checked += 1


@pytest.mark.parametrize(
    "geometry",
    [
        geometry_of((1, 300, 9, 10), (70, 300, 3, 3), padding=1),  # one block, in slices
        geometry_of((3, 20, 50, 50), (90, 20, 3, 3), padding=1),  # many blocks
        geometry_of((2, 33, 30, 30), (40, 33, 3, 3), stride=2, padding=1),  # parts, and phases
    ],
)
def test_wide_and_long_convolutions_agree_with_the_oracle(form, geometry):
    runtime.set_num_threads(2)
    arrays = operands(np.random.default_rng(0), geometry)
    for name, expected in oracle(*arrays, geometry).items():
        errors = [relative_error(actual, expected) for actual in results_in(form, name, arrays, geometry)]
        assert max(errors) <= WINOGRAD_BOUNDS[form.pieces], name


@pytest.mark.parametrize("name", PLAIN_LAYERS)
@pytest.mark.parametrize("no_data", [0, -9999, 1e20])
def test_a_no_data_region_spoils_nothing_that_does_not_read_it(form, name, no_data):
    geometry = LAYERS[name]
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    x[region(x)] = no_data
    arrays = x, weight, np.where(readers(x, weight, grad, geometry), 0, grad)
    expected, squares = oracle(*arrays, geometry), oracle(*(each.astype(float) ** 2 for each in arrays), geometry)
    for pass_name in PASSES:
        for actual in results_in(form, pass_name, arrays, geometry):
            limit = 0.02 if form.error else 3e-3  # the least of these norms is a two-hundredth of its neighbours'
            assert (abs(actual - expected[pass_name]) <= limit * np.sqrt(squares[pass_name])).all(), pass_name


@pytest.mark.parametrize("densities", [(0.02, 1), (0.02, 0.02)])
def test_a_weight_gradient_from_sparse_data_keeps_its_zeros_and_its_accuracy(form, densities):
    geometry, rng = geometry_of((8, 128, 16, 16), (128, 128, 3, 3), padding=1), np.random.default_rng(0)
    x, weight, grad = operands(rng, geometry)
    x, grad = (each * (rng.random(each.shape) < share) for each, share in zip((x, grad), densities, strict=True))
    x[:, :9, :-1] = 0
    expected, actual = oracle(x, weight, grad, geometry)["weight_grad"], run("weight_grad", x, weight, grad, geometry)
    assert relative_error(actual, expected) < 4e-3
    assert not actual[expected == 0].any()


def test_a_causal_convolution_has_no_gradient_from_the_future(form):
    geometry = geometry_of((2, 96, 400), (96, 96, 5), padding=2)
    x, weight, grad = operands(np.random.default_rng(0), geometry)
    weight[..., 3:], grad[..., 201:] = 0, 0
    gradient = run("input_grad", x, weight, grad, geometry)
    assert gradient[..., :201].all()
    assert not gradient[..., 201:].any()


@pytest.mark.parametrize(("features", "outputs", "causal"), [(64, 64, False), (100, 21, True), (3, 90, False)])
def test_attention_agrees_with_float64(form, features, outputs, causal):
    shapes = (150, outputs), (150, features), (131, features), (131, outputs)
    arguments = *(normal(2, *shape, seed=seed) for seed, shape in enumerate(shapes)), None, causal, features**-0.5
    for actual, expected in zip(test_attention.both_passes(*arguments), test_attention.oracle(*arguments), strict=True):
        least = 0 if form.pieces == 1 else form.error / 4  # one piece is too coarse to be taken
        assert least <= relative_error(actual, expected) <= min(2 * BOUNDS[form.pieces], 1e-3)


@pytest.mark.parametrize("higher_order", [False, True])
def test_attention_by_its_formula_is_as_fine(form, higher_order):
    outcomes = []
    for dtype in (microdl.float32, microdl.float64):
        query, key, value, bias = (microdl.tensor(2 * normal(2, 64, 64, seed=seed)).to(dtype) for seed in range(4))
        bias.requires_grad_(not higher_order)  # the tiled kernel takes no mask that is learned
        result = microdl.nn.functional.scaled_dot_product_attention(query.requires_grad_(), key, value, bias)
        outcomes.append(microdl.autograd.grad(result, query, value, create_graph=higher_order)[0].detach().numpy())
    assert relative_error(*outcomes) < 1e-4


def test_attention_does_not_feel_an_outlier_in_the_future(form):
    query, key, value = (normal(100, 64, seed=seed) for seed in range(3))
    arguments = query, key, value, None, True, 0.125
    expected = test_attention.oracle(value, *arguments)[0]
    value[37] = 1e9
    assert relative_error(KERNELS["attention"](*arguments)[0][:37], expected[:37]) < 4e-3
