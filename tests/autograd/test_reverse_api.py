import pytest

import microdl as md
from microdl import autograd


def leaf(*values):
    return md.tensor(values, dtype=md.float64, requires_grad=True)


def test_grad_and_backward_take_several_outputs():
    x, y = leaf(1, 2), leaf(3, 4)
    outputs, seeds = [(x * y).sum(), x**2], [None, md.tensor([1.0, 10.0])]
    gradients = autograd.grad(outputs, iter([x, y]), seeds, retain_graph=True)
    assert [each.tolist() for each in gradients] == [[5, 44], [1, 2]] and x.grad is None
    autograd.backward(outputs, seeds, inputs=[x])
    assert x.grad.tolist() == [5, 44] and y.grad is None


def test_grad_of_unused_inputs():
    x, unused = leaf(1), leaf(2)
    with pytest.raises(RuntimeError, match=r"input 1 .* allow_unused"):
        autograd.grad(x * 2, [x, unused])
    assert autograd.grad(x * 2, unused, allow_unused=True) == (None,)
    assert autograd.grad(x * 2, unused, materialize_grads=True)[0].tolist() == [0]
    with pytest.raises(RuntimeError, match="does not require grad"):
        autograd.grad(x * 2, md.ones(1))


def test_gradients_can_be_batched_and_written_to():
    x = leaf(1, 2)
    assert autograd.grad(x**2, x, md.eye(2), is_grads_batched=True)[0].tolist() == [[2, 0], [0, 4]]
    assert autograd.grad(x.sum(), x)[0].mul_(2).tolist() == [2, 2]


def test_variable_is_a_detached_tensor():
    x = leaf(1)
    assert not autograd.Variable(x).requires_grad and autograd.Variable(x * 2, requires_grad=True).is_leaf
    assert isinstance(x, autograd.Variable) and not isinstance(1, autograd.Variable)


def test_anomaly_detection_points_at_the_forward_line():
    x = leaf(0)
    with autograd.detect_anomaly(), pytest.raises(RuntimeError, match="'SqrtBackward' returned nan") as error:
        root = x.sqrt()
        (root * 0).backward()
    assert "root = x.sqrt()" in error.value.__notes__[0]
    autograd.set_detect_anomaly(True)
    assert md.is_anomaly_enabled()
    autograd.set_detect_anomaly(False)
    (x.sqrt() * 0).backward()
    assert x.grad.isnan().all()


def test_gradcheck_finds_and_locates_a_wrong_entry():
    wrong = autograd.Op("wrong", lambda xp, x: x**2, x=lambda g, x: g * x * md.tensor([2.0, 3.0]))
    x = leaf(1, 2)
    with pytest.raises(autograd.GradcheckError, match=r"input 1: d output\[1\] / d input\[1\] is 6 by backward but 4"):
        autograd.gradcheck(lambda _, x: wrong(x), (None, x))
    assert not autograd.gradcheck(wrong, x, check_backward_ad=False, check_forward_ad=True, raise_exception=False)
    assert not autograd.gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    assert x.tolist() == [1, 2]


def test_gradcheck_reaches_parameters_through_their_module():
    layer = md.nn.Linear(2, 2).double()
    assert autograd.gradcheck(lambda x, *_: layer(x), (leaf(1, 2), *layer.parameters()))


def test_gradgradcheck_finds_a_rule_that_is_right_only_once():
    square = autograd.Op("square", lambda xp, x: x**2, x=lambda g, x: 2 * g * x.detach())
    assert autograd.gradcheck(square, leaf(1, 2))
    assert not autograd.gradgradcheck(square, leaf(1, 2), raise_exception=False)
