"""Shortcuts in backward, observers and threads change no gradient."""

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


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("activation", [F.relu, F.relu6])
def test_a_norm_takes_the_gradient_of_the_activation_after_it(activation, inplace):
    x = microdl.randn(2, 4, 5, 5, requires_grad=True)
    loss = activation(F.batch_norm(x, None, None, training=True), inplace).sum()
    with observing(seen := Nodes()):
        loss.backward()
    assert seen.names == ["SumBackward", "BatchNormBackward"]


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
