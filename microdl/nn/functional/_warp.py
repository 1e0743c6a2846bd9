"""Sampling an image at computed positions, as spatial transformers and optical flow do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from microdl._engine import relaid, widened
from microdl._errors import DTypeError, ShapeError
from microdl._ops.activation import hardtanh
from microdl._ops.creation import arange, linspace, ones_like
from microdl._ops.join import constant_pad, meshgrid, stack
from microdl._size import integers
from microdl._tensor import Tensor
from microdl.nn.functional._variants import check_rank


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that applies the matrices theta (N, 2, 3) or (N, 3, 4) to a result of `size`."""
    check_rank("affine_grid", theta, 3)
    shape = integers("affine_grid", (size,))
    space, rank = shape[2:], len(shape) - 2
    if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1) or min(space) < 1:
        found = f"{tuple(theta.shape)} for {shape}"
        raise ShapeError(f"affine_grid needs theta (N, 2, 3) for (N, C, H, W), or (N, 3, 4) for 5-D, got {found}")
    if not theta.is_floating_point():
        raise DTypeError(f"affine_grid needs a floating-point theta, got {theta.dtype}")
    reaches = [1 if align_corners and length > 1 else 1 - 1 / length for length in space]
    steps = (linspace(-reach, reach, n, dtype=theta.dtype) for reach, n in zip(reaches, space, strict=True))
    axes = meshgrid(*steps, indexing="ij")
    points = stack([*reversed(axes), ones_like(axes[0])], -1).flatten(0, -2)  # (pixels, rank + 1): x, y, [z,] 1
    return (points.to(theta.device) @ theta.mT).unflatten(1, space)


def _taps(place: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The index and the weight of each pixel that a sample reads along one axis, with a zero added at each end."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)

    def padded(offset: Tensor) -> Tensor:
        if padding_mode == "reflection" and span:
            offset = span - (offset % (2 * span) - span).abs()
        return offset + low if padding_mode == "zeros" else hardtanh(offset + low, 0, size - 1)

    offset = (place + 1) * (span / 2)
    position = offset + low if mode == "bicubic" else padded(offset)
    first = position.detach().floor()
    if mode == "nearest":
        taps = [(position.round(), ones_like(position))]
    elif mode == "bilinear":
        taps = [(first, first + 1 - position), (first + 1, position - first)]
    else:  # here the padding moves each tap, not the sample
        taps = [(padded(first + step - low), _cubic(position - first, step)) for step in range(-1, 3)]
    return [((at + 1).long().clamp(0, size + 1), weight) for at, weight in taps]


def _cubic(fraction: Tensor, step: int) -> Tensor:
    """Keys' weight, with a = -0.75, of the pixel `step` places after the one that a sample has just passed."""
    distance = step - fraction if step > 0 else fraction - step
    if step in (0, 1):
        return (1.25 * distance - 2.25) * distance * distance + 1
    return -0.75 * (((distance - 5) * distance + 8) * distance - 4)


@widened  # 16 bits are too coarse to number the pixels
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Read input (N, C, [D,] H, W) at the points (x, y[, z]) of grid (N, *space, 2 or 3), whose edges are -1 and 1.

    `mode` is "bilinear", "nearest" or "bicubic". Beyond the edges lie "zeros", the "border" or a "reflection".
    """
    check_rank("grid_sample", input, 4, 5)
    check_rank("grid_sample's grid", grid, input.ndim)
    batch, _, *space = input.shape
    if (len(grid), grid.size(-1)) != (batch, len(space)) or 0 in space:
        found = f"{tuple(input.shape)} and {tuple(grid.shape)}"
        raise ShapeError(f"grid_sample needs images with pixels and a grid ({batch}, ..., {len(space)}), got {found}")
    if mode not in ("bilinear", "nearest", "bicubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ShapeError(
            "grid_sample needs a mode of 'bilinear', 'nearest' or 'bicubic' and a padding_mode of 'zeros', 'border' "
            f"or 'reflection', got {mode!r} and {padding_mode!r}"
        )
    if not input.is_floating_point() or grid.dtype is not input.dtype:
        found = f"{input.dtype} and {grid.dtype}"
        raise DTypeError(f"grid_sample needs an input and a grid of one floating-point type, got {found}")
    axes = zip(reversed(grid.unbind(-1)), space, strict=True)
    taps = [_taps(place, size, mode, padding_mode, bool(align_corners)) for place, size in axes]
    pixels = constant_pad(input, (1, 1) * len(space)).movedim(1, -1)
    samples = arange(batch, device=input.device).view(batch, *[1] * len(space))
    terms = []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        terms.append(pixels[samples, *indices] * math.prod(weights[1:], start=weights[0]).unsqueeze(-1))
    return relaid(sum(terms[1:], terms[0]).movedim(-1, 1))
