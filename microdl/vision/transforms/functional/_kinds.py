"""What tells pictures, masks and plain tensors apart inside the functions."""

import functools
import math
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar, cast

import numpy as np

from microdl._dtype import dtype as DType
from microdl._tensor import Tensor
from microdl.vision._pixels import per_channel
from microdl.vision.tv_tensors import Mask, wrap

_Function = TypeVar("_Function", bound=Callable[..., Any])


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


Interpolation = InterpolationMode | str | int


def moves_pixels(function: _Function) -> _Function:
    """Make a function of an image give an `Image` for an `Image`, and a `Mask` for a `Mask`."""

    @functools.wraps(function)
    def keeping_kind(img: Any, *args: Any, **kwargs: Any) -> Any:
        return wrap(function(img, *args, **kwargs), like=img)

    return cast(_Function, keeping_kind)


def changes_values(function: _Function) -> _Function:
    """Make a function of an image give an `Image` for an `Image`, and leave a `Mask` as it is."""

    @functools.wraps(function)
    def sparing_masks(img: Any, *args: Any, **kwargs: Any) -> Any:
        return img if isinstance(img, Mask) else wrap(function(img, *args, **kwargs), like=img)

    return cast(_Function, sparing_masks)


def mode_for(img: Any, interpolation: Interpolation) -> InterpolationMode:
    """How to resample this image. A blend of two labels would be a third, so a mask takes the nearest."""
    mode = InterpolationMode(interpolation)
    return InterpolationMode.NEAREST if isinstance(img, Mask) and "NEAREST" not in mode.name else mode


def pillow_filter(mode: InterpolationMode) -> Any:
    """Pillow's constant for a mode."""
    from PIL.Image import Resampling

    return Resampling[mode.name.removesuffix("_EXACT")]


def setting_for(img: Any, setting: Any, name: str) -> Any:
    """A setting that may be a dict with an entry for each class of image, and one for "others"."""
    if not isinstance(setting, dict):
        return setting
    # A plain tensor's entry does not serve the kinds of tensor, while that of PIL's Image serves each file format's.
    for key in (*([type(img)] if isinstance(img, Tensor) else type(img).__mro__), "others"):
        if key in setting:
            return setting[key]
    raise ValueError(f"{name} has no entry for {type(img).__name__} and none for 'others', got {setting}")


def pillow_colour(picture: Any, fill: Any) -> Any:
    """A fill, one number or one for each channel, as Pillow takes it."""
    bands = len(picture.getbands())
    colour = np.resize(per_channel("fill", 0 if fill is None else fill, bands), bands)
    colour = colour.astype(float if picture.mode == "F" else int)
    return tuple(colour.tolist()) if bands > 1 else colour.item()


def white_of_type(dtype: DType) -> float:
    """The brightest value of an element type."""
    return np.iinfo(dtype.numpy).max if dtype.numpy.kind in "iu" else 1


def white_of(img: Tensor) -> float:
    """The brightest value that an image can hold."""
    white = getattr(img, "_white", None) or white_of_type(img.dtype)
    if white == math.inf:
        raise ValueError(
            "this transform needs values from 0 to 1, and would clip those of this picture's file, which go beyond; "
            "scale them first, as with Lambda(lambda picture: (picture - low) / (high - low))"
        )
    return white


def as_float(img: Tensor) -> Tensor:
    """An image's values in a type that can hold fractions of them."""
    return img if img.dtype.is_floating_point else img.double() if img.itemsize > 2 else img.float()


def rounded_like(img: Tensor, values: Tensor) -> Tensor:
    """Undo `as_float`."""
    if img.dtype.is_floating_point:
        return values
    return (values.clamp(0, 255) if img.dtype.name == "uint8" else values).round().to(img.dtype)
