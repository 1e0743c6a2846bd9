"""Padding, and moving values between channels and space."""

from __future__ import annotations

import math
from collections.abc import Sequence

from microdl._engine import relaid, spec_of
from microdl._engine.strides import same_format
from microdl._errors import ShapeError
from microdl._ops.creation import arange
from microdl._ops.join import constant_pad
from microdl._ops.resample import edge_pad, interpolate
from microdl._size import Ints, Shape, per_axis
from microdl._tensor import Tensor
from microdl.nn.functional._variants import check_rank


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad by (before, after) on the last axis, then on the one before it, and so on. Negative amounts crop.

    `mode` is "constant" (with `value`), "reflect", "replicate" or "circular".
    """
    if mode == "constant":
        return constant_pad(input, pad, value or 0)
    if value:
        raise ShapeError(f"pad takes a value only in 'constant' mode, got {value} with {mode!r}")
    return edge_pad(input, pad, mode)


def upsample(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """The older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) to (..., C, H * r, W * r)."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle by r={r} needs an input (..., C * r * r, H, W), got {tuple(input.shape)}")
    *batch, channels, height, width = input.shape
    blocks = input.view(*batch, channels // (r * r), r, r, height, width)
    return _packed(input, blocks.movedim((-4, -3), (-3, -1)), (*batch, channels // (r * r), height * r, width * r))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """(..., C, H * r, W * r) to (..., C * r * r, H, W)."""
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle by r={r} needs an input (..., C, H * r, W * r), got {tuple(input.shape)}")
    *batch, channels, height, width = input.shape
    blocks = input.view(*batch, channels, height // r, r, width // r, r)
    return _packed(input, blocks.movedim((-3, -1), (-4, -3)), (*batch, channels * r * r, height // r, width // r))


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the channels of `groups` groups, in input (N, C, *space)."""
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ShapeError(f"channel_shuffle needs (N, C, *space) with {groups} dividing C, got {tuple(input.shape)}")
    return _packed(input, input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2), input.shape)


def _packed(input: Tensor, blocks: Tensor, shape: Shape) -> Tensor:
    return relaid(blocks._packed_copy().view(shape), same_format(tuple(shape), spec_of(input)))


def _patches(like: Tensor, space: Shape, kernel_size: Ints, *options: Ints) -> tuple[Tensor, Shape, list[int]]:
    """Each patch's positions (taps, patches) in the flattened padded image, that image's size, and its padding."""
    kernel = per_axis("unfold", "kernel_size", kernel_size, 2)
    dilation, padding, stride = (per_axis("unfold", "option", each, 2) for each in options)
    padded = tuple(size + 2 * margin for size, margin in zip(space, padding, strict=True))
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    if min(*kernel, *dilation, *stride) < 1 or min(padding) < 0 or extents[0] > padded[0] or extents[1] > padded[1]:
        found = f"kernel_size={kernel}, dilation={dilation}, padding={padding}, stride={stride}"
        raise ShapeError(f"unfold and fold need positive options and a patch that fits in {space}, got {found}")
    positions = arange(math.prod(padded), device=like.device).view(padded)
    for axis in (0, 1):
        positions = positions.unfold(axis, extents[axis], stride[axis])[..., :: dilation[axis]]
    return positions.reshape(-1, math.prod(kernel)).t(), padded, [padding[1], padding[1], padding[0], padding[0]]


def unfold(input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Tensor:
    """The patches that a convolution sees, as columns: ([N,] C, H, W) to ([N,] C * taps, patches)."""
    check_rank("unfold", input, 3, 4)
    positions, _, margins = _patches(input, tuple(input.shape[-2:]), kernel_size, dilation, padding, stride)
    return (constant_pad(input, margins) if any(margins) else input).flatten(-2)[..., positions].flatten(-3, -2)


def fold(
    input: Tensor, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """The transpose of `unfold`: add each column back into its patch of an image of `output_size`."""
    check_rank("fold", input, 2, 3)
    space = per_axis("fold", "output_size", output_size, 2)
    positions, padded, margins = _patches(input, space, kernel_size, dilation, padding, stride)
    taps, patches = positions.shape
    if input.shape[-2] % taps or input.shape[-1] != patches:
        raise ShapeError(f"fold needs an input ([N,] C * {taps}, {patches}), got {tuple(input.shape)}")
    values = input.reshape(*input.shape[:-2], input.shape[-2] // taps, taps * patches)
    image = values.segment_sum(positions.flatten(), -1, math.prod(padded)).unflatten(-1, padded)
    return constant_pad(image, [-margin for margin in margins])
