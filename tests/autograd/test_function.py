import gc
import weakref

import numpy as np
import pytest

import microdl as md
from microdl import func
from microdl.autograd import Function, gradcheck, gradgradcheck
from microdl.autograd.function import once_differentiable


def leaf(*shape):
    return md.randn(*shape, dtype=md.float64, requires_grad=True)


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Polar(Function):
    """Several outputs, one of them saved, one constant and one not a tensor."""

    @staticmethod
    def forward(radius, angle, scale=2.0):
        return scale * radius * angle.cos(), scale * radius * angle.sin(), angle.sign(), "label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[2]
        ctx.save_for_backward(inputs[1], output[0], None, output[1])
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, gx, gy, *others):
        angle, x, _, y = ctx.saved_tensors
        return ctx.scale * (gx * angle.cos() + gy * angle.sin()), gy * x - gx * y, None


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g.neg_()


class ExpInPlace(Exp):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x


class NumpySine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return md.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, g):
        return md.from_numpy(g.detach().numpy() * np.cos(ctx.saved_tensors[0].detach().numpy()))


def write_to_a_slice(x):
    y = x * 2
    ExpInPlace.apply(y[1:])
    return y


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (Exp.apply, [(3,)]),
        (Polar.apply, [(2, 3), (2, 3)]),
        (lambda r, a: Polar.apply(r, a, scale=3.0)[1], [(1,), (3,)]),
        (lambda x: ExpInPlace.apply(x * 2), [(3,)]),
        (write_to_a_slice, [(3,)]),
    ],
)
def test_both_modes_to_second_order(function, shapes):
    inputs = [leaf(*shape) for shape in shapes]
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_forward_mode_nests_through_a_saved_output():
    x = md.randn(3, dtype=md.float64)
    second = func.jacfwd(func.jacfwd(lambda x: Exp.apply(x).sum()))(x)
    assert md.allclose(second, x.exp().diag())


def test_outputs_and_their_nodes():
    x, y, sign, label = Polar.apply(leaf(2), leaf(2))
    assert (x.requires_grad, y.requires_grad, sign.requires_grad, label) == (True, True, False, "label")
    assert x.grad_fn.name() == "PolarBackward"
    with md.no_grad():
        assert not Exp.apply(leaf(2)).requires_grad


def test_an_output_that_aliases_its_input_can_be_written_to():
    x = leaf(3)
    hidden = x * 1
    (Reverse.apply(hidden).mul_(3) + hidden).sum().backward()
    assert x.grad.tolist() == [-2, -2, -2]
    assert md.equal(hidden, x)


def test_context_reports_needs_and_materializes_gradients():
    seen = []

    class Pair(Function):
        @staticmethod
        def forward(ctx, a, b, materialize):
            ctx.set_materialize_grads(materialize)
            return a + b, a - b

        @staticmethod
        def backward(ctx, first, second):
            seen.append((ctx.needs_input_grad, None if second is None else second.tolist()))
            return first, None, None

    for materialize in (True, False):
        Pair.apply(leaf(1), md.ones(1), materialize)[0].backward()
    assert seen == [((True, False, False), [0.0]), ((True, False, False), None)]


def test_saved_tensors_are_guarded_and_freed():
    y = Exp.apply(leaf(2))
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match=r"Exp needs its saved tensor 0 .* modified by an inplace"):
        y.sum().backward()
    y = Exp.apply(leaf(()))
    y.backward()
    with pytest.raises(RuntimeError, match="Exp a second time"):
        y.backward()


def test_graph_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        outputs = Polar.apply(leaf(2), leaf(2))
        probes = [weakref.ref(outputs[0]._array), weakref.ref(outputs[0].grad_fn)]
        del outputs
        assert [probe() for probe in probes] == [None, None]
    finally:
        gc.enable()


def test_a_backward_outside_the_graph_needs_its_own_jvp():
    class WithJvp(NumpySine):
        jvp = NumpySine.backward

    x = leaf(3)
    assert gradcheck(WithJvp.apply, x, check_forward_ad=True)
    assert not gradgradcheck(NumpySine.apply, x, raise_exception=False)
    with pytest.raises(RuntimeError, match="forward mode through NumpySine"):
        func.jvp(NumpySine.apply, (x,), (x,))


def test_once_differentiable_refuses_a_second_order():
    class Once(NumpySine):
        backward = staticmethod(once_differentiable(NumpySine.backward))

    x = leaf(3)
    (gradient,) = md.autograd.grad(Once.apply(x).sum(), x, create_graph=True)
    assert md.allclose(gradient, x.cos())
    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g: g, "must return 2 values, got 1"),
        (lambda g: (g, g), "None for each argument that is not a Tensor"),
        (lambda g: (g[:2], None), r"gradient of argument 0 must have shape \(3,\), got \(2,\)"),
        (lambda g: (g.numpy(), None), "must be a Tensor or None, got ndarray"),
    ],
)
def test_a_wrong_backward_is_named(rule, message):
    class Wrong(Function):
        forward = staticmethod(lambda ctx, x, factor: x * factor)
        backward = staticmethod(lambda ctx, g: rule(g))

    with pytest.raises((RuntimeError, TypeError), match=f"Wrong.*{message}"):
        Wrong.apply(leaf(3), 2).sum().backward()


def test_backward_may_run_another_backward():
    class Recomputed(Function):
        @staticmethod
        def forward(ctx, block, x):
            ctx.block = block
            ctx.save_for_backward(x)
            return block(x)

        @staticmethod
        def backward(ctx, g):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with md.enable_grad():
                md.autograd.backward(ctx.block(x), g)
            return None, x.grad

    x, weight = leaf(3), leaf(3)
    Recomputed.apply(lambda x: x * weight, x).sum().backward()
    assert md.equal(x.grad, weight) and md.equal(weight.grad, x)
