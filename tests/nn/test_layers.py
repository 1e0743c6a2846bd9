"""Edge cases and bad input, against values worked out by hand or in float64 NumPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import microdl
from microdl import nn
from microdl.nn import functional as F


def array(tensor):
    return tensor.detach().numpy()


def row(*values):
    return microdl.tensor([[values]], dtype=microdl.float32)


def test_same_padding_puts_the_odd_cell_at_the_end():
    assert F.conv1d(row(1, 2, 3, 4), row(1, 10), padding="same").tolist() == [[[21, 32, 43, 4]]]


@pytest.mark.parametrize(("mode", "last"), [("zeros", 43), ("replicate", 443), ("reflect", 343), ("circular", 143)])
def test_same_padding_with_a_stride(mode, last):
    layer = nn.Conv1d(1, 1, 3, stride=2, padding="same", bias=False, padding_mode=mode)
    layer.weight.data = row(1, 10, 100)
    assert layer(row(1, 2, 3, 4)).tolist() == [[[321, last]]]


def test_a_grouped_convolution_equals_separate_ones():
    x, weight = microdl.randn(3, 6, 7, 5, requires_grad=True), microdl.randn(4, 3, 3, 2, requires_grad=True)
    upstream, results = microdl.randn(3, 4, 5, 4), []
    halves = [F.conv2d(*pair) for pair in zip(x.chunk(2, 1), weight.chunk(2), strict=True)]
    for output in (F.conv2d(x, weight, groups=2), microdl.cat(halves, 1)):
        x.grad = weight.grad = None
        output.backward(upstream)
        results.append((output, x.grad, weight.grad))
    for grouped, separate in zip(*results, strict=True):
        assert_allclose(array(grouped), array(separate), atol=1e-4)


LAYOUTS = {
    "reversed": lambda a: a[:, ::-1],
    "every other": lambda a: a[..., ::2],
    "fortran": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "reversed axis of one": lambda a: a[:1][::-1],
}
LAYERS = {
    "conv": lambda: nn.Conv2d(3, 4, 3),
    "transposed": lambda: nn.ConvTranspose2d(3, 4, 3, 2),
    "batch norm": lambda: nn.BatchNorm2d(3),
    "group norm": lambda: nn.GroupNorm(1, 3),
    "max pool": lambda: nn.MaxPool2d(2),
    "average pool": lambda: nn.AvgPool2d(2),
    "global pool": lambda: nn.AdaptiveAvgPool2d(1),
    "upsample": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "reflection": lambda: nn.ReflectionPad2d(1),
    "relu": nn.ReLU,
    "softmax": nn.Softmax2d,
}


@pytest.mark.filterwarnings("ignore:.*writable")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_any_numpy_layout_gives_the_result_of_a_copy(name, layout):
    layer, values, results = LAYERS[name](), LAYOUTS[layout](array(microdl.randn(2, 3, 8, 8))), []
    for each in (values, values.copy()):
        x = microdl.from_numpy(each).requires_grad_()
        (output := layer(x)).sin().sum().backward()
        results.append([output, x.grad, *(parameter.grad for parameter in layer.parameters())])
        layer.zero_grad()
    for odd, plain in zip(*results, strict=True):
        assert_allclose(array(odd), array(plain), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_gives_empty_outputs_and_zero_gradients(name):
    layer, x = LAYERS[name](), microdl.empty(0, 3, 8, 8, requires_grad=True)
    (output := layer(x)).sum().backward()
    assert x.grad.shape == x.shape and not any(parameter.grad.any() for parameter in layer.parameters())
    if name == "batch norm":
        assert layer.running_mean.tolist() == [0] * 3 and layer.running_var.tolist() == [1] * 3
    assert output.shape == (0, *layer(microdl.ones(1, 3, 8, 8)).shape[1:])


@pytest.mark.parametrize("memory_format", [microdl.contiguous_format, microdl.channels_last])
def test_batch_norm_keeps_its_precision_far_from_zero(memory_format):
    x = microdl.stack([microdl.full((8, 16, 16), 3e7), 5000 + 0.1 * microdl.randn(8, 16, 16)], 1)
    layer, exact = nn.BatchNorm2d(2, momentum=1.0), array(x[:, 1]).astype(np.float64)
    output = array(layer(x.contiguous(memory_format=memory_format)))
    assert not output[:, 0].any()
    assert_allclose(output[:, 1], (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5), atol=1e-4)
    assert_allclose(array(layer.running_var), [0, exact.var(ddof=1)], rtol=1e-5)


def test_ceil_mode_starts_no_window_in_the_padding():
    assert nn.MaxPool1d(2, 2, 1, ceil_mode=True)(row(*range(1, 8))).tolist() == [[[1, 3, 5, 7]]]


def test_average_pooling_takes_a_dilation():
    pool = nn.AvgPool1d(2, 1, 1, count_include_pad=False, dilation=2)
    assert pool(row(1, 2, 4, 8)).tolist() == [[[2, 2.5, 5, 4]]]


def test_dropout_keeps_the_mean_and_repeats_under_a_seed():
    layer, x = nn.Dropout(0.75), microdl.ones(100, 100, requires_grad=True)
    microdl.manual_seed(3)
    (first := layer(x)).sum().backward()
    assert first.unique().tolist() == [0, 4] and abs(first.mean() - 1) < 0.08 and microdl.equal(x.grad, first)
    assert not microdl.equal(layer(x), first)
    microdl.manual_seed(3)
    assert microdl.equal(layer(x), first) and layer.eval()(x) is x


@pytest.mark.parametrize(
    ("layer", "shape", "mask_rank"),
    [
        (nn.Dropout1d(), (8, 8, 5), 2),
        (nn.Dropout1d(), (64, 5), 1),
        (nn.Dropout2d(), (8, 8, 3, 3), 2),
        (nn.Dropout3d(), (64, 2, 3, 3), 1),
        (nn.FeatureAlphaDropout(), (8, 8, 3, 3), 2),
    ],
)
def test_channel_dropout_drops_whole_channels(layer, shape, mask_rank):
    channels = layer(microdl.ones(shape)).flatten(mask_rank)
    assert (channels == channels[..., :1]).all() and 16 < (channels[..., 0] > 0).sum() < 48


def test_alpha_dropout_keeps_mean_and_variance():
    output = nn.AlphaDropout(0.3)(microdl.randn(40_000))
    assert abs(output.mean()) < 0.02 and abs(output.std() - 1) < 0.02
    assert output.unique(return_counts=True)[1].max() / 40_000 == pytest.approx(0.3, abs=0.01)


def test_rrelu_draws_its_slopes_only_in_training():
    layer, x = nn.RReLU(0.2, 0.4), -microdl.ones(500)
    assert -0.4 <= layer(x).min() < -0.38 and -0.22 < layer(x).max() <= -0.2
    assert_allclose(array(layer.eval()(x)), -0.3)


def test_a_layer_reads_its_options_at_each_call():
    layer = nn.LeakyReLU(0.5)
    layer.negative_slope = 0.25
    assert layer(microdl.tensor(-4.0)) == -1


def test_a_target_that_broadcasts_is_warned_of():
    with pytest.warns(UserWarning, match=r"target size \(3,\).*input size \(3, 1\)"):
        nn.MSELoss()(microdl.ones(3, 1), microdl.ones(3))


X, LABELS = microdl.ones(2, 3, 4, 4), microdl.tensor([0, 3])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "groups.*in_channels=3"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: nn.Conv2d(3, 4, 3, padding="full"), ValueError, "'full'"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, padding_mode="reflect"), ValueError, "padding_mode"),
        (lambda: nn.Conv2d(3, 4, 5)(X), RuntimeError, r"conv2d.*\(2, 3, 4, 4\)"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0)(X), RuntimeError, "stride"),
        (lambda: nn.Conv2d(3, 4, 3)(X.double()), RuntimeError, "float64"),
        (lambda: nn.Conv1d(3, 4, 3)(X), RuntimeError, r"conv1d.*\(2, 3, 4, 4\)"),
        (lambda: nn.Conv2d(3, 4, 3)(X.numpy()), TypeError, "ndarray"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, 2)(X, output_size=(9, 11)), ValueError, r"\(9, 9\)"),
        (lambda: nn.Linear(5, 2)(X), RuntimeError, r"linear.*\(2, 3, 4, 4\)"),
        (lambda: nn.BatchNorm1d(3)(X), ValueError, "BatchNorm1d needs a 2-D or 3-D input"),
        (lambda: nn.BatchNorm2d(5)(X), RuntimeError, r"batch_norm.*\(5,\)"),
        (lambda: nn.BatchNorm2d(3)(X[:1, :, :1, :1]), ValueError, "more than 1 value.*drop_last"),
        (lambda: nn.GroupNorm(2, 3), ValueError, "num_groups"),
        (lambda: nn.PReLU(2)(X), RuntimeError, "1 or 3 slopes"),
        (lambda: nn.PixelShuffle(2)(X), RuntimeError, "pixel_shuffle"),
        (lambda: nn.Unfold(5)(X), RuntimeError, "unfold"),
        (lambda: nn.Dropout(1.5), ValueError, "between 0 and 1"),
        (lambda: nn.Embedding(3, 2)(LABELS), IndexError, "3"),
        (lambda: nn.Embedding(3, 2)(-LABELS), IndexError, "-3"),
        (lambda: nn.Embedding(3, 2)(X), RuntimeError, "int64"),
        (lambda: nn.Embedding(4, 2, sparse=True)(LABELS), NotImplementedError, "sparse"),
        (lambda: F.one_hot(LABELS, 3), RuntimeError, r"\[0, 3\).*0 to 3"),
        (lambda: F.one_hot(-LABELS, 4), RuntimeError, "-3 to 0"),
        (lambda: F.pad(X, (1, 1, 1, 1), "reflect", 2.0), RuntimeError, "only in 'constant'"),
        (lambda: F.cross_entropy(X[:, :, 0, 0], LABELS), IndexError, "Target 3 is out of bounds"),
        (lambda: F.cross_entropy(X[:, :, 0, 0], LABELS.float()), RuntimeError, "int64"),
        (lambda: F.binary_cross_entropy(X * 2, X), RuntimeError, "between 0 and 1"),
        (lambda: F.binary_cross_entropy_with_logits(X, X[0]), ValueError, "target size"),
        (lambda: F.mse_loss(X, X[:, :2]), RuntimeError, "mse_loss.*broadcast"),
        (lambda: F.l1_loss(X, X, reduction="average"), ValueError, "'average'"),
        (lambda: nn.utils.get_total_norm(X * math.inf, error_if_nonfinite=True), RuntimeError, "non-finite"),
    ],
)
def test_bad_input_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_layer_written_for_pytorch_may_subclass_the_base_of_the_convolutions():
    class Own(nn.modules.conv._ConvNd):
        def __init__(self):
            pair = nn.modules.utils._ntuple(2)
            super().__init__(4, 6, pair(3), pair(1), pair(0), pair(1), True, pair(0), 2, False, "zeros")

    assert Own().weight.shape == (4, 3, 3, 3) and Own().bias is None
    assert nn.init._calculate_correct_fan(Own().weight, "fan_out") == 36
