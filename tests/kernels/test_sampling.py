"""The kernels of `grid_sample`, against its formula in float64."""

import numpy as np
import pytest

import microdl
from microdl.nn import functional as F


def passes(image, grid, upstream, dtype, *options):
    operands = [microdl.tensor(each, dtype=dtype, requires_grad=True) for each in (image, grid)]
    result = F.grid_sample(*operands, *options)
    gradients = microdl.autograd.grad(result, operands, microdl.tensor(upstream, dtype=dtype), allow_unused=True)
    return [0 if each is None else each.detach().numpy() for each in (result, *gradients)]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 5, 9), (3, 4, 1, 2), (2, 19, 3, 3), (1, 1, 3, 2, 4)])
def test_the_result_and_both_gradients(isa, mode, padding_mode, align_corners, shape):
    rng, points = np.random.default_rng(0), (4, 5, 6)[: len(shape) - 2]
    image, upstream = rng.standard_normal(shape), rng.standard_normal((*shape[:2], *points))
    grid = rng.uniform(-4, 4, (shape[0], *points, len(points))).astype(np.float32)
    grid[:, 0] /= 4
    grid[:, 1] = grid[:, 1].round() / 2  # on pixels, between them and on the edges
    actual, expected = (
        passes(image, grid, upstream, dtype, mode, padding_mode, align_corners)
        for dtype in (microdl.float32, microdl.float64)
    )
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_a_wild_point_touches_no_other(isa, mode, padding_mode):
    grid = np.zeros((1, 1, 6, 2))
    grid[0, 0, 1:, 0] = np.nan, np.inf, -np.inf, 1e30, -3e9
    result, _, grid_grad = passes(
        np.ones((1, 2, 5, 5)), grid, np.ones((1, 2, 1, 6)), microdl.float32, mode, padding_mode
    )
    assert (result[..., 0] == 1).all()
    assert not grid_grad[0, 0, 0].any()
    assert np.isnan(result[..., 1]).all() or mode == "nearest"


def test_each_image_keeps_its_own_points_across_tasks():
    rng = np.random.default_rng(0)
    image, upstream = rng.standard_normal((3, 2, 4, 4)), rng.standard_normal((3, 2, 50, 50))
    grid = rng.uniform(-1, 1, (3, 50, 50, 2)).astype(np.float32)
    actual, expected = (passes(image, grid, upstream, dtype) for dtype in (microdl.float32, microdl.float64))
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_pixel_that_a_million_points_read_has_an_accurate_gradient():
    upstream = np.full((1, 1, 1000, 1000), 0.1)
    image_grad = passes(np.ones((1, 1, 3, 3)), np.zeros((1, 1000, 1000, 2)), upstream, microdl.float32)[1]
    assert image_grad[0, 0, 1, 1] == pytest.approx(1e5, rel=1e-6)
