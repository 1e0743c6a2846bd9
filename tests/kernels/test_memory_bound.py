"""The native float32 kernels other than products, against the ops' plain definitions run in float64."""

import gc
import itertools
import sys

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F
from microdl._kernels.cpu import pool, runtime, walk
from microdl._ops.dropout import drop
from microdl._ops.recurrent import lstm_sweep
from microdl._ops.updates import adam_update, sgd_update

# Ragged vectors, whole vectors, one channel, and enough work for several tasks and threads.
SHAPES = [(3, 5, 7, 6), (2, 48, 5, 4), (4, 1, 9, 9), (5, 37, 23, 21), (2, 134, 4, 3)]


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 2 else x.copy()


LAYOUTS = [
    lambda x: x.copy(),
    channels_last,
    lambda x: channels_last(np.concatenate([x, x], 1))[:, : x.shape[1]] if x.ndim > 2 else x,  # as cat's gradient is
    lambda x: x[..., ::-1].copy()[..., ::-1] if x.ndim else x,
]


def channel_vectors(shape):
    return [shape[1:2]] * 2


def labels_for(x):
    return microdl.arange(x[:, 0].numel()).view(x[:, 0].shape) % x.size(1)


def running(x):
    return x.new_tensor(np.linspace(-1, 1, x.size(1))), x.new_tensor(np.linspace(0.5, 2, x.size(1)))


ACTIVATIONS = [
    F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardsigmoid, F.hardswish, F.elu, F.sigmoid, F.tanh, F.silu, F.gelu,
    lambda x: F.gelu(x, approximate="tanh"), F.softplus, lambda x: F.softplus(x, 2, 5), microdl.square, microdl.neg,
    F.logsigmoid, microdl.abs, microdl.sign, lambda x: x.clamp(-1, 0.5), lambda x: x**3,
]  # fmt: skip
# Each is a function of x and of further inputs, and those inputs' shapes given x's.
CALLS = {
    **{f"{number} {each.__name__}": (each, None) for number, each in enumerate(ACTIVATIONS)},
    "in place": (lambda x: F.leaky_relu((F.relu6(x * 3, inplace=True) - 1).add_(x), 0.2, inplace=True), None),
    "roots": (lambda x: (y := x * x + 0.1).sqrt() + y.rsqrt() + y.reciprocal() + y.log() + y**0.5 - y**-1, None),
    "powers": (lambda x: x.exp() + x**2 + x**1, None),
    "extremes": (lambda x, y: x.maximum(y) * x.minimum(y[:1]) + x.clamp(min=y), lambda s: [s]),
    "amax": (lambda x: sum(x.amax(axes, True) - 2 * x.amin(axes, True) for axes in (1, 3, (2, 3), (1, 3))), None),
    "norms": (lambda x: x.norm() * 0.1 + x.norm(dim=1, keepdim=True) + x.norm(dim=(2, 3), keepdim=True), None),
    "slices": (lambda x: x[1:, :, ::2] + x[:-1, -1:, ::2, 1:2], None),
    "indexing": (lambda x: x[[1, 1, -1]][:, :, microdl.tensor([[0, 2], [2, -1]])], None),
    "many indices": (lambda x: x[:, :, (many := microdl.arange(300) % 7 % 4 - 2)].sum(3) * x[:, :, 0, many % 3], None),
    "whole slice": (lambda x, y: (z := x * 2)[:, : x.size(1)].add_(y).relu_() * z, lambda s: [s]),
    "lstm": (
        lambda x, h, c, w: lstm_sweep(x.sum(3).repeat(1, 1, 4), h, c, w / 4),
        lambda s: [s[1:3], s[1:3], (4 * s[2], s[2])],
    ),
    "unfold": (lambda x: F.unfold(x, 3, padding=(2, 3)), None),
    "blends": (lambda x, y, z: x.add(y, alpha=0.3).addcmul_(y, z, value=2).addcdiv(x, z * z + 1), lambda s: [s, s[3:]]),
    "lerp": (lambda x, y, z: (x * 1).lerp_(y, 0.9).lerp(x, 0.2).lerp_(y, z).sub_(x, alpha=2), lambda s: [s, s[2:]]),
    "rounding": (lambda x: x.floor() + 2 * x.ceil() + 4 * x.trunc() + 8 * x.round() + x, None),
    "numbers": (lambda x: (2 - x) * 0.3 + 1 / (x * x + 1), None),
    "broadcast": (lambda x, a, b, c: x * a + b - c, lambda s: [(*s[:2], 1, 1), (s[0], 1, *s[2:]), s[3:]]),
    "gates": (lambda x, a, b, c: a * x * b * c, lambda s: [(*s[:2], 1, 1), (s[0], 1, *s[2:]), (s[1], 1, 1)]),
    "where": (lambda x, y: x.where(y > 0, y).masked_fill(y[:, :1] > 1, 2).where(y[0, 0] < 2, 0), lambda s: [s]),
    "heads": (lambda x: (parts := x[:, None].repeat(1, 2, 1, 1, 1).permute(1, 0, 3, 2, 4))[0].sin() * parts[-1], None),
    "prelu": (lambda x, w: F.prelu(x, w) + F.prelu(-x, w[:1]), lambda s: [s[1:2]]),
    "flips and fills": (lambda x: F.pad(x.flip(1) + x.flip(0, -1), (2, 19)), None),
    "mixed layouts": (lambda x, y: x * y, lambda s: [s]),
    "sums": (lambda x: x.sum() * 0.01 + sum(x.mean(axes, True) for axes in (0, 1, (2, 3), (0, 2, 3))), None),
    "cat": (lambda x, y: microdl.cat([microdl.cat([x, y], 1)] * 2, 3), lambda s: [(s[0], 3, *s[2:])]),
    "dense block": (lambda x, y: microdl.cat([x, (z := microdl.cat([x, y * 2], 1)) * 3, z, x], 1) * 2, lambda s: [s]),
    "growing features": (
        lambda x, y: sum(microdl.cat([x, y, x * y, y, y * 3][:count], 1).square().sum(1) for count in (2, 3, 5, 4)),
        lambda s: [s],
    ),
    "copies": (lambda x: x.clone().flatten(1) + x.contiguous().view(len(x), -1), None),
    "linear": (lambda x, w, b: F.linear(x, w, b), lambda s: [(11, s[3]), (11,)]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), channel_vectors),
    "batch_norm in inference": (lambda x, w, b: F.batch_norm(x, *running(x), w, b), channel_vectors),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2 - x.size(1) % 2, w, b), channel_vectors),
    "batch_norm and relu": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True).relu_(), channel_vectors),
    "batch_norm in inference and relu": (lambda x: F.batch_norm(x, *running(x)).relu(), None),
    "group_norm and hardtanh": (lambda x, w, b: F.hardtanh(F.group_norm(x, 1, w, b)), channel_vectors),
    "instance_norm": (F.instance_norm, None),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, x.shape[1:], w, b), lambda s: [s[1:]] * 2),
    "layer_norm of channels": (lambda x: F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]), None),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), None),
    "max_pool of many taps": (lambda x: F.adaptive_max_pool2d(x, 1), None),
    "max_pool3d": (lambda x: F.max_pool3d(x.unsqueeze(2).expand(-1, -1, 3, -1, -1), 2, 1), None),
    "avg_pool": (lambda x: F.avg_pool1d(x.flatten(2), 3, 4, 1), None),
    "interpolate": (lambda x: F.interpolate(x, (9, 4), mode="bicubic"), None),
    "resizing a few channels": (lambda x: F.interpolate(x[:, :3].repeat(3, 1, 1, 1), (50, 31), mode="bilinear"), None),
    "pooling a few channels": (lambda x: F.avg_pool2d(x[:, :2].repeat(1, 1, 7, 5), 5, 3, 2), None),
    "resizing a volume": (lambda x: F.interpolate(x[:, None].repeat(2, 2, 1, 1, 1), None, 2, "trilinear"), None),
    "quotients": (lambda x, y: F.normalize(x) + x / (y * y + 1) + x / x.std(), lambda s: [(*s[:2], 1, 1)]),
    "wide windows": (lambda x: F.avg_pool2d(x, (9, 7), 1, (4, 3), count_include_pad=False), None),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(-1), None),
    "softmax on a middle axis": (lambda x: x.repeat(1, 1, 1, 23).softmax(2) + x.log_softmax(0).sum(3, True), None),
    "cross_entropy": (lambda x: F.cross_entropy(x, labels_for(x)), None),
    "cross_entropy with options": (
        lambda x: F.cross_entropy(
            x, labels_for(x), running(x)[1], ignore_index=2, reduction="none", label_smoothing=0.1
        ),
        None,
    ),
    "nll_loss": (lambda x: F.nll_loss(x, labels_for(x)), None),
    "nll_loss with options": (
        lambda x: F.nll_loss(x, labels_for(x), running(x)[1], ignore_index=2, reduction="none"), None,
    ),
    "extremes of channels": (lambda x: x.amax(1) + x.min(1).values + x.argmax(1), None),
    "dropout": (lambda x: drop(drop(x, 0.3, 2**63 + 5), 0.2, 1, rank=2), None),
}  # fmt: skip


def outcome(function, arrays, dtype, layout_of):
    """The result and each gradient."""
    inputs = [microdl.from_numpy(layout_of()(array.astype(dtype))).requires_grad_() for array in arrays]
    result = function(*inputs)
    upstream = np.random.default_rng(1).standard_normal(result.shape, np.float32)
    result.backward(microdl.from_numpy(layout_of()(upstream.astype(dtype))))
    return [each.detach().numpy() for each in (result, *(x.grad for x in inputs))]


@pytest.mark.parametrize("name", CALLS)
def test_kernel_matches_its_definition(name, isa):
    (function, others), rng = CALLS[name], np.random.default_rng(0)
    for shape in SHAPES:
        arrays = [2 * rng.standard_normal(each, np.float32) for each in (shape, *(others(shape) if others else ()))]
        expected = outcome(function, arrays, np.float64, lambda: LAYOUTS[0])
        for layout_of in (lambda: channels_last, *[lambda: LAYOUTS[rng.integers(len(LAYOUTS))]] * 3):
            runtime.set_num_threads(int(rng.integers(1, 4)))
            for found, exact in zip(outcome(function, arrays, np.float32, layout_of), expected, strict=True):
                scale = np.abs(exact).max() or 1
                np.testing.assert_allclose(found, exact, rtol=1e-5, atol=1e-5 * scale, err_msg=str(shape))


@pytest.mark.parametrize(
    "name", [name for name in CALLS if name.startswith(("cross", "nll", "extremes of"))] + ["softmax"]
)
@pytest.mark.parametrize("classes", [1, 2, 3, 5, 21, 32, 33, 64, 65])
def test_a_few_classes_for_each_of_many_pixels(name, classes, isa):
    function, arrays = CALLS[name][0], [4 * np.random.default_rng(0).standard_normal((3, classes, 45, 67), np.float32)]
    expected = outcome(function, arrays, np.float64, lambda: LAYOUTS[0])
    for layouts in itertools.product(LAYOUTS[:2], repeat=2):
        for found, exact in zip(outcome(function, arrays, np.float32, iter(layouts).__next__), expected, strict=True):
            np.testing.assert_allclose(found, exact, rtol=1e-5, atol=1e-5 * (np.abs(exact).max() or 1))


def test_nll_loss_reads_its_input_where_it_lies():
    logs, labels = microdl.randn(2, 150, 8, 9, requires_grad=True), microdl.zeros(2, 8, 9).long()
    before = walk.reordered_elements()
    F.nll_loss(logs, labels).backward()
    assert walk.reordered_elements() == before
    with pytest.raises(TypeError, match="integer"):
        F.nll_loss(logs, labels, ignore_index=1.5)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("amounts", [(3, 5), (3, 3, 3, 3), (0, 7, 2, 0), (2, -1, 1, 1), (1, 2, 0, 0, 2, 1)])
def test_padding_a_few_colours_by_the_edges(mode, amounts):
    shape = (2, 3, *[(6000,), (85, 67), (25, 20, 31)][len(amounts) // 2 - 1])
    function, arrays = lambda x: F.pad(x, amounts, mode), [np.random.default_rng(0).standard_normal(shape, np.float32)]
    padded, gradient = outcome(function, arrays, np.float64, lambda: LAYOUTS[0])
    for layout in LAYOUTS:
        found = outcome(function, arrays, np.float32, itertools.repeat(layout).__next__)
        np.testing.assert_array_equal(found[0], padded)
        np.testing.assert_allclose(found[1], gradient, atol=1e-5)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_value_that_is_not_finite_stays_in_its_pixel(name, isa):
    x = np.random.default_rng(0).choice([0, 1, -3, 200, -3e38, -np.inf, np.inf, np.nan], (2, 3, 500))
    exact = getattr(microdl.tensor(x), name)(1)
    np.testing.assert_allclose(getattr(microdl.tensor(x).float(), name)(1), exact, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "layer_norm", "sums", "cross_entropy"])
def test_the_thread_count_changes_no_bit(name):
    (function, others), shape, rng = CALLS[name], (40, 24, 16, 16), np.random.default_rng(0)
    arrays = [rng.normal(size=each) for each in (shape, *(others(shape) if others else ()))]
    outcomes = []
    for threads in (1, 3):
        runtime.set_num_threads(threads)
        outcomes.append(outcome(function, arrays, np.float32, lambda: channels_last))
    np.testing.assert_equal(*outcomes)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activations_are_accurate_at_every_scale(function, isa):
    sizes = np.concatenate([np.geomspace(1e-12, 1e12, 500), np.linspace(0, 100, 2001), [np.inf, np.nan]])
    x = microdl.tensor(np.concatenate([sizes, -sizes]), dtype=microdl.float32)
    found, exact = function(x).numpy(), function(x.double()).numpy()
    np.testing.assert_allclose(found, exact, rtol=2e-5, atol=1e-14)
    np.testing.assert_allclose(found, exact, rtol=5e-7, atol=1e-7)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "reciprocal", "abs"])
def test_arithmetic_is_right_to_the_ends_of_float32(name, isa):
    sizes = np.concatenate([np.geomspace(1e-45, 3e38, 3000), np.linspace(0, 110, 4401), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(getattr(microdl, name)(microdl.tensor(x)).numpy(), exact, rtol=3e-7, atol=2e-45)


@pytest.mark.parametrize("size", [1e-20, 1e19])
def test_a_norm_survives_squares_at_the_ends_of_float32(size):
    assert microdl.full((4, 100), size).norm().item() == pytest.approx(20 * size, rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", [microdl.float16, microdl.bfloat16])
def test_16_bit_casts_give_numpys_bits(dtype, isa):
    """Every 16-bit number is widened, and every tie is narrowed, with the floats on either side of it."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    bits = (np.arange(1 << 20, dtype=np.uint32) << 12)[:, None] + np.array([0, 1, 0xFFF], np.uint32)
    tiny = np.float32(2**-25) * np.arange(-5000, 5001, dtype=np.float32)
    floats = np.concatenate([bits.view(np.float32).ravel(), tiny])
    for source, target in (
        (every, microdl.float32),
        (floats, dtype),
        (channels_last(floats[:1155].reshape(3, 5, 7, 11)), dtype),
    ):
        with np.errstate(all="ignore"):
            found, exact = microdl.from_numpy(source).to(target)._array, source.astype(target.numpy)
            unsigned, is_nan = f"u{target.itemsize}", np.isnan(exact)
            assert np.array_equal(np.isnan(found), is_nan)
        assert np.array_equal(found.view(unsigned)[~is_nan], exact.view(unsigned)[~is_nan])


def test_an_infinite_gradient_at_a_positive_input_leaves_prelus_slope_alone():
    x, slope = microdl.linspace(-1, 1, 41).requires_grad_(), microdl.tensor([0.25], requires_grad=True)
    F.prelu(x, slope).backward(microdl.ones(41).masked_fill(x > 0.9, np.inf))
    assert slope.grad.item() == pytest.approx(-10.5)


def scrambled(rng, shape):
    """Random values with their axes in any order, stepped and reversed at random."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    if len(shape) > 2 and rng.integers(2):
        order = np.array([0, *range(2, len(shape)), 1])
    memory = rng.standard_normal(np.multiply(shape, abs(steps)).astype(int)[order], np.float32)
    return memory.transpose(order.argsort())[..., *(slice(None, None, step) for step in steps)]


def test_the_walk_takes_any_shape_and_strides(isa):
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = rng.choice([1, 2, 3, 9, 70, 5000], rng.integers(6)).tolist()
        while np.prod(shape) > 200_000:
            shape[np.argmax(shape)] //= 3
        smaller = [size if rng.integers(3) else 1 for size in shape[rng.integers(2) :]]
        x, y, mask = scrambled(rng, shape), scrambled(rng, smaller), np.asarray(scrambled(rng, smaller) > 0)
        a, b, chosen = map(microdl.from_numpy, (x, y, mask))
        axes = tuple(np.flatnonzero(rng.integers(2, size=len(shape))).tolist())
        assert np.array_equal((b - a).numpy(), y - x)
        assert np.array_equal(a.where(chosen, b).numpy(), np.where(mask, x, y))
        assert np.array_equal(a.clone().numpy(), x)
        assert np.array_equal(a.flatten().numpy(), x.flatten())
        np.testing.assert_allclose(a.sum(axes).numpy(), x.sum(axes or None, float), atol=1e-5 * x.size**0.5)
        product = x * y
        assert np.array_equal(a.mul_(b).numpy(), product)
        assert np.array_equal(a.copy_(b).numpy(), np.broadcast_to(y, shape))


def test_a_transposing_copy_of_any_small_size_writes_its_window_alone(isa):
    values = np.random.default_rng(0).standard_normal((37, 37), np.float32)
    for rows, columns in np.ndindex(36, 36):
        actual, expected = np.zeros((2, 38, 38), np.float32)
        window, source = np.s_[1 : rows + 1, 1 : columns + 1], values[:columns, :rows].T
        walk.assign(actual[window], source)
        expected[window] = source
        assert np.array_equal(actual, expected), (rows, columns)


@pytest.mark.parametrize("pixels", [3, 16, 45, 3001])
def test_three_colours_are_interleaved_and_parted(isa, pixels):
    planes = np.random.default_rng(0).standard_normal((2, 3, pixels), np.float32)
    interleaved = walk.clone(planes, "pixels")
    assert np.moveaxis(interleaved, 1, 2).flags.c_contiguous and np.array_equal(interleaved, planes)
    assert np.array_equal(walk.clone(interleaved, "rows"), planes)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e-41, -1e-41])
def test_an_extreme_is_found_in_any_lane(isa, odd):
    values = np.diag(np.full(37, odd, np.float32))
    for axis in (0, 1):
        np.testing.assert_array_equal(microdl.tensor(values).amax(axis).numpy(), values.max(axis))
        np.testing.assert_array_equal(microdl.tensor(values).amin(axis).numpy(), values.min(axis))


@pytest.mark.parametrize("groups", [2, 3])
def test_a_channel_shuffle_stays_channels_last_both_ways(groups):
    values = np.random.default_rng(0).standard_normal((5, 42, 13, 14), np.float32)
    x, upstream = (F.avg_pool2d(microdl.tensor(values), 1) for _ in range(2))
    before = walk.reordered_elements()
    result = x.requires_grad_().view(5, groups, -1, 13, 14).transpose(1, 2).contiguous().view(x.shape)
    (gradient,) = microdl.autograd.grad(result, x, upstream)
    F.avg_pool2d(result, 1), F.avg_pool2d(gradient, 1)
    assert walk.reordered_elements() == before
    sources = np.arange(42).reshape(groups, -1).T.ravel()
    assert np.array_equal(result.detach(), values[:, sources]) and np.array_equal(gradient[:, sources], values)


def test_arithmetic_keeps_denormals(isa):
    tiny = np.full(40, 1e-41, np.float32)
    np.testing.assert_array_equal((microdl.tensor(tiny) * 2 + 0).numpy(), tiny * 2)


@pytest.mark.parametrize("seed", range(8))
def test_updates_match_their_definitions(seed, isa):
    rng = np.random.default_rng(seed)
    shape, (first, second, third) = SHAPES[seed % len(SHAPES)], (bool(seed & bit) for bit in (1, 2, 4))
    arrays = [rng.standard_normal(shape, np.float32) for _ in range(3)] + [rng.random(shape, np.float32) for _ in "ab"]

    def updated(dtype):
        parameter, grad, mean, square, peak = (microdl.from_numpy(each.astype(dtype)) for each in arrays)
        grad = microdl.from_numpy(LAYOUTS[seed % len(LAYOUTS)](grad.numpy()))
        sgd_update(parameter, grad, mean if first else None, 0.1, 0.9, 0.2, 0.01, second, third)
        adam_update(parameter, grad, mean, square, peak if first else None, 3, 0.1, 0.9, 0.99, 1e-8, 0.1, second, third)
        return [each.numpy() for each in (parameter, grad, mean, square, peak)]

    np.testing.assert_allclose(updated(np.float32), updated(np.float64), rtol=1e-5, atol=1e-6)


def test_a_training_step_reorders_only_its_input_and_what_it_flattens():
    nn = microdl.nn
    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    body = nn.Sequential(
        nn.MaxPool2d(2), nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.Dropout(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )  # fmt: skip
    head = nn.Sequential(nn.Conv2d(16, 5, 1), nn.SiLU(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(20, 10))
    optimizer = microdl.optim.Adam(nn.ModuleList([stem, body, head]).parameters())
    before = walk.reordered_elements()

    skip = stem(microdl.randn(4, 8, 8, 3).permute(0, 3, 1, 2))
    deep = body(skip) + skip
    joined = microdl.cat([skip, deep * deep.mean((2, 3), True).sigmoid()], 1)
    seen = []
    for tensor in (skip, deep, joined):
        tensor.register_hook(lambda g, tensor=tensor: seen.extend([g._array.strides[1], tensor._array.strides[1]]))
    F.cross_entropy(head(joined), microdl.arange(4)).backward()
    optimizer.step()
    assert seen == [4] * 6  # channels are innermost
    assert walk.reordered_elements() - before == 2 * (4 * 20)  # on the way into the linear layer, and back


def overwritten(y):
    y.data.neg_()
    return y.relu()


def replaced(y):
    y.data = -y.data
    return y.relu()


def hooked(y):
    y.register_hook(lambda g: g + 1)
    return y.relu()


@pytest.mark.parametrize(
    ("after_norm", "fuses"),
    [
        (F.relu, True),
        (lambda y: F.relu6(y, inplace=True), True),
        (lambda y: y.relu() + y, False),
        (lambda y: y.sin() + y.relu(), False),
        (overwritten, False),
        (replaced, False),
        (hooked, False),
    ],
)
def test_a_clamp_fuses_with_a_norm_only_where_nobody_can_tell(after_norm, fuses):
    def function(x):
        return after_norm(F.batch_norm(x * 1, None, None, training=True))  # NumPy could write to x unseen

    arrays = [np.random.default_rng(0).standard_normal((4, 3, 5, 5), np.float32)]
    with microdl.profile() as profile:
        found = outcome(function, arrays, np.float32, lambda: channels_last)
    np.testing.assert_allclose(found, outcome(function, arrays, np.float64, lambda: channels_last), atol=1e-5)
    assert any(row.backward and row.op in ("relu", "hardtanh_inplace") for row in profile.rows) != fuses


def test_the_gradient_between_a_norm_and_a_clamp_can_be_asked_for():
    x = microdl.randn(6, 3, requires_grad=True)
    y = F.batch_norm(x, None, None, training=True)
    assert microdl.autograd.grad(y.relu().sum(), [y, x], retain_graph=True)[0].equal((y > 0).float())
    y.retain_grad()
    y.relu().sum().backward()
    assert y.grad.equal((y > 0).float())


def test_training_holds_on_to_no_memory():
    nn = microdl.nn
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten())
    optimizer, images = microdl.optim.Adam(model.parameters()), microdl.randn(8, 1, 16, 16)

    def memory_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(images), microdl.arange(8)).backward()
            optimizer.step()
        usage = pool.usage()
        assert gc.collect() == 0  # this also empties Python's own free lists
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        return usage, sys.getallocatedblocks()

    gc.collect()
    gc.disable()  # a step must be freed without it
    try:
        (buffers, objects), (later_buffers, later_objects) = memory_after(100), memory_after(400)
    finally:
        gc.enable()
    assert later_buffers == buffers
    assert later_objects - objects < 400  # a leak would be at least one for each step


def test_gradients_that_are_views_of_a_joined_one_stay_apart():
    parts = [microdl.zeros(2, size, 9, 9, requires_grad=True) for size in (3, 4)]
    upstream = microdl.randn(2, 10, 9, 9)
    kept = upstream.clone()
    for _ in range(2):
        (microdl.cat([*parts, parts[0]], 1) * 2).backward(upstream)
        microdl.cat([*parts, parts[0]], 1).backward(upstream)
    assert microdl.equal(upstream, kept)
    np.testing.assert_allclose(parts[0].grad.numpy(), 6 * (kept[:, :3] + kept[:, 7:]).numpy(), atol=1e-5)
    np.testing.assert_allclose(parts[1].grad.numpy(), 6 * kept[:, 3:7].numpy(), atol=1e-5)
