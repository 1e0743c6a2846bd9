"""All of `transforms.functional`, where an `Image` stays one and a `Mask` keeps its labels, and a few more names."""

from typing import Any

from microdl.vision.transforms import functional as _first
from microdl.vision.transforms.functional import *  # noqa: F403
from microdl.vision.transforms.functional._convert import to_dtype, to_image

__all__ = ["get_num_channels", "get_size", "horizontal_flip", "to_dtype", "to_image", "vertical_flip"]
__all__ += _first.__all__

horizontal_flip, vertical_flip, get_num_channels = _first.hflip, _first.vflip, _first.get_image_num_channels


def get_size(inpt: Any) -> list[int]:
    """An image's [height, width]."""
    return _first.get_dimensions(inpt)[1:]
