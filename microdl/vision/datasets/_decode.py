"""From an image file to upright RGB, with all of its levels."""

import functools
import io
import math
import os
import re
import struct
import sys
from contextlib import suppress
from typing import IO, Any

import numpy as np

from microdl.serialization._files import FileFormatError, reading
from microdl.vision import tv_tensors
from microdl.vision._pixels import planes_of

HEIC_EXTENSIONS = (".heic", ".heif", ".hif")

_EXIF = b"Exif\0\0"
_ORIENTATION, _PLANAR, _BITS = 274, 284, 258  # tags of TIFF and EXIF


class MissingDecoder(FileFormatError):
    """A file may well be sound, but the package that reads its format is not installed."""


def default_loader(path: str | os.PathLike[str]) -> Any:
    """Read an image file as RGB, turned upright as its EXIF data says, with what is transparent on a plain ground.

    The result is a PIL image, or for a file with more than 8 bits to a channel a float `tv_tensors.Image` (3, H, W).
    """
    with reading(f"the image {path}"), open(path, "rb") as file:
        is_heic = re.match(rb"(?s)....ftyp(hei|hev)", file.read(12))
        if _can_read_heic() or not is_heic:
            return _decode(file)
    raise heic_error(path)


def heic_error(path: object) -> MissingDecoder:
    """What to raise for a HEIC photo that cannot be read."""
    return MissingDecoder(f"{path} is a HEIC photo; to read those, run: pip install pillow-heif")


def check_decoders(paths: list[str]) -> None:
    """Refuse at once the files that `default_loader` would refuse in the middle of an epoch."""
    heic = next((path for path in paths if path.lower().endswith(HEIC_EXTENSIONS)), None)
    if heic and not _can_read_heic():
        raise heic_error(heic)


@functools.cache
def _can_read_heic() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _decode(file: IO[bytes]) -> Any:
    from PIL.Image import fromarray

    from microdl.vision.datasets._sideways import upright  # which imports Pillow

    image = _open(file)
    levels = _deep_levels(image, file)
    if levels is None:
        image.load()
        return upright(_as_rgb(image), _orientation(image))
    pixels = np.stack([np.asarray(upright(fromarray(plane), _orientation(image))) for plane in levels], -1)
    return _as_tensor(_grounded(pixels, white=1) if len(levels) == 4 else pixels)


def _open(file: IO[bytes]) -> Any:
    from PIL import Image

    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        # Pillow looks in a JPEG's EXIF data for the resolution, and gives up on the photo if that is malformed.
        file.seek(0)
        data = file.read(2)
        if data != b"\xff\xd8" or _EXIF not in (data := data + file.read()):
            raise ValueError("it is not in a format that Pillow reads") from None
    image = Image.open(io.BytesIO(data.replace(_EXIF, bytes(len(_EXIF)), 1)))
    image.info["exif"] = data[data.index(_EXIF) :][: 2**16]
    return image


def _orientation(image: Any) -> int:
    """EXIF's number for how a loaded image is turned. Pillow has already turned a TIFF, and removed its tag."""
    # Pillow stops at the first faulty field, so the fields are looked through here first.
    with suppress(Exception):  # damage shows as almost any exception, and none of them concerns the pixels
        exif = image.info["exif"].removeprefix(_EXIF)
        order = {b"II": "<", b"MM": ">"}[exif[:2]]
        [start] = struct.unpack_from(order + "I", exif, 4)
        for index in range(*struct.unpack_from(order + "H", exif, start)):
            tag, value = struct.unpack_from(order + "H6x4s", exif, start + 2 + 12 * index)
            if tag == _ORIENTATION:
                return value.lstrip(b"\0")[0] % ord("0")  # as an integer of any width, or as text
    with suppress(Exception):
        return int(image.getexif()[_ORIENTATION])
    return 1


# Transparency


def _as_rgb(image: Any) -> Any:
    from PIL.Image import fromarray

    if image.has_transparency_data:
        image = image.convert("RGBA")
        least, most = image.getchannel("A").getextrema()
        if least != most:
            return fromarray(_grounded(np.asarray(image, np.float32), white=255).round().astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")  # which would copy even RGB


def _grounded(pixels: np.ndarray, white: float) -> np.ndarray:
    """RGBA (H, W, 4) as RGB: on white, or on black where the drawing itself is nearly white."""
    colour, cover = pixels[..., :3], pixels[..., 3:] / white
    if cover.min() == cover.max():  # it outlines nothing, and some programs leave it all zero
        return colour
    drawing = colour * cover
    is_light = drawing.mean(dtype=float) > 0.85 * white * cover.mean(dtype=float)
    return drawing if is_light else drawing + white * (1 - cover)


# More than 8 bits


def _deep_levels(image: Any, file: IO[bytes]) -> np.ndarray | None:
    """The float32 planes (1, 3 or 4, H, W) of an image with more than 8 bits to a channel, and otherwise None.

    All files share one scale, so that they stay comparable: integers are divided by 65535, and floats are kept.
    """
    layout = _layout(image)
    if image.mode == "F" or image.mode.startswith("I"):
        if layout and image.tile[0][0] == "libtiff":  # which gives native bytes, unknown to Pillow
            _set_layout(image, re.sub(r"B(?=[SF]$)", "N", layout))
        values = np.asarray(image)[None]
        if image.mode == "F":
            return values
        return _scaled(values.view(np.uint32) if layout == "I;32N" else values)  # Pillow takes it for signed
    if image.format == "TIFF" and image.tag_v2.get(_PLANAR) == 2 and max(image.tag_v2.get(_BITS, [1])) > 8:
        raise ValueError("Pillow misreads 16-bit channels that are stored in separate planes; save them interleaved")
    if image.format == "PPM" and image.tile[0][0] == "ppm" and (most := image.tile[0][3][1]) > 255:
        file.seek(image.tile[0][2])
        values = np.frombuffer(file.read(6 * image.height * image.width), ">u2").reshape(image.height, -1, 3)
        return planes_of(values / np.float32(most))
    if layout == "LA;16B":
        _set_layout(image, "RGBA")  # the four bytes as they lie
        return _scaled(planes_of(np.array(image).view(">u2"))[[0, 0, 0, 1]])
    if re.fullmatch(r"RGB[AX]?;16[BLN]", layout):
        # Pillow keeps the high byte of each value. Told that the bytes are the other way round, it keeps the low one.
        again = _open(file)
        is_big_endian = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
        _set_layout(again, layout[:-1] + ("L" if is_big_endian else "B"))
        return _scaled(planes_of(image).astype(np.int32) * 256 + planes_of(again))
    return None


def _layout(image: Any) -> str:
    """Pillow's name for how a PNG's or a TIFF's pixels lie in the file."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]


def _set_layout(image: Any, layout: str) -> None:
    for index, (*place, arguments) in enumerate(image.tile):
        fields = *place, layout if isinstance(arguments, str) else (layout, *arguments[1:])
        image.tile[index] = getattr(image.tile[index], "_make", tuple)(fields)  # a named tuple from Pillow 11


def _scaled(values: np.ndarray) -> np.ndarray:
    levels = (values / 65535).astype(np.float32)
    low, high = int(values.min()), int(values.max())
    if max(-low, high) > 2**23 and len(np.unique(levels)) < min(len(np.unique(values)), 256):
        raise ValueError(f"float32 cannot tell apart its values, {low} to {high}; subtract their offset in a loader")
    return levels


def _as_tensor(pixels: np.ndarray) -> tv_tensors.Image:
    """(H, W, 1 or 3) as RGB."""
    image = tv_tensors.Image(planes_of(np.broadcast_to(pixels, (*pixels.shape[:2], 3))))
    if ((pixels < 0) | (pixels > 1)).any():
        image._white = math.inf
    return image
