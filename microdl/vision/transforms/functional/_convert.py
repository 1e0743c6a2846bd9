"""From one kind of image, or of element, to another."""

from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._dtype import dtype as DType
from microdl._dtype import float32, get_default_dtype
from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.vision import tv_tensors
from microdl.vision._pixels import check_picture, planes_of, unit_range
from microdl.vision.transforms.functional._kinds import white_of, white_of_type

if TYPE_CHECKING:
    from PIL.Image import Image


def get_dimensions(img: Any) -> list[int]:
    """An image's [channels, height, width]."""
    if isinstance(img, Tensor):
        if img.ndim < 2:
            raise ShapeError(f"an image tensor must have shape (..., C, H, W), got {tuple(img.shape)}")
        return [1, *img.shape][-3:]
    check_picture(img)
    return [len(img.getbands()), img.height, img.width]


def get_image_size(img: Any) -> list[int]:
    """An image's [width, height]."""
    return get_dimensions(img)[:0:-1]


def get_image_num_channels(img: Any) -> int:
    """How many channels an image has."""
    return get_dimensions(img)[0]


def pil_to_tensor(pic: Any) -> Tensor:
    """A PIL image as a tensor (C, H, W) of the same type and values."""
    if isinstance(pic, tv_tensors.Image):  # a file with more levels than Pillow holds
        return pic
    check_picture(pic)
    # 16 bits are held as int32, and only an Image remembers how many of those are used.
    return tv_tensors.Image(pic) if pic.mode.startswith("I;16") else from_numpy(planes_of(pic))


def to_image(inpt: Any) -> tv_tensors.Image:
    """A PIL image, an array (H, W, C) or a tensor as a `tv_tensors.Image` with the same values."""
    if not isinstance(inpt, np.ndarray):
        return tv_tensors.Image(inpt)
    image = tv_tensors.Image(planes_of(inpt))
    if inpt.dtype.kind == "u" and inpt.itemsize > 1:
        image._white = np.iinfo(inpt.dtype).max
    return image


def to_tensor(pic: Any) -> Tensor:
    """A PIL image or an array (H, W, C) as a tensor (C, H, W). Bytes become floats from 0 to 1."""
    if isinstance(pic, tv_tensors.Image):  # a file with more levels than Pillow holds
        return to_dtype(pic, get_default_dtype(), scale=True)[...]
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


def to_dtype(inpt: Tensor, dtype: DType = float32, scale: bool = False) -> Tensor:
    """Change the element type. `scale` maps one type's range to the other's, as 0..255 to 0..1, but never a mask's."""
    if not isinstance(inpt, Tensor):
        raise DTypeError(f"to_dtype takes a tensor, got {type(inpt).__name__}; put ToImage() before it")
    from_float, to_float = inpt.dtype.is_floating_point, dtype.is_floating_point
    if not scale or inpt.dtype is dtype or (from_float and to_float) or isinstance(inpt, tv_tensors.Mask):
        return inpt.to(dtype)
    old, new = white_of(inpt), white_of_type(dtype)
    if to_float:
        result = (inpt.double() if dtype.itemsize > 4 else inpt.float()) / old
    elif from_float:
        if dtype.itemsize > 2 and dtype.itemsize >= inpt.itemsize:
            raise DTypeError(f"to_dtype: {inpt.dtype} is too coarse to be scaled to the range of {dtype}")
        result = (inpt if inpt.itemsize > 2 else inpt.float()) * (new + 0.999)  # each level takes an equal share
    else:
        result = inpt // ((old + 1) // (new + 1)) if old > new else inpt.to(dtype) * ((new + 1) // (old + 1))
    return tv_tensors.wrap(result.to(dtype), like=inpt)


def convert_image_dtype(image: Tensor, dtype: DType = float32) -> Tensor:
    """`to_dtype`, with scaling."""
    return to_dtype(image, dtype, scale=True)
