"""Everyday expressions give PyTorch's values, shapes and dtypes, or raise as it does."""

import itertools

import numpy as np
import pytest

import microdl

torch = pytest.importorskip("torch")

EXPRESSIONS = """
[0] * i[2, 0]; t.empty(2, 3, 4, 5, memory_format=t.channels_last).is_contiguous(memory_format=t.channels_last)
x.repeat_interleave(2, -2); m.repeat_interleave(0); x[:, :, :1].prod(2); x.flatten()[:7].prod(); b.prod(1)
isinstance(x, None | t.FloatTensor)
t.histc(x, 5); m.histc(4, -1, 1); t.ones(3).histc(4); x[:0].histc(2); x.histc(2, 1, 0); x.sum().size(0)
t.cosine_similarity(m, x[0]); t.pairwise_distance(m, x[0]); t.conv1d(x, x); x.renorm_(2, 1, 2.5); m[0].renorm(2, 0, 1)
t.tensor([t.ones(1), t.zeros(1)]); t.tensor([np.int64(1), 2.5]); t.tensor([1.0, np.float64(2)]); t.tensor([0, x.sum()])
x[[[0, 1], [1, 2]]]; x[[slice(None), slice(0, 2)]]; x[[t.tensor(0), t.tensor(1)]]; t.where((x > 0).byte(), x, -x)
t.full((300_000,), 0.1).cumsum(0); x.norm(np.int64(3)); x[0].fill_diagonal_(7); x[0, :, :3].addmm_(x[1], x[1].T, beta=2)
t.tensor([1, 2.5]); t.tensor([[True], [False]]); t.tensor(3); t.tensor([]); t.tensor(np.arange(3.0)); t.tensor(range(3))
t.tensor([x[0, 0, 0], x[1, 1, 1]]); t.tensor([np.float32(1)]); t.tensor([np.float64(1), 2.0])
t.tensor([1], dtype=float); t.tensor([np.ones(2), np.ones(2)]); t.as_tensor([1, 2], dtype=t.half)
t.tensor(np.float64(2)); t.tensor([1.9], dtype=t.long); t.Tensor([1, 2]); t.Tensor(2, 3).shape; t.Tensor().shape
t.Tensor(np.ones(2)); t.LongTensor([1, 2]); t.FloatTensor(x.size()).shape; isinstance(x, t.FloatTensor)
isinstance(i, t.FloatTensor); x.type(t.LongTensor); x.type(i.type()); x.type("torch.DoubleTensor"); x.new(2, 3).zero_()
i.new([4]); x.new_ones(2); i.new_full((2,), 3); x.new_tensor([1, 2]); x.new_zeros((1, 2), dtype=t.bool); t.zeros(2, 3)
t.ones((2,), dtype=t.int32); t.zeros(size=(1,)); t.full((2,), 1); t.full([2], True); t.ones(()); t.eye(2, 3)
t.arange(5); t.arange(1, 2, 0.3); t.arange(5, 0, -2); t.arange(0); t.arange(end=3); t.linspace(0, 1, 5)
t.logspace(0, 2, 3); t.zeros_like(x, dtype=t.long); t.ones_like(i); t.full_like(i, 2.7); t.rand_like(x).shape
t.randint(3, (2,)).dtype; t.randint(1, 2, (2,)); t.randint(low=4, high=5, size=(1,)); t.randint(1, size=(2,))
t.randint_like(x, 3, 4); t.randperm(4).sort()[0]; t.normal(x, 0.0); t.normal(2.0, 0.0, (2,)); t.bernoulli(b.float())
x.bernoulli_(1); x.uniform_(2, 2); i.random_(3, 4); i.random_(1); t.multinomial(t.eye(3), 1); x.normal_(1, 0)
t.finfo(t.half).max; t.iinfo(t.int8).min; t.finfo(t.bfloat16).eps; x + i; i / 2; i * 2.5; i // 2; -i % 3; 7 // (i + 9)
2**i.abs(); i**2; b + b; b * 2; b & ~b; b ^ True; 1 - x; i - 0.5; +x; abs(x); x * np.float64(2); np.float32(2) * x
x * x.double().sum(); i * x.sum(); (x.half() * x.sum()).dtype; x + np.ones(4, "float32"); b - b
i.div(2, rounding_mode="trunc"); i.div(-2, rounding_mode="floor"); i.fmod(3); i // 0; x / 0; x.log(); i.sqrt()
i.sigmoid(); x.round(decimals=1); i.floor(); x.frac(); i.sign(); x.log().sign().nan_to_num(); x.addcdiv(x, x, value=2)
x.sub(1, alpha=3); t.add(x, 1, out=x); t.sum(x, 0, out=m); t.tanh(input=x); t.mul(x, other=2); t.max(x, 0, out=(m, i))
t.cat([m], out=m.clone()); x == None; x != None; x == x; i < 0.5; 2 in i; x.ne_(0); t.equal(x, x); x.equal(m)
t.allclose(x, x + 1e-9); t.isclose(i, i + 1); x.clamp(min=0); i.clamp(0.5, 2); x.clamp(1, -1); x.clip(max=m)
x.clamp_(-1, 1); x.clamp(); (x / 0).nan_to_num(posinf=3); t.where(b, 1, 0); t.where(b, 1.0, 0); t.where(b, i, 0.5)
t.where(b); m.where(b, 0); i.masked_fill(b, 2.5); m.masked_fill_(b, -t.inf); x.sum(); i.int().sum(); b.sum(0)
x.sum(axis=1, keepdims=True); x.sum(()); x.sum([0, -1]); x.sum(dtype=t.double); x.sum((0, 0)); x.mean((1, 2)); i.mean()
i.mean(dtype=t.float); x[:0].mean(); x.var(); x.var(False); x.std(1, False, True); x.std(unbiased=False)
t.var_mean(x, 1); t.std_mean(x, dim=0, correction=0); x.norm(); x.norm(1, 0); x.norm(t.inf); x.norm(0)
x.norm(dim=(1, 2), keepdim=True); t.linalg.norm(m); t.linalg.norm(m, 1, 0); t.linalg.vector_norm(x, 3, (0, 1))
t.dist(x, m); i.prod(); x[:0].prod(0); b.cumsum(1); x.max(); i.min(); x.max(1); x.min(dim=-1, keepdim=True).indices
t.max(x, m); x[:0].max(); x.sum().max(0); x.argmax(keepdim=True); b.any(); b.all(1); x.all(); b.any(dim=0, keepdim=True)
i.count_nonzero(); x.median(); x.median(2); m.log().median(); m.kthvalue(2); x.sort(descending=True)
(i // 3).sort(stable=True, descending=True); x.argsort(0); x.topk(2, 1, False); x.topk(9); x.diff(); x.diff(2, 1)
x.view(-1, 4); x.view(x.size(0), -1); x.view(m.shape + (2,)); x.view(5, -1); x.view(-1, -1); x.reshape([4, 6])
t.reshape(x, (-1,)); x.flatten(1); x.sum().flatten(); x.unflatten(2, (2, -1)); x[:1].squeeze(); x[:1, :1].squeeze(1)
x.squeeze(0); x.unsqueeze(-1); x.unsqueeze(4); x.permute((2, 0, 1)); t.permute(x, dims=(1, 0, 2)); x.permute(0, 1); m.T
m.t(); x.mT; x.movedim((0, 1), (2, 0)); x.swapaxes(0, 2); m.expand(2, -1, -1); m[:1].expand_as(x); m.expand(5, 4)
m.expand(4); t.broadcast_tensors(m[0], x); m.tile(2); m.repeat(2); m.repeat(0, 1); x.shape[1:]; x.size(-1); x.size(3)
x.shape.numel(); x.dim(); len(x); t.numel(x); list(m); reversed(m); x.mT.stride(); x[0].is_contiguous()
x.mT.is_contiguous(); x[None].contiguous(memory_format=t.channels_last); x.element_size(); x.sum_to_size(3, 1)
m.unsqueeze_(0).squeeze_(); t.cat([x, x], -1); t.cat((m, i)); t.cat([t.tensor([]), m]); t.cat([x, m]); t.cat([])
t.concat([m, m], axis=1); t.stack([x.sum(), x.max()]); t.stack([m, m[:1]]); t.hstack([m, m]); t.vstack([m[0], m])
x.chunk(3, 2); x.split([1, 2], 1); x.split([1, 1], 1); m.tensor_split(3, 1); x.unbind(1); x.narrow(2, -2, 2)
x.narrow(2, 3, 2); x.select(1, -1); x.flip(0, 1); t.flip(x, [2]); m.roll(5); m.rot90(); x.rot90(-1, (1, 2)); m.rot90(2)
t.meshgrid(m[0], m[:, 0], indexing="xy"); t.meshgrid([m[0], m[1]], indexing="ij"); m.diag(); m[0].diag(1)
m.diag_embed(); m.trace(); m.tril(-1); x[1]; x[-1, 2, 3]; x[2]; x[0, 0, 0, 0]; x[..., None, 1]; x[:, 5:]; x[::-1]
x[np.int64(1)]; x[i[1, 2]]; x[:, i[1, 2] :]; x[()]; x.sum()[None]; x[[1, 0]]; x[[]]; x[:, [0, 2], [1, 3]]
x[[0], :, [1, 2]]; x[0, :, [1, 2]]; x[np.array([1, -1])]; x[range(2), 0]; x[[2]]; x[m]; x[True]; x[False]; x[x > 0]
x[:, b]; x[b]; m[b[:, 0], 1:]; m[[True, False, True]]; x[..., i[:2] % 4]; x[None, [0, 1], ..., [[1], [2]]]
m[(0, 1), (1, 2)]; put(x, 0, 1); put(i, (0, 1), 2.7); put(m, b, 0); put(m, b, m[b] * 2); put(x, (..., [0, 2]), m[:, :2])
put(m, 0, m[None, 1]); put(m, 0, m); put(x, ([0], slice(None), [1, 2]), m[:2, :3]); put(x, x > 9, 1)
put(m, slice(1), i[0]); m.index_put_((i[1] % 2,), x[0, 0], accumulate=True); m.gather(1, i % 4); m.gather(0, i)
m.gather(1, i.float()); m.scatter(1, i[:, :1] % 4, 1); m.scatter_(1, i[:, :1] % 4, value=2); m.take(i)
m.scatter_add_(0, i % 3, m.clone()); m.index_select(0, i[0]); m.index_copy(0, i[1, 1:3], m[1:])
m.take_along_dim(i[:1] % 4, 1); m.index_fill_(1, i[1], 0); b.nonzero(); i.nonzero(as_tuple=True); x.masked_select(b)
x.relu().nonzero(); x[0, 0, 0].nonzero(); (x[0, 0, 0] * 0).nonzero(); x[:, :0].nonzero(); x.log().nonzero(as_tuple=True)
m.repeat_interleave(2); (i // 2).unique(return_counts=True); i.abs().flatten().bincount(); x @ m.T; m[0] @ m[1]
m[:, 0] @ x; x @ x; m.mm(m.T); x.mm(m.T); x.bmm(x.mT); m.mv(m[0]); m[0].outer(m[1]); i @ i.T; m @ m.double().T
t.addmm(m[0, :3], m, m.T, beta=2, alpha=3); t.baddbmm(x[..., :3], x, x.mT); t.linalg.cross(m.T, m.T.flip(0))
t.linalg.pinv(m); t.zeros(2, 2).inverse(); t.einsum("ij,kj", m, m); t.einsum("ii", m[:, :3])
t.einsum("...j,ij->...i", x, m); t.einsum("bij->jb", [x]); t.einsum("ij,jk,kl->li", m, m.T, m)
t.einsum("bij,bij->b", x, x[:1]); t.einsum("ij,ij->k", m, m); t.einsum("ij,jk", m, m); t.einsum("i,j", m[0], m[1])
t.linalg.cholesky(-t.eye(2)); x.to(t.int8); x.to("cpu", t.double); x.to(i)
x.to(device=t.device("cpu"), non_blocking=True) is x; x.float() is x; x.to(x.dtype, copy=True) is x; x.bool()
x.type_as(i); m.copy_(i[0]); m.copy_(x); i.fill_(2.5); m.fill_(x.sum()); x.sum().item(); x.item(); i.tolist()
int(x.max()); bool(x); f"{x.sum():.3f}"; f"{i.max()}"; np.asarray(x); np.exp(x); np.from_dlpack(x)
t.from_dlpack(np.ones(2)); "abc"[i[1, 2]]; x.requires_grad_().numpy(); i.requires_grad_(); x.requires_grad_().is_leaf
(x.requires_grad_() * 2).is_leaf; x.requires_grad_().long().requires_grad; str(x.device); repr(m); repr(i); repr(b)
repr(t.ones(2)); repr(x.sum()); repr(m[0] * 1e9); repr(t.zeros(2000)).split(); repr(t.ones(1, requires_grad=True))
repr(t.zeros(0, 2)); t.sparse_coo_tensor([[0, 1, 0], [2, 0, 2]], [1.0, 2.0, 3.0], (2, 3), **quiet).to_dense()
m.add_(-2, m * m); t.sub(m, 3, m); m.addcmul_(2, m, m); m.addcdiv(2, m, m); m.resize_(2, 2); m.resize_as_(x)[0]
x.quantile(0.3); x.quantile(t.tensor([0.1, 0.5]), 1, True); x.quantile(0.4, -1, interpolation="midpoint"); x.quantile(2)
m.log().quantile(0.1, 0); t.cdist(x, m, 1); m.fliplr(); t.flipud(m); x.get_device(); t.nn.functional.relu6(i * 2)
"""
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def put(tensor, key, value):
    tensor[key] = value
    return tensor


def evaluate(t, expression):
    x = t.tensor(np.random.default_rng(0).normal(size=(2, 3, 4)), dtype=t.float32)
    i = t.arange(-5, 7).view(3, 4)
    quiet = {"check_invariants": True} if t is torch else {}
    return eval(
        expression, {"t": t, "np": np, "put": put, "x": x, "m": x[1] * 1, "i": i, "b": i % 3 == 0, "quiet": quiet}
    )


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.shape, ours.dtype.name) == (theirs.shape, str(theirs.dtype).removeprefix("torch."))
        assert_same(ours.detach().double().numpy(), theirs.detach().double().numpy())
    elif isinstance(theirs, (tuple, list)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, (float, np.ndarray)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
    elif isinstance(theirs, torch.dtype):
        assert f"torch.{ours.name}" == str(theirs)
    else:
        assert ours == theirs


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("expression", [each for line in EXPRESSIONS.strip().splitlines() for each in line.split("; ")])
def test_expression(expression):
    try:
        expected = evaluate(torch, expression)
    except REFUSALS:
        with pytest.raises(REFUSALS):
            evaluate(microdl, expression)
    else:
        assert_same(evaluate(microdl, expression), expected)


def test_type_promotion():
    for first, second in itertools.product(DTYPES, repeat=2):
        for other in (f"t.ones(2, dtype=t.{second})", f"t.ones((), dtype=t.{second})", "True", "2", "2.5"):
            for operator in ("*", "/", "<"):
                expression = f"t.ones(2, dtype=t.{first}) {operator} {other}"
                assert_same(eval(expression, {"t": microdl}), eval(expression, {"t": torch}))
