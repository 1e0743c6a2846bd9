"""Views share memory, and strides, addresses and arrays tell the truth, however the kernels laid their results out."""

import copy
import ctypes
import pickle

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F
from microdl._engine import OPS, Observer, observing
from microdl._kernels.cpu import walk


def convolved(*batch):
    return F.conv2d(microdl.randn(*batch, 3, 6, 7), microdl.randn(4, 3, 3, 3))


class Work(Observer):
    """Counts the ops, and the elements that those which are not views produce."""

    ops = elements = 0

    def op(self, op, args, proceed):
        outputs = proceed()
        self.ops += 1
        self.elements += 0 if outputs[0]._is_view() and not op.elementwise else outputs[0].numel()
        return outputs


@pytest.mark.parametrize(
    "make", [lambda: microdl.zeros_like(convolved(2)[0]), lambda: convolved(2)[0] * 2, lambda: convolved().relu()]
)
def test_a_write_through_flatten_lands(make):
    mask = make()
    mask.flatten()[3] = 99
    assert mask[0, 0, 3] == 99


def test_a_write_to_a_contiguous_copy_stays_there():
    scores = convolved(2).permute(0, 2, 3, 1).sigmoid()
    scores.contiguous().zero_()
    assert scores.all()


@pytest.mark.parametrize(
    "escape",
    [
        lambda y: y.numpy(),
        np.asarray,
        np.from_dlpack,
        lambda y: np.ctypeslib.as_array((ctypes.c_float * y.numel()).from_address(y.data_ptr())).reshape(y.shape),
        lambda y: y.as_strided(y.shape, y.stride()).numpy(),
        lambda y: y.view(microdl.int32).numpy().view("float32"),
    ],
)
def test_memory_that_leaves_lies_as_the_strides_say_and_stays_shared(escape):
    y = convolved(2)
    earlier_view, values = y[1, :, 2], y.tolist()
    array = escape(y)
    assert y.is_contiguous() and array.flags.c_contiguous and array.tolist() == values
    earlier_view.fill_(5)
    assert (array[1, :, 2] == 5).all()


def test_only_a_view_that_the_array_cannot_take_settles_it_and_only_once():
    y = convolved(2)
    before = walk.reordered_elements()
    tokens = y.flatten(2).transpose(1, 2)
    heads = tokens.unflatten(2, (2, 2))
    assert y.contiguous() is y and walk.reordered_elements() == before
    flat = y.view(2, -1)
    assert y.view(-1).data_ptr() == flat.data_ptr() == heads.data_ptr() == y.untyped_storage().data_ptr()
    assert walk.reordered_elements() == before + y.numel()
    flat[1, 20 + 7] = 9
    assert heads[1, 7, 0, 1] == 9


def test_view_refuses_what_the_strides_cannot_express():
    with pytest.raises(RuntimeError, match=r"not compatible.*Use reshape"):
        microdl.ones(2, 3).t().view(-1)


EXPRESSIONS = """
x[:, [0, 2, 3]]; x[I]; x[..., I]; x[I, :, I]; x.index_select(1, I); x.index_fill(1, I, 2.0); x.index_put((I,), x[:2])
x.sort(1)[0]; x.sort(1)[1]; x.topk(2, 1)[1]; x.max(1)[0]; x.sum(1, True); x.cumprod(1); x.diff(dim=1)
x.masked_fill(x > 0, 1); T.where(C > 0, x, x); x + C; C + x; x.lerp(C, 0.7); 2**x; x[:, ::2] * 2; x[:, 1:].half()
x[:1].expand_as(x).clone(); x.roll(1, 1); x.rot90(); x.tril(); T.cat([x, C]); T.stack([x, x], 1); x.nonzero()
T.rand_like(x); T.ones_like(x, memory_format=T.contiguous_format); T.tensor(x.numpy()); T.as_tensor(x.numpy())
x.view(-1); x.flatten(2); x.ravel(); x[1, 1:]; x[..., None]; x.diagonal(-1); x.unfold(1, 2, 2); x.contiguous(); x.data
x.to(memory_format=T.contiguous_format); x.as_strided((2, 3), (1, 2), 4); x.view(T.uint8); copy.deepcopy(x[1:])
F.scaled_dot_product_attention(x, x, x); T.einsum("ab...,ab...->ab...", x, x); F.linear(x, T.ones(3, x.shape[-1]))
F.threshold(x, 0, 1); F.dropout(x); F.instance_norm(x); F.rms_norm(x, x.shape[-1:]); F.channel_shuffle(x, 2)
N("conv")(x, W); N("conv_transpose")(x, W); N("max_pool")(x, 2); N("avg_pool")(x, 2); N("adaptive_max_pool")(x, 2)
F.pad(x, (1, 1)); F.pad(x, (-1, 0)); F.pad(x, (1, 1) * (x.ndim - 2), "circular"); F.interpolate(x, scale_factor=2)
"""


@pytest.mark.parametrize("expression", [each.strip() for each in EXPRESSIONS.strip().replace("\n", ";").split(";")])
def test_formulas_give_pytorchs_strides_at_every_rank(expression):
    torch = pytest.importorskip("torch")

    def outcome(T, shape, axes):
        array, rank = np.random.default_rng(0).normal(size=shape).astype("float32"), len(shape) - 2
        x = T.from_numpy(array.transpose(axes).copy()).permute(np.argsort(axes).tolist())
        names = {"T": T, "F": T.nn.functional, "x": x, "C": T.from_numpy(array), "I": T.tensor([0, 1]), "copy": copy}
        names |= {"W": T.ones(4, 4, *[2] * rank), "N": lambda name: getattr(T.nn.functional, f"{name}{rank}d")}
        try:
            y = eval(expression, names)
        except RuntimeError:
            assert ".view" in expression
            return "refused"
        steps = [step for size, step in zip(y.shape, y.stride(), strict=True) if size > 1]
        return steps, y.storage_offset(), y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()

    for shape in (2, 4, 5), (2, 4, 5, 6), (2, 4, 4, 5, 6):
        axes = list(range(len(shape)))
        for order in axes, [0, *axes[2:], 1], axes[1::-1] + axes[2:], axes[::-1]:
            assert outcome(microdl, shape, order) == outcome(torch, shape, order), order


@pytest.mark.parametrize(
    "window", [((5,), (2,), 1), ((2, 2), (1,), 0), ((2,), (-1,), 3), ((2,), (1,), -1), ((-1,), (1,), 0)], ids=str
)
def test_as_strided_stays_inside_the_storage(window):
    microdl.ones(9).as_strided((4,), (2,), 2)  # so that a like call has been checked already
    with pytest.raises(RuntimeError, match=r"as_strided needs|out of bounds"):
        microdl.ones(9).as_strided(*window)


def test_one_element_of_an_expanded_tensor_may_be_written():
    x = microdl.zeros(2)
    x.expand(3, 2)[1, 0] = 4
    assert x.tolist() == [4, 0]


def test_squeeze_in_place_keeps_earlier_views():
    w = microdl.ones(1, 4, requires_grad=True)
    y = w * 1
    part = y[:, :2]
    y.squeeze_(0).mul_(3)
    part.sum().backward()
    assert w.grad.tolist() == [[3, 3, 0, 0]]


def test_a_hook_on_the_base_sees_the_uses_of_a_written_view():
    w = microdl.ones(4, requires_grad=True)
    y = w * 1
    part = y[:2].mul_(3)
    y.register_hook(lambda g: g * 10)
    part.sum().backward()
    assert w.grad.tolist() == [30, 30, 0, 0]


def test_data_shares_the_memory_of_a_flattened_result():
    y, p = convolved(2), microdl.nn.Parameter(microdl.zeros(1))
    p.data = y.view(2, -1)
    y.zero_()
    assert not p.any()


def test_backward_through_a_vector_product_reads_data_that_was_replaced():
    w, u, v = microdl.ones(2, 2, requires_grad=True), microdl.ones(2), microdl.ones(2)
    sigma = u.dot(w.mv(v))
    u.data, v.data = microdl.tensor([1.0, 2.0]), microdl.tensor([3.0, 5.0])
    sigma.backward()
    assert w.grad.tolist() == [[3, 5], [6, 10]]


@pytest.mark.parametrize("make", [lambda: convolved(2), lambda: microdl.randn(2, 4, 4, 5)])
def test_deep_copies_share_memory_as_their_originals_do(make):
    whole = make()
    values = whole.tolist()
    row, copied, flat = copy.deepcopy([whole[1], whole, whole.flatten(2)])
    assert copied.tolist() == values
    row.zero_()
    assert not copied[1].any() and not flat[1].any() and whole.tolist() == values


def test_a_pickle_keeps_the_order_of_the_axes():
    x = convolved(2).permute(2, 0, 3, 1)
    again = pickle.loads(pickle.dumps(x))
    assert again.stride() == x.stride() and again.equal(x)


def test_a_gradient_has_its_tensors_strides_and_one_handed_out_can_be_viewed():
    x = microdl.randn(2, 3, 4, 5).contiguous(memory_format=microdl.channels_last).requires_grad_()
    y = x.transpose(1, 2)
    y.register_hook(lambda g: g.view(-1).view_as(g))
    loss = F.pad(y, (1, 1)).square().sum()
    assert microdl.autograd.grad(loss, x, retain_graph=True)[0].view(2, -1).equal(2 * x.reshape(2, -1))
    loss.backward()
    assert x.grad.stride() == x.stride() == (60, 1, 15, 3)


@pytest.mark.parametrize("tracked", [False, True])
def test_work_grows_with_the_length_of_a_chain_of_views(tracked):
    def work(steps):
        y = microdl.ones(2, 6, requires_grad=tracked) * 1
        with observing(counted := Work()):
            for _ in range(steps):
                y = (y if tracked else y.detach()).view(2, 6)
                y += 1
        assert (y == steps + 1).all()
        return counted.ops

    assert work(200) == 10 * work(20)


def test_writing_each_row_of_flattened_features_touches_only_that_row():
    features = convolved(50).flatten(1)
    expected, before = 2 * features, walk.reordered_elements()
    with observing(counted := Work()):
        for row in range(50):
            features[row] *= 2
    assert features.equal(expected)
    assert counted.elements <= 3 * features.numel() and walk.reordered_elements() == before


def test_any_number_of_distinct_indices_are_one_call():
    x, calls = microdl.arange(4000.0).view(2000, 2).requires_grad_(), OPS["slice"]._calls
    calls.clear()
    total = sum(x[i] + x[i : i + 1][0] for i in range(2000))
    assert len(calls) <= 3
    with observing(counted := Work()):
        total.sum().backward()
    assert (x.grad == 2).all() and counted.elements < 10 * x.numel()
    with pytest.raises(IndexError, match="index 2000 is out of range"):
        x[2000]


def test_a_view_that_was_written_through_a_mask_keeps_its_history_when_its_base_is_detached():
    x = microdl.ones(2, 2, requires_grad=True)
    base = x * 3
    view = base.flatten()
    view[microdl.tensor([True, False, False, False])] = 0
    base.detach_()
    view.sum().backward()
    assert x.grad.tolist() == [[0, 3], [3, 3]]
