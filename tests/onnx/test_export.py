import math

import pytest

import microdl as md
import microdl.nn.functional as F
from microdl import nn
from microdl.onnx import export
from tests.onnx.runs import UNet, assert_runs, exported, with_statistics

onnx = pytest.importorskip("onnx")


def check(model, *shape):
    """Export at one batch size, run at others, and return the types of the nodes."""
    data = exported(model, md.randn(1, *shape))
    for batch in (1, 7):
        assert_runs(data, model.eval() if isinstance(model, nn.Module) else model, md.randn(batch, *shape))
    return {node.op_type for node in onnx.load_from_string(data).graph.node} - {"Identity"}


@pytest.mark.parametrize("name", ["resnet18", "resnet9"])
def test_resnets(name):
    model = with_statistics(getattr(md.vision.models, name)())
    assert check(model, 3, 32, 32) >= {"Conv", "BatchNormalization", "MaxPool", "Gemm"}


@pytest.mark.parametrize("space", [(9, 8), (4, 7, 6)])
def test_unets(space):
    assert "ConvTranspose" in check(with_statistics(UNet(len(space))), 2, *space)


LAYERS = [
    (lambda: nn.Conv2d(4, 6, (4, 3), 2, "same", (1, 2), groups=2), "Conv"),
    (lambda: nn.Conv2d(4, 4, 3, padding=2, padding_mode="circular"), "Gather"),
    (lambda: nn.ConvTranspose2d(4, 6, 3, (2, 1), (1, 0), (1, 1), 2, dilation=2), "ConvTranspose"),
    (lambda: nn.BatchNorm2d(4, affine=False), "BatchNormalization"),
    (lambda: nn.BatchNorm2d(4, track_running_stats=False), "ReduceSum"),
    (lambda: nn.InstanceNorm2d(4), "InstanceNormalization"),
    (lambda: nn.GroupNorm(2, 4), "InstanceNormalization"),
    (lambda: nn.LayerNorm([7, 6]), "Sqrt"),
    (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), "MaxPool"),
    (lambda: nn.MaxPool2d(2, 2, 1, ceil_mode=True), "MaxPool"),
    (lambda: nn.MaxPool2d(2, 4, dilation=3, ceil_mode=True), "ReduceMax"),
    (lambda: nn.AdaptiveMaxPool2d((3, 4)), "ReduceMax"),
    (lambda: nn.AvgPool2d(3, 2, 1), "AveragePool"),
    (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), "AveragePool"),
    (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), "Gather"),
    (lambda: nn.AvgPool2d(2, divisor_override=3), "Gather"),
    (lambda: nn.AdaptiveAvgPool2d((1, 3)), "AveragePool"),
    (lambda: nn.Upsample(scale_factor=(2, 3)), "Resize"),
    (lambda: nn.Upsample((10, 4), mode="nearest-exact"), "Gather"),
    (lambda: nn.Upsample((10, 4), mode="bilinear"), "Resize"),
    (lambda: nn.Upsample((1, 9), mode="bilinear", align_corners=True), "Resize"),
    (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), "Gather"),
    (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), "Resize"),
    (lambda: nn.Sequential(nn.Flatten(2), nn.Upsample(50, mode="linear")), "Resize"),
    (lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Upsample(scale_factor=2, mode="trilinear")), "Resize"),
    (lambda: nn.ReflectionPad2d((1, 2, 0, 3)), "Pad"),
    (lambda: nn.ReplicationPad2d((1, -2, 0, 3)), "Gather"),
    (lambda: nn.ConstantPad2d((1, -1, 2, 0), 0.5), "ScatterElements"),
    (lambda: nn.PixelShuffle(2), "Transpose"),
    (lambda: nn.PReLU(4), "Where"),
    (lambda: nn.Linear(6, 2), "Gemm"),
]


@pytest.mark.parametrize(("make", "node"), LAYERS)
def test_layers_take_the_fastest_node_that_means_the_same(make, node):
    assert node in check(make(), 4, 7, 6)


def with_a_write(x):
    y = md.zeros(len(x), 8)
    y[:, ::2] = x
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(len(x) * 2, 2).t().reshape(-1),
        lambda x: (x - x.mean(0), x.mean(), x[-1], x[1:]),
        lambda x: md.cat([x, md.ones(len(x), 1)], 1).squeeze(),
        lambda x: x[md.arange(len(x)), x.argmax(1)],
        lambda x: {"same": x, "constant": md.arange(3), "sizes": md.tensor(x.shape)},
        with_a_write,
    ],
)
def test_sizes_follow_the_batch(function):
    assert_runs(exported(function, md.randn(4, 4)), function, md.randn(9, 4))


BATCH = {"dynamic_axes": {"input": [0]}}


def test_pytorchs_keywords(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x, power, *, scale):
            assert not self.training
            return x**power * scale

    model, path = Scaled(), tmp_path / "model.onnx"
    export(
        model, (md.ones(3, 3), 2), f=path, kwargs={"scale": md.ones(3)}, input_names=["x", "scale"], output_names=["y"],
        dynamic_axes={"x": {0: "n"}, "y": {0: "n"}}, opset_version=17,
    )  # fmt: skip
    stored = onnx.load(path)
    sides = (*stored.graph.input, *stored.graph.output)
    shapes = {each.name: [x.dim_param or x.dim_value for x in each.type.tensor_type.shape.dim] for each in sides}
    assert shapes == {"x": ["n", 3], "scale": [3], "y": ["n", 3]}
    assert stored.opset_import[0].version == 17 and model.training
    assert_runs(path.read_bytes(), lambda x, scale: x**2 * scale, md.randn(4, 3), md.randn(3))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (md.erfinv, {}, "op erfinv has no ONNX form"),
        (md.autograd.Op("relu", lambda xp, input: -input), {}, "op relu has no ONNX form; .* definition="),
        (lambda x: F.max_pool1d(x, 2, return_indices=True), {}, "op max_pool.* has no ONNX form"),
        (lambda x: x + md.randn_like(x), {}, "random numbers"),
        (lambda x: md.stack([row.sum() for row in x]), BATCH, "ops depend on the free sizes"),
        (lambda x: x * math.sin(len(x)), BATCH, "not in step with the free sizes"),
        (lambda x: x.view(8), BATCH, "'batch' cannot be free"),
        (md.sin, {"dynamic_axes": {"input": [2]}}, "has only 2"),
        (md.sin, {"dynamic_axes": {"inptu": [0]}}, "inptu"),
        (md.sin, {"opset_version": 999}, "opset 999"),
    ],
)
def test_a_failure_is_named_and_leaves_the_old_file(tmp_path, function, options, message):
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises((RuntimeError, ValueError), match=message):
        export(function, md.zeros(2, 4), path, **options)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_model_that_is_bound_to_its_batch_size_says_so_in_the_file():
    with pytest.warns(UserWarning, match="only the example's batch size"):
        data = exported(lambda x: x.view(8), md.zeros(2, 4))
    assert [each.dim_value for each in onnx.load_from_string(data).graph.input[0].type.tensor_type.shape.dim] == [2, 4]


def test_an_op_of_the_users_is_exported_by_its_definition():
    ripple = md.autograd.Op("ripple", lambda xp, x, k: xp.sin(k * x), definition=lambda x, k: md.sin(k * x))
    assert check(lambda x: ripple(x, k=3), 4) == {"Mul", "Sin"}


def test_a_causal_mask_and_a_warp():
    check(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), 2, 3, 4)
    check(lambda x: F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3] / 2, x.shape)), 2, 3, 4)
