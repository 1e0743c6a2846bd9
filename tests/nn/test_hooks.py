import pytest

import microdl
from microdl import nn


class Product(nn.Module):
    def forward(self, x, y, scale=1):
        return x * y * scale, x + y


def leaf(*values):
    return microdl.tensor(values, requires_grad=True)


def test_forward_hooks_change_inputs_and_outputs_in_order_until_removed():
    layer = nn.Identity()
    handles = [
        layer.register_forward_pre_hook(lambda module, args: args[0] + "a"),
        layer.register_forward_pre_hook(lambda module, args: (args[0] + "b",), prepend=True),
        layer.register_forward_hook(lambda module, args, output: output + "c"),
        layer.register_forward_hook(lambda module, args, output: None),
        layer.register_forward_hook(lambda module, args, output: output + "d", prepend=True),
    ]
    assert layer("") == "badc" and layer.forward("") == ""
    for handle in handles:
        handle.remove()
    assert layer("") == ""


def test_hooks_may_see_keywords():
    layer = Product()
    layer.register_forward_pre_hook(lambda module, args, kwargs: (args, {**kwargs, "scale": 10}), with_kwargs=True)
    layer.register_forward_hook(lambda module, args, kwargs, output: (output[0], kwargs), with_kwargs=True)
    assert layer(2, y=3) == (60, {"y": 3, "scale": 10})


def test_only_an_always_call_hook_runs_after_a_failure():
    layer, calls = Product(), []
    layer.register_forward_hook(lambda *_: calls.append("usual"))
    layer.register_forward_hook(lambda *_: calls.append("always"), always_call=True)
    with pytest.raises(TypeError):
        layer(None, None)
    assert calls == ["always"]


def as_lists(gradients):
    return [None if each is None else each.tolist() for each in gradients]


def test_a_backward_hook_gets_a_gradient_for_each_argument_and_output():
    layer, seen = Product(), []
    layer.register_full_backward_hook(lambda module, *both: seen.append([as_lists(each) for each in both]))
    x, y = leaf(2.0), leaf(3.0)
    (layer(x, y, 10)[0] + x).backward()
    assert seen == [[[[30], [20], None], [[1], None]]] and x.grad == 31
    with microdl.no_grad():
        assert not layer(x, y)[0].requires_grad


def test_backward_hooks_change_gradients():
    layer, x = nn.Identity(), leaf(1.0)
    layer.register_full_backward_pre_hook(lambda module, grad_output: (grad_output[0] * 2,))
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: (grad_input[0] + grad_output[0] * 10,))
    layer(x).backward()
    assert x.grad == 22
    layer.register_full_backward_hook(lambda *_: ())
    with pytest.raises(RuntimeError, match="Identity must return None or a tuple of 1"):
        layer(x).backward()


def test_a_first_layers_hook_runs_though_its_input_needs_no_gradient():
    layer, seen = nn.Linear(2, 1), []
    layer.register_full_backward_hook(lambda module, *both: seen.append([as_lists(each) for each in both]))
    layer(microdl.ones(2)).mul_(5).backward()
    assert seen == [[[None], [[5]]]] and layer.bias.grad == 5


def test_guided_backpropagation_through_an_in_place_relu():
    relu, x = nn.ReLU(inplace=True), leaf(-1.0, 2.0, 3.0)
    relu.register_backward_hook(lambda module, grad_input, grad_output: (grad_input[0].clamp(min=0),))
    hidden = x * 1
    relu(hidden).backward(microdl.tensor([1.0, -1.0, 4.0]))
    assert x.grad.tolist() == [0, 0, 4] and hidden.tolist() == [0, 2, 3]


def test_a_hooked_layer_has_second_derivatives():
    layer, x = Product(), leaf(3.0)
    layer.register_full_backward_hook(lambda *_: None)
    (slope,) = microdl.autograd.grad(layer(x, x)[0], x, create_graph=True)
    slope.backward()
    assert slope == 6 and x.grad == 2
