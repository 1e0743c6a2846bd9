"""Reading an image at computed positions: the formula behind `grid_sample`."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

from microdl._engine import derived, fused
from microdl._errors import ShapeError
from microdl._ops.activation import hardtanh
from microdl._ops.creation import arange, ones_like
from microdl._ops.join import constant_pad
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def _sample_shape(input: Shape, grid: Shape, mode: str, padding_mode: str, *_: Any) -> Shape:
    batch, channels, *space = input
    if len(space) not in (2, 3) or (len(grid), grid[0], grid[-1]) != (len(input), batch, len(space)) or 0 in space:
        found = f"{input} and {grid}"
        raise ShapeError(f"grid_sample needs images with pixels and a grid ({batch}, ..., {len(space)}), got {found}")
    if mode not in ("bilinear", "nearest", "bicubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ShapeError(
            "grid_sample needs a mode of 'bilinear', 'nearest' or 'bicubic' and a padding_mode of 'zeros', 'border' "
            f"or 'reflection', got {mode!r} and {padding_mode!r}"
        )
    return batch, channels, *grid[1:-1]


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


@fused("grid_sample", _sample_shape, floating=True, input=derived, grid=derived)
def sample(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    """Read input (N, C, *space) at the points of grid (N, *points, len(space))."""
    batch, _, *space = input.shape
    axes = zip(reversed(grid.unbind(-1)), space, strict=True)
    taps = [_taps(place, size, mode, padding_mode, align_corners) for place, size in axes]
    pixels = constant_pad(input, (1, 1) * len(space)).movedim(1, -1)
    samples = arange(batch, device=input.device).view(batch, *[1] * len(space))
    terms = []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        terms.append(pixels[samples, *indices] * math.prod(weights[1:], start=weights[0]).unsqueeze(-1))
    return sum(terms[1:], terms[0]).movedim(-1, 1)
