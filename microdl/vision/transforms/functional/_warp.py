"""Rotations and other warps. Each is a matrix that says, for a point (x, y, 1) of the result, where to read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._ops.compare import where
from microdl._ops.creation import from_numpy
from microdl._ops.join import cat
from microdl._tensor import Tensor
from microdl.nn.functional import grid_sample
from microdl.vision._pixels import per_channel, tensor_like
from microdl.vision.transforms.functional._convert import get_dimensions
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


@moves_pixels
def rotate(
    img: Any,
    angle: float,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Any = None,
) -> Any:
    """Turn anticlockwise by `angle` degrees about `center` (x, y). `expand` makes the result large enough for it."""
    _, height, width = get_dimensions(img)
    if not isinstance(img, Tensor):
        resample, colour = _pillow_options(img, interpolation, fill)
        return img.rotate(angle, resample, expand, None if center is None else tuple(center), fillcolor=colour)
    half = np.array([width, height]) / 2
    matrix = _inverse_affine(-angle, (0, 0), 1, (0, 0), (0, 0) if center is None else center - half)
    if expand and center is None and angle % 180 == 90:  # exactly, as Pillow does, so that a mask fits its picture
        width, height = height, width
    elif expand:
        corners = (half * [[-1, -1], [-1, 1], [1, -1], [1, 1]] @ matrix[:, :2].T + matrix[:, 2] + half).round(4)
        width, height = (np.ceil(corners.max(0)) - np.floor(corners.min(0))).astype(int).tolist()
    return _sample(img, _centred_grid(img, matrix, height, width), interpolation, fill)


@moves_pixels
def affine(
    img: Any,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: float | Sequence[float],
    interpolation: Interpolation = InterpolationMode.NEAREST,
    fill: Any = None,
    center: Sequence[float] | None = None,
) -> Any:
    """Shear (degrees along x, or x and y), scale and turn clockwise about `center`, then move by `translate` (x, y)."""
    _, height, width = get_dimensions(img)
    shears = [shear, 0] if np.ndim(shear) == 0 else np.ravel(shear).tolist()
    if not scale > 0 or len(translate) != 2 or len(shears) not in (1, 2):
        found = f"{scale}, {translate} and {shear}"
        raise ValueError(
            f"affine needs a positive scale, two numbers to translate and one or two to shear, got {found}"
        )
    half = np.array([width, height]) / 2
    pivot = half if center is None else np.array(center)
    origin = half if isinstance(img, Tensor) else 0  # Pillow measures from the corner
    matrix = _inverse_affine(angle, translate, scale, (shears[0], shears[-1]), pivot - origin)
    if not isinstance(img, Tensor):
        return _warp_picture(img, "AFFINE", matrix.ravel(), interpolation, fill)
    return _sample(img, _centred_grid(img, matrix, height, width), interpolation, fill)


@moves_pixels
def perspective(
    img: Any,
    startpoints: Sequence[Sequence[float]],
    endpoints: Sequence[Sequence[float]],
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    fill: Any = None,
) -> Any:
    """Warp so that four points (x, y) move from `startpoints` to `endpoints`, and straight lines stay straight."""
    _, height, width = get_dimensions(img)
    if np.shape(startpoints) != (4, 2) or np.shape(endpoints) != (4, 2):
        raise ValueError(f"perspective needs four (x, y) to start and four to end, got {startpoints} and {endpoints}")
    # start = (matrix[:2] @ end) / (matrix[2] @ end), which is linear in the eight unknowns once multiplied out.
    starts, ends = np.array(startpoints, float), np.column_stack([endpoints, np.ones(4)])  # (4, 2), (4, 3)
    divisors = -starts.T.reshape(8, 1) * np.tile(ends[:, :2], (2, 1))
    unknowns = np.linalg.lstsq(np.hstack([np.kron(np.eye(2), ends), divisors]), starts.T.ravel())[0].astype(np.float32)
    if not isinstance(img, Tensor):
        return _warp_picture(img, "PERSPECTIVE", unknowns, interpolation, fill)
    matrix = np.append(unknowns, np.float32(1)).reshape(3, 3)
    matrix[:2] /= [[width / 2], [height / 2]]
    points = _pixel_centres(img, height, width, origin=(0, 0)) @ matrix.T
    return _sample(img, points[..., :2] / points[..., 2:] - 1, interpolation, fill)


def _inverse_affine(angle: float, translate: Any, scale: float, shear: Any, pivot: Any) -> np.ndarray:
    """The matrix (2, 3) that undoes each step of `affine`, the last one first."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    along_x, along_y = np.tan(np.radians(shear))
    linear = np.array([[1, along_x], [0, 1]]) @ [[1, 0], [along_y, 1]] @ [[cos, sin], [-sin, cos]] / scale
    return np.column_stack([linear, pivot - linear @ np.add(pivot, translate)])


def _pixel_centres(img: Tensor, height: int, width: int, origin: tuple[float, float]) -> np.ndarray:
    """(height, width, 3): each pixel's (x, y, 1). A mask's are as precise as its picture's, so ties fall alike."""
    points = np.ones((height, width, 3), np.float64 if img.dtype.name == "float64" else np.float32)
    points[..., 0] = np.arange(width) + 0.5 - origin[0]
    points[..., 1] = np.arange(height)[:, None] + 0.5 - origin[1]
    return points


def _centred_grid(img: Tensor, matrix: np.ndarray, height: int, width: int) -> np.ndarray:
    """The grid for a matrix that measures from the middle, both of the image and of the result."""
    points = _pixel_centres(img, height, width, origin=(width / 2, height / 2))
    half = np.array([img.shape[-1], img.shape[-2]], points.dtype) / 2
    return points @ (matrix.T.astype(points.dtype) / half)


def _sample(img: Tensor, grid: np.ndarray, interpolation: Interpolation, fill: Any) -> Tensor:
    """Read at the points (x, y) of `grid` (rows, columns, 2), where the image's edges are -1 and 1."""
    mode, fill = mode_for(img, interpolation), setting_for(img, fill, "fill")
    channels, height, width = get_dimensions(img)
    images = img.reshape(math.prod(img.shape[:-3]), channels, height, width)
    colour = per_channel("fill", 0 if fill is None else fill, channels)
    if mode is InterpolationMode.NEAREST:  # which only picks values, so that labels of any size stay exact
        sides = np.array([width, height], grid.dtype)
        x, y = np.moveaxis(np.rint((grid + 1) * (sides / 2) - 0.5), -1, 0).astype(np.float64)
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        places = from_numpy(np.where(inside, y * width + x, 0).astype(np.int64).ravel()).to(img.device)
        picked = images.flatten(2).index_select(2, places).unflatten(2, inside.shape)
        result = where(from_numpy(inside).to(img.device), picked, tensor_like(img, colour))
    elif mode is InterpolationMode.BILINEAR:
        planes = as_float(images).flatten(0, 1)
        planes = planes if planes.itemsize > 2 else planes.float()  # 16 bits are too coarse for the grid
        planes = cat([planes, planes.new_ones(1, height, width)])  # the last one shows how much is read from inside
        planes = grid_sample(planes[None], tensor_like(planes, grid[None]), align_corners=False)[0]
        result, share = planes[:-1].unflatten(0, images.shape[:2]), planes[-1]
        if fill is not None:
            result = result * share + (1 - share) * tensor_like(result, colour)
        result = rounded_like(img, result).to(img.dtype)
    else:
        raise ValueError(f"a tensor is warped with NEAREST or BILINEAR interpolation, got {mode.name}")
    return result.reshape(*img.shape[:-2], *grid.shape[:2])


def _warp_picture(picture: Any, method: str, matrix: np.ndarray, interpolation: Interpolation, fill: Any) -> Any:
    from PIL.Image import Transform

    resample, colour = _pillow_options(picture, interpolation, fill)
    return picture.transform(picture.size, Transform[method], matrix.tolist(), resample, fillcolor=colour)


def _pillow_options(picture: Any, interpolation: Interpolation, fill: Any) -> tuple[Any, Any]:
    return pillow_filter(InterpolationMode(interpolation)), pillow_colour(picture, setting_for(picture, fill, "fill"))
