"""Every op against ONNX Runtime."""

import pytest

import microdl as md
from microdl import nn
from microdl.onnx import OnnxExporterError
from microdl.onnx._lowering import FORMS
from tests.onnx.runs import assert_runs, exported
from tests.ops.table import CASES

OPSETS = [7, 8, 9, 10, 11, 12, 13, 16, 18, 21]  # where a form changes


@pytest.mark.parametrize("case", [case for case in CASES if not case.needs_values], ids=lambda case: case.name)
def test_every_op_agrees_at_every_opset_or_is_refused(case):
    def function(*inputs):
        return case.call(md, *(each.clone() for each in inputs))

    inputs = [md.tensor(array, dtype=md.float32 if array.dtype.kind == "f" else None) for array in case.arrays()]
    for opset in OPSETS:
        try:
            data = exported(function, tuple(inputs), dynamic_axes={}, opset_version=opset)
        except OnnxExporterError as error:
            if opset >= 18 or f"opset {opset}" not in str(error).replace("8 or later", "7"):
                names = {record._call()[0].name for record in md.ir.trace(function, *inputs).ops}
                assert any(name in str(error) for name in names if name not in FORMS or name == "max_pool")
        else:
            assert_runs(data, function, *inputs)


@pytest.mark.parametrize("opset", OPSETS)
def test_a_classifier_exports_at_every_opset(opset):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
    head = nn.Softmax(1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3, bias=False), nn.LogSoftmax(0)
    model = nn.Sequential(*layers, *head).eval()
    assert_runs(exported(model, md.randn(1, 2, 8, 8), opset_version=opset), model, md.randn(3, 2, 8, 8))


@pytest.mark.parametrize("values", [[1, -1, 0.1, -0.1, 0.3, 7.5, 1e8, -3], [7, -7, 2, -2, 2**54 + 1]])
def test_remainders_and_quotients_are_exact(values):
    def function(x, y):
        return x % y, x // y, md.fmod(x, y), md.div(x, y, rounding_mode="trunc")

    x = md.tensor(values)
    assert_runs(exported(function, (x[:, None], x), dynamic_axes={}), function, x[:, None], x, atol=0)


def test_small_arguments_keep_their_precision():
    def function(x):
        return x.expm1(), x.log1p()

    x = md.tensor([0, 1e-12, -1e-8, 1e-4, 0.49, -0.49, 3])
    assert_runs(exported(function, x), function, x, atol=0)


def test_an_overridden_train_method_is_called_and_undone():
    class Squashing(nn.Module):
        squash = False

        def train(self, mode=True):
            self.squash = not mode
            return super().train(mode)

        def forward(self, x):
            return x.sigmoid() if self.squash else x

    model = nn.Sequential(Squashing(), Squashing().eval())
    assert_runs(exported(model, md.randn(2, 3)), lambda x: x.sigmoid().sigmoid(), md.randn(2, 3))
    assert [(each.training, each.squash) for each in model] == [(True, False), (False, True)]
