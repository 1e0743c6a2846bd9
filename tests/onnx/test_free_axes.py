import math

import pytest

import microdl as md
import microdl.nn.functional as F
from microdl import nn
from microdl.onnx import OnnxExporterError
from tests.onnx.runs import UNet, assert_runs, exported, onnx, with_statistics

IMAGE = {"input": {0: "batch", 2: "height", 3: "width"}}
SIZES = [(1, 13, 12), (3, 47, 150), (2, 201, 18), (1, 64, 31)]


def check(model, example=(24, 20), sizes=SIZES, **options):
    model = model.eval() if isinstance(model, nn.Module) else model
    data = exported(model, md.randn(1, 2, *example), dynamic_axes=IMAGE, **options)
    for batch, *space in sizes:
        assert_runs(data, model, md.randn(batch, 2, *space), atol=3e-4)
    return data


def down(x):
    return F.max_pool2d(x, 4)


def up(x):
    return F.interpolate(down(x), scale_factor=4)


def centred(x):
    y = up(x)
    tall, wide = x.size(2) - y.size(2), x.size(3) - y.size(3)
    return md.cat([x, F.pad(y, [wide // 2, wide - wide // 2, tall // 2, tall - tall // 2])], 1)


def cropped(x):
    y = up(x)
    top, left = (x.size(2) - y.size(2)) // 2, (x.size(3) - y.size(3)) // 2
    return x[..., top : top + y.size(2), left : left + y.size(3)] + y


def resized_if_needed(x):
    y = up(x)
    return x + (y if y.shape == x.shape else F.interpolate(y, x.shape[2:], mode="bilinear"))


def padded_if_needed(x):
    y = up(x)
    return x + (y if y.shape == x.shape else F.pad(y, [0, x.size(3) - y.size(3), 0, x.size(2) - y.size(2)]))


def in_windows(x):
    n, c, h, w = x.shape
    y = F.pad(x, [0, -w % 7, 0, -h % 7])
    rows, columns = y.size(2) // 7, y.size(3) // 7
    windows = y.reshape(n, c, rows, 7, columns, 7).transpose(3, 4).reshape(n * rows * columns * c, 49).softmax(1)
    return windows.reshape(n, c, rows, columns, 7, 7).transpose(3, 4).reshape(y.shape)[..., :h, :w]


def attending(x):
    tokens = down(x).flatten(2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
    return F.layer_norm(mixed, [2]).transpose(1, 2).reshape(down(x).shape)


def with_a_border(x):
    y = x.clone()
    y[..., :2, :], y[..., -1] = 0, 1
    return y


transposed = nn.ConvTranspose2d(2, 2, 3, 2, 1)
FUNCTIONS = {
    "centred": centred,
    "cropped": cropped,
    "resized if needed": resized_if_needed,
    "padded if needed": padded_if_needed,
    "windows": in_windows,
    "attention": attending,
    "writes": with_a_border,
    "same": nn.Conv2d(2, 2, 4, 3, "same"),
    "output size": lambda x: transposed(x[..., ::2, ::2], output_size=x.shape[2:]),
    "max": lambda x: [F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 4, 1, 3, ceil_mode=True)],
    "average": lambda x: [
        F.avg_pool2d(x, 3, 2, 1, ceil, padded, divisor)
        for ceil in (False, True)
        for padded, divisor in [(False, None), (True, None), (True, 5)]
    ],
    "adaptive": lambda x: [f(x, n) for f in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for n in (1, (4, None), 14)],
    "global": lambda x: [F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, x.shape[2:]), F.avg_pool2d(x, (x.size(2), 1))],
    "scaled": lambda x: [
        F.interpolate(x, scale_factor=factor, mode=mode)
        for factor in (2, 0.5, 0.707)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    ],
    "resized": lambda x: [
        F.interpolate(source, size, **options)
        for source, size in [(x, (9, 30)), (down(x), x.shape[2:])]
        for options in (
            {},
            {"mode": "area"},
            {"mode": "bicubic", "antialias": True},
            {"mode": "bilinear", "align_corners": True},
        )
    ],
    "pads": lambda x: [
        F.pad(x, pad, mode, 2 * (mode == "constant"))
        for mode in ("constant", "reflect", "replicate", "circular")
        for pad in [(1, 2, 0, 3), (2, -1, -2, 1)]
    ],
    "statistics": lambda x: [x.var((2, 3)), F.group_norm(x, 1), F.instance_norm(x), x / math.sqrt(x.size(3))],
    "slices": lambda x: [x[..., 1:-1, -3:], x[..., :16, :], x[..., x.size(2) // 2, :], *x.chunk(2, 3), x[..., -14:]],
    "coordinates": lambda x: [x + md.linspace(-1, 1, x.size(3)), x + md.arange(1, x.size(2) + 1)[:, None]],
    "patches": lambda x: [
        F.unfold(x, 3, padding=1, stride=2),
        F.pixel_shuffle(x.repeat(1, 2, 1, 1), 2),
        x.diagonal(1, 2, 3),
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_height_and_width_are_free(name):
    check(FUNCTIONS[name])


@pytest.mark.parametrize("opset", [11, 18])
def test_a_unet_takes_any_size(opset):
    check(with_statistics(UNet(2)), opset_version=opset)


def test_a_deep_unet_pads_at_every_level():
    def level(x, depth):
        y = F.interpolate(level(F.max_pool2d(x, 2), depth - 1), scale_factor=2) if depth else x
        return x + F.pad(y, [0, x.size(3) - y.size(3), 0, x.size(2) - y.size(2)])

    check(lambda x: level(x, 5), (64, 64), [(1, 32, 95), (1, 109, 50), (2, 146, 167)])


def test_depth_is_free():
    model = with_statistics(UNet(3)).eval()
    data = exported(model, md.randn(1, 2, 4, 6, 6), dynamic_axes={"input": [2, 3, 4]})
    assert_runs(data, model, md.randn(1, 2, 9, 5, 14))


def test_a_model_may_take_only_multiples():
    def model(x):
        return md.cat([x, F.interpolate(F.avg_pool2d(x, 16), scale_factor=16)], 1)

    check(model, (16, 32), [(1, 16, 16), (2, 208, 48)])


def test_a_model_may_have_a_largest_size():
    table = md.randn(24, 20)
    check(lambda x: x + table[: x.size(2), : x.size(3)], sizes=[(1, 24, 20), (2, 3, 11)])


def test_axes_that_must_change_together():
    def model(coarse, fine):
        return F.interpolate(coarse, scale_factor=2) + fine

    data = exported(
        model, (md.randn(1, 1, 4, 6), md.randn(1, 1, 8, 12)), dynamic_axes={"input_0": [2, 3], "input_1": [2, 3]}
    )
    assert_runs(data, model, md.randn(1, 1, 9, 5), md.randn(1, 1, 18, 10))


def test_an_output_is_not_declared_to_be_as_large_as_the_input_unless_it_is():
    data = exported(lambda x: x[..., ::2], md.randn(1, 2, 8, 8), dynamic_axes=IMAGE | {"output": IMAGE["input"]})
    declared = onnx.load_from_string(data).graph.output[0].type.tensor_type.shape.dim
    assert [each.dim_param or each.dim_value for each in declared] == ["batch", 2, "height", 0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(2 * 8 * 8, 1)), "'height' cannot be free"),
        (lambda x: x.sin() if x.size(2) % 2 else x.cos(), "ops depend on the free sizes"),
        (lambda x: x[..., : int(math.sqrt(x.size(3)))], "not in step"),
    ],
)
def test_what_cannot_follow_a_size_is_refused(model, message):
    with pytest.raises(OnnxExporterError, match=message):
        exported(model, md.randn(1, 2, 8, 8), dynamic_axes=IMAGE)
