"""The functions that have no layer, beside PyTorch's: values and gradients."""

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F

rng = np.random.default_rng(0)


def assert_agree(call, *shapes):
    torch, arrays, found = pytest.importorskip("torch"), [rng.normal(size=shape) for shape in shapes], []
    for framework in (microdl, torch):
        inputs = [framework.tensor(array, requires_grad=True) for array in arrays]
        result = call(framework, *inputs)
        gradients = framework.autograd.grad(result.sin().sum(), inputs, materialize_grads=True)
        found.append([each.detach().numpy() for each in (result, *gradients)])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10, strict=True)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("space", [(4, 5), (1, 3), (3, 4, 2)], ids=str)
def test_grid_sample(space, mode, padding_mode, align_corners):
    options, rank = (mode, padding_mode, align_corners), len(space)
    shapes = (2, 3, *space), (2, *(3, 4, 2)[:rank], rank)
    assert_agree(lambda fw, x, grid: fw.nn.functional.grid_sample(x, 2 * grid, *options), *shapes)


@pytest.mark.filterwarnings("ignore:.*unit-size")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("space", [(4, 5), (1, 3), (3, 4, 2)], ids=str)
def test_affine_grid(space, align_corners):
    size, theta = (2, 3, *space), (2, len(space), len(space) + 1)
    assert_agree(lambda fw, theta: fw.nn.functional.affine_grid(theta, size, align_corners), theta)


def test_a_shift_by_one_pixel():
    image = microdl.arange(1.0, 9).view(1, 1, 2, 4)
    grid = F.affine_grid(microdl.tensor([[[1, 0, 0.5], [0, 1, 0]]]), image.size())
    assert F.grid_sample(image, grid).tolist() == [[[[2, 3, 4, 0], [6, 7, 8, 0]]]]


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_sample_outside_the_image_is_zero_even_beside_a_nan(mode):
    grid = microdl.tensor([[[[-3, -3], [1e30, 0], [0, 3]]]])
    assert F.grid_sample(microdl.full((1, 1, 3, 3), np.nan), grid, mode).tolist() == [[[[0, 0, 0]]]]


def test_a_float16_grid_finds_its_pixel_in_a_wide_image():
    image, grid = (microdl.arange(6001) % 7).view(1, 1, 1, -1).half(), microdl.tensor([[[[0.375, 0]]]]).half()
    found = F.grid_sample(image, grid, align_corners=True)
    assert found.dtype is microdl.float16 and found.item() == 4125 % 7


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: F.grid_sample(x.long(), x),
        lambda x: F.grid_sample(x, x.double()),
        lambda x: F.affine_grid(microdl.ones(1, 2, 3).long(), x.shape),
        lambda x: F.scaled_dot_product_attention(x, x, x, x.long()),
    ],
)
def test_a_type_that_pytorch_refuses_is_refused(mistake):
    with pytest.raises(RuntimeError, match="floating-point"):
        mistake(microdl.zeros(1, 1, 2, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: F.grid_sample(x, x), r"grid \(2, ..., 2\), got \(2, 3, 4, 4\)"),
        (lambda x: F.grid_sample(x, x[..., :2], "cubic"), "got 'cubic'"),
        (lambda x: F.affine_grid(x[0], x.shape), r"got \(3, 4, 4\) for \(2, 3, 4, 4\)"),
    ],
)
def test_bad_grids_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(microdl.zeros(2, 3, 4, 4))


@pytest.mark.parametrize(
    "options",
    [
        lambda fw: {},
        lambda fw: {"is_causal": True, "scale": 0.3},
        lambda fw: {"attn_mask": fw.ones(3, 5).tril(-1) > 0},  # the first query sees nothing
        lambda fw: {"attn_mask": fw.arange(5).double().view(1, 5)},
    ],
)
def test_attention(options):
    shapes = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 6)
    assert_agree(lambda fw, *xs: fw.nn.functional.scaled_dot_product_attention(*xs, **options(fw)), *shapes)


@pytest.mark.parametrize(("p", "dim", "maxnorm"), [(2, 0, 3.4), (1, -1, 5.0)])
def test_renorm(p, dim, maxnorm):
    assert_agree(lambda fw, x: x.renorm(p, dim, maxnorm), (2, 3, 4))


def test_attention_in_float16_has_room_for_its_scores():
    x = (300 * microdl.eye(2)).half()
    found = F.scaled_dot_product_attention(x, x, x, microdl.zeros(2, 2))
    assert found.dtype is microdl.float16 and found.equal(x)


def test_the_beta_of_smooth_l1_can_be_learned():
    error, beta = microdl.tensor([0.2, -3.0]).double(), microdl.tensor(0.5).double().requires_grad_()
    assert microdl.autograd.gradcheck(lambda beta: F.smooth_l1_loss(error, 0 * error, beta=beta), (beta,))


def test_local_response_norm_of_no_pixels():
    assert F.local_response_norm(microdl.ones(2, 3, 0), 3).shape == (2, 3, 0)
