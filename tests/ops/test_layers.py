"""Norms, pooling, resampling, losses and dropout: their edge cases, and their options against PyTorch's."""

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F
from microdl._ops.dropout import drop

BOTH_PATHS = pytest.mark.parametrize("path", ["native", "plain"])


def normalize(path, function, x):
    """Forward mode always takes the plain definition."""
    if path == "native":
        return function(x).numpy()
    with microdl._engine.forward.new_level():
        return function(x).numpy()


@BOTH_PATHS
@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (lambda x: F.batch_norm(x, None, None, training=True), (0, 2, 3)),
        (lambda x: F.group_norm(x, 2), (2, 3)),
        (lambda x: F.layer_norm(x, (16, 16)), (2, 3)),
    ],
)
def test_norms_keep_their_precision_far_from_zero(path, function, axes):
    noise = np.random.default_rng(0).normal(size=(8, 16, 16))
    x = np.stack([np.full_like(noise, 3e7), 5000 + 0.1 * noise], 1).astype(np.float32)
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(axes, keepdims=True)) / np.sqrt(exact.var(axes, keepdims=True) + 1e-5)
    found = normalize(path, function, microdl.tensor(x))
    assert not found[:, 0].any()
    np.testing.assert_allclose(found, expected, atol=2e-6)


def test_batch_norm_is_not_misled_by_one_outlier():
    for place in range(0, 9000, 250):  # some of these are the pixels that the first guess at the mean reads
        x = np.full((9000, 1), 0.1, np.float32)
        x[place] = 1000
        mean, variance = microdl.zeros(1), microdl.zeros(1)
        F.batch_norm(microdl.tensor(x), mean, variance, training=True, momentum=1)
        assert variance.item() == pytest.approx(x.astype(float).var(ddof=1), rel=3e-6)


def test_an_empty_batch_leaves_the_statistics_alone():
    norm, x = microdl.nn.BatchNorm2d(3), microdl.zeros(0, 3, 8, 8, requires_grad=True)
    result = F.avg_pool2d(F.max_pool2d(norm(x), 2), 2)
    result.sum().backward()
    assert (result.shape, x.grad.shape) == ((0, 3, 2, 2), (0, 3, 8, 8))
    assert norm.weight.grad.tolist() == norm.bias.grad.tolist() == norm.running_mean.tolist() == [0, 0, 0]
    assert norm.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [microdl.float32, microdl.float64, microdl.int64], ids=str)
def test_no_window_starts_in_the_trailing_padding(dtype):
    x = microdl.arange(1, 8).to(dtype).view(1, 1, 7)
    assert F.max_pool1d(x, 2, 2, 1, ceil_mode=True).flatten().tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("dtype", [microdl.float32, microdl.float64], ids=str)
def test_values_that_are_not_finite_stay_in_their_windows(dtype):
    inf, nan = np.inf, np.nan
    x = microdl.tensor([[[1, nan, 3, -inf, -inf, -inf, inf, 0]]], dtype=dtype)
    values, indices = F.max_pool1d(x, 3, 3, 1, return_indices=True)
    np.testing.assert_array_equal(values.flatten().numpy(), [nan, 3, inf])
    assert indices.flatten().tolist() == [1, 2, 6]
    assert F.max_pool1d(x, 3, return_indices=True)[1].flatten().tolist() == [1, 3]
    np.testing.assert_array_equal(F.avg_pool1d(x, 2, 2, 1).flatten().numpy(), [0.5, nan, -inf, nan, 0])


def test_dilated_average_pooling():
    x = microdl.tensor([[[1.0, 2, 4, 8, 16]]])
    assert F.avg_pool1d(x, 2, 1, 1, count_include_pad=False, dilation=2).flatten().tolist() == [2, 2.5, 5, 10, 8]


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_named(label):
    for loss in (F.cross_entropy, F.nll_loss):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            loss(microdl.zeros(2, 3), microdl.tensor([0, label]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.batch_norm(x[:1, :, :1, :1], None, None, training=True), "more than 1 value per channel"),
        (lambda x: F.batch_norm(x, microdl.zeros(3), microdl.ones(3)), r"running_mean to have shape \(4,\)"),
        (lambda x: F.batch_norm(x, None, None), "running_mean and running_var"),
        (lambda x: F.group_norm(x, 3), "divides the channels"),
        (lambda x: F.layer_norm(x, (4,)), "normalized_shape"),
        (lambda x: F.max_pool2d(x, 7), "window that fits"),
        (lambda x: F.max_pool2d(x, 2, padding=2), "half the kernel"),
        (lambda x: F.max_pool2d(x, 2, padding=1, dilation=6), "a value in every window"),
        (lambda x: F.avg_pool2d(x, 2**30, 1, 2**29), "the limit is 67,108,864"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=0), "divisor_override"),
        (lambda x: F.avg_pool1d(x, 2), "2-D or 3-D input"),
        (lambda x: F.interpolate(x), "either a size or a scale_factor"),
        (lambda x: F.interpolate(x, 2**40), "impossibly large"),
        (lambda x: F.interpolate(x, 3, mode="trilinear"), "5-D input"),
        (lambda x: F.interpolate(x, 3, align_corners=True), "align_corners"),
        (lambda x: F.pad(x, (5, 0, 0, 0), mode="reflect"), "at most 4"),
        (lambda x: F.cross_entropy(x, microdl.zeros(2, 5).long()), "class indices"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(microdl.zeros(2, 4, 5, 5))


def test_dropout_draws_are_fair_and_independent():
    masks = np.stack([drop(microdl.ones(256, 256), 0.3, seed).numpy() != 0 for seed in (0, 1, 2**32)])
    np.testing.assert_allclose(masks.mean((1, 2)), 0.7, atol=0.01)
    neighbours = [*masks, np.roll(masks[0], 1, 0), np.roll(masks[0], 1, 1)]
    np.testing.assert_allclose(np.corrcoef([mask.ravel() for mask in neighbours]), np.eye(5), atol=0.02)
    planes = drop(microdl.ones(8, 8, 3, 3), 0.5, 0, rank=2).flatten(2).numpy()
    assert {tuple(plane) for plane in planes.reshape(-1, 9)} == {(0,) * 9, (2,) * 9}


def random_calls(rng):
    """(name, input shape, options) for every function whose sizes and weights depend on its options."""
    rank = int(rng.integers(1, 4))
    shape = (2, 3, *rng.integers(3, 12, rank).tolist())

    def ints(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    def flag():
        return bool(rng.integers(2))

    kernel = ints(1, 4)
    padding = tuple(int(rng.integers(size // 2 + 1)) for size in kernel)
    window = {"kernel_size": kernel, "stride": ints(1, 4), "padding": padding, "ceil_mode": flag()}
    divisor = {"divisor_override": 5} if rank > 1 and flag() else {"count_include_pad": flag()}
    yield f"max_pool{rank}d", shape, {**window, "dilation": ints(1, 3), "return_indices": True}
    yield f"avg_pool{rank}d", shape, {**window, **divisor}
    yield f"adaptive_max_pool{rank}d", shape, {"output_size": ints(1, 9), "return_indices": True}
    yield f"adaptive_avg_pool{rank}d", shape, {"output_size": ints(1, 9)}
    for mode in ("reflect", "replicate", "circular"):
        yield "pad", shape, {"pad": ints(-1, 3) + ints(0, 3), "mode": mode}
    # PyTorch is at odds with itself where a factor just over 2 doubles a size, and in antialiasing to a width of 1.
    factors = tuple(rng.choice([0.7, 0.75, 1.0, 1.05, 1.5, 2.0, 2.4, 3.0], rank).tolist())
    target = {"size": ints(2, 20)} if flag() else {"scale_factor": factors, "recompute_scale_factor": flag()}
    for mode in ("nearest", "nearest-exact", "area"):
        yield "interpolate", shape, {**target, "mode": mode}
    for mode in [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]:
        yield "interpolate", shape, {**target, "mode": mode, "align_corners": flag(), "antialias": rank == 2 and flag()}


@pytest.mark.parametrize("seed", range(4))
def test_options_mean_what_they_do_in_pytorch(seed):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    for name, shape, options in (call for _ in range(20) for call in random_calls(rng)):
        x = rng.integers(0, 9, shape).astype(np.float32)  # with many ties
        try:
            expected = getattr(torch.nn.functional, name)(torch.tensor(x), **options)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                getattr(F, name)(microdl.tensor(x), **options)
            continue
        for dtype in (microdl.float32, microdl.float64):
            found = getattr(F, name)(microdl.tensor(x, dtype=dtype), **options)
            for ours, theirs in zip(found, expected, strict=True):  # values and indices, or else the samples
                np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=3e-5, err_msg=f"{name} {shape} {options}")


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(9, 14), (30, 25), (12, 7)])
def test_a_uint8_image_is_resized_to_within_a_level_of_pytorchs(mode, size):
    torch = pytest.importorskip("torch")
    image = np.random.default_rng(0).integers(0, 256, (1, 3, 12, 17), np.uint8)
    for antialias in (False, True):
        found = F.interpolate(microdl.tensor(image), size, mode=mode, antialias=antialias).numpy()
        wanted = torch.nn.functional.interpolate(torch.tensor(image), size, mode=mode, antialias=antialias).numpy()
        assert abs(found.astype(int) - wanted).max() <= 1
