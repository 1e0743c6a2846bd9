"""Every name that docs/names.md maps from lamp, TensorFlow, Endia and Burn, against its meaning in PyTorch."""

import copy
import gc
import itertools
import weakref

import numpy as np
import pytest

import microdl as md
from microdl import ir, nn

# (microdl, PyTorch if it differs). `m` is the library, F its nn.functional, G its nn.grad; the rest are in `inputs`.
LAMP = [
    *("x + v", "x - v", "x * v", "x / v", "x + 2", "x * 2"),
    *(f"x.{name}()" for name in ("exp", "sin", "cos", "tan", "tanh", "atan", "sigmoid", "relu")),
    *("p.log()", "p.log1p()", "p.pow(1.5)", "p.pow(y)", "x.log_softmax(1)"),
    *("F.leaky_relu(x, 0.1)", "F.gelu(x)", "F.silu(x)", "F.hardswish(3 * x)", "F.softplus(x, 2, 1)"),
    *("F.dropout(x, 0.5, False)", "F.dropout(x, 0.0, True)", "x.minimum(y)", "x.maximum(y)", "x.clamp(-p, p / 2)"),
    *("x.sum()", "b.sum((1, 2), False)", "b.mean((0, 2), True)", "b.var((0, 2), keepdim=True)"),
    ("x.row_sum()", "x.sum(1, True)"),
    ("x.col_sum()", "x.sum(0, True)"),
    ("b.norm(2, (0, 2))", "m.linalg.vector_norm(b, 2, (0, 2))"),
    ("x.standardize([1], 0.1)", "(x - x.mean(1, True)) / (x.var(1, keepdim=True) + 0.1).sqrt()"),
    ("b.squared_frobenius()", "(b * b).sum()"),
    ("x.euclidean_distance(y, 1)", "(x - y).norm(2, 1, True)"),
    *("x.argmax(1, True)", "F.one_hot(i, 5)", "b.transpose(0, 2)", "x.view(2, -1)", "x.reshape(-1, 6)"),
    ("b.t()", "b.transpose(0, 1)"),
    *("b.flatten()", "b.flatten(0, 1)", "v.expand(2, 4)", "v.expand_as(x)", "m.cat([x, y], 1)", "x.select(1, 2)"),
    ("b.flatten_last(2)", "b.flatten(-2)"),
    ("x.slice(1, 1, 4, 2)", "x[:, 1:4:2]"),
    ("x.segment_sum(i, 0, 5)", "x.new_zeros(5, 4).index_add(0, i, x)"),
    ("x.scatter_sum(slots, 0, 5)", "x.new_zeros(5, 4).scatter_add(0, slots, x)"),
    *("x.scatter_add(0, slots, y)", "x.index_select(1, i)", "x.index_add(0, i, y)", "x.index_fill(1, i, 2.0)"),
    *("i.eq(2)", "x.masked_fill(y > 0, 2.0)", "x.masked_select(y > 0)", "a.repeat_interleave(i, 1)"),
    ("x.assign(y)", "y + 0 * x.sum()"),
    *("x.to(m.float16)", "x.to(m.float32)", "m.sparse_coo_tensor(m.stack([i, i]), a[0], (3, 4)).to_dense()"),
    *("a.mm(x)", "b.bmm(b.mT)", "x.cross(y, 0)", "v.diag(1)", "x.diag(-1)", "m.linalg.inv(b[:, :, :3])"),
    *("m.linalg.pinv(x, rtol=1e-5)", "(a @ a.T).logdet()", "m.linalg.cholesky(a @ a.T)"),
    *("x.cholesky_solve(a.tril())", "x.cholesky_solve(a.triu(), True)"),
    ("x.soft_nll(y)", "-(x * y).sum(1, True)"),
    *("F.nll_loss(x, i, v.detach().abs(), ignore_index=0)", "F.mse_loss(x, y)", "F.l1_loss(x, y, reduction='sum')"),
    "F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=v.detach().abs(), reduction='none')",
    *("m.tensor(x.detach().numpy().flatten())", "m.tensor(i.tolist())", "F.conv2d(x2, w2, v, 2, 1, 2, 2)"),
]
TENSORFLOW = [  # tests/nn/test_tf.py goes through the options
    ("tf.conv2d(x2, f, data_format='NCHW')", "F.conv2d(x2, f.permute(3, 2, 0, 1))"),
    (
        "tf.conv2d(x2.movedim(1, -1), f, 2, 'same')",
        "F.conv2d(F.pad(x2, (1, 1, 0, 0)), f.permute(3, 2, 0, 1), None, 2).movedim(1, -1)",
    ),
    ("tf.conv3d(x3, f[None], 1, 'valid', 'NCDHW')", "F.conv3d(x3, f[None].permute(4, 3, 0, 1, 2))"),
    (
        "tf.depthwise_conv2d(x2, f, 1, 'VALID', 'NCHW')",
        "F.conv2d(x2, f.permute(2, 3, 0, 1).reshape(8, 1, 2, 3), groups=4)",
    ),
    *(
        (
            f"tf.{name}_backprop_{part}({x}, {f}, {g}, 1, 'VALID', 'channels_first')",
            f"m.func.vjp(lambda x, f: F.conv{x[1]}d(x, {weight}), {x}, {f})[1]({g})[{place}]",
        )
        for name, x, f, g, weight in [
            ("conv2d", "x2", "f", "x2[:, :2, 1:, 2:]", "f.permute(3, 2, 0, 1)"),
            ("conv3d", "x3", "f[None]", "x3[:, :2, :, 1:, 2:]", "f.permute(4, 3, 0, 1, 2)"),
            ("depthwise_conv2d", "x2", "f[..., :1]", "x2[:, :, 1:, 2:]", "f.permute(2, 3, 0, 1), groups=4"),
        ]
        for place, part in enumerate(["input", "filter"])
    ),
]
SPATIAL = [
    template.format(n=rank)
    for rank in (1, 2, 3)
    for template in (
        "F.conv{n}d(x{n}, w{n}, v, 2, 1, 2, 2)",
        "F.conv_transpose{n}d(x{n}, w{n}, v, 2, 1, 1, 2, 2)",
        "F.max_pool{n}d(x{n}, 2, 1, 1, 2)",
        "F.avg_pool{n}d(x{n}, 3, 1, 1, count_include_pad=False)",
    )
]
ENDIA = [
    *SPATIAL,
    *(
        f"m.func.jvp(lambda x{n}, w{n}: {code}, (x{n}, w{n}), (x{n}.cos(), w{n}.sin()))[1]"
        for code in SPATIAL
        for n in [code[code.index("(") - 2]]
    ),
    "m.func.vjp(lambda x, w: F.conv3d(x, w, groups=2), x3, w3)[1](x3[:, :, 1:, 1:, 1:])[1]",
    *(
        (
            f"F.avg_pool{n}d(x{n}, 2, 1, 1, count_include_pad=False, dilation=2)",
            f"m.div(*(F.conv{n}d(z, m.ones_like(w{n}[:, :1]), None, 1, 1, 2, 4) for z in (x{n}, m.ones_like(x{n}))))",
        )
        for n in (1, 2, 3)
    ),
]
BURN = [
    ("G.conv_transpose2d_weight(x2[..., :3, :2], w2.shape, x2[..., :4], 2, groups=2)",
     "G.conv2d_weight(x2[..., :4], w2.shape, x2[..., :3, :2], 2, groups=2)"),
    ("G.conv_transpose2d_bias(x2)", "x2.sum((0, 2, 3))"),
    ("G.conv_transpose2d_input((2, 4, 3, 2), w2, x2, 1, 0, 2, 2, 1)",
     "F.conv2d(x2, w2, None, 1, 0, 2, 2)[..., :3, :2]"),
    "G.conv2d_input(x2.shape, w2, x2[:, :, 1:, 1:], groups=2)",
]  # fmt: skip
SHAPES = {"x": (3, 4), "y": (3, 4), "p": (3, 4), "v": (4,), "a": (3, 3), "b": (2, 3, 4), "f": (2, 3, 4, 2)}
SHAPES |= {
    "x1": (2, 4, 7),
    "x2": (2, 4, 6, 5),
    "x3": (1, 4, 3, 4, 5),
    "w1": (4, 2, 2),
    "w2": (4, 2, 2, 2),
    "w3": (4, 2, 2, 2, 2),
}


def inputs(m):
    random = np.random.default_rng(0)
    draws = {
        name: random.uniform(0.5, 2, shape) if name == "p" else random.normal(size=shape)
        for name, shape in SHAPES.items()
    }
    floats = {name: m.tensor(values, requires_grad=True) for name, values in draws.items()}
    return floats | {"i": m.tensor([2, 0, 2]), "slots": m.tensor(random.integers(0, 3, (3, 4)))}


def value_and_gradients(m, code):
    tensors = inputs(m)
    result = eval(code, {"m": m, "F": m.nn.functional, "G": m.nn.grad, "tf": nn.tf, **tensors})
    if result.requires_grad:
        result.backward(m.tensor(np.random.default_rng(1).normal(size=result.shape)).to(result.dtype))
    return [
        result.detach().numpy(),
        *(np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in tensors.values()),
    ]


@pytest.mark.parametrize(
    "row", LAMP + TENSORFLOW + ENDIA + BURN, ids=lambda row: row if isinstance(row, str) else row[0]
)
def test_value_and_gradients(row):
    ours, theirs = (row, row) if isinstance(row, str) else row
    expected = value_and_gradients(pytest.importorskip("torch"), theirs)
    for found, wanted in zip(value_and_gradients(md, ours), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-9, strict=True)


@pytest.mark.parametrize("code", SPATIAL)
def test_shapes_need_no_data(code):
    real = inputs(md)
    meta = eval(code, {"F": nn.functional} | {name: each.to("meta") for name, each in real.items()})
    assert meta.is_meta and meta.shape == eval(code, {"F": nn.functional} | real).shape


def test_dropout_and_casts():
    x = md.ones(1000)
    assert set(nn.functional.dropout(x, 0.75, True).tolist()) == {0, 4} and x.to(md.float32) is x


def test_lamps_variables():
    x = nn.Parameter(md.tensor([1.0, 2.0]))
    y = x * x
    assert (x.data.tolist(), x.shape, x.size(), x.requires_grad, x.grad_fn) == ([1, 2], (2,), (2,), True, None)
    assert (x.dtype, x.device.type, x.layout) == (md.float32, "cpu", md.strided) and "requires_grad=True" in repr(x)
    assert y.grad_fn is not None and not y.detach().requires_grad and y.detach().data_ptr() == y.data_ptr()
    leaf = y.with_grad()
    assert leaf.is_leaf and leaf.grad.tolist() == [0, 0] and leaf.data_ptr() == y.data_ptr() and not y.is_leaf
    y.sum().backward()
    assert x.grad.tolist() == [2, 4]
    x.zero_grad()
    md.ones(1).zero_grad()
    assert x.grad.tolist() == [0, 0]


def test_lamps_tape_and_debug():
    x, reports = md.ones(1, requires_grad=True), []
    shared = x.exp()
    root = shared * shared.sin()
    tape = root.tape()
    assert (
        [entry.node for entry in tape[::2]] == [root.grad_fn, shared.grad_fn] and tape[3].node is x and len(tape) == 4
    )
    assert tape[0].inputs == (tape[2].id, tape[1].id) and [entry.id for entry in shared.tape()] == [
        tape[2].id,
        tape[3].id,
    ]
    watched = x.debug(lambda g, has_nan, is_large: reports.append((g.item(), has_nan, is_large)))
    assert not reports and md.equal(watched, x)
    for scale in (1e6, -1e6):
        (watched * scale).backward(retain_graph=True)
    assert reports == [(1e6, False, True), (-1e6, False, False)]


def test_lamps_and_endias_custom_ops():
    double = md.autograd.Op("double", lambda xp, x, y: 2 * x + y, compute_shape=lambda x, y: x, x=lambda g: 2 * g)
    x, y = md.ones(2, requires_grad=True), md.ones(2, requires_grad=True)
    double(x, y).sum().backward()
    assert (x.grad.tolist(), y.grad, double.compute_shape((5,), (5,))) == ([2, 2], None, (5,))


def test_memory_needs_no_scope():
    def failing():
        hidden = md.ones(3, requires_grad=True).exp()
        probes.append(weakref.ref(hidden._array))
        return hidden.sin().view(2)

    probes = []
    gc.disable()
    try:
        try:
            failing()
        except RuntimeError:
            assert probes[0]() is not None
        assert probes[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_burns_records(rank, transposed):
    ones, zeros, new_id = [1] * rank, [0] * rank, itertools.count(3).__next__
    options = (
        ir.ConvTransposeOptions(ones, zeros, zeros, ones, 1) if transposed else ir.ConvOptions(ones, zeros, ones, 1)
    )
    x, weight, bias = (ir.TensorSpec(*each) for each in enumerate([(1, 2, *[5] * rank), (2, 2, *[3] * rank), (2,)]))
    name = f"Conv{'Transpose' * transposed}{rank}d"
    grad = getattr(ir, name).create(x, weight, bias, options, new_id).out
    assert grad == ir.TensorSpec(3, (1, 2, *[7 if transposed else 3] * rank), md.float32, ir.TensorStatus.NotInit)
    records = {
        weight: getattr(ir, f"{name}WeightBackward").create(x, weight, grad, options, new_id),
        bias: getattr(ir, f"{name}BiasBackward").create(x, bias, grad, new_id),
    } | ({} if transposed else {x: getattr(ir, f"{name}XBackward").create(x, weight, grad, options, new_id)})
    for id, (operand, record) in enumerate(records.items(), 4):
        assert (record.out.id, record.out.shape, record.output_grad) == (id, operand.shape, grad)
        assert len({record, copy.copy(record), type(record).from_dict(record.to_dict())}) == 1
