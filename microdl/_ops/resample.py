"""One linear op that maps each axis of space on its own: average pooling, interpolation and padding by the edges."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from microdl import _dtype
from microdl._engine import is_tensor, linear
from microdl._engine.strides import Spec, Strides, has_channels_last, pixel_major, row_major
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.axis_maps import MAX_TAPS, Adaptive, AxisMap, Interpolation, Padding, Sliding, table_of
from microdl._kernels.backend import Array
from microdl._kernels.geometry import MAX_ELEMENTS, MAX_SIZE
from microdl._size import Shape, integers, per_axis

if TYPE_CHECKING:
    from microdl._tensor import Tensor

Axes = tuple[AxisMap, ...]
_FILTERS = {"linear": (1, "linear"), "bilinear": (2, "linear"), "trilinear": (3, "linear"), "bicubic": (2, "cubic")}
_UNFILTERED = ("nearest", "nearest-exact", "area")


def mapped_shape(input: Shape, axes: Axes, transposed: bool = False) -> Shape:
    """The shape of (N, C, *space) after a map along each axis of space."""
    sizes, lengths = tuple(axis.size for axis in axes), tuple(axis.length for axis in axes)
    before, after = (lengths, sizes) if transposed else (sizes, lengths)
    if input[2:] != before or not 1 <= len(axes) <= 3 or min(*sizes, *lengths) < 1:
        raise ShapeError(f"resampling from {before} to {after} needs (N, C) and 1 to 3 positive sizes, got {input}")
    if max(after) > MAX_SIZE or math.prod(input[:2] + after) > MAX_ELEMENTS:
        raise ShapeError(f"resampling {input} to {after} would need an impossibly large array")
    if (taps := max(axis.taps() for axis in axes)) > MAX_TAPS:
        raise ShapeError(
            f"pooling or resampling {input} to {after} reads {taps:,} taps along one axis, "
            f"but the limit is {MAX_TAPS:,}; cut that axis into pieces"
        )
    return input[:2] + after


def mapped_strides(shape: Shape, input: Spec, axes: Axes, *options: Any) -> Strides:
    """The channels stay last for those ranks at which PyTorch has a kernel for that."""
    ranks = (3, 4) if isinstance(axes[0], (Sliding, Adaptive)) else (4, 5)
    is_circular = getattr(axes[0], "mode", None) == "circular"
    return pixel_major(shape) if has_channels_last(input, ranks) and not is_circular else row_major(shape)


def _resample_kernel(xp: Any, input: Array, axes: Axes, transposed: bool) -> Array:
    for place, axis in enumerate(axes, 2):
        sources, weights = table_of(axis, transposed).padded()
        if sources.shape[1] == 1 and (weights == 1).all():  # a plain selection, which suits any dtype
            input = input.take(xp.asarray(sources[:, 0]), place)
            continue
        total = 0
        for source, weight in zip(xp.asarray(sources.T), xp.asarray(weights.T, input.dtype), strict=True):
            weight = weight.reshape(-1, *[1] * (input.ndim - place - 1))
            total += xp.where(weight == 0, 0, input.take(source, place) * weight)  # 0 * inf would be NaN
        input = total
    return input


resample: linear = linear(
    "resample", _resample_kernel, mapped_shape, strides=mapped_strides,
    input=lambda g, axes, transposed: resample(g, axes, not transposed),
)  # fmt: skip


def space_of(name: str, rank: int, input: Tensor) -> Shape:
    """The last `rank` sizes of input ([N,] C, *space)."""
    if not is_tensor(input):
        raise TypeError(f"{name} needs a Tensor, got {type(input).__name__}")
    shape = input._array.shape
    if len(shape) not in (rank + 1, rank + 2) or 0 in shape[-rank - 1 :]:
        raise ShapeError(f"{name} needs a {rank + 1}-D or {rank + 2}-D input, empty only in its batch, got {shape}")
    return shape[-rank:]


def batched(function: Callable[..., Tensor], input: Tensor, axes: Axes, *options: Any) -> Tensor:
    """Apply a function of (N, C, *space) to an input that may have no batch axis."""
    if input._array.ndim == len(axes) + 2:
        return function(input, axes, *options)
    return function(input.unsqueeze(0), axes, *options).squeeze(0)


def weighted(name: str, input: Tensor, axes: Axes) -> Tensor:
    """Resample input ([N,] C, *space) by maps that mix values."""
    if not input.is_floating_point():
        raise DTypeError(f"{name} needs a floating-point tensor, got {input.dtype}; call .float() first")
    return batched(resample, input, axes, False)


def edge_pad(input: Tensor, pad: Sequence[int], mode: str) -> Tensor:
    """Pad the space of input ([N,] C, *space) by the mode "reflect", "replicate" or "circular".

    `pad` is (before, after) for the last axis, then the one before it, and so on. Negative amounts crop.
    """
    amounts = integers("pad", (pad,))
    if mode not in ("reflect", "replicate", "circular"):
        raise ShapeError(f"pad needs a mode of 'constant', 'reflect', 'replicate' or 'circular', got {mode!r}")
    if len(amounts) not in (2, 4, 6):
        raise ShapeError(f"{mode} pad needs a pair of amounts for each of 1 to 3 axes, got {amounts}")
    space, axes = space_of(f"{mode} pad by {amounts}", len(amounts) // 2, input), []
    for size, before, after in zip(space, amounts[-2::-2], amounts[::-2], strict=True):
        most = {"reflect": size - 1, "circular": size + min(before, after, 0)}.get(mode, MAX_SIZE)
        if max(before, after) > most or size + before + after < 1:
            raise ShapeError(
                f"{mode} pad needs amounts of at most {most} that leave something of an axis of size {size}, "
                f"got {amounts} for shape {tuple(input.shape)}"
            )
        axes.append(Padding(size, size + before + after, before, mode))
    return batched(resample, input, tuple(axes), False)


def _lengths_and_steps(space: Shape, size: Any, scale_factor: Any, recompute: bool) -> list[tuple[int, float]]:
    """For each axis, the number of samples and the distance between them."""
    if (size is None) == (scale_factor is None) or (size is not None and recompute):
        raise ShapeError("interpolate needs either a size or a scale_factor, and only the latter can be recomputed")
    if size is None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(space)
        if len(factors) != len(space):
            raise ShapeError(f"interpolate needs one scale_factor, or one for each of {space}, got {scale_factor}")
        lengths = tuple(math.floor(old * float(factor)) for old, factor in zip(space, factors, strict=True))
    else:
        lengths = per_axis("interpolate", "size", size, len(space))
    if min(lengths) < 1:
        raise ShapeError(f"interpolate needs positive sizes, got {space} to {lengths}")
    if size is None and not recompute:
        return [(new, 1 / float(factor)) for new, factor in zip(lengths, factors, strict=True)]
    return [(new, old / new) for old, new in zip(space, lengths, strict=True)]


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the space of input (N, C, *space) to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact" or "area" for any rank, or "linear", "bilinear", "bicubic" or "trilinear".
    With `align_corners`, the centres of the corner pixels stay put, and otherwise their outer edges do.
    """
    if is_tensor(input) and not 3 <= input.ndim <= 5:
        raise ShapeError(f"interpolate needs an input (N, C) with 1 to 3 axes of space, got {tuple(input.shape)}")
    space = space_of("interpolate", getattr(input, "ndim", 0) - 2, input)
    if mode not in _FILTERS and mode not in _UNFILTERED:
        raise ShapeError(f"interpolate needs a mode among {(*_UNFILTERED, *_FILTERS)}, got {mode!r}")
    rank, kind = _FILTERS.get(mode, (len(space), mode))
    if rank != len(space):
        raise ShapeError(f"{mode} interpolate needs a {rank + 2}-D input, got {tuple(input.shape)}")
    if (align_corners is not None and mode in _UNFILTERED) or (antialias and mode not in ("bilinear", "bicubic")):
        raise ShapeError(f"{mode} interpolate cannot take align_corners={align_corners} with antialias={antialias}")

    axes: list[AxisMap] = []
    samples = _lengths_and_steps(space, size, scale_factor, bool(recompute_scale_factor))
    for old, (new, step) in zip(space, samples, strict=True):
        if new == old and (kind == "linear" or antialias or (mode, rank) == ("nearest", 2)):
            step = 1.0  # whatever the scale_factor, PyTorch copies such an axis in these modes
        elif align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        sampled = Interpolation(old, new, step, kind, bool(align_corners), bool(antialias))
        axes.append(Adaptive(old, new) if mode == "area" else sampled)
    if mode.startswith("nearest"):
        return resample(input, tuple(axes), False)
    if input.dtype is _dtype.uint8:  # an image, which is rounded and clipped after each axis, width first, as in Pillow
        for at in reversed(range(len(axes))):
            maps: list[AxisMap] = [Interpolation(old, old, 1.0, "nearest", False, False) for old in input.shape[2:]]
            maps[at] = axes[at]
            input = resample(input.float(), tuple(maps), False).add(0.5).clamp(0, 255).to(_dtype.uint8)
        return input
    return weighted(f"{mode} interpolate", input, tuple(axes))
