"""Convolution and its gradients in float64 NumPy, one tap at a time, and random geometries to try them on."""

import numpy as np

from microdl._errors import ShapeError
from microdl._kernels.geometry import ConvGeometry


def geometry_of(x, weight, stride=1, padding=0, dilation=1, groups=1):
    rank = len(x) - 2
    return ConvGeometry(x, weight, (stride,) * rank, ((padding, padding),) * rank, (dilation,) * rank, groups)


def random_geometry(rng):
    while True:
        rank = int(rng.integers(1, 4))

        def pick(*options, size=None):
            return rng.choice(options, size).tolist()

        groups = pick(1, 1, 1, 1, 2, 3, 11, 20)
        channels = (1, 1, 2, 3, 4, 9) if groups > 3 else (1, 2, 3, 7, 8, 16, 17, 33, 70)[: 10 - rank]
        space = rng.integers(1, (0, 300, 26, 10)[rank], rank).tolist()
        kernel = pick(*(1, 2, 3, 3, 3, 4, 5, 7, 12)[: 11 - 2 * rank], size=rank)
        padding = tuple((pick(0, 1, 1, 2, 6), pick(-1, 0, 1, 1, 3)) for _ in range(rank))
        stride, dilation = (tuple(pick(1, 1, 1, 1, 1, 2, 2, 3, 6, size=rank)) for _ in range(2))
        inputs, outputs = pick(*channels, size=2)
        shapes = (pick(1, 2, 3), groups * inputs, *space), (groups * outputs, inputs, *kernel)
        try:
            return ConvGeometry(*shapes, stride, padding, dilation, groups)
        except ShapeError:
            continue


def operands(rng, geometry, dtype=np.float32):
    """Normal (input, weight, upstream gradient)."""
    shapes = geometry.input_shape, geometry.weight_shape, geometry.output_shape
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def oracle(x, weight, grad, geometry):
    """The results of the three passes, by name."""
    batch, groups, everything = len(x), geometry.groups, (slice(None),) * 3
    margins = [(before, max(after, 0)) for before, after in geometry.padding]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *margins])
    padded = padded.reshape(batch, groups, weight.shape[1], *padded.shape[2:])
    filters = weight.astype(float).reshape(groups, -1, *weight.shape[1:])
    upstream = grad.astype(float).reshape(batch, groups, filters.shape[1], -1)
    y, dx, dw = np.zeros_like(upstream), np.zeros_like(padded), np.zeros_like(filters)
    for tap in np.ndindex(weight.shape[2:]):
        steps = zip(tap, geometry.dilation, geometry.stride, grad.shape[2:], strict=True)
        window = everything + tuple(slice(t * d, t * d + (size - 1) * s + 1, s) for t, d, s, size in steps)
        patch, matrix = padded[window], filters[everything + tap]
        flat = patch.reshape(*patch.shape[:3], -1)
        y += matrix @ flat
        dx[window] += (matrix.mT @ upstream).reshape(patch.shape)
        dw[everything + tap] = (upstream @ flat.mT).sum(0)
    inside = tuple(slice(before, before + size) for (before, _), size in zip(margins, x.shape[2:], strict=True))
    return {
        "forward": y.reshape(grad.shape),
        "input_grad": dx[everything + inside].reshape(x.shape),
        "weight_grad": dw.reshape(weight.shape),
    }


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm((actual - expected).ravel()) / max(np.linalg.norm(expected.ravel()), 1e-300)
