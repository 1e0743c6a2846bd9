import gc
import weakref

import pytest

import microdl
from microdl import nn
from microdl.utils.checkpoint import checkpoint, checkpoint_sequential


def block():
    return nn.Sequential(
        nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Dropout(), nn.Tanh()
    )


def gradients_by(call, input_needs_grad, second_order):
    microdl.manual_seed(0)
    model, x = nn.Sequential(block(), block(), block()), microdl.randn(2, 2, 4, 4, requires_grad=input_needs_grad)
    loss = call(model, x).square().sum()
    if second_order:
        loss = microdl.autograd.grad(loss, model[0][0].weight, create_graph=True)[0].square().sum()
    loss.backward()
    return [microdl.rand(1), *(each.grad for each in (x, *model.parameters()) if each.grad is not None)]


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("input_needs_grad", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint_sequential(model, 2, x),
        lambda model, x: checkpoint(lambda x: {"y": checkpoint_sequential(model, 3, x)}, x=x)["y"],
    ],
)
def test_gradients_and_the_random_stream_are_unchanged(call, input_needs_grad, second_order):
    found, expected = (gradients_by(each, input_needs_grad, second_order) for each in (call, nn.Module.__call__))
    assert all(microdl.allclose(*pair, rtol=1e-4, atol=1e-4) for pair in zip(found, expected, strict=True))


def test_what_backward_needs_is_let_go_and_computed_once_more():
    x, hidden = microdl.ones(3, requires_grad=True), []

    def function(x):
        hidden.append(weakref.ref((doubled := x * 2)._array))
        return doubled.square()

    gc.disable()
    try:
        y = checkpoint(function, x)
        assert hidden[0]() is None
        y.sum().backward()
        assert [each() for each in hidden] == [None, None] and x.grad.tolist() == [8, 8, 8]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("changed", "message"), [("x", "argument"), ("weight", "modified"), ("steps", "different ops")]
)
def test_a_change_before_backward_is_refused(changed, message):
    values = {"x": microdl.ones(2), "weight": microdl.ones(2, requires_grad=True), "steps": microdl.tensor(1)}
    y = checkpoint(lambda x: sum((x + 1) * values["weight"].sin() for _ in range(values["steps"])), values["x"])
    values[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match=message):
        y.sum().backward()


def test_an_option_of_pytorch_does_not_reach_the_function():
    with pytest.raises(NotImplementedError, match="context_fn"):
        checkpoint(lambda x, **ignored: x, microdl.ones(2), context_fn=None)
