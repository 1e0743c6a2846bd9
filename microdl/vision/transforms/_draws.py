"""What the random transforms share. They draw from the generator that `manual_seed` sets, once for each call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._errors import ShapeError
from microdl.utils.data._seeding import numpy_generator
from microdl.vision.transforms._batch import Transform
from microdl.vision.transforms.functional import get_dimensions


class Sometimes(Transform):
    """A fixed change that is made with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = probability(self, p)

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        return {"chosen": happens(self.p)}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return self._change(inpt) if params["chosen"] else inpt

    def _change(self, img: Any) -> Any:
        raise NotImplementedError


def happens(p: float) -> bool:
    """True with probability `p`."""
    return numpy_generator().random() < p


def uniform(bounds: Sequence[float]) -> float:
    """A number between the two bounds."""
    return float(numpy_generator().uniform(bounds[0], bounds[1]))


def probability(owner: object, p: float) -> float:
    """`p`, checked."""
    if not 0 <= p <= 1:
        raise ValueError(f"{type(owner).__name__}: p must be from 0 to 1, got {p}")
    return p


def interval(
    name: str, value: Any, middle: float = 0, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    """A range given as (low, high), or as one number: how far it reaches on each side of `middle`."""
    bounds = [max(middle - value, least), middle + value] if np.ndim(value) == 0 else list(value)
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
        limits = f", from {least} to {most}" if math.isfinite(least) else ""
        raise ValueError(f"{name} must be a reach of 0 or more, or (low, high){limits}, got {value}")
    return float(bounds[0]), float(bounds[1])


def standing_for(owner: object, images: list[Any]) -> Any:
    """One of the images, whose size is that of them all, so that a draw made for it fits each."""
    sizes = [tuple(get_dimensions(image)[1:]) for image in images]
    if len(set(sizes)) != 1:
        raise ShapeError(f"{type(owner).__name__} needs images and masks of one (height, width), got {sizes}")
    return images[0]
