"""The functions that are formulas over other ops, beside PyTorch's. `x(*shape)` makes a tensor with a gradient."""

import itertools
import math

import numpy as np
import pytest

import microdl
from tests.parity import agree

CALLS = """
fw.aminmax(x(2, 3)), fw.aminmax(x(2, 3), dim=1, keepdim=True).max
fw.arange(-0.9, 2.1, 2.0, dtype=fw.int64), fw.arange(0, 10, 2.5, dtype=fw.int32), fw.arange(0.5, 4.2, dtype=fw.int64)
fw.linspace(4.3, 1, 7, dtype=fw.int64), fw.linspace(-2.7, 5.9, 7, dtype=fw.int64), fw.logspace(2.5, 0, 3, dtype=fw.long)
fw.baddbmm(t([7]), t([[[2]]]), t([[[3]]]), beta=1.5, alpha=2.5), t([[True, True]]).sum_to_size(1), t([True]).square()
fw.diff(x(3), 0, 0, x(1)), fw.diff(t([True, False, False])), x(1, 1).squeeze(()), fw.bincount(t([1, 1]), t([2, 3]))
fw.cdist(x(2, 3), x(4, 3), 2, "donot_use_mm_for_euclid_dist"), x(2, 3, 4).norm("nuc", (0, 2), True)
x(2, 3).take_along_dim(t([[-1, 0]]), 1), t([True, False]).logsumexp(0), t([True, False]).isclose(t([True, True]))
la.pinv(x(3, 3).detach(), hermitian=True), (x(4) * 9).div_(x(), rounding_mode="trunc"), x(5).tensor_split(t(2))
(lambda a: la.pinv(a + a.T + 9 * fw.eye(3), hermitian=True))(x(3, 3)), t(True).sum_to_size(())
[fw.nn.functional.grid_sample(x(2, 2, 4, 3), x(2, 3, 2, 2), "bicubic", *each) for each in product(PADDINGS, BOTH)]
x().gather(0, t(0)), x().gather(-1, t([0, 0])), x(3).gather(0, t(2)), x(3).scatter(0, t(1), 2.5)
x().scatter(0, t(0), x()), x().scatter_add(-1, t(0), x()), x().scatter_add(0, t([0, 0]), x(2))
x(3).scatter(0, t([1]), x()).detach()
fw.atleast_1d(x()), fw.atleast_2d(x(3), x()), fw.atleast_3d([x(3), x(2, 3), x(), x(1, 2, 1, 2)])
fw.bitwise_left_shift(t([1, -3]), 2), fw.bitwise_right_shift(t([64, -7]), t([3, 1]))
fw.broadcast_shapes((2, 1), 3, ()), fw.broadcast_shapes()
fw.bucketize(t([[0.5, 1, nan], [-inf, 3, 9]]), t([1, 1, 3])), fw.bucketize(1, t([1, 1, 3]), right=True, out_int32=True)
fw.searchsorted(x(2, 7).detach().sort().values, x(2, 3).detach()), fw.searchsorted(t([1.0])[:0], t([2]))
fw.searchsorted(t([5, 1, 3]), t([3, 6]), side="right", sorter=t([1, 2, 0]))
fw.cov(x(3, 5)), fw.cov(x(4), correction=0), fw.cov(x(2, 3), fweights=t([1, 3, 2]), aweights=t([0.5, 1, 2]).double())
fw.cummax(x(7, 2), 0), fw.cummax(t([1, 3, 3, 2, nan, 5, nan]), -1), fw.cummax(x(), 0), fw.cummax(x(2, 0), 1)
fw.deg2rad(x(2)), fw.rad2deg(x(2)), fw.logit(x(5).sigmoid()), fw.logit(x(9), 0.2)
fw.fmax(run.leaf([1, nan, 2, nan]), run.leaf([1, 0, nan, nan])), fw.fmin(x(2, 3), run.leaf([nan, 0, 1]))
fw.hypot(run.leaf([3e200]), run.leaf([4e200])) / 1e200, fw.lgamma(x(4)), fw.lgamma(t([-inf, 0, nan]))
fw.isin(t([[1, nan], [4, inf]]), t([4, nan, 1, 1])), fw.isin(2, t([1, 2])), fw.isin(t([1, 2]), 1.5, invert=True)
fw.isneginf(t([-inf, inf, nan, 0])), fw.isposinf(t([-inf, inf, nan, 0])), fw.isposinf(t([1])), fw.isin(1, t([1])[:0])
fw.masked_scatter(x(2, 3), t([True, False, True]), x(3, 2)), fw.masked_scatter(x(1), t([False, False]), x(0))
fw.nansum(run.leaf([[1, nan], [2, 4]]), 1), fw.nanmean(run.leaf([[1, nan], [2, 4]]), 0, True), fw.nanmean(t([nan]))
[fw.scatter_reduce(x(2, 3), 1, t([[0, 0, 2], [1, 1, 1]]), x(3, 4)[:2, :3], how) for how in REDUCTIONS]
[fw.scatter_reduce(x(3), 0, t([0, 0, 2]), run.leaf([-1, -1, 2]), how, include_self=False) for how in REDUCTIONS]
[fw.scatter_reduce(t([7, 7, 7]), 0, t([0, 0, 2]), t([-1, -4, 2]), how, include_self=False) for how in REDUCTIONS]
fw.split_with_sizes(x(2, 3), [1, 2], 1), fw.tril_indices(3, 4, -1), fw.triu_indices(3, 2, dtype=fw.int32)
fw.tensordot(x(2, 3, 4), x(3, 4, 2)), fw.tensordot(x(2, 3, 4), x(4, 5, 2), ([-1, 0], [0, 2]))
fw.trapezoid(x(2, 4), dx=0.5), fw.trapezoid(x(4, 2), x(4), dim=0), fw.trapz(x(2, 3, 4), x(3, 4), dim=1)
fw.unique_consecutive(t([[1, 1], [2, 1]]), True, True), fw.tensordot(x(2), x(3), 0)
fw.unique_consecutive(t([[1, 1, 2], [0, 0, 0]]), return_inverse=True, dim=1)
[la.matrix_norm(x(3, 2, 4), order, (2, 0), True) for order in ("fro", "nuc", 1, -1, 2, -2, inf, -inf)]
la.norm(x(2, 3), 2), la.norm(x(2, 3)), la.norm(x(2, 3), 1, 0), la.svdvals(x(2, 3, 4)), la.svdvals(run.leaf(np.eye(2)))
la.solve(x(2, 3, 3), x(2, 3)), la.solve(x(3, 3), x(2, 3, 1)), la.solve(x(3, 3), x(2, 3), left=False)
[la.solve_triangular(x(3, 3), x(3, 3), upper=flag, left=flag, unitriangular=not flag) for flag in (False, True)]
la.lstsq(x(5, 2), x(5)), la.lstsq(x(2, 2, 4), x(2, 2, 3), driver="gels").solution
la.lstsq(x(5, 2).detach(), x(5, 3).detach(), driver="gelsd")
la.lstsq(fw.ones(3, 2).double(), x(3, 1).detach(), driver="gelss")
la.qr(x(2, 4, 3)), la.qr(x(2, 4), "complete"), la.qr(x(4, 2).detach(), "complete"), la.qr(x(3, 2).detach(), "r")
[each.abs() for each in (*la.svd(x(2, 4, 3), False), *fw.svd(x(2, 5)))], [each.shape for each in la.svd(x(2, 5))]
fw.svd(x(3, 2), compute_uv=False)
run.F.upsample_nearest(x(1, 2, 3), 5), run.F.upsample_bilinear(x(1, 1, 2, 3), scale_factor=2)
run.F.gaussian_nll_loss(x(3), x(3), 0.5)
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", CALLS.strip().splitlines())
def test_it_agrees_with_pytorch(code):
    def program(run):
        names = {"run": run, "fw": run.fw, "la": run.fw.linalg, "x": run.normal, "t": run.fw.tensor, "np": np}
        names |= {"product": itertools.product, "PADDINGS": ("zeros", "border", "reflection"), "BOTH": (False, True)}
        return eval(code, names | {"nan": math.nan, "inf": math.inf, "REDUCTIONS": ("sum", "mean", "amax", "amin")})

    agree(program)


@pytest.mark.parametrize("dtype", [microdl.float16, microdl.bfloat16])
@pytest.mark.parametrize(
    "code",
    [
        "a.addmm(b, c, beta=3.4, alpha=-4.7)", "a[None].baddbmm(b[None], c[None], beta=3.4)", "a.lerp(b, c)",
        "a.addcmul(b, c, value=0.3)", "a.addcdiv(b, c)", "a.clone().addcmul_(0.3, b, c)", "a[:6].cumprod(0)",
        "a[:6].prod(0)", "a.logsumexp(0)", "a.renorm(2, 0, 1)", "F.glu(a)", "F.selu(a)", "F.mish(a.clone(), True)",
        "F.celu(a, 0.7)", "F.softsign(a)", "F.tanhshrink(a)", "F.poisson_nll_loss(a, b, reduction='none')",
        "F.gaussian_nll_loss(a, b, c.abs(), eps=0, reduction='none')", "a.lerp(b, microdl.tensor(0.25))",
    ],
)  # fmt: skip
def test_a_formula_of_16_bit_floats_rounds_once(code, dtype):
    microdl.manual_seed(0)
    operands = {name: microdl.randn(32, 32).to(dtype) for name in "abc"}
    names = {"F": microdl.nn.functional, "microdl": microdl}
    found = eval(code, names | operands)
    exact = eval(code, names | {name: each.double() for name, each in operands.items()})
    assert found.dtype is dtype and (found == exact.to(dtype)).float().mean() > 0.96


@pytest.mark.parametrize("dtype", [microdl.float32, microdl.float64])
@pytest.mark.parametrize("weight", [0.25, 0.75, [0.25], [0.75]])
def test_lerp_passes_an_infinite_gradient_to_both_ends(weight, dtype):
    start, end = (microdl.tensor([each], dtype=dtype, requires_grad=True) for each in (1.0, 2.0))
    weight = microdl.tensor(weight, dtype=dtype) if isinstance(weight, list) else weight
    start.lerp(end, weight).backward(microdl.tensor([math.inf]))
    assert start.grad.item() == end.grad.item() == math.inf


@pytest.mark.parametrize("dtype", [microdl.float32, microdl.float64])
def test_lerp_reaches_each_end_exactly(dtype):
    start, end = microdl.tensor([[1e20, 0.1], [0.1, 1e20]], dtype=dtype)
    assert start.lerp(end, microdl.tensor([1, 0], dtype=dtype)).equal(microdl.stack([end[0], start[1]]))
    assert start.lerp(end, 1).equal(end) and start.lerp(end, 0).equal(start)


def test_a_sparse_tensor_has_the_dense_methods_that_write_nothing():
    sparse = microdl.eye(2).to_sparse()
    assert sparse.sum(0).tolist() == [1, 1] and not hasattr(sparse, "add_")


def test_a_function_of_the_real_pytorch_says_so():
    torch = pytest.importorskip("torch")
    for tensor in (microdl.ones(2), microdl.nn.Parameter(microdl.ones(2))):
        with pytest.raises(TypeError, match="PyTorch's gelu got a microdl Tensor"):
            torch.nn.functional.gelu(tensor)


def test_gumbel_softmax_draws_in_proportion_and_has_a_gradient():
    logits = microdl.tensor([0.2, 0.8]).log().repeat(5000, 1).requires_grad_()
    draws = microdl.nn.functional.gumbel_softmax(logits, 0.5, hard=True)
    assert set(draws.flatten().tolist()) == {0, 1} and draws.mean(0).tolist() == pytest.approx([0.2, 0.8], abs=0.02)
    draws[:, 0].sum().backward()
    assert logits.grad[:, 0].mean() > 0 > logits.grad[:, 1].mean()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("fw.linalg.solve(x * 0, x)", "singular"),
        ("fw.linalg.solve(x, x[:1])", r"solve needs shapes"),
        ("fw.linalg.svd(x / 0)", "not finite"),
        ("fw.linalg.qr(x[:, :1].requires_grad_(), 'complete').Q.sum().backward()", "mode='reduced'"),
        ("fw.linalg.norm(x, 3)", "got 3"),
        ("fw.masked_scatter(x, x > 0, x[0])", "needs 4 elements for its mask, got 2"),
        ("fw.scatter_reduce(x, 0, x.long(), x, 'prod')", "got 'prod'"),
        ("fw.scatter_reduce(x, 0, x.long() * 2, x, 'amax')", "out of range"),
        ("fw.searchsorted(x, x[0])", "one for each row"),
        ("fw.cov(x, fweights=x[0])", "2 integers"),
        ("fw.tensordot(x, x, 3)", "cannot sum 3 axes"),
        ("fw.nn.functional.gaussian_nll_loss(x, x, -x)", "at least 0, got -1"),
    ],
)
def test_bad_arguments(code, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        eval(code, {"fw": microdl, "x": microdl.ones(2, 2)})
