import numpy as np
import pytest

import microdl as md
import microdl.nn.functional as F
from microdl import ir, nn
from microdl._tree import leaves_of
from tests.ops.table import CASES


def stored(graph):
    again = ir.Graph.from_json(graph.to_json())
    assert again == graph
    return again


def assert_same(found, expected):
    for ours, theirs in zip(leaves_of(found), leaves_of(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours.detach().double().numpy(), theirs.detach().double().numpy(), 1e-8, 1e-9)


def with_gradients(function, inputs, parameters=()):
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
    output = function(*(each.clone() for each in leaves))
    targets = [*(each for each in leaves if each.requires_grad), *parameters]
    return output, md.autograd.grad(output.sum(), targets, materialize_grads=True)


def randn(*shape):
    return md.randn(shape, dtype=md.float64)


@pytest.mark.parametrize("case", [case for case in CASES if not case.needs_values], ids=lambda case: case.name)
def test_every_op_runs_again_on_new_inputs(case):
    def function(*inputs):
        return case.call(md, *inputs)

    examples = [md.tensor(array) for array in case.arrays()]
    inputs = [each * 1.01 if each.is_floating_point() else each for each in examples]
    assert_same(stored(ir.trace(function, *examples)).run(*inputs), function(*(each.clone() for each in inputs)))
    if function(*(each.clone().requires_grad_(each.is_floating_point()).clone() for each in inputs)).requires_grad:
        assert_same(stored(ir.trace(function, *examples, backward=True)).run(*inputs), with_gradients(function, inputs))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_yield_burns_records(rank):
    plain, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    model = nn.Sequential(plain(2, 4, 3, 2, "same"), transposed(4, 2, 3, 2, output_padding=1, groups=2)).double()
    x = randn(2, 2, *[4] * rank)
    graph = stored(ir.trace(model, randn(*x.shape), backward=True))
    names = ["Conv{}d", "ConvTranspose{}d", "Conv{}d", "ConvTranspose{}dWeightBackward", "ConvTranspose{}dBiasBackward"]
    names += ["Conv{}dXBackward", "Conv{}dWeightBackward", "Conv{}dBiasBackward"]
    records = [op for op in graph.ops if type(op).__name__.startswith("Conv")]
    assert [type(op) for op in records] == [getattr(ir, name.format(rank)) for name in names]
    forward, backward = records[1], records[3]
    assert (backward.x.id, backward.weight.id, backward.options) == (forward.x.id, forward.weight.id, forward.options)
    assert (forward.x.status.name, backward.x.status.name) == ("ReadOnly", "ReadWrite")
    assert_same(graph.run(x), with_gradients(model, [x], list(model.parameters())))


def test_a_training_pass_runs_again():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, momentum=None), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(2), nn.Flatten(),
        nn.Linear(16, 3),
    ).double()  # fmt: skip

    def loss(x, target):
        return F.cross_entropy(model(x), target)

    graph = stored(ir.trace(loss, randn(3, 2, 6, 6), md.tensor([0, 1, 2]), backward=True))
    inputs = randn(3, 2, 6, 6), md.tensor([2, 2, 0])
    assert_same(graph.run(*inputs), with_gradients(loss, inputs, list(model.parameters())))


def writes(x):
    y = F.conv1d(x, md.ones(2, 2, 1, dtype=x.dtype))
    row, flat, total = y[0], y.view(-1), md.zeros(3, dtype=x.dtype)
    flat[1:4] *= 2
    y.data.clamp_(-1, 1)
    total[1:] += row.detach()[0, :2]
    x.mul_(row)
    return x, flat, total


def derivatives(x):
    def energy(x):
        return F.batch_norm(x.exp(), None, None, training=True).softmax(1).square().sum()

    return md.func.grad(energy)(x), md.func.jvp(md.func.grad(energy), (x,), (x.cos(),))[1]


class Cube(md.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.square = x * x
        return ctx.square * x

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.square


@pytest.mark.parametrize("function", [writes, derivatives, md.func.grad(lambda x: Cube.apply(x).sum())])
def test_writes_and_nested_derivatives_are_followed(function):
    example, x = randn(2, 2, 3), randn(2, 2, 3)
    before = example.clone(), x.clone()
    graph = stored(ir.trace(function, example))
    for _ in range(2):
        assert_same(graph.run(x), function(x.clone()))
    assert_same((example, x), before)


def test_constants_are_copies_and_equal_examples_stay_apart():
    offset, x = md.ones(2), md.ones(2)
    graph = ir.trace(lambda a, b: (a - 2 * b + offset, offset[:1]), x, x)
    offset.zero_()
    graph.run(x, x)[1].zero_()
    assert [each.tolist() for each in graph.run(5 * x, x)] == [[4, 4], [1]]
    assert "= Sub(%0, %2)" in repr(graph)


@pytest.mark.parametrize(
    "function", [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: x * x[0].item(), md.from_dlpack]
)
def test_reading_a_value_that_depends_on_the_inputs_raises(function):
    with pytest.raises(RuntimeError, match="read while tracing"):
        ir.trace(function, md.ones(2))


def test_a_graph_runs_only_as_it_was_traced():
    graph = ir.trace(md.sin, md.ones(2))
    for inputs, message in ([md.ones(3)], "shape"), ([md.ones(2).double()], "float32"), ([], "1 Tensors"):
        with pytest.raises((RuntimeError, TypeError), match=message):
            graph.run(*inputs)


def test_a_users_op_runs_but_is_not_stored():
    graph = ir.trace(md.autograd.Op("relu", lambda xp, input: 2 * input), md.ones(1))
    assert graph.run(-md.ones(1)).item() == -2
    with pytest.raises(TypeError, match="Relu is not built into microdl"):
        graph.to_json()


def straight_through(x):
    y = x * x.detach()
    y.data.clamp_(-0.5, 0.5)
    y.diagonal().mul_(2)
    return y


def test_a_graph_keeps_detach_and_writes_that_backward_does_not_see():
    graph, x = stored(ir.trace(straight_through, randn(3, 3))), randn(3, 3)
    assert_same(with_gradients(graph.run, [x], []), with_gradients(straight_through, [x], []))


def test_a_write_through_a_view_that_was_made_beforehand_is_refused():
    whole = md.zeros(4)
    part = whole[:2]
    with pytest.raises(RuntimeError, match="take the view inside the traced function"):
        ir.trace(lambda x: part.add_(x).sum() + whole, md.ones(2))
