"""The op table. Every registered op must be reached by some row: see test_table.py."""

import numpy as np
import scipy.special as special

from microdl._kernels.geometry import ConvGeometry
from microdl._ops.copying import overwrite_unseen
from tests.kernels import conv_oracle
from tests.ops.case import Case, Uniform, function, functional, positive, unit
from tests.ops.formula_table import FORMULA_CASES
from tests.ops.layer_table import LAYERS

X, ROW, COLUMN = (2, 3, 4), (4,), (3, 1)  # ROW and COLUMN broadcast against X and each other
WIDE = Uniform(X, -5, 5)
INTEGERS, SMALL = np.arange(-5, 7).reshape(3, 4), np.array([1, 2, 3, 2])
MASK = np.array([[True, False, False, True], [False, False, True, False], [True, True, False, True]])
SLOTS, ELEMENTS = np.array([2, 0, 2]), np.array([[[0, 3], [2, 2], [1, 0]]])
DISTINCT = np.array([[[0, 3], [2, 1], [1, 0]]])
SQUARE = np.random.default_rng(0).normal(size=(2, 3, 3)).round(2) + 3 * np.eye(3)


def changed(array, key, values, add=False):
    array = array.copy()
    if add:
        np.add.at(array, key, values)
    else:
        array[key] = values
    return array


def along_last(index):
    return np.arange(index.shape[0])[:, None, None], np.arange(index.shape[1])[:, None], index


def assigned(tensor, key, values):
    tensor = tensor.clone()
    tensor[key] = values
    return tensor


def gram(x):
    return x @ x.swapaxes(-1, -2)


ELEMENTWISE = [
    function("add", lambda x, y: x + 2 * y, X, ROW, alpha=2),
    function("sub", np.subtract, COLUMN, ROW),
    function("mul", np.multiply, X, COLUMN),
    function("div", np.divide, X, positive(4)),
    function("div", lambda x, y: np.trunc(x / y), WIDE, positive(4), rounding_mode="trunc"),
    function("pow", np.power, positive(3, 1), ROW),
    function("floor_divide", np.floor_divide, INTEGERS, SMALL),
    function("remainder", np.remainder, WIDE, positive(4)),
    function("fmod", np.fmod, WIDE, positive(4)),
    function("lerp", lambda x, y, w: x + w * (y - x), X, ROW, COLUMN),
    function("lerp", lambda x, y: x + 0.75 * (y - x), X, ROW, weight=0.75),
    function("addcdiv", lambda x, y, z: x + 3 * y / z, X, ROW, positive(3, 1), value=3),
    function("addcmul", lambda x, y, z: x + 3 * y * z, X, ROW, COLUMN, value=3),
    Case(
        "numbers",
        lambda fw, x: (2 - x) * 3 + 2**x + 1 / x + x**3,
        lambda x: 6 - 3 * x + 2**x + 1 / x + x**3,
        positive(5),
    ),
    Case("0-d", lambda fw, x, y: x * y.exp(), lambda x, y: x * np.exp(y), (), ()),
    *(function(name, getattr(np, name), WIDE) for name in ("abs", "sign", "floor", "ceil", "trunc", "round", "square")),
    *(function(name, getattr(np, name), X) for name in ("exp", "exp2", "expm1", "sin", "cos", "sinh", "cosh", "tanh")),
    *(
        function(name, getattr(np, name), positive(*X))
        for name in ("log", "log2", "log10", "log1p", "sqrt", "reciprocal")
    ),
    *(function(name, getattr(np, name), unit(*X)) for name in ("tan", "asin", "acos", "atan", "asinh", "atanh")),
    *(function(name, getattr(special, name), unit(*X)) for name in ("erf", "erfc", "erfinv")),
    *(function(name, getattr(np, name), X, ROW) for name in ("atan2", "logaddexp", "maximum", "minimum")),
    function("neg", np.negative, X),
    function("rsqrt", lambda x: x**-0.5, positive(*X)),
    function("acosh", np.acosh, Uniform(X, 1.2, 3)),
    function("xlogy", special.xlogy, X, positive(4)),
    function("sigmoid", special.expit, WIDE),
    function("clamp", np.clip, X, ROW, COLUMN),
    function("clamp", lambda x: np.clip(x, -0.5, 1), X, min=-0.5, max=1),
    function("where", np.where, MASK, X, ROW),
    function("masked_fill", lambda x, mask, value: np.where(mask, value, x), X, MASK, ()),
    function("eq", np.equal, INTEGERS, SMALL),
    function("ne", np.not_equal, INTEGERS, SMALL),
    function("lt", np.less, INTEGERS, SMALL),
    function("le", np.less_equal, INTEGERS, SMALL),
    function("gt", np.greater, X, ROW),
    function("ge", np.greater_equal, INTEGERS, SMALL),
    *(function(name, getattr(np, name), MASK, MASK[0]) for name in ("logical_and", "logical_or", "logical_xor")),
    *(function(name, getattr(np, name), INTEGERS, SMALL) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")),
    *(function(name, getattr(np, name), INTEGERS) for name in ("logical_not", "bitwise_not")),
    *(function(name, getattr(np, name), np.array([1, np.nan, -np.inf])) for name in ("isnan", "isinf", "isfinite")),
    Case("shifts", lambda fw, x, y: (x << y) + (x >> y), lambda x, y: (x << y) + (x >> y), INTEGERS, SMALL),
]

ACTIVATIONS = [
    functional("relu", lambda x: x * (x > 0), X),
    functional("leaky_relu", lambda x: np.maximum(x, 0.2 * x), X, negative_slope=0.2),
    functional("hardtanh", lambda x: x.clip(-1, 1), X),
    functional("elu", lambda x: np.where(x > 0, x, 1.5 * (np.exp(x) - 1)), X, alpha=1.5),
    functional("gelu", lambda x: x * (1 + special.erf(x / 2**0.5)) / 2, WIDE),
    functional("gelu", lambda x: x * special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)), X, approximate="tanh"),
    functional("silu", lambda x: x * special.expit(x), WIDE),
    functional("softplus", lambda x: np.where(2 * x > 6, x, np.logaddexp(0, 2 * x) / 2), WIDE, beta=2, threshold=6),
    functional("mish", lambda x: x * np.tanh(np.logaddexp(0, x)), X),
    functional("hardsigmoid", lambda x: (x / 6 + 0.5).clip(0, 1), WIDE),
    functional("hardswish", lambda x: x * (x / 6 + 0.5).clip(0, 1), WIDE),
    functional("logsigmoid", special.log_expit, WIDE),
    functional(
        "binary_cross_entropy",
        lambda x, t: -np.mean(t * np.log(x) + (1 - t) * np.log(1 - x)),
        *[Uniform((3, 4), 0.1, 0.9)] * 2,
    ),
    Case(
        "leaky_relu_", lambda fw, x: fw.nn.functional.leaky_relu(x * 1, 0.2, True), lambda x: np.maximum(x, 0.2 * x), X
    ),
    Case("hardtanh_", lambda fw, x: fw.nn.functional.hardtanh(x * 1, inplace=True), lambda x: x.clip(-1, 1), X),
]

SHAPES = [
    Case("reshape", lambda fw, x: x.reshape(4, -1), lambda x: x.reshape(4, -1), X),
    Case("permute", lambda fw, x: x.permute(2, 0, 1), lambda x: x.transpose(2, 0, 1), X),
    Case("expand", lambda fw, x: x.expand(2, -1, 4), lambda x: np.broadcast_to(x, X), COLUMN),
    Case("contiguous", lambda fw, x: (x.mT * 2).contiguous(), lambda x: 2 * x.mT, X),
    Case("clone", lambda fw, x: x.clone(memory_format=fw.channels_last), lambda x: x, (2, 3, 4, 2)),
    Case("cast", lambda fw, x, y: x.double().to(y.dtype) * y.long(), lambda x, y: x * np.trunc(y), X, WIDE),
    Case("copy", lambda fw, x, y: x.clone().copy_(y), lambda x, y: 0 * x + y, X, ROW),
    Case("slice", lambda fw, x: x[:, None, -1, 1::2], lambda x: x[:, None, -1, 1::2], X),
    Case(
        "slice write", lambda fw, x, y: assigned(x, np.s_[:, 1:], y), lambda x, y: changed(x, np.s_[:, 1:], y), X, ROW
    ),
    Case("cat", lambda fw, x, y: fw.cat([x, y, x], 1), lambda x, y: np.concatenate([x, y, x], 1), X, (2, 1, 4)),
    Case("stack", lambda fw, x, y: fw.stack([x, y], -1), lambda x, y: np.stack([x, y], -1), X, X),
    Case("split", lambda fw, x: x.split(3, 2)[1], lambda x: x[..., 3:], X),
    Case("repeat", lambda fw, x: x.repeat(2, 1, 3), lambda x: np.tile(x, (2, 1, 3)), (3, 2)),
    function("flip", lambda x: x[::-1, :, ::-1], X, dims=(0, 2)),
    function("roll", lambda x: np.roll(x, (1, -1), (1, 2)), X, shifts=(1, -1), dims=(1, 2)),
    functional("pad", lambda x: np.pad(x[..., 1:], ((0, 0), (1, 0), (0, 2))), X, pad=(-1, 2, 1, 0)),
    functional("pad", lambda x: np.pad(x, ((0, 0), (0, 0), (1, 2)), constant_values=3), X, pad=(1, 2), value=3),
    function("diagonal", lambda x: x.diagonal(1, 1, 2), X, offset=1, dim1=1, dim2=2),
    function("diag", lambda x: np.diag(x, -1), ROW, diagonal=-1),
    function("triu", lambda x: np.triu(x, 1), X, diagonal=1),
    Case("unfold", lambda fw, x: x.unfold(1, 2, 1), lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, 1), X),
]

INDEXING = [
    Case("take", lambda fw, x, i: x[:, i, -i], lambda x, i: x[:, i, -i], X, SLOTS),
    Case("take apart", lambda fw, x, i: x[i // 2, :, i], lambda x, i: x[i // 2, :, i], X, SLOTS),
    Case("mask", lambda fw, x, mask: x[:, mask], lambda x, mask: x[:, mask], X, MASK, needs_values=True),
    Case(
        "put", lambda fw, x, y: assigned(x, np.s_[:, [2, 0]], y), lambda x, y: changed(x, np.s_[:, [2, 0]], y), X, ROW
    ),
    Case("index_select", lambda fw, x, i: x.index_select(1, i), lambda x, i: x[:, i], X, SLOTS),
    Case("index_fill", lambda fw, x, i: x.index_fill(1, i, 7), lambda x, i: changed(x, np.s_[:, i], 7), X, SLOTS),
    Case(
        "index_add",
        lambda fw, x, i, y: x.index_add(1, i, y),
        lambda x, i, y: changed(x, np.s_[:, i], y, True),
        X,
        SLOTS,
        X,
    ),
    Case("gather", lambda fw, x, i: x.gather(2, i), lambda x, i: x[along_last(i)], X, ELEMENTS),
    Case(
        "scatter",
        lambda fw, x, i, y: x.scatter(2, i, y),
        lambda x, i, y: changed(x, along_last(i), y),
        X,
        DISTINCT,
        (1, 3, 2),
    ),
    Case(
        "scatter_add",
        lambda fw, x, i, y: x.scatter_add(2, i, y),
        lambda x, i, y: changed(x, along_last(i), y, True),
        X,
        ELEMENTS,
        (1, 3, 2),
    ),
    Case(
        "repeat_interleave",
        lambda fw, x, n: x.repeat_interleave(n, 1),
        lambda x, n: x.repeat(n, 1),
        X,
        SLOTS,
        needs_values=True,
    ),
]

REDUCTIONS = [
    function("sum", np.sum, X),
    function("sum", lambda x: x.sum((0, 2), keepdims=True), X, dim=(0, 2), keepdim=True),
    function("mean", lambda x: x.mean(1), X, dim=1),
    function("var", lambda x: x.var((1, 2), ddof=1), X, dim=(1, 2)),
    function("std", lambda x: x.std(-1), X, dim=-1, correction=0),
    function("amax", lambda x: x.max((1, 2)), X, dim=(1, 2)),
    function("amin", lambda x: x.min(1), X, dim=1),
    function("norm", lambda x: np.linalg.norm(x, axis=1), X, dim=1),
    function("norm", lambda x: np.linalg.norm(x, 3, 2), X, p=3, dim=2),
    function("logsumexp", lambda x: special.logsumexp(x, 1), X, dim=1),
    function("prod", lambda x: x.prod(1), np.array([[2.0, 0, 3, -1, 0.5], [1, 2, 3, 4, 5]]), dim=1),
    function("cumsum", lambda x: x.cumsum(1), X, dim=1),
    function("cumprod", lambda x: x.cumprod(2), X, dim=2),
    function("any", lambda x: x.any(0), MASK[1:], dim=0),
    function("argmax", np.argmax, X),
    function("argmin", lambda x: x.argmin(1), X, dim=1),
    Case("max", lambda fw, x: x.max(1).values, lambda x: x.max(1), X),
    Case("sort", lambda fw, x: x.sort(1).values, lambda x: np.sort(x, 1), X),
    Case("topk", lambda fw, x: x.topk(2).values, lambda x: np.sort(x)[..., :1:-1], X),
]

MATRICES = [
    function("matmul", np.matmul, (3, 4), (4, 5)),
    function("matmul", np.matmul, (2, 1, 3, 4), (3, 4, 2)),
    function("matmul", np.matmul, X, ROW),
    function("mv", np.matmul, (3, 4), ROW),
    functional("linear", lambda x, w, b: x @ w.T + b, X, (5, 4), (5,)),
    Case("einsum", lambda fw, x, y: fw.einsum("bij,bkj->ik", x, y), lambda x, y: np.einsum("bij,bkj->ik", x, y), X, X),
    function("cross", lambda x, y: np.cross(x, y, axis=1), X, X, dim=1),
    function("inverse", np.linalg.inv, SQUARE),
    function("det", np.linalg.det, SQUARE),
    function("logdet", lambda x: np.log(np.linalg.det(x)), SQUARE),
    function("pinverse", np.linalg.pinv, X),
    function("pinverse", np.linalg.pinv, (4, 2)),
    Case("cholesky", lambda fw, x: fw.linalg.cholesky(gram(x)), lambda x: np.linalg.cholesky(gram(x)), SQUARE),
    Case(
        "cholesky_solve",
        lambda fw, b, x: b.cholesky_solve(x.tril()),
        lambda b, x: np.linalg.solve(gram(np.tril(x)), b),
        X,
        SQUARE,
    ),
    Case("eigenvalues", lambda fw, x: fw.linalg.eigh(gram(x))[0], lambda x: np.linalg.eigvalsh(gram(x)), SQUARE),
    Case(
        "eigenvectors", lambda fw, x: fw.linalg.eigh(gram(x))[1] ** 2, lambda x: np.linalg.eigh(gram(x))[1] ** 2, SQUARE
    ),
]


def convolution(name, x, weight, stride=1, padding=0, dilation=1, groups=1, **output_padding):
    """The oracle of a transposed convolution is the input gradient of a plain one."""
    strides, margins, gaps = (np.broadcast_to(each, len(x) - 2) for each in (stride, padding, dilation))
    extra, transposed = output_padding.get("output_padding", 0), "transpose" in name
    space = (np.array(x[2:]) - 1) * strides + (np.array(weight[2:]) - 1) * gaps + 1 - 2 * margins + extra
    image = (x[0], weight[1] * groups, *space.tolist()) if transposed else x
    sides = tuple((margin, margin - extra) for margin in margins.tolist())
    geometry = ConvGeometry(image, weight, tuple(strides.tolist()), sides, tuple(gaps.tolist()), groups)

    def expected(x, weight, bias):
        operands = (np.zeros(image), weight, x) if transposed else (x, weight, np.zeros(geometry.output_shape))
        result = conv_oracle.oracle(*operands, geometry)["input_grad" if transposed else "forward"]
        return result + bias.reshape(-1, *[1] * geometry.rank)

    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, **output_padding}
    return functional(name, expected, x, weight, (image[1] if transposed else weight[0],), **options)


CONVOLUTIONS = [
    convolution("conv1d", (2, 3, 7), (4, 3, 2), stride=2, padding=1),
    convolution("conv2d", (2, 4, 7, 5), (6, 2, 3, 3), groups=2, padding=(1, 0), dilation=(2, 1)),
    convolution("conv2d", (2, 3, 5, 5), (6, 1, 3, 2), groups=3, stride=(2, 1)),
    convolution("conv3d", (2, 2, 4, 3, 4), (3, 2, 2, 3, 2), stride=(1, 1, 2), padding=1),
    convolution("conv_transpose1d", (2, 3, 4), (3, 2, 3), dilation=3, output_padding=2),
    convolution("conv_transpose2d", (2, 4, 3, 2), (4, 3, 3, 2), stride=2, padding=(1, 0), output_padding=1, groups=2),
    convolution("conv_transpose3d", (2, 2, 2, 3, 2), (2, 3, 2, 2, 2), stride=2),
]


def written_through_views(x, w):
    y = x * 1 if isinstance(x, np.ndarray) else x.clone()
    earlier = y[1:]
    y[:, ::2] *= w
    return earlier * y[0]


def windows_of(x):
    return np.lib.stride_tricks.sliding_window_view(x.ravel()[1:], 3)[:8:2]


VIEWS = [
    Case("as_strided", lambda fw, x: x.contiguous().as_strided((4, 3), (2, 1), 1), windows_of, (3, 4)),
    Case("writes to views", lambda fw, *xs: written_through_views(*xs), written_through_views, (3, 4), (2,)),
    Case("detach", lambda fw, x: overwrite_unseen(x, x.detach()), lambda x: x, (2, 3), in_pytorch=False),
    Case("elu_", lambda fw, x: fw.nn.functional.elu_(x * 1, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x)), (3, 4)),
]

CASES = [*ELEMENTWISE, *ACTIVATIONS, *SHAPES, *INDEXING, *REDUCTIONS, *MATRICES, *CONVOLUTIONS, *LAYERS, *VIEWS]
CASES += FORMULA_CASES
