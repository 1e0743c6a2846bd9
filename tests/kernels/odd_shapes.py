"""Sends empty axes and unusual ranks through every native kernel. A crash ends this program, so a test runs it apart.

A call must raise in both float32 and float64, which has few native kernels, or give the same values and gradients.
"""

import faulthandler
import itertools
import math
import os
import sys
import warnings

import numpy as np

import microdl
import microdl.nn.functional as F
from microdl._engine import OPS
from microdl._kernels.cpu import KERNELS
from microdl._ops.dropout import drop
from tests.kernels.test_memory_bound import CALLS, LAYOUTS, labels_for, running

EXAMPLES = int(os.environ.get("MICRODL_TEST_EXAMPLES", 40)) // 4


def like(x, *shape):
    return x.new_tensor(np.cos(np.arange(math.prod(shape))).reshape(shape)).requires_grad_()


def by_rank(name, x, *args, **options):
    return getattr(F, f"{name}{min(max(x.dim() - 2, 1), 3)}d")(x, *args, **options)


def convolve(name, kernel, filters=None, **options):
    def call(x):
        sizes = (x.size(1), 1) if filters is None else (filters, x.size(1))[:: 1 if name == "conv" else -1]
        weight = like(x, *sizes, *[kernel] * min(x.dim() - 2, 3))
        groups = x.size(1) if filters is None else 1
        return by_rank(name, x, weight, like(x, x.size(1) if filters is None else filters), groups=groups, **options)

    return call


def stepped(optimizer, **options):
    def call(x):
        parameter = microdl.nn.Parameter(x.detach().clone())
        parameter.grad = x.detach().sign()
        optimizer([parameter], 0.1, **options).step()
        return parameter * x

    return call


def spelled(x):
    steps, batch = x.shape[:2]
    labels = microdl.ones(batch, steps // 3, dtype=microdl.long)
    return F.ctc_loss(x.log_softmax(-1), labels, [steps] * batch, [steps // 3] * batch, reduction="sum")


def with_inputs(function, shapes):
    return lambda x: function(x, *[like(x, *shape) for shape in shapes(tuple(x.shape))]) if shapes else function(x)


SWEPT = {
    **{name: with_inputs(*entry) for name, entry in CALLS.items()},
    **{
        f"{name} of {kernel} taps and {filters} filters": convolve(name, kernel, filters, padding=kernel // 2)
        for name, kernel, filters in itertools.product(("conv", "conv_transpose"), (1, 3), (None, 0, 20))
    },
    **{
        name: getattr(microdl, name)
        for name in KERNELS
        if hasattr(microdl.Tensor, f"{name}_") and name in vars(microdl)
    },
    "elu in place": lambda x: F.elu(x * 2, inplace=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1),
    "causal attention": lambda x: F.scaled_dot_product_attention(x[..., 1:, :], x, x[..., 1:], is_causal=True),
    "attention to nothing": lambda x: F.scaled_dot_product_attention(x, x[..., :0, :], x[..., :0, :]),
    "ctc_loss": spelled,
    "huber": lambda x: F.huber_loss(x, x.detach() * 3, reduction="none"),
    "grid_sample": lambda x: F.grid_sample(x, like(x, len(x), *x.shape[2:], x.ndim - 2) * 2, "bilinear", "reflection"),
    "atan2 and remainder": lambda x: x.atan2(x * x + 1) + x % 7,
    "other functions of two numbers": lambda x: x.fmod(2) + x // 3 + x.hypot(x + 1) + x.logaddexp(-x),
    "three operands": lambda x: x.addcmul(x, x, value=2).addcdiv(x, x * x + 1).lerp(x, 0.3).add(x, alpha=2),
    "bounds": lambda x: x.clamp(-0.5, 0.5) + x.clamp(max=0.5) + x.maximum(-x) + x.minimum(x * x),
    "extremes": lambda x: x.max(0).values + x.min(0).values,
    "repeat": lambda x: x.repeat(2, *[1] * x.ndim),
    "strided conv": convolve("conv", 1, 3, stride=2),
    "linear without outputs": lambda x: F.linear(x, like(x, 0, x.size(-1)), like(x, 0)),
    "linear of any rank": lambda x: F.linear(x, like(x, 3, x.size(-1)), like(x, 3)),
    "matmul": lambda x: x @ x.mT + x @ like(x, x.size(-1), 1),
    "sums of any rank": lambda x: x.sum() + x.sum(0) + x.sum(-1).sum() + (x + 3).norm(),
    "gates of any rank": lambda x: x * x.sum(-1, True),
    "cat of any rank": lambda x: microdl.cat([x, x[..., :0], x], -1),
    "cumsum": lambda x: x.cumsum(0) + x.cumsum(-1),
    "sort": lambda x: x.sort(0).values + x.sort(-1, True).values,
    "topk": lambda x: x.topk(x.size(-1) // 2).values,
    "copy_": lambda x: microdl.empty_like(x).copy_(x),
    "first slices": lambda x: x[1:] * 2,
    "no indices": lambda x: x[microdl.zeros(0, dtype=microdl.long)],
    "index_add": lambda x: x.index_add(-1, microdl.zeros(x.size(-1), dtype=microdl.long), x),
    "casts": lambda x: x.half() + x.bfloat16().to(x.dtype),
    "gather": lambda x: x.gather(0, microdl.zeros_like(x, dtype=microdl.long)),
    "scatter_add": lambda x: x.scatter_add(-1, microdl.zeros_like(x, dtype=microdl.long), x),
    "running statistics": lambda x: F.batch_norm(x, *running(x), training=True),
    "layer_norm of the last axis": lambda x: F.layer_norm(x, x.shape[-1:]),
    "max_pool of any rank": lambda x: by_rank("max_pool", x, 2, 1, 1),
    "avg_pool of any rank": lambda x: by_rank("avg_pool", x, 2, 1, 1),
    "adaptive pools": lambda x: by_rank("adaptive_avg_pool", x, 2) + by_rank("adaptive_max_pool", x, 2),
    "average of nothing": lambda x: by_rank("adaptive_avg_pool", x, 0),
    "maximum of nothing": lambda x: by_rank("adaptive_max_pool", x, 0),
    "nearest": lambda x: F.interpolate(x, scale_factor=0.5),
    "padding": lambda x: F.pad(x, (1, -1) * (x.dim() - 2), "replicate"),
    "summed cross_entropy": lambda x: F.cross_entropy(x, labels_for(x), reduction="sum"),
    "summed nll_loss": lambda x: F.nll_loss(x, labels_for(x), reduction="sum"),
    "dropout of any rank": lambda x: drop(x, 0.3, 5),
    "SGD": stepped(microdl.optim.SGD, momentum=0.9),
    "Adam": stepped(microdl.optim.Adam),
}


def shapes(rng):
    """Each rank up to five with each axis empty in turn, then full shapes of those ranks, then many axes."""
    for rank in range(6):
        for empty in range(rank + 1):
            yield tuple(
                0 if axis == empty else int(rng.choice([3, 4, 17][: 3 if axis < 2 else 2])) for axis in range(rank)
            )
    for _ in range(EXAMPLES):
        yield tuple(rng.choice([0, 1, 1, 2, 3, 5], rng.integers(1, 6)).tolist())
    for rank in (7, 8, 9, 31, 33, 63):
        yield (2, 3, *[1] * (rank - 4), int(rng.choice([0, 2])), 3)


def outcome(call, array):
    x = microdl.from_numpy(array).requires_grad_()
    try:
        y = call(x)
        y.backward(like(y, *y.shape).detach())
    except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError):
        return []
    return [y.detach().numpy(), x.grad.numpy()]


def main():
    faulthandler.enable()
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    unreached = {name for name in KERNELS if name.removesuffix("_backward") in OPS}  # the rest serve other kernels
    for name, kernel in KERNELS.items():
        KERNELS[name] = lambda *args, _name=name, _kernel=kernel, **options: (
            unreached.discard(_name) or _kernel(*args, **options)
        )
    for name, call in SWEPT.items():
        for shape in shapes(rng):
            print(name, shape, flush=True)
            array, layout = rng.standard_normal(shape, np.float32), LAYOUTS[rng.integers(2)]
            single, double = (outcome(call, layout(np.array(array, dtype))) for dtype in (np.float32, np.float64))
            for actual, expected in zip(single, double, strict=True):
                np.testing.assert_allclose(actual.astype(float), expected, rtol=1e-2, atol=1e-2, strict=True)
    sys.exit(f"add a call that reaches {sorted(unreached)}" if unreached else 0)
