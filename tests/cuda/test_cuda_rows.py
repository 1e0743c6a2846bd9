"""Elementwise formulas, sums, softmax, losses and norms, at sizes that take several warps, blocks and rounds."""

import importlib

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F
from microdl._device import backend_of
from microdl._kernels.cpu import pointwise
from microdl.training import accuracy
from tests.cuda.test_cuda_ops import assert_same_on_both
from tests.ops.test_table import assert_close, values


def normal(*shape, mean=0.0):
    return np.random.default_rng(shape).normal(mean, size=shape)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def test_cuda_has_every_formula_of_the_cpu_and_agrees_at_the_extremes(device):
    gpu = backend_of(device)
    formulas = importlib.import_module("microdl._kernels.cuda.pointwise").KERNELS
    # Each of these is one kernel as it is.
    generic = {"add_scaled", "addcmul", "addcdiv", "lerp", "floor", "ceil", "trunc", "nearest", "erfinv"}
    generic |= {"fmod", "floor_divide", "hypot", "logaddexp"}
    assert set(formulas) == set(pointwise.formulas()) - generic
    x = np.array([-np.inf, -200, -20, -3, -0.5, 0, 0.25, 1, 2, 3, 25, 200, np.inf, np.nan], "float32")
    x, y = (each.copy() for each in np.meshgrid(x, x))
    for name, formula in formulas.items():
        found = []
        for kernel, arrays in (formula, map(gpu.upload, (x, y))), (pointwise.KERNELS[name], (x, y)):
            if name.endswith("_backward"):
                found += kernel(*arrays, 0.5, 2.0, None, needs=(0,), overwrite=False)
            else:
                is_binary = name in ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp_min", "clamp_max")
                found.append(kernel(*arrays) if is_binary else kernel(next(iter(arrays)), 0.5, 2.0))
        np.testing.assert_allclose(found[0].get(), found[1], rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: channels_last(x) * y - y[0, :, :1, :1],
        lambda x, y: x.flip(2)[:, ::2] / (3 + y.transpose(2, 3)[:, 1::2].tanh()),
        lambda x, y: channels_last(x).clone()[..., 1:].mul_(y[..., :-1]).sigmoid_(),
        lambda x, y: x.view(2, 2, 3, 2, 5, 2, 5).permute(6, 5, 4, 3, 2, 1, 0) * y.view(5, 2, 5, 2, 3, 2, 2),  # too many
    ],
)
def test_cuda_formulas_walk_any_strides(device, function):
    assert_same_on_both(function, *normal(2, 2, 6, 10, 10))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 40, 30, 5), None), ((3, 40, 30, 5), (0, 2, 3)), ((3, 40, 30, 5), (2, 3)), ((3, 40, 30, 5), 1),
        ((3, 40, 30, 5), (0, 3)), ((2, 3, 4000), 2), ((1100, 1, 3), 2), ((1, 5, 1), (0, 2)),
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("order", [lambda x: x, channels_last], ids=["rows", "pixels"])
def test_cuda_reductions(device, shape, axes, order):
    def reduce(x):
        x = order(x)
        return microdl.stack([x.sum(axes), x.norm(2, axes), x.amax(axes), x.amin(axes), (x > 0).sum(axes).to(x)])

    assert_same_on_both(reduce, normal(*shape))
    x = order(microdl.tensor(normal(*shape), device=device).bfloat16())
    assert_close(values(x.sum(axes, True)), values(x.double().cpu().sum(axes, True)), 2**-8)
    assert microdl.equal(x.double().sum(axes), x.double().sum(axes))  # whichever block comes last


@pytest.mark.parametrize("shape", [(70, 1), (300, 3), (9, 100), (3, 1500), (2, 40, 3, 5)], ids=str)
@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_cuda_softmax(device, function, shape):
    assert_same_on_both(lambda x: function(x, 1), normal(*shape, mean=500), tolerance=2e-6)
    assert_same_on_both(lambda x: function(x, 0), normal(*shape), tolerance=2e-6)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_cuda_softmax_of_values_that_are_not_finite(device, function):
    x = microdl.tensor([[-np.inf, 0, 1], [-np.inf] * 3, [np.nan, 0, 1], [0, np.nan, 1], [0, np.inf, 1]])
    np.testing.assert_allclose(values(function(x.to(device), 1)), values(function(x.double(), 1)), rtol=1e-6)


@pytest.mark.parametrize("shape", [(300, 3), (5, 700), (2, 2, 40, 30)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0), (True, 0.2)])
def test_cuda_cross_entropy(device, shape, reduction, weighted, smoothing):
    labels = microdl.randint(shape[1], shape[:1] + shape[2:])
    labels[1::3], weight = -7, microdl.rand(shape[1])

    def loss(x):
        options = {"ignore_index": -7, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(x, labels.to(x.device), weight.to(x) if weighted else None, **options)

    assert_same_on_both(loss, normal(*shape))


def test_cuda_cross_entropy_of_masked_classes_and_of_no_targets(device):
    scores = np.array([[0, -np.inf, 1], [np.nan, 0, 0]])
    assert_same_on_both(lambda x: F.cross_entropy(x[:1], x.new_tensor([2]).long()), scores)
    x = microdl.tensor(scores, device=device, requires_grad=True)
    loss = F.cross_entropy(x, microdl.tensor([-100, -100], device=device))
    loss.backward()
    assert loss.isnan()
    assert not x.grad.any()


@pytest.mark.parametrize("shape", [(600, 3), (40, 300), (2, 4, 30, 20)], ids=str)
def test_cuda_accuracy_breaks_ties_and_ignores_labels_as_the_cpu_does(device, shape):
    scores = microdl.tensor(normal(*shape).round())
    scores.view(-1)[::997] = np.nan
    labels = microdl.where(microdl.rand(shape[:1] + shape[2:]) < 0.5, scores.argmax(1), 2)
    labels.view(-1)[:4] = microdl.tensor([-1, 255, 999, 1])
    for ignored in (None, 1):
        expected = accuracy(scores, labels, ignore_index=ignored)
        assert accuracy(scores.to(device), labels.to(device), ignore_index=ignored).item() == expected.item()


@pytest.mark.parametrize(("shape", "groups"), [((3, 6), 2), ((2, 70, 9, 11), 5), ((3, 4, 900), 4), ((2, 40, 7), 1)])
@pytest.mark.parametrize("activation", [lambda x: x, F.relu, F.relu6], ids=["none", "relu", "relu6"])
def test_cuda_group_norm_far_from_zero(device, shape, groups, activation):
    x, weight, bias = normal(*shape, mean=1e4), *(4 * normal(2, shape[1]))
    assert_same_on_both(
        lambda x, *affine: activation(F.group_norm(x, groups, *affine)), x, weight, bias, tolerance=4e-6
    )
    assert_same_on_both(lambda x: activation(F.group_norm(x, groups)), x, tolerance=4e-6)


@pytest.mark.parametrize("shape", [(700, 3), (3, 5, 100), (2, 1500)], ids=str)
def test_cuda_layer_norm_far_from_zero(device, shape):
    x, weight, bias = normal(*shape, mean=1e4), *normal(2, shape[-1])
    assert_same_on_both(lambda x, *affine: F.layer_norm(x, shape[-1:], *affine), x, weight, bias, tolerance=4e-6)
    assert_same_on_both(lambda x: F.layer_norm(x, shape[1:]), x, tolerance=4e-6)
