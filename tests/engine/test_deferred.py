"""Shortcuts in backward, observers and threads change no gradient."""

import functools
import threading

import pytest

import microdl
import microdl.nn.functional as F
from microdl._engine import Observer, observing


class Nodes(Observer):
    def __init__(self):
        self.names = []

    def node(self, node, proceed):
        self.names.append(node.name())
        return proceed()


ACTIVATIONS = {
    **{
        name: functools.partial(getattr(F, name), inplace=False)
        for name in ["relu", "relu6", "leaky_relu", "elu", "silu"]
    },
    **{f"{name}_": functools.partial(getattr(F, name), inplace=True) for name in ["relu", "relu6", "elu", "silu"]},
    "hardswish_": functools.partial(F.hardswish, inplace=True),
    "falling_": functools.partial(F.leaky_relu, negative_slope=-0.5, inplace=True),
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
NORMS = {
    "BatchNorm": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, True),
    "BatchNormInference": lambda x, weight, bias: F.batch_norm(x, x.new_ones(4), x.new_ones(4), weight, bias),
    "GroupNorm": lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
}


def operands(dtype=microdl.float32):
    microdl.manual_seed(0)
    return [(2 * microdl.randn(shape)).to(dtype).requires_grad_() for shape in ((2, 4, 5, 5), (4,), (4,))]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_norm_takes_the_gradient_of_the_activation_after_it(activation, norm):
    narrow, wide = operands(), operands(microdl.float64)
    narrow[1].detach().numpy()  # a pointer to a parameter is no obstacle
    ours, exact = (ACTIVATIONS[activation](NORMS[norm](*each)).square().sum() for each in (narrow, wide))
    with observing(seen := Nodes()):
        ours.backward()
    exact.backward()
    assert seen.names[2:] == [f"{norm}Backward"]
    for found, expected in zip(narrow, wide, strict=True):
        assert (found.grad - expected.grad).norm() < 1e-5 * expected.grad.norm()


def test_an_activation_in_place_after_a_norm_does_not_copy_its_input():
    normalized = NORMS["BatchNorm"](*operands())
    with microdl.profile() as seen:
        result = F.silu(normalized, inplace=True)
    assert result.requires_grad and [row.op for row in seen.rows] == ["silu"]


def test_an_activation_that_keeps_its_input_sees_a_write_through_data_as_in_pytorch():
    args = operands()
    normalized = NORMS["BatchNorm"](*args)
    loss = F.hardtanh(normalized).sum()
    normalized.data.fill_(2)
    loss.backward()
    assert not args[2].grad.any()


@pytest.mark.parametrize("activation", ["silu_", "gelu", "leaky_relu"])
@pytest.mark.parametrize("use", ["second order", "twice", "checkpoint", "two readers"])
def test_that_input_is_made_again_when_it_is_needed(activation, use):
    def layer(*args):
        normalized = NORMS["BatchNorm"](*args)
        return (2 * normalized if use == "two readers" else 0) + ACTIVATIONS[activation](normalized)

    def gradient(args):
        loss = (microdl.utils.checkpoint.checkpoint(layer, *args) if use == "checkpoint" else layer(*args)).sin().sum()
        if use == "second order":
            loss = microdl.autograd.grad(loss, args[0], create_graph=True)[0].square().sum()
        if use == "twice":
            loss.backward(retain_graph=True)
        loss.backward()
        return args[0].grad

    expected = gradient(operands(microdl.float64))
    assert (gradient(operands()) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("way", ["data", "pointer", "earlier pointer"])
def test_its_slope_is_that_of_the_forward_pass_whatever_changes_unseen(place, way):
    args = operands()
    held = args[place].detach().numpy() if way == "earlier pointer" else None
    normalized = NORMS["BatchNormInference"](*args)
    plain = normalized.detach().double().requires_grad_()
    loss = F.silu(normalized, inplace=True).sum()
    if way == "data":
        args[place].data.add_(1)
    else:
        (args[place].detach().numpy() if held is None else held)[...] += 1
    loss.backward()
    F.silu(plain).sum().backward()
    assert microdl.allclose(args[2].grad, plain.grad.sum((0, 2, 3)).float(), atol=1e-4)


CHANGES = {
    "nothing": lambda y, z, bias: None,
    "data": lambda y, z, bias: z.data[:, 0].zero_(),
    "numpy": lambda y, z, bias: z.detach().numpy().__iadd__(1),
    "new data": lambda y, z, bias: setattr(y, "data", y.data + 1),
    "bias through numpy": lambda y, z, bias: bias.detach().numpy().__isub__(1),
}


@pytest.mark.parametrize("dtype", [microdl.float32, microdl.float64], ids=str)
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_an_idle_hook_changes_no_gradient(change, early, dtype):
    def gradient(hook):
        microdl.manual_seed(0)
        x, bias = microdl.randn(2, 4, 5, 5, dtype=dtype, requires_grad=True), microdl.zeros(4, dtype=dtype)
        y = F.batch_norm(x, None, None, None, bias, training=True)
        if hook:
            y.register_hook(lambda g: None)
        if early:
            CHANGES[change](y, y, bias)
        z = y.relu()
        if not early:
            CHANGES[change](y, z, bias)
        (z * microdl.randn(z.shape)).sum().backward()
        return x.grad

    assert microdl.allclose(gradient(False), gradient(True), atol=1e-4)


def test_a_second_derivative_refuses_a_norm_whose_input_changed_unseen():
    x = microdl.randn(3, 4, requires_grad=True)
    y = x * 1
    loss = F.layer_norm(y, [4]).sin().sum()
    y.detach().numpy()  # looking does no harm
    microdl.autograd.grad(loss, x, create_graph=True)
    y.data[:, 0] += 1
    with pytest.raises(RuntimeError, match=r"layer_norm.*changed"):
        microdl.autograd.grad(loss, x, create_graph=True)


def test_backward_from_four_threads_loses_nothing():
    p = microdl.zeros(300_000, requires_grad=True)
    threads = [threading.Thread(target=lambda: [p.sum().backward() for _ in range(100)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert p.grad.min() == 400


@pytest.mark.parametrize("order", [1, -1])
def test_observers_stack(order):
    x = microdl.zeros(1, requires_grad=True)
    outer, inner = [microdl.autograd.detect_anomaly(), microdl.profile()][::order]
    with pytest.raises(RuntimeError, match="nan"), outer as first, inner as second:
        (x.sqrt() * 0).sum().backward()
    assert "sqrt" in str(first or second) and not microdl.is_anomaly_enabled()


def test_each_output_of_a_function_has_its_own_hooks_and_gradient():
    class Both(microdl.autograd.Function):
        forward = staticmethod(lambda ctx, x: (2 * x, 3 * x))
        backward = staticmethod(lambda ctx, first, second: 2 * first + 3 * second)

    x = microdl.ones(1, requires_grad=True)
    first, second = Both.apply(x)
    second.register_hook(lambda g: 10 * g)
    first.retain_grad()
    total = first + 2 * second
    assert first.grad_fn is second.grad_fn
    assert total.grad_fn.next_functions[1][0].next_functions == ((first.grad_fn, 1),)
    assert [each.item() for each in microdl.autograd.grad(total, [first, second], retain_graph=True)] == [1, 20]
    total.backward()
    assert (x.grad.item(), first.grad.item(), second.grad) == (62, 1, None)


def test_checkpoint_drops_what_a_function_saved():
    class Cube(microdl.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x):
            Cube.calls += 1
            ctx.save_for_backward(x * x)
            return x**3

        backward = staticmethod(lambda ctx, g: 3 * g * ctx.saved_tensors[0])

    x = microdl.tensor(2.0, requires_grad=True)
    microdl.utils.checkpoint.checkpoint(Cube.apply, x).backward()
    assert x.grad == 12 and Cube.calls == 2
