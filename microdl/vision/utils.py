"""Laying images out in a grid, and saving them."""

import math
import os
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from microdl._errors import ShapeError
from microdl._ops.creation import from_numpy
from microdl._ops.join import stack
from microdl._tensor import Tensor
from microdl.serialization._files import atomic_write

__all__ = ["make_grid", "save_image"]


def make_grid(
    tensor: Tensor | Sequence[Tensor],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    value_range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0.0,
) -> Tensor:
    """Lay a batch (N, C, H, W) or a list of images out as one image, `nrow` to a row. Grey becomes RGB.

    `normalize` maps `value_range` to 0..1. By default that is the batch's range, or with `scale_each` each image's.
    """
    first = tensor if isinstance(tensor, Tensor) else tensor[0]
    images = (tensor if isinstance(tensor, Tensor) else stack([image.cpu() for image in tensor])).numpy(force=True)
    if not 2 <= images.ndim <= 4 or images.size == 0:
        raise ShapeError(f"make_grid takes one or more images, (N, C, H, W), (C, H, W) or (H, W), got {images.shape}")
    if nrow < 1 or padding < 0:
        raise ValueError(f"make_grid: nrow must be positive and padding not negative, got {nrow} and {padding}")
    images = np.array(images, ndmin=4)
    if images.shape[1] == 1:
        images = images.repeat(3, axis=1)
    if normalize:
        axes = (1, 2, 3) if scale_each else None
        images = images if first.dtype.is_floating_point else images.astype(np.float32)
        low, high = value_range or (images.min(axes, keepdims=True), images.max(axes, keepdims=True))
        images = ((images.clip(low, high) - low) / np.maximum(high - low, 1e-5)).astype(images.dtype)
    return from_numpy(images[0] if len(images) == 1 else _tile(images, nrow, padding, pad_value)).to(first.device)


def save_image(
    tensor: Tensor | Sequence[Tensor], fp: str | os.PathLike[str] | IO[bytes], format: str | None = None, **kwargs: Any
) -> None:
    """Save an image with values from 0 to 1, or a grid of them; `kwargs` go to `make_grid`.

    The format follows the path's suffix unless `format` gives it. A path is replaced atomically.
    """
    from PIL import Image

    grid = make_grid(tensor, **kwargs).float().numpy(force=True).transpose(1, 2, 0)
    picture = Image.fromarray((np.nan_to_num(grid).clip(0, 1) * 255 + 0.5).astype(np.uint8))
    if not isinstance(fp, str | os.PathLike):
        picture.save(fp, format)
        return
    format = format or Image.registered_extensions().get(os.path.splitext(fp)[1].lower())
    if format is None:
        raise ValueError(f"save_image: the suffix of {fp} names no image format; use .png, say, or pass format=")
    with atomic_write(fp) as file:
        picture.save(file, format)


def _tile(images: np.ndarray, per_row: int, padding: int, pad_value: float) -> np.ndarray:
    count, channels, height, width = images.shape
    columns, rows = min(per_row, count), math.ceil(count / per_row)
    shape = channels, rows * (height + padding) + padding, columns * (width + padding) + padding
    grid = np.full(shape, pad_value, images.dtype)
    for index, image in enumerate(images):
        top, left = padding + index // columns * (height + padding), padding + index % columns * (width + padding)
        grid[:, top : top + height, left : left + width] = image
    return grid
