import itertools

import numpy as np
import pytest

import microdl as md
from microdl._engine import Observer, observing
from microdl.autograd import gradcheck
from microdl.nn import tf

# From TensorFlow 2.22, on `ramp`s: the function, the shapes of input and filter, the options, the result's shape, and
# the values of the result and of the two gradients.
RECORDED = [
    (
        "conv2d",
        (1, 4, 5, 1),
        (3, 2, 1, 1),
        {"strides": [1, 2, 2, 1], "padding": "SAME"},
        (1, 2, 3, 1),
        [69, 8, -6, -22, -22, -17],
        [25, -10, -10, 4, 10, 10, -25, -4, 10, 4, -30, 25, -3, -4, 13, -10, 25, -2, 5, 6],
        [1, -27, 30, -43, -1, 21],
    ),
    (
        "conv2d",
        (1, 5, 4, 2),
        (2, 2, 2, 1),
        {"strides": [1, 2, 1, 1], "padding": "VALID", "dilations": [1, 1, 2, 1]},
        (1, 2, 2, 1),
        [7, 46, 11, 6],
        [
            25,
            -10,
            -10,
            4,
            10,
            -25,
            -4,
            10,
            -5,
            15,
            2,
            -6,
            -20,
            0,
            8,
            0,
            10,
            -4,
            -25,
            10,
            4,
            -10,
            -10,
            25,
            -2,
            6,
            5,
            -15,
            -8,
            0,
            20,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
        ],
        [27, -28, -28, 27, 27, -50, -28, 27],
    ),
    (
        "conv3d",
        (1, 2, 4, 3, 1),
        (2, 3, 2, 1, 1),
        {"strides": [1, 1, 2, 2, 1], "padding": "SAME"},
        (1, 2, 2, 2, 1),
        [43, 13, -42, 34, -19, -30, -31, -19],
        [25, -10, -10, 10, -25, -4, 5, 11, -23, 4, -10, -10, -25, 2, 23, 18, -10, -2, -22, 30, 15, 0, 14, -20],
        [-20, -28, -77, -26, -37, -4, 15, 18, 15, 25, 6, 20],
    ),
    (
        "depthwise_conv2d",
        (1, 3, 4, 2),
        (2, 3, 2, 2),
        {"strides": [1, 2, 2, 1], "padding": "SAME"},
        (1, 2, 2, 4),
        [20, 1, 44, 44, -12, 6, -4, -21, 3, 3, -23, 25, -20, 21, 10, -5],
        [29, 29, -11, -8, 15, -31, 10, 16, -14, -5, 23, -20, -9, 40, -15, 0, 26, -23, -13, -4, 11, 21, 8, 20],
        [44, -28, -25, -11, 4, -6, 4, 47, -17, 11, 7, -10, 22, -14, -14, 15, 10, -17, 14, -25, -10, 4, 4, -10],
    ),
]
FILTERS = [
    ("conv2d", (3, 2, 4, 3)),
    ("conv2d", (2, 3, 2, 6)),
    ("conv3d", (2, 3, 2, 4, 2)),
    ("depthwise_conv2d", (3, 2, 4, 2)),
]


def ramp(shape, dtype):
    return (md.arange(np.prod(shape)) * 7 % 11 - 5).view(shape).to(dtype)


def family(name):
    return [getattr(tf, name + suffix) for suffix in ("", "_backprop_input", "_backprop_filter")]


@pytest.mark.parametrize("dtype", [md.float16, md.bfloat16, md.float32, md.float64])
@pytest.mark.parametrize("row", RECORDED)
def test_tensorflows_own_values(row, dtype):
    name, input_shape, filter_shape, options, output_shape, *expected = row
    x, f, g = (ramp(shape, dtype) for shape in (input_shape, filter_shape, output_shape))
    forward, of_input, of_filter = family(name)
    found = forward(x, f, **options), of_input(input_shape, f, g, **options), of_filter(x, filter_shape, g, **options)
    for tensor, like, values in zip(found, (g, x, f), expected, strict=True):
        assert (tensor.shape, tensor.dtype) == (like.shape, dtype)
        np.testing.assert_allclose(tensor.flatten().tolist(), values, atol=1e-3)


@pytest.mark.parametrize(("name", "filter_shape"), FILTERS)
def test_against_pytorch_on_padded_input(name, filter_shape):
    torch = pytest.importorskip("torch")
    rank, (forward, of_input, of_filter) = len(filter_shape) - 2, family(name)
    for stride, dilation, padding, first in itertools.product((1, 2, 3), (1, 2), ("SAME", "valid"), (False, True)):
        x = torch.randn(2, 4, *(8, 7, 6)[:rank], dtype=torch.float64, requires_grad=True)
        f = torch.randn(filter_shape, dtype=torch.float64, requires_grad=True)
        weight = f.permute(2, 3, 0, 1).reshape(8, 1, 3, 2) if "depthwise" in name else f.movedim((-1, -2), (0, 1))
        margins = []
        for size, kernel in zip(x.shape[2:], filter_shape, strict=False):
            total = max(0, (-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size) * (padding == "SAME")
            margins[:0] = total // 2, total - total // 2
        convolve = getattr(torch.nn.functional, f"conv{rank}d")
        y = convolve(torch.nn.functional.pad(x, margins), weight, None, stride, 0, dilation, 4 // weight.shape[1])
        dx, df = torch.autograd.grad(y, (x, f), g := torch.randn_like(y))

        x, y, g, dx = (md.tensor(each.detach().movedim(1, 1 if first else -1).numpy()) for each in (x, y, g, dx))
        f, df = md.tensor(f.detach().numpy()), md.tensor(df.numpy())
        options = stride, padding, "channels_first" if first else "channels_last", dilation
        assert md.allclose(forward(x, f, *options), y)
        assert md.allclose(of_input(x, f, g, *options), dx)
        assert md.allclose(of_filter(x, md.tensor(filter_shape), g, *options), df)


def test_the_backprops_are_differentiable():
    x, f, g = (md.randn(s, dtype=md.float64, requires_grad=True) for s in [(1, 4, 3, 2), (2, 2, 2, 2), (1, 2, 2, 4)])
    assert gradcheck(lambda f, g: tf.depthwise_conv2d_backprop_input(x.shape, f, g, 2, "SAME"), (f, g))
    assert gradcheck(lambda x, g: tf.depthwise_conv2d_backprop_filter(x, f.shape, g, 2, "SAME"), (x, g))


def test_explicit_padding():
    x, f = md.randn(1, 3, 4, 5), md.randn(2, 2, 3, 1)
    found = tf.conv2d(x, f, [1, 1, 2, 1], [[0, 0], [0, 0], [1, 0], [0, 2]], "NCHW")
    assert md.allclose(found, tf.conv2d(md.nn.functional.pad(x, (0, 2, 1, 0)), f, (2, 1), "VALID", "NCHW"), atol=1e-5)


def test_channels_last_images_are_not_copied():
    x, seen = md.randn(2, 5, 5, 3), {}

    class Spy(Observer):
        def op(self, op, args, proceed):
            seen[op.name] = args[0].data_ptr()
            return proceed()

    with observing(Spy()):
        y = tf.conv2d(x, md.randn(3, 3, 3, 4))
    assert seen["conv"] == x.data_ptr() and seen["permute"] == y.data_ptr() and y.numpy().flags.c_contiguous


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, f: tf.conv2d(x, f, [2, 1, 1, 1]), "strides of 1 for the batch"),
        (lambda x, f: tf.conv2d(x, f, 0, "SAME"), "positive stride"),
        (lambda x, f: tf.conv2d(x, f, padding="FULL"), "'VALID', 'SAME'"),
        (lambda x, f: tf.conv2d(x, f, data_format="NDHWC"), "data_format"),
        (lambda x, f: tf.conv2d(x, f, data_format="NCHW"), "cannot take 5 NCHW channels"),
        (lambda x, f: tf.conv3d(x, f), "5-D filter"),
        (lambda x, f: tf.conv2d_backprop_input(x, f, x), r"out_backprop to be \(1, 3, 3, 4\), got \(1, 5, 5, 2\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(md.ones(1, 5, 5, 2), md.ones(3, 3, 2, 4))
