"""What the transforms share: checking their arguments, and moving pixels between pictures, arrays and tensors."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._dtype import get_default_dtype
from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

LARGE = 2**19  # pixels, above which an image outgrows the cache and a few more calls cost nothing


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    """A size given as one number or as two."""
    sides = [int(side) for side in np.ravel(size)]
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ShapeError(f"an image size must be one positive number or (height, width), got {size}")
    return sides[0], sides[-1]


def planes_of(picture: "Image | np.ndarray") -> np.ndarray:
    """A copy of the pixels, (C, H, W)."""
    if not isinstance(picture, np.ndarray) and picture.mode == "RGB" and picture.width * picture.height > LARGE:
        planes = np.empty((3, picture.height, picture.width), np.uint8)
        # A tile stays in the cache through Pillow's several copies.
        for top, left in itertools.product(range(0, picture.height, 500), range(0, picture.width, 250)):
            tile = planes[:, top : top + 500, left : left + 250]
            tile[...] = np.asarray(picture.crop((left, top, left + tile.shape[2], top + tile.shape[1])).split())
        return planes
    pixels = np.asarray(picture)
    if pixels.ndim not in (2, 3):
        raise ShapeError(f"an image array must have shape (H, W) or (H, W, C), got {pixels.shape}")
    dtype = pixels.dtype.newbyteorder("=")
    if dtype in (np.uint16, np.uint32):  # which tensors lack
        dtype = np.promote_types(dtype, np.int8)
    return np.array(np.atleast_3d(pixels).transpose(2, 0, 1), dtype, order="C")


def unit_range(pixels: np.ndarray) -> Tensor:
    """Bytes as floats from 0 to 1."""
    return from_numpy(np.divide(pixels, 255, dtype=get_default_dtype().numpy, order="C"))


def per_channel(name: str, values: Any, channels: int) -> np.ndarray:
    """One number, or one for each channel, shaped to broadcast over (C, H, W)."""
    column = np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64).reshape(-1, 1, 1)
    if len(column) not in (1, channels):
        raise ShapeError(f"{name} has {len(column)} values, but the image has {channels} channel(s)")
    return column


def tensor_like(tensor: Tensor, values: np.ndarray) -> Tensor:
    """`values` with the type and device of `tensor`."""
    return from_numpy(values.astype(tensor.dtype.numpy)).to(tensor.device)


def check_picture(img: Any) -> None:
    """Refuse all but a PIL image."""
    from PIL.Image import Image

    if not isinstance(img, Image):
        raise DTypeError(f"expected a PIL image, got {type(img).__name__}; ToPILImage() and ToTensor() convert arrays")


def check_tensor(name: str, img: Any) -> None:
    """Refuse all but a tensor (..., C, H, W)."""
    if not isinstance(img, Tensor):
        raise DTypeError(f"{name} takes a tensor, got {type(img).__name__}; put ToTensor() before it")
    if img.ndim < 3:
        raise ShapeError(f"{name} takes a tensor (..., C, H, W), got shape {tuple(img.shape)}")
