"""Every layer and loss beside PyTorch's: outputs, gradients and state."""

import inspect
import itertools
import re
import warnings

import numpy as np
import pytest

import microdl
from microdl import nn

torch = pytest.importorskip("torch")

rng = np.random.default_rng(0)
ROWS = []
SPACE = {1: (9,), 2: (7, 8), 3: (5, 6, 7)}


def rows(name, *inputs, args=(), **choices):
    """A row for each combination of the listed options. An input is a shape, for normal floats, or an array."""
    arrays = [rng.normal(size=each) * 2 if isinstance(each, tuple) else each for each in inputs]
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        shown = [*map(str, args), *(f"{key}={getattr(value, 'shape', value)}" for key, value in options.items())]
        ROWS.append(pytest.param(name, args, options, arrays, id=f"{name}({', '.join(shown)}) {arrays[0].shape}"))


BOTH, REDUCTIONS = [False, True], ["mean", "sum", "none"]

for rank, space in SPACE.items():
    batch, single, uneven = (2, 4, *space), (4, *space), (2, 3, 1)[:rank]
    modes = ["zeros", "reflect", "replicate", "circular"]
    rows(f"Conv{rank}d", batch, args=(4, 6, 3), stride=[1, uneven], padding=[1, uneven], padding_mode=modes)
    rows(f"Conv{rank}d", batch, args=(4, 6, 2), padding=["same", "valid"], dilation=[1, 3], padding_mode=modes[:2])
    rows(f"Conv{rank}d", single, args=(4, 8, uneven), groups=[1, 2, 4], bias=BOTH)
    rows(f"ConvTranspose{rank}d", batch, args=(4, 6, 3, 2), padding=[0, 1], output_padding=[0, 1], groups=[1, 2])
    rows(f"ConvTranspose{rank}d", single, args=(4, 2, uneven), dilation=[1, 2], bias=BOTH)
    for norm in (f"BatchNorm{rank}d", f"InstanceNorm{rank}d"):
        rows(norm, batch, args=(4,), affine=BOTH, track_running_stats=BOTH, momentum=[0.3, None])
        rows(norm, batch, args=(4,), eps=[0.1], affine=[True], bias=[False])
    rows(f"InstanceNorm{rank}d", single, args=(4,))
    rows(f"MaxPool{rank}d", batch, args=(3,), stride=[None, 2], padding=[0, 1], dilation=[1, 2], ceil_mode=BOTH)
    rows(f"MaxPool{rank}d", single, args=(uneven,), return_indices=BOTH)
    rows(f"AvgPool{rank}d", batch, args=(3,), stride=[None, 2], padding=[0, 1], ceil_mode=BOTH, count_include_pad=BOTH)
    rows(f"AdaptiveAvgPool{rank}d", batch, output_size=[1, 3, 11, uneven])
    rows(f"AdaptiveMaxPool{rank}d", single, output_size=[1, 3, uneven], return_indices=BOTH)
    rows(f"LPPool{rank}d", batch, args=(2, 2), stride=[None, 1], ceil_mode=BOTH)
    pooled = np.arange(8 * 2**rank).reshape(2, 4, *[2] * rank)
    rows(f"MaxUnpool{rank}d", pooled.shape, pooled % 2**rank * 2, args=(3,), stride=[None, 2])
    for kind in ("Zero", "Reflection", "Replication", "Circular"):
        rows(f"{kind}Pad{rank}d", batch, padding=[2, (1, 3, 0, 2, 2, 1)[: 2 * rank]])
    rows(f"ConstantPad{rank}d", single, padding=[1, (-1, 3, 0, -2, 2, 1)[: 2 * rank]], value=[1.5])
    rows(f"Dropout{rank}d", batch, p=[0, 1])
    linear = ["linear", "bilinear", "trilinear"][rank - 1]
    rows("Upsample", batch, scale_factor=[2, 0.7], mode=["nearest", "nearest-exact", "area"])
    rows("Upsample", batch, size=[11, uneven], mode=[linear], align_corners=BOTH)
    rows("Upsample", batch, scale_factor=[1.7], mode=[linear], recompute_scale_factor=BOTH)
    rows("GroupNorm", batch, num_groups=[1, 2, 4], num_channels=[4], affine=BOTH)
    rows("LayerNorm", batch, args=(space,), elementwise_affine=BOTH, bias=BOTH)
    rows("RMSNorm", batch, args=(space,), eps=[None, 0.1], elementwise_affine=BOTH)
    rows("LocalResponseNorm", batch, size=[2, 3], alpha=[0.5], k=[2.0])
    rows("PReLU", batch, num_parameters=[1, 4])

IMAGES, MATRIX = (2, 4, 6, 8), (5, 4)
rows("Linear", (2, 3, 4), args=(4, 5), bias=BOTH)
rows("Linear", (4,), args=(4, 1))
rows("Identity", MATRIX, args=(3,), anything=[1])
rows("BatchNorm1d", MATRIX, args=(4,))
rows("GroupNorm", MATRIX, args=(1, 4), bias=[False])
rows("AvgPool2d", IMAGES, args=(2, 1, 1), divisor_override=[3])
rows("AdaptiveAvgPool2d", IMAGES, args=((None, 3),))
rows("Upsample", IMAGES, scale_factor=[2, (1.5, 0.5)], mode=["bicubic"], align_corners=BOTH)
rows("UpsamplingNearest2d", IMAGES, scale_factor=[2])
rows("UpsamplingBilinear2d", IMAGES, size=[(5, 9)])
rows("Flatten", IMAGES, start_dim=[0, 1], end_dim=[-1, 2])
rows("Unflatten", IMAGES, args=(-1, (2, -1)))
for shape in (IMAGES, IMAGES[1:], (2, *IMAGES)):
    rows("PixelShuffle", shape, upscale_factor=[1, 2])
    rows("PixelUnshuffle", shape, args=(2,))
rows("ChannelShuffle", (2, 6, 3, 2), groups=[2, 3])
rows("Unfold", IMAGES, args=((2, 3),), dilation=[1, 2], padding=[0, (1, 2)], stride=[1, (2, 3)])
rows("Fold", (2, 12, 6), args=((4, 5), (2, 3), 2, (1, 2), 2))
rows("Fold", (4, 12), args=((4, 5), 2))
INDICES = np.array([[1, 5, 1], [0, 1, 3]])
rows("Embedding", INDICES, args=(6, 3), padding_idx=[None, -5], max_norm=[None, 1.0], scale_grad_by_freq=BOTH)
rows("Embedding", INDICES.astype(np.int32), args=(6, 3), max_norm=[1.0], norm_type=[1.0])
for name in ("Dropout", "AlphaDropout", "FeatureAlphaDropout"):
    rows(name, IMAGES, p=[0, 1], inplace=BOTH if name == "Dropout" else [False])
for name in ("ReLU", "ReLU6", "SiLU", "Mish", "SELU", "Hardsigmoid", "Hardswish"):
    rows(name, IMAGES, inplace=BOTH)
for name in ("Sigmoid", "LogSigmoid", "Tanh", "Softsign", "Tanhshrink", "Softmax2d", "Hardshrink", "Softshrink"):
    rows(name, IMAGES)
for name in ("Softmax", "Softmin", "LogSoftmax"):
    rows(name, IMAGES, dim=[None, 0, -1])
for name in ("ELU", "CELU"):
    rows(name, IMAGES, alpha=[1.0, 0.3], inplace=BOTH)
rows("LeakyReLU", IMAGES, negative_slope=[0.01, 0.2], inplace=BOTH)
rows("RReLU", IMAGES, args=(0.2, 0.2))
rows("PReLU", (5,), init=[0.1])
rows("Hardtanh", IMAGES, args=(-0.5, 2.0), inplace=BOTH)
rows("Hardtanh", IMAGES, min_value=[-2.0])
rows("Threshold", IMAGES, args=(0.3, -4.0), inplace=BOTH)
rows("GELU", IMAGES, approximate=["none", "tanh"])
rows("GLU", IMAGES, dim=[-1, 1])
rows("Softplus", IMAGES, beta=[1.0, 3.0], threshold=[20.0, 2.0])
rows("CosineSimilarity", IMAGES, (4, 1, 8), dim=[1, 2])
rows("PairwiseDistance", MATRIX, MATRIX, p=[1.0, 2.0], keepdim=BOTH)

WEIGHTS, CHANCES, SIGNS = [None, rng.uniform(0.5, 2, 4)], rng.uniform(0.05, 0.95, MATRIX), np.array([1.0, -1, -1, 1, 1])
for name in ("MSELoss", "L1Loss"):
    rows(name, MATRIX, MATRIX, reduction=REDUCTIONS)
    rows(name, MATRIX, MATRIX, size_average=[None, False], reduce=[True, False])
rows("MSELoss", (5, 1), (5,))
rows("SmoothL1Loss", MATRIX, MATRIX, reduction=REDUCTIONS, beta=[0.0, 1.0, 2.5])
rows("HuberLoss", MATRIX, MATRIX, reduction=REDUCTIONS, delta=[1.0, 2.5])
for scores, labels in (((4,), ()), (MATRIX, (5,)), (IMAGES, (2, 6, 8))):
    classes, options = rng.integers(4, size=labels), {"weight": WEIGHTS, "reduction": REDUCTIONS}
    rows("NLLLoss", scores, classes, ignore_index=[-100, 2], **options)
    rows("CrossEntropyLoss", scores, classes, ignore_index=[-100, 2], label_smoothing=[0.0, 0.2], **options)
    rows("CrossEntropyLoss", scores, rng.uniform(size=scores), label_smoothing=[0.0, 0.2], **options)
rows("BCELoss", CHANCES, CHANCES[::-1].copy(), weight=WEIGHTS, reduction=REDUCTIONS)
rows("BCELoss", np.array([0.0, 0, 1, 1]), np.array([0.0, 1, 0, 1]), reduction=["none"])
rows("BCEWithLogitsLoss", MATRIX, CHANCES, weight=WEIGHTS, pos_weight=WEIGHTS, reduction=REDUCTIONS)
rows("BCEWithLogitsLoss", np.array([-200.0, 0, 200]), np.array([1.0, 1, 0]))
rows("KLDivLoss", MATRIX, CHANCES, reduction=[*REDUCTIONS, "batchmean"], log_target=BOTH)
rows("MultiLabelSoftMarginLoss", MATRIX, CHANCES, weight=WEIGHTS, reduction=REDUCTIONS)
rows("SoftMarginLoss", (5,), SIGNS.astype(np.int64), reduction=REDUCTIONS)
rows("MarginRankingLoss", (5,), (5,), SIGNS, margin=[0.0, 0.5], reduction=REDUCTIONS)
rows("CosineEmbeddingLoss", MATRIX, MATRIX, SIGNS.astype(np.int64), margin=[0.0, -0.5], reduction=REDUCTIONS)
rows("TripletMarginLoss", MATRIX, MATRIX, MATRIX, p=[1.0, 2.0], swap=BOTH, reduction=REDUCTIONS)
rows("PoissonNLLLoss", MATRIX, rng.uniform(0, 4, MATRIX), full=BOTH, reduction=REDUCTIONS)
rows("PoissonNLLLoss", *rng.uniform(0.1, 4, (2, *MATRIX)), log_input=[False], eps=[0.1])
for shape in (MATRIX, MATRIX[:1], (MATRIX[0], 1)):
    rows("GaussianNLLLoss", MATRIX, MATRIX, rng.uniform(0, 2, shape), full=BOTH, eps=[0.7], reduction=["mean", "none"])
LABELS, LENGTHS = np.array([[1, 1, 2], [3, 0, 0], [2, 3, 2]]), np.array([[6, 4, 2], [3, 1, 3]])
rows("CTCLoss", (6, 3, 4), LABELS, *LENGTHS, zero_infinity=[True], reduction=REDUCTIONS)


def observe(fw, name, args, options, arrays, dtype, device="cpu"):
    """Everything that can be seen of a layer in one call; where its mode matters, in two of training and one more."""
    rng = np.random.default_rng(1)

    def tensor(array, track=False):
        floating = array.dtype.kind == "f"
        return fw.tensor(array.astype(dtype) if floating else array, device=device, requires_grad=track and floating)

    options = {key: tensor(value) if isinstance(value, np.ndarray) else value for key, value in options.items()}
    layer = getattr(fw.nn, name)(*args, **options).to(device, getattr(fw, dtype))
    drawn = {key: tensor(rng.normal(size=each.shape)) for key, each in layer.named_parameters()}
    layer.load_state_dict({**layer.state_dict(), **drawn})
    seen = {}
    modes = (True, True, False) if "Norm" in name or "Dropout" in name or name == "RReLU" else (True,)
    for step, training in enumerate(modes):
        leaves = [tensor(np.asarray(array), track=True) for array in arrays]
        inputs = [leaf.clone() for leaf in leaves]
        outputs = layer.train(training)(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        outputs[0].backward(tensor(rng.normal(size=outputs[0].shape)))
        groups = {
            "output": dict(enumerate(outputs)),
            "input afterwards": dict(enumerate(inputs)),
            "input gradient": {place: leaf.grad for place, leaf in enumerate(leaves) if leaf.requires_grad},
            "gradient": {key: parameter.grad for key, parameter in layer.named_parameters()},
            "state": layer.state_dict(),
        }
        for group, tensors in groups.items():
            seen |= {f"call {step}: {group} {key}": each.detach().cpu().numpy().copy() for key, each in tensors.items()}
    return seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "args", "options", "arrays"), ROWS)
def test_layer_agrees_with_pytorch(name, args, options, arrays, device):
    for dtype, tolerance in (("float64", 1e-7), ("float32", 1e-4)):
        ours = observe(microdl, name, args, options, arrays, dtype, device)
        theirs = observe(torch, name, args, options, arrays, dtype)
        assert list(ours) == list(theirs)
        for key, expected in theirs.items():
            scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
            np.testing.assert_allclose(ours[key], expected, 0, tolerance * scale, err_msg=key, strict=True)


def test_every_layer_has_a_row():
    containers = {"Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"}
    with_own_tests = {name for name in nn.modules.__all__ if re.match("Sync|RNN|LSTM|GRU|Multihead|Transformer", name)}
    assert {row.values[0] for row in ROWS} == set(nn.modules.__all__) - containers - with_own_tests


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, getattr(each.default, "__name__", each.default)) for each in parameters]


@pytest.mark.parametrize("path", ["modules", "functional", "init", "utils"])
def test_names_take_pytorchs_arguments_with_its_defaults(path):
    ours, theirs = getattr(nn, path), getattr(torch.nn, path)
    for name in ours.__all__:
        try:
            expected, found = arguments(getattr(theirs, name)), arguments(getattr(ours, name))
        except (TypeError, ValueError):  # a submodule, a built-in or an op: it has no signature
            continue
        if expected and expected[0][0] != "args":
            assert found[: len(expected)] == expected, name


def test_layers_have_pytorchs_attributes():
    for name, args, options, _ in (row.values for row in ROWS):
        if not any(isinstance(value, np.ndarray) for value in options.values()):
            with warnings.catch_warnings(action="ignore"):
                ours, theirs = getattr(nn, name)(*args, **options), getattr(torch.nn, name)(*args, **options)
            for key, expected in vars(theirs).items():
                if not key.startswith("_") and key != "name":
                    assert np.all(np.equal(getattr(ours, key), expected, dtype=object)), (name, key)


ELEMENT_WEIGHTS = rng.uniform(0.5, 2, MATRIX)
FUNCTIONS = {
    "normalize": lambda F, x, w: F.normalize(x, 3, 0) + F.normalize(x * 0),
    "cosines of all pairs": lambda F, x, w: F.cosine_similarity(x[:, None], x * w, 2),
    "cosines along a stretched axis": lambda F, x, w: (
        F.cosine_similarity(x, w[:, :1]) + F.cosine_similarity(x, w[0], 0)[0]
    ),
    "one_hot": lambda F, x, w: F.one_hot(x.argmax(1), 4) * x + F.one_hot(x.argmax(0)).sum(),
    "weighted mse": lambda F, x, w: F.mse_loss(x, w, weight=w),
    "weighted l1": lambda F, x, w: F.l1_loss(x, w, weight=w),
    "weighted huber": lambda F, x, w: F.huber_loss(x, w, weight=w),
    "kl of a zero target": lambda F, x, w: F.kl_div(x, w * (w > 1), reduction="sum"),
    "in-place forms": lambda F, x, w: F.threshold_(F.elu_(F.leaky_relu_(x * 1, 0.5) * 1) * 1, 0.1, 2.0),
    "pad": lambda F, x, w: F.pad(F.pad(x, [1, 2], "reflect"), (0, -1, 2, 0), value=3),
    "antialias": lambda F, x, w: F.interpolate(x[None, None], (2, 3), mode="bilinear", antialias=True),
    "upsample": lambda F, x, w: F.upsample(x[None], scale_factor=2),
    "unpool": lambda F, x, w: F.max_unpool1d(*F.max_pool1d(x.t(), 2, return_indices=True), 2, output_size=[5]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_agrees_with_pytorch(name):
    def run(fw):
        x = fw.tensor(np.random.default_rng(2).normal(size=MATRIX), requires_grad=True)
        result = FUNCTIONS[name](fw.nn.functional, x, fw.tensor(ELEMENT_WEIGHTS))
        result.sin().sum().backward()
        return result.detach().numpy(), x.grad.numpy()

    for ours, theirs in zip(run(microdl), run(torch), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9, strict=True)


def test_transposed_convolution_reaches_a_requested_size():
    ours, theirs = nn.ConvTranspose2d(2, 3, 3, 3, 1), torch.nn.ConvTranspose2d(2, 3, 3, 3, 1)
    theirs.load_state_dict({key: torch.from_numpy(value.numpy()) for key, value in ours.state_dict().items()})
    x = microdl.randn(1, 2, 4, 4)
    for size in ((10, 12), (1, 3, 11, 10)):
        expected = theirs(torch.from_numpy(x.numpy()), output_size=size).detach().numpy()
        np.testing.assert_allclose(ours(x, output_size=size).detach().numpy(), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("norm_type", [1, 2.0, "inf"])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping_agrees_with_pytorch(norm_type, limit):
    def run(fw):
        parameters = [fw.nn.Parameter(fw.zeros(size)) for size in (3, 4, 2)]
        parameters[0].grad, parameters[1].grad = fw.tensor([1.0, -2, 3]), fw.tensor([0.1, 0, -5, 2])
        total = fw.nn.utils.clip_grad_norm_(iter(parameters), limit, norm_type)
        fw.nn.utils.clip_grad_value_(parameters[1], limit / 25)
        return [total.item(), *parameters[0].grad.tolist(), *parameters[1].grad.tolist()]

    assert run(microdl) == pytest.approx(run(torch), rel=1e-6)
