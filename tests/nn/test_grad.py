import pytest

import microdl as md
from microdl import nn
from microdl.autograd import gradcheck

KINDS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


def problem(name, space):
    """An input, a weight, a bias and options. The output padding is more than the stride, which is the hard case."""
    rank, transposed = int(name[-2]), "transpose" in name
    options = {"stride": (1, 2, 3)[:rank], "padding": 1, "dilation": (3, 2, 1)[:rank], "groups": 2}
    options |= {"output_padding": (2, 1, 1)[:rank]} if transposed else {}
    shapes = (2, 2, *space[:rank]), (*((2, 2) if transposed else (4, 1)), *[2] * rank), (4,)
    return *(md.randn(shape, dtype=md.float64) for shape in shapes), options


@pytest.mark.parametrize("name", KINDS)
def test_against_pytorchs_autograd(name):
    torch = pytest.importorskip("torch")
    x, weight, bias, options = problem(name, (5, 6, 4))
    leaves = [torch.tensor(each.numpy(), requires_grad=True) for each in (x, weight, bias)]
    output = getattr(torch.nn.functional, name)(*leaves, **options)
    g = md.randn(*output.shape, dtype=md.float64)
    found = (
        getattr(nn.grad, f"{name}_input")(x.shape, weight, g, **options),
        getattr(nn.grad, f"{name}_weight")(x, list(weight.shape), g, **options),
        getattr(nn.grad, f"{name}_bias")(g),
    )
    for ours, theirs in zip(found, torch.autograd.grad(output, leaves, torch.tensor(g.numpy())), strict=True):
        assert ours.shape == theirs.shape and md.allclose(ours, md.tensor(theirs.numpy()))


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_they_are_differentiable(name):
    x, weight, _, options = problem(name, (3,))
    g = md.randn_like(getattr(nn.functional, name)(x, weight, **options))

    def both(x, weight, g):
        of_input, of_weight = getattr(nn.grad, f"{name}_input"), getattr(nn.grad, f"{name}_weight")
        return of_input(x.shape, weight, g, **options), of_weight(x, weight.shape, g, **options)

    assert gradcheck(both, [each.requires_grad_() for each in (x, weight, g)], check_forward_ad=True)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_a_gradient_that_does_not_fit_is_named(name):
    x, weight, _, options = problem(name, (5, 6))
    with pytest.raises(ValueError, match=rf"{name}.* gradient to be .*, got \(2, 4, 9, 9\)"):
        getattr(nn.grad, f"{name}_weight")(x, weight.shape, md.ones(2, 4, 9, 9).double(), **options)
