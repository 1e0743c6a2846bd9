import copy

import numpy as np
import pytest

import microdl as md
from microdl.autograd import Op, gradcheck, gradgradcheck

hypot = Op(
    "hypot",
    lambda xp, a, b, scale: scale * xp.hypot(a, b),
    compute_shape=lambda a, b, scale: np.broadcast_shapes(a, b),
    a=lambda g, a, result, scale: g * a * scale**2 / result,
    b=lambda g, b, result, scale: g * b * scale**2 / result,
)


def leaf(*shape):
    return md.randn(*shape, dtype=md.float64, requires_grad=True)


def test_one_declaration_gives_value_shape_and_every_derivative():
    assert hypot(md.tensor(3.0), md.tensor(4.0), scale=2).item() == 10
    assert hypot.compute_shape((2, 1), md.ones(3), 1) == (2, 3)
    assert hypot(md.ones(2, 1, device="meta"), md.ones(3, device="meta"), 1).shape == (2, 3)
    inputs = leaf(2, 1), leaf(3), 1.5
    assert gradcheck(hypot, inputs, check_forward_ad=True)
    assert gradgradcheck(hypot, inputs, check_fwd_over_rev=True)


def test_rules_run_only_where_needed_and_unlisted_inputs_get_nothing():
    op = Op("product", lambda xp, a, b, c: a * b * c, a=lambda g, b, c: g * b * c, b=lambda g: pytest.fail("unneeded"))
    a, b, c = leaf(2), leaf(2).detach(), leaf(2)
    op(a, b, c).sum().backward()
    assert md.equal(a.grad, b * c) and c.grad is None


@pytest.mark.parametrize("name", ["relu", "matmul", "conv"])
def test_a_built_in_name_does_not_bring_its_kernels(name):
    x = md.full((4, 4), -1.0, requires_grad=True)
    y = Op(name, lambda xp, input: 2 * input, input=lambda g: 2 * g)(x)
    y.sum().backward()
    assert (y == -2).all() and (x.grad == 2).all()


def test_tensors_that_the_author_holds_are_left_alone():
    buffer, held = np.ones(3), md.ones(3, dtype=md.float64)
    op = Op("keeper", lambda xp, x: buffer, x=lambda g: held)
    x = leaf(3)
    for _ in range(2):
        (op(x).add_(5) + op(x * 1) + op(x.relu())).sum().backward()
    assert buffer.tolist() == held.tolist() == [1, 1, 1]
    assert md.equal(x.grad, 4 + 2 * (x > 0).double())


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (lambda xp, x: [x], {}, "kernel must return one array, got list"),
        (lambda xp, x: x * 1j, {}, "kernel gave complex128"),
        (lambda xp, x: x[:2], {"compute_shape": lambda x: x}, r"gave shape \(2,\), but its compute_shape \(3,\)"),
        (lambda xp, x: x, {"x": lambda g: 1.0}, "gradient of x must be a Tensor or None, got float"),
        (lambda xp, x: x, {"x": lambda g: g[:2]}, r"gradient of x must have shape \(3,\), got \(2,\)"),
        (lambda xp, x: x, {"y": lambda g: g}, r"rules for \['y'\]"),
        (lambda xp, x: x, {"x": lambda g, out: g}, r"rules read \['out'\]"),
        (lambda xp, x, y: x, {}, r"takes \(x, y\)"),
    ],
)
def test_mistakes_are_named(kernel, options, message):
    with pytest.raises((RuntimeError, TypeError), match=f"mine.*{message}"):
        Op("mine", kernel, **options)(leaf(3)).sum().backward()


def test_a_model_that_holds_an_op_is_copied_after_it_has_run():
    model, x = md.nn.Identity(), md.tensor([3.0], requires_grad=True)
    model.op = hypot
    model.op(x, x + 1, 1).backward()
    assert copy.deepcopy(model).op(x, x + 1, 2).item() == 10
