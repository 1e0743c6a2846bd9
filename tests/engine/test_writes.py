"""In-place code gives PyTorch's result or a clear error, whatever the order of the memory."""

import random

import numpy as np
import pytest

import microdl
from microdl._engine import relaid

VIEWS = [
    lambda x, r: x.view(-1),
    lambda x, r: x.reshape(len(x), -1),
    lambda x, r: x.flatten(r.randrange(x.ndim)),
    lambda x, r: x.transpose(r.randrange(x.ndim), -1),
    lambda x, r: x.movedim(0, -1),
    lambda x, r: x[None],
    lambda x, r: x[r.randrange(len(x))] if x.ndim > 1 else x,
    lambda x, r: x[..., ::2],
    lambda x, r: x.chunk(2, r.randrange(x.ndim))[-1],
    lambda x, r: x.diagonal(0, 0, 1),
    lambda x, r: x.contiguous(),
    lambda x, r: x.detach(),
]
WRITES = [
    lambda x, w: x.mul_(w),
    lambda x, w: x.add_(w * w, alpha=2),
    lambda x, w: x.add_(x),
    lambda x, w: x.relu_(),
    lambda x, w: x.clamp_(-1, 1),
    lambda x, w: x.lerp_(x.flip(0), 0.25),
    lambda x, w: x.copy_(x.flip(-1) * w),
    lambda x, w: x.__setitem__(0, w),
    lambda x, w: x.__setitem__(x > 0.7, 0.5),
    lambda x, w: x.__setitem__([-1], x[:1] * 3),
    lambda x, w: x.data.add_(1),
    lambda x, w: x[-1].zero_(),
]


def hidden(x):
    """Channels-last in memory, as a convolution leaves it."""
    return relaid(x.clone(memory_format=microdl.channels_last))


def run_program(fw, start, steps):
    """Random views and writes; then every tensor's values, and the gradients of a sum over all of them."""
    x = fw.tensor(np.random.default_rng(0).normal(size=(2, 3, 4, 2)), requires_grad=True)
    w = fw.tensor(1.5, dtype=fw.float64, requires_grad=True)
    tensors = [start(x)]
    for seed in steps:
        r = random.Random(seed)
        chosen = r.choice(tensors)
        if r.random() < 0.6:
            tensors.append(r.choice(VIEWS)(chosen, r))
        else:
            r.choice(WRITES)(chosen, w)
    (sum((each * place).sin().sum() for place, each in enumerate(tensors, 1)) + w).backward()
    return [each.detach().numpy() for each in (*tensors, x.grad, w.grad)]


@pytest.mark.parametrize("start", [hidden, microdl.clone], ids=["channels last", "rows"])
def test_random_programs_agree_with_pytorch(start):
    torch = pytest.importorskip("torch")
    compared = 0
    for program in range(500):
        steps = range(program * 10, program * 10 + 10)
        try:
            expected = run_program(torch, torch.clone, steps)
        except (RuntimeError, IndexError):
            continue
        compared += 1
        for ours, theirs in zip(run_program(microdl, start, steps), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-10, err_msg=f"program {program}")
    assert compared > 100


def test_a_view_that_settles_the_memory_shares_writes():
    image = hidden(microdl.zeros(1, 2, 2, 2))
    flat = image.view(1, -1)
    flat[0, 5] = 1
    image.data[0, 0] += 2
    assert flat.tolist() == [[2, 2, 2, 2, 0, 1, 0, 0]]
    assert image.is_contiguous() and image.stride() == (8, 4, 2, 1) and image[0, 1, 0, 1] == 1
    assert image.contiguous().numpy().flags.c_contiguous


def test_reshape_copies_where_pytorch_would():
    x = microdl.zeros(2, 3)
    x.t().reshape(-1).add_(1)
    assert not x.any()


def test_gradients_flow_through_a_write_to_a_view():
    x = microdl.tensor([1.0, 2.0, 3.0], requires_grad=True)
    y = x * 1
    early = y[1:]
    y[:2] *= x[2]
    early.sum().backward()
    assert early.tolist() == [6, 3] and x.grad.tolist() == [0, 3, 3]


def test_in_place_keeps_the_memory():
    array = np.array([-1, 2], np.float32)
    x = microdl.from_numpy(array)
    x.relu_().mul_(2).add_(x.double()).addcmul_(x, x)
    assert array.tolist() == [0, 72]


def test_overlapping_operands_are_read_before_the_write():
    x = microdl.arange(5.0)
    x[1:] += x[:-1]
    assert x.tolist() == [0, 1, 3, 5, 7]


def test_new_data_or_a_new_shape_leaves_earlier_views_alone():
    x = microdl.arange(4.0).view(2, 2).clone()
    row = x[0]
    x.t_().unsqueeze_(0).add_(1)
    assert x.tolist() == [[[1, 3], [2, 4]]] and row.tolist() == [1, 2]
    x.data = microdl.zeros(3)
    x += 7
    assert row.tolist() == [1, 2]


def view_made_without_grad():
    with microdl.no_grad():
        view = microdl.zeros(2)[:]
    return view


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w.add_(1), "leaf Variable"),
        (lambda w: w[0].add_(1), "leaf Variable"),
        (lambda w: microdl.zeros(1).expand(2).add_(1), "elements repeat"),
        (lambda w: microdl.from_numpy(np.frombuffer(bytes(8))).add_(1), "read-only"),
        (lambda w: microdl.zeros(1).add_(w), r"shape \(2,\).*into \(1,\)"),
        (lambda w: microdl.arange(2).div_(2), "float32.*int64"),
        (lambda w: view_made_without_grad().add_(w), "under no_grad"),
    ],
)
def test_refusals(write, message):
    with pytest.raises(RuntimeError, match=message):
        write(microdl.ones(2, requires_grad=True))


def test_a_write_through_data_leaves_a_views_hooks_in_place():
    x = microdl.ones(3, requires_grad=True)
    base = x * 1
    view = base[1:]
    view.register_hook(lambda g: g * 2)
    view.retain_grad()
    base.data.mul_(3)
    view.sum().backward()
    assert view.tolist() == [3, 3] and view.grad.tolist() == [2, 2] and x.grad.tolist() == [0, 2, 2]


def test_a_hook_may_write_to_the_gradient_of_a_mean():
    x = microdl.ones(2, 2, requires_grad=True)
    y = x * 1
    y.register_hook(lambda g: g.clamp_(min=0))
    y.mean(1).backward(microdl.tensor([-2.0, 2.0]))
    assert x.grad.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("through_view", [False, True])
def test_the_result_of_an_in_place_relu6_may_be_changed(through_view):
    x = microdl.tensor([-1.0, 1.0, 7.0], requires_grad=True)
    y = microdl.nn.functional.relu6(x * 1, inplace=True)
    (y.view(1, 3) if through_view else y).add_(x + 5).mul_(2)
    y.sum().backward()
    assert y.tolist() == [8, 14, 36] and x.grad.tolist() == [2, 4, 2]


def test_an_empty_out_takes_the_shape_of_the_result():
    x = microdl.arange(3.0)
    assert microdl.add(x, 1, out=x.new()).tolist() == [1, 2, 3]
    assert microdl.index_select(x, 0, microdl.tensor([2, 0]), out=x.new()).tolist() == [2, 0]
    with pytest.raises(RuntimeError, match="cannot be written"):
        x.new().add_(x[:, None])


@pytest.mark.parametrize("other", [microdl.ones(2, 4, 0, 3), microdl.ones(2, 4, 3, 3).double()], ids=["shape", "dtype"])
def test_swapped_data_never_reaches_a_native_kernel(other):
    def forward():
        x = hidden(microdl.randn(2, 4, 3, 3, requires_grad=True))
        return x, microdl.nn.functional.batch_norm(x, None, None, training=True)

    x, y = forward()
    y.data = other
    with pytest.raises(RuntimeError, match="batch_norm needs a gradient of"):
        y.backward(other)
    x, y = forward()
    y.register_hook(lambda g: setattr(g, "data", other))
    with pytest.raises(RuntimeError, match="batch_norm needs a gradient of"):
        y.sum().backward()
    x, y = forward()
    x.data = x.data.clone()
    x.data = other
    with pytest.raises(RuntimeError, match="modified"):
        y.sum().backward()


@pytest.mark.parametrize("change", [lambda bias: bias.data.sub_(9), lambda bias: setattr(bias, "data", bias.data - 9)])
def test_a_relu_remembers_what_it_let_through_when_the_norm_before_it_changes(change):
    norm = microdl.nn.BatchNorm1d(1)
    y = norm(microdl.tensor([[-1.0], [1.0], [2.0]])).relu()
    change(norm.bias)
    y.sum().backward()
    assert norm.bias.grad.item() == 2


def test_a_residual_may_be_added_in_place_around_a_linear_layer_over_channels():
    x, weight = microdl.ones(2, 2, 3, 3, requires_grad=True), microdl.ones(2, 2, requires_grad=True)
    y = hidden(x)
    y += microdl.nn.functional.linear(y.permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2)
    y.sum().backward()
    assert (x.grad == 3).all() and (weight.grad == 18).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "int64"])
def test_a_column_is_written_at_any_distance_between_its_elements(dtype):
    for width in range(1, 18):
        array = np.arange(40 * width).astype(dtype).reshape(40, width)
        x = microdl.tensor(array)
        x[:, 0].neg_().add_(1).abs_().square_().clamp_(max=99)
        array[:, 0] = np.minimum((1 - array[:, 0]) ** 2, 99)
        assert x.tolist() == array.tolist()
        assert microdl.isfinite(x[:, 0], out=microdl.zeros(40, 3, dtype=microdl.bool)[:, 1]).all()
