"""Each program is run with microdl and with PyTorch as `lib`, and must return the same tree of tensors."""

import numpy as np
import pytest

import microdl as md
from microdl import func
from microdl._tree import leaves_of, rebuilt

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def pair(x, y):
    return (x * y).sin(), (x**2).sum() * y


def scalar(x, y):
    return (x * y).sin().sum() * (x**3).sum()


def network_loss(lib, new):
    """A loss of (parameters, input) through convolutions, batch norm and pooling, with its arguments."""
    nn = lib.nn
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3, track_running_stats=False), nn.Tanh(), nn.MaxPool2d(2),
        nn.ConvTranspose2d(3, 2, 2, stride=2), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, 3),
    )  # fmt: skip
    parameters = {name: new(*each.shape) for name, each in model.named_parameters()}

    def loss(parameters, x):
        return nn.functional.cross_entropy(lib.func.functional_call(model, parameters, x), lib.tensor([0, 2]))

    return loss, parameters, new(2, 2, 4, 4)


@program
def containers_and_aux(lib, new):
    def loss(tree, scale, other, *, shift):
        return (tree["a"] * tree["b"][0] * other).sum() * scale + shift, {"seen": tree["a"] * 2}

    tree, other = {"a": new(3), "b": [new(3), new(2)]}, new(3)
    return [
        transform(loss, argnums=(0, -1), has_aux=True)(tree, 2.0, other, shift=1)
        for transform in (lib.func.grad, lib.func.grad_and_value)
    ]


@program
def products(lib, new):
    x, y = new(3), new(3)
    outputs, pull = lib.func.vjp(pair, x, y)
    return outputs, pull((new(3), new(3))), pull((new(3), new(3))), lib.func.jvp(pair, (x, y), (new(3), new(3)))


@program
def jacobians(lib, new):
    x, y, f = new(2, 3), new(3), lib.func
    with_aux = lambda x, y: ({"value": x * y, "constant": y * 2}, y + 1)  # noqa: E731
    return [(jac(pair, (0, 1))(x, y), jac(with_aux, has_aux=True)(x, y)) for jac in (f.jacrev, f.jacfwd)]


@program
def every_nesting(lib, new):
    x, y, f = new(2), new(2), lib.func
    twice = [outer(inner(scalar))(x, y) for outer in (f.jacrev, f.jacfwd) for inner in (f.grad, f.jacrev, f.jacfwd)]
    return twice, f.hessian(scalar, (0, 1))(x, y), f.jacfwd(f.jacrev(f.jacfwd(scalar)))(x, y)


@program
def nested_calls_do_not_confuse_their_variables(lib, new):
    f, x = lib.func, new()
    in_reverse = f.grad(lambda x: x * f.grad(lambda y: x * y * y)(x))(x)
    forward = f.jvp(lambda x: x * f.jvp(lambda y: x * y * y, (x,), (x,))[1], (x,), (new(),))
    return in_reverse, forward, f.grad(lambda y: x * y)(x)


@program
def with_ordinary_autograd(lib, new):
    x, weight = new(3).requires_grad_(), new(3).requires_grad_()
    gradient = lib.func.grad(lambda x: scalar(x, weight))
    (gradient(x).square().sum() + gradient(x.detach()).sum()).backward()
    with lib.no_grad():
        return x.grad, weight.grad, gradient(x)


@program
def hessian_vector_product(lib, new):
    loss, parameters, x = network_loss(lib, new)
    vector = {name: new(*each.shape) for name, each in parameters.items()}
    gradient = lambda parameters: lib.func.grad(loss)(parameters, x)  # noqa: E731
    return lib.func.jvp(gradient, (parameters,), (vector,)), lib.func.vjp(gradient, parameters)[1](vector)


@program
def gradient_penalty(lib, new):
    loss, parameters, x = network_loss(lib, new)
    return lib.func.grad(lambda p: (lib.func.grad(loss, 1)(p, x).norm() - 1) ** 2)(parameters)


@program
def tied_weights_and_buffers(lib, new):
    layer = lib.nn.Linear(2, 2, bias=False).double()
    model = lib.nn.Sequential(layer, lib.nn.Linear(2, 2, bias=False), lib.nn.BatchNorm1d(2).double())
    model[1].weight = layer.weight
    buffers = {"2.running_mean": new(2), "2.running_var": new(2).abs()}
    output = lib.func.functional_call(model, ({"0.weight": new(2, 2)}, buffers), (new(4, 2),))
    assert model[1].weight is layer.weight and isinstance(layer.weight, lib.nn.Parameter)
    return output, buffers, model[2].running_mean


@program
def autograd_functional(lib, new):
    f, inputs, vectors = lib.autograd.functional, (new(2), new(2)), (new(2), new(2))
    results = [f.jacobian(pair, inputs), f.hessian(scalar, inputs), f.jacobian(lib.exp, inputs[0])]
    results += [f.vjp(pair, inputs, vectors), f.jvp(pair, inputs, vectors), f.vjp(scalar, inputs)]
    results += [f.hvp(scalar, inputs, vectors), f.vhp(scalar, inputs, vectors)]
    x = new(2).requires_grad_()
    return results, f.jacobian(lib.exp, x), f.hessian(lambda x: (x**3).sum(), x, create_graph=True)


@pytest.mark.parametrize("run", PROGRAMS)
def test_matches_pytorch(run):
    def result(lib):
        random = np.random.default_rng(0)
        return run(lib, lambda *shape: lib.tensor(random.standard_normal(shape), dtype=lib.float64))

    ours, theirs = result(md), result(pytest.importorskip("torch"))
    layouts = [rebuilt(tree, [(list(x.shape), x.requires_grad) for x in leaves_of(tree)]) for tree in (ours, theirs)]
    assert layouts[0] == layouts[1]
    for found, expected in zip(leaves_of(ours), leaves_of(theirs), strict=True):
        np.testing.assert_allclose(found.detach().numpy(), expected.detach().numpy(), rtol=1e-8, atol=1e-10)


def test_hessian_vector_product_matches_differences():
    loss, parameters, x = network_loss(md, lambda *shape: md.randn(shape, dtype=md.float64))
    gradient, v = (lambda x: func.grad(loss, 1)(parameters, x)), md.randn_like(x)
    difference = (gradient(x + 1e-6 * v) - gradient(x - 1e-6 * v)) / 2e-6
    assert md.allclose(func.jvp(gradient, (x,), (v,))[1], difference, atol=1e-6)


def test_jacfwd_asks_what_to_do_about_randomness():
    drop, x = md.nn.Dropout(), md.ones(20)
    with pytest.raises(RuntimeError, match="randomness"):
        func.jacfwd(drop)(x)
    jacobian, output = func.jacfwd(lambda x: (drop(x),) * 2, has_aux=True, randomness="same")(x)
    assert md.equal(jacobian, output.diag())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: func.grad(md.sin)(x), "0-d Tensor"),
        (lambda x: func.grad(md.sum)(x.long()), "floating-point"),
        (lambda x: func.grad(md.sum, 1)(x), "argnums"),
        (lambda x: func.grad(md.sum, has_aux=True)(x), r"\(output, aux\)"),
        (lambda x: func.jvp(md.sin, x, x), "tuple of primals"),
        (lambda x: func.jvp(md.sin, (x,), (x[:1],)), "primal's shape"),
        (lambda x: func.jvp(md.ones_like, (x,), (x,), strict=True), "independent"),
        (lambda x: func.vjp(md.sin, x)[1]((x, x)), "structure"),
        (lambda x: func.functional_call(md.nn.Linear(2, 2), {"wieght": x}, x, strict=True), "bias.*wieght"),
        (lambda x: md.autograd.functional.jacobian(lambda a, b: a * 2, (x, x), strict=True), "independent"),
    ],
)
def test_bad_calls_are_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(md.ones(2))
