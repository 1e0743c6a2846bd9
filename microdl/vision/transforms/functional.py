"""The transforms as functions. An image is a PIL image or a tensor (..., C, H, W), and comes back as the same kind."""

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.nn.functional import interpolate
from microdl.vision.transforms._pixels import (
    check_picture,
    check_tensor,
    height_and_width,
    per_channel,
    planes_of,
    tensor_like,
    unit_range,
)

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = [
    "InterpolationMode",
    "center_crop",
    "crop",
    "erase",
    "get_dimensions",
    "hflip",
    "normalize",
    "pad",
    "pil_to_tensor",
    "resize",
    "resized_crop",
    "rgb_to_grayscale",
    "to_pil_image",
    "to_tensor",
    "vflip",
]


class InterpolationMode(Enum):
    """How to resample. The last three are for PIL images only. Pillow's own constants are accepted in their place."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"

    @classmethod
    def _missing_(cls, value: object) -> "InterpolationMode | None":
        from PIL.Image import Resampling

        return cls[Resampling(value).name] if isinstance(value, int) else None


# Conversion


def get_dimensions(img: Any) -> list[int]:
    """An image's [channels, height, width]."""
    if isinstance(img, Tensor):
        if img.ndim < 2:
            raise ShapeError(f"an image tensor must have shape (..., C, H, W), got {tuple(img.shape)}")
        return [1, *img.shape][-3:]
    check_picture(img)
    return [len(img.getbands()), img.height, img.width]


def pil_to_tensor(pic: "Image") -> Tensor:
    """A PIL image as a tensor (C, H, W) of the same type and values."""
    check_picture(pic)
    return from_numpy(planes_of(pic))


def to_tensor(pic: "Image | np.ndarray") -> Tensor:
    """A PIL image or an array (H, W, C) as a tensor (C, H, W). Bytes become floats from 0 to 1."""
    if isinstance(pic, Tensor):
        raise DTypeError("to_tensor takes a PIL image or a NumPy array, but this is already a tensor")
    if not isinstance(pic, np.ndarray):
        check_picture(pic)
        pic = pic.convert("L") if pic.mode == "1" else pic
    planes = planes_of(pic)
    return unit_range(planes) if planes.dtype == np.uint8 else from_numpy(planes)


def to_pil_image(pic: Tensor | np.ndarray, mode: str | None = None) -> "Image":
    """A tensor (C, H, W) or an array (H, W, C) as a PIL image. Floats run from 0 to 1, unless `mode` is "F"."""
    from PIL import Image

    pixels = pic.detach().cpu().numpy() if isinstance(pic, Tensor) else np.asarray(pic)
    if isinstance(pic, Tensor) and pixels.ndim == 3:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] > 4:
        raise ShapeError(f"to_pil_image takes one image of 1 to 4 channels, got shape {tuple(pic.shape)}")
    if pixels.dtype.kind not in "biu" and mode != "F":
        pixels = (pixels * 255).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if mode in (None, image.mode):
        return image
    if Image.getmodebands(mode) != len(image.getbands()) or pixels.dtype != np.uint8:
        raise ValueError(f"to_pil_image: mode {mode!r} does not fit {pixels.dtype} pixels of shape {tuple(pic.shape)}")
    return Image.frombytes(mode, image.size, image.tobytes())


# Values


def normalize(tensor: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
    """`(tensor - mean) / std`, where each is one number or one for each channel."""
    check_tensor("normalize", tensor)
    if not tensor.dtype.is_floating_point:
        raise DTypeError(f"normalize needs a float tensor, got {tensor.dtype}; ToTensor() gives one")
    channels = tensor.shape[-3]
    shift, spread = per_channel("normalize: mean", mean, channels), per_channel("normalize: std", std, channels)
    if not spread.all():
        raise ValueError(f"normalize: std must not be zero, got {std}")
    result = tensor.sub_(tensor_like(tensor, shift)) if inplace else tensor - tensor_like(tensor, shift)
    return result.div_(tensor_like(tensor, spread))


def rgb_to_grayscale(img: Any, num_output_channels: int = 1) -> Any:
    """An image's brightness, in 1 channel or 3 equal ones."""
    channels, height, width = get_dimensions(img)
    if num_output_channels not in (1, 3):
        raise ValueError(f"rgb_to_grayscale: num_output_channels must be 1 or 3, got {num_output_channels}")
    if not isinstance(img, Tensor):
        return img.convert("L").convert("RGB" if num_output_channels == 3 else "L")
    if channels not in (1, 3):
        raise ShapeError(f"rgb_to_grayscale needs 1 or 3 channels, got shape {tuple(img.shape)}")
    if channels == 3:
        red, green, blue = (img[..., channel : channel + 1, :, :] for channel in range(3))
        img = (0.2989 * red + 0.587 * green + 0.114 * blue).to(img.dtype)
    return img.expand(*img.shape[:-3], num_output_channels, height, width).clone()


def erase(img: Tensor, i: int, j: int, h: int, w: int, v: Tensor, inplace: bool = False) -> Tensor:
    """Fill the `h` by `w` rectangle whose top left corner is at row `i` and column `j` with `v`."""
    check_tensor("erase", img)
    result = img if inplace else img.clone()
    result[..., i : i + h, j : j + w] = v.to(img.device, img.dtype) if isinstance(v, Tensor) else v
    return result


# Geometry


def hflip(img: Any) -> Any:
    """Mirror left and right."""
    return img.flip(-1) if isinstance(img, Tensor) else _mirror(img, "FLIP_LEFT_RIGHT")


def vflip(img: Any) -> Any:
    """Mirror top and bottom."""
    return img.flip(-2) if isinstance(img, Tensor) else _mirror(img, "FLIP_TOP_BOTTOM")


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


def pad(img: Any, padding: int | Sequence[int], fill: Any = 0, padding_mode: str = "constant") -> Any:
    """Add a border: one width for all sides, (left and right, top and bottom), or (left, top, right, bottom).

    `padding_mode` is "constant" (with `fill`, a number or one for each channel), "edge", "reflect" or "symmetric".
    A negative width cuts that side instead.
    """
    widths = np.ravel(padding).tolist()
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
        result[...] = tensor_like(img, per_channel("pad: fill", fill, channels))[0 if img.ndim == 2 else ...]
        result[..., top : top + height, left : left + width] = img
        return result
    for axis, border in ((-2, (top, bottom)), (-1, (left, right))):
        sources = np.pad(np.arange(img.shape[axis]), border, padding_mode)  # type: ignore[call-overload]
        img = img.index_select(axis, from_numpy(sources).to(img.device))
    return img


def resize(
    img: Any,
    size: int | Sequence[int],
    interpolation: InterpolationMode | int = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Any:
    """Resample to (height, width), or to one number for the shorter side, with the longer at most `max_size`.

    A PIL image is always antialiased.
    """
    mode = InterpolationMode(interpolation)
    channels, height, width = get_dimensions(img)
    rows, columns = _resized(height, width, size, max_size)
    if not isinstance(img, Tensor):
        from PIL.Image import Resampling

        return img.resize((columns, rows), Resampling[mode.name.removesuffix("_EXACT")])

    smooth = mode in (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC)
    batch = (img if img.dtype.is_floating_point else img.float()).reshape(-1, channels, height, width)
    result = interpolate(batch, (rows, columns), mode=mode.value, antialias=smooth and bool(antialias))
    if not img.dtype.is_floating_point:
        result = (result.clamp(0, 255) if img.dtype.name == "uint8" else result).round().to(img.dtype)
    return result.reshape(*img.shape[:-2], rows, columns)


def resized_crop(
    img: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: int | Sequence[int],
    interpolation: InterpolationMode | int = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Any:
    """`crop`, then `resize`."""
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


def _pad_picture(picture: "Image", border: tuple[int, int, int, int], fill: Any, padding_mode: Any) -> "Image":
    from PIL import ImageOps

    if padding_mode == "constant":
        bands = len(picture.getbands())
        colour = np.resize(per_channel("pad: fill", fill, bands), bands).astype(float if picture.mode == "F" else int)
        return ImageOps.expand(picture, border, tuple(colour.tolist()) if bands > 1 else colour.item())
    left, top, right, bottom = border
    pixels = np.pad(np.atleast_3d(np.asarray(picture)), ((top, bottom), (left, right), (0, 0)), padding_mode)
    result = to_pil_image(pixels, picture.mode)
    if picture.palette:
        result.putpalette(picture.palette)
    return result


def _resized(height: int, width: int, size: int | Sequence[int], max_size: int | None) -> tuple[int, int]:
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
