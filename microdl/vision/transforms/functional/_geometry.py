"""Flipping, cropping, padding and resizing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._errors import ShapeError
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.nn.functional import interpolate
from microdl.vision._pixels import LARGE, check_picture, height_and_width, per_channel, tensor_like
from microdl.vision.transforms.functional._convert import get_dimensions, to_pil_image
from microdl.vision.transforms.functional._kinds import (
    Interpolation,
    InterpolationMode,
    as_float,
    mode_for,
    moves_pixels,
    pillow_colour,
    pillow_filter,
    rounded_like,
    setting_for,
)
from microdl.vision.tv_tensors import TVTensor

if TYPE_CHECKING:
    from PIL.Image import Image


@moves_pixels
def hflip(img: Any) -> Any:
    """Mirror left and right."""
    return img.flip(-1) if isinstance(img, Tensor) else _mirror(img, "FLIP_LEFT_RIGHT")


@moves_pixels
def vflip(img: Any) -> Any:
    """Mirror top and bottom."""
    return img.flip(-2) if isinstance(img, Tensor) else _mirror(img, "FLIP_TOP_BOTTOM")


@moves_pixels
def crop(img: Any, top: int, left: int, height: int, width: int) -> Any:
    """Cut out a rectangle. Any part of it that is outside the image is zero."""
    _, rows, columns = get_dimensions(img)
    if not isinstance(img, Tensor):
        return img.crop((left, top, left + width, top + height))
    border = [max(overhang, 0) for overhang in (-left, -top, left + width - columns, top + height - rows)]
    if any(border):
        img, top, left = pad(img, border), max(top, 0), max(left, 0)
    return img[..., top : top + height, left : left + width]


def center_crop(img: Any, output_size: int | Sequence[int]) -> Any:
    """Cut out the middle, of (height, width) or a square. A smaller image is padded with zeros."""
    height, width = height_and_width(output_size)
    _, rows, columns = get_dimensions(img)
    top, left = (round(spare / 2) if spare >= 0 else int(spare / 2) for spare in (rows - height, columns - width))
    return crop(img, top, left, height, width)


def five_crop(img: Any, size: int | Sequence[int]) -> tuple[Any, ...]:
    """The top left, top right, bottom left and bottom right corners, and the middle."""
    height, width = height_and_width(size)
    _, rows, columns = get_dimensions(img)
    if height > rows or width > columns:
        raise ShapeError(f"five_crop: cannot cut {(height, width)} from an image of {(rows, columns)}")
    corners = (crop(img, top, left, height, width) for top in (0, rows - height) for left in (0, columns - width))
    return *corners, center_crop(img, size)


def ten_crop(img: Any, size: int | Sequence[int], vertical_flip: bool = False) -> tuple[Any, ...]:
    """`five_crop` of an image and then of its mirror image."""
    return five_crop(img, size) + five_crop(vflip(img) if vertical_flip else hflip(img), size)


@moves_pixels
def pad(img: Any, padding: int | Sequence[int], fill: Any = 0, padding_mode: str = "constant") -> Any:
    """Add a border: one width for all sides, (left and right, top and bottom), or (left, top, right, bottom).

    `padding_mode` is "constant" (with `fill`, a number or one for each channel), "edge", "reflect" or "symmetric".
    A negative width cuts that side instead.
    """
    widths, fill = np.ravel(padding).tolist(), setting_for(img, fill, "fill")
    if len(widths) not in (1, 2, 4):
        raise ValueError(f"pad: padding must be 1, 2 or 4 widths, got {padding}")
    if padding_mode not in ("constant", "edge", "reflect", "symmetric"):
        raise ValueError(f"pad: padding_mode must be constant, edge, reflect or symmetric, got {padding_mode!r}")
    left, top, right, bottom = sides = (widths * 4)[:4]
    channels, height, width = get_dimensions(img)
    if min(sides) < 0:
        left, top, right, bottom = (max(-side, 0) for side in sides)
        img = crop(img, top, left, height - top - bottom, width - left - right)
        return pad(img, [max(side, 0) for side in sides], fill, padding_mode)

    if not isinstance(img, Tensor):
        return _pad_picture(img, (left, top, right, bottom), fill, padding_mode)
    if padding_mode == "constant":
        result = img.new_empty((*img.shape[:-2], top + height + bottom, left + width + right))
        colour = tensor_like(img, per_channel("pad: fill", 0 if fill is None else fill, channels))
        result[...] = colour[0] if img.ndim == 2 else colour
        result[..., top : top + height, left : left + width] = img
        return result
    for axis, border in ((-2, (top, bottom)), (-1, (left, right))):
        sources = np.pad(np.arange(img.shape[axis]), border, padding_mode)  # type: ignore[call-overload]
        img = img.index_select(axis, from_numpy(sources).to(img.device))
    return img


@moves_pixels
def resize(
    img: Any,
    size: int | Sequence[int] | None,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """Resample to (height, width), or to one number for the shorter side, with the longer at most `max_size`.

    With a `size` of None the longer side becomes `max_size`. A PIL image is always antialiased.
    """
    mode = mode_for(img, interpolation)
    channels, height, width = get_dimensions(img)
    rows, columns = _resized(height, width, size, max_size)
    if not isinstance(img, Tensor):
        return img.resize((columns, rows), pillow_filter(mode))

    smooth = mode in (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC)
    # Pillow shrinks a photo with no copy as floats. It clips a cubic's overshoot after each axis, as `v2` is known to.
    suits_pillow = height * width > max(LARGE, 4 * rows * columns) or (
        mode.name == "BICUBIC" and isinstance(img, TVTensor)
    )
    if suits_pillow and smooth and antialias and img.dtype.name == "uint8" and img.is_cpu and img.numel():
        planes = [resize(to_pil_image(plane), (rows, columns), mode) for plane in img.reshape(-1, height, width)]
        return from_numpy(np.stack(planes)).reshape(*img.shape[:-2], rows, columns)
    batch = as_float(img).reshape(-1, channels, height, width)
    result = interpolate(batch, (rows, columns), mode=mode.value, antialias=smooth and bool(antialias))
    return rounded_like(img, result).reshape(*img.shape[:-2], rows, columns)


def resized_crop(
    img: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: int | Sequence[int],
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Any:
    """`crop`, then `resize`."""
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def _pad_picture(picture: "Image", border: tuple[int, int, int, int], fill: Any, padding_mode: Any) -> "Image":
    from PIL import ImageOps

    if padding_mode == "constant":
        return ImageOps.expand(picture, border, pillow_colour(picture, fill))
    left, top, right, bottom = border
    pixels = np.pad(np.atleast_3d(np.asarray(picture)), ((top, bottom), (left, right), (0, 0)), padding_mode)
    result = to_pil_image(pixels, picture.mode)
    if picture.palette:
        result.putpalette(picture.palette)
    return result


def _resized(height: int, width: int, size: int | Sequence[int] | None, max_size: int | None) -> tuple[int, int]:
    if size is None:
        if max_size is None:
            raise ValueError("resize needs a size or a max_size, got neither")
        short = int(max_size * min(height, width) / max(height, width))
        return (max_size, short) if width <= height else (short, max_size)
    rows, columns = height_and_width(size)
    if np.size(size) == 2:
        if max_size is not None:
            raise ValueError(f"resize: max_size needs a size of one number, got {size}")
        return rows, columns
    short, long = rows, int(rows * max(height, width) / min(height, width))
    if max_size is not None and long > max_size:
        short, long = int(max_size * short / long), max_size
    return (long, short) if width <= height else (short, long)


def _mirror(picture: "Image", method: str) -> "Image":
    from PIL.Image import Transpose

    check_picture(picture)
    return picture.transpose(Transpose[method])
