"""Random flips, crops and erasing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microdl._errors import ShapeError
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.utils.data._seeding import numpy_generator
from microdl.vision._pixels import check_tensor, height_and_width, per_channel
from microdl.vision.transforms import functional as F
from microdl.vision.transforms._batch import Batch, Transform
from microdl.vision.transforms._draws import Sometimes, probability, standing_for
from microdl.vision.transforms.functional._kinds import Interpolation, InterpolationMode
from microdl.vision.tv_tensors import Mask

_Box = tuple[int, int, int, int]  # top, left, height, width


class _RandomFlip(Sometimes):
    _axis: int

    def _change(self, img: Any) -> Any:
        return F.hflip(img) if self._axis == -1 else F.vflip(img)

    def _on_batch(self, batch: Batch) -> Batch:
        pixels = batch.images.numpy().copy()
        chosen = numpy_generator().random(len(pixels)) < self.p
        pixels[chosen] = np.flip(pixels[chosen], self._axis)
        return Batch(from_numpy(pixels), batch.pictures)


class RandomHorizontalFlip(_RandomFlip):
    """Mirror left and right, with probability `p`."""

    _axis = -1


class RandomVerticalFlip(_RandomFlip):
    """Mirror top and bottom, with probability `p`."""

    _axis = -2


class RandomCrop(Transform):
    """Pad as `functional.pad` does, then cut out `size` at a random place. `pad_if_needed` also pads up to `size`."""

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Any = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__()
        self.size = height_and_width(size)
        self.padding = padding
        self.pad_if_needed = pad_if_needed
        self.fill = fill
        self.padding_mode = padding_mode

    @staticmethod
    def get_params(img: Any, output_size: Sequence[int]) -> _Box:
        """A random (top, left, height, width), for cropping an image and its mask alike."""
        top, left = numpy_generator().integers(_crop_positions(img, output_size)).tolist()
        return top, left, output_size[0], output_size[1]

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        _, height, width = F.get_dimensions(standing_for(self, flat_inputs))
        left, top, right, bottom = np.resize(0 if self.padding is None else self.padding, 4).tolist()
        padded = [top + height + bottom, left + width + right]
        if self.pad_if_needed:
            padded = [side + 2 * max(wanted - side, 0) for side, wanted in zip(padded, self.size, strict=True)]
        return {"box": self.get_params(from_numpy(np.empty((0, *padded), np.uint8)), self.size)}  # a shape is enough

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.crop(self._padded(inpt), *params["box"])

    def _on_batch(self, batch: Batch) -> Batch:
        padded = self._padded(batch.images)
        tops, lefts = numpy_generator().integers(_crop_positions(padded, self.size), size=(len(padded), 2)).T
        windows = sliding_window_view(padded.numpy(), self.size, axis=(2, 3))  # (N, C, tops, lefts, height, width)
        return Batch(from_numpy(windows[np.arange(len(padded)), :, tops, lefts]), batch.pictures)

    def _padded(self, img: Any) -> Any:
        if self.padding is not None:
            img = F.pad(img, self.padding, self.fill, self.padding_mode)
        if self.pad_if_needed:
            _, height, width = F.get_dimensions(img)
            shortfall = max(self.size[1] - width, 0), max(self.size[0] - height, 0)
            img = F.pad(img, shortfall, self.fill, self.padding_mode)
        return img


class RandomResizedCrop(Transform):
    """Cut out a random part and resize it. Its share of the area is within `scale`, and its aspect within `ratio`."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        self.size = height_and_width(size)
        self.scale = scale
        self.ratio = ratio
        self.interpolation = InterpolationMode(interpolation)
        self.antialias = antialias

    @staticmethod
    def get_params(img: Any, scale: Sequence[float], ratio: Sequence[float]) -> _Box:
        """A random (top, left, height, width), for cropping an image and its mask alike."""
        _, height, width = F.get_dimensions(img)
        for columns, rows in _random_sides(height * width, scale, ratio):
            if 0 < rows <= height and 0 < columns <= width:
                return RandomCrop.get_params(img, (rows, columns))
        # Nothing fitted: take the largest central part of an allowed aspect.
        rows, columns = min(height, round(width / min(ratio))), min(width, round(height * max(ratio)))
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        return {"box": self.get_params(standing_for(self, flat_inputs), self.scale, self.ratio)}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        box: _Box = params["box"]
        return F.resized_crop(inpt, *box, self.size, self.interpolation, self.antialias)


class RandomErasing(Transform):
    """With probability `p`, fill a random rectangle of a tensor with `value`: a number, one per channel, or "random".

    The rectangle's share of the area is within `scale` and its aspect within `ratio`.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(value, str) and value != "random":
            raise ValueError(f"RandomErasing: value must be a number, one for each channel, or 'random', got {value!r}")
        self.p = probability(self, p)
        self.scale = scale
        self.ratio = ratio
        self.value = value
        self.inplace = inplace

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        pictures = [image for image in flat_inputs if not isinstance(image, Mask)]
        for picture in pictures:
            check_tensor("RandomErasing", picture)
        return {"patch": self._draw_patch(standing_for(self, pictures)) if pictures else None}

    def transform(self, inpt: Tensor, params: dict[str, Any]) -> Tensor:
        patch: tuple[_Box, np.ndarray] | None = params["patch"]
        return inpt if patch is None else F.erase(inpt, *patch[0], from_numpy(patch[1]), self.inplace)

    def _on_batch(self, batch: Batch) -> Batch | None:
        if batch.pictures:
            return None
        pixels = batch.images.numpy().copy()
        for image in pixels:
            if patch := self._draw_patch(batch.images):
                (top, left, rows, columns), values = patch
                image[:, top : top + rows, left : left + columns] = values
        return Batch(from_numpy(pixels), pictures=False)

    def _draw_patch(self, img: Tensor) -> tuple[_Box, np.ndarray] | None:
        if numpy_generator().random() >= self.p:
            return None
        channels, height, width = F.get_dimensions(img)
        for rows, columns in _random_sides(height * width, self.scale, self.ratio):
            if rows < height and columns < width:
                box = RandomCrop.get_params(img, (rows, columns))
                if isinstance(self.value, str):
                    return box, numpy_generator().standard_normal((channels, rows, columns))
                return box, per_channel("RandomErasing: value", self.value, channels)
        return None


def _crop_positions(img: Any, size: Sequence[int]) -> tuple[int, int]:
    """How many rows and columns a crop can start at."""
    _, height, width = F.get_dimensions(img)
    if size[0] > height or size[1] > width:
        raise ShapeError(f"RandomCrop: cannot cut {tuple(size)} from an image of {(height, width)}; see pad_if_needed")
    return height - size[0] + 1, width - size[1] + 1


def _random_sides(area: int, scale: Sequence[float], ratio: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Ten tries at a rectangle, with its area uniform and the ratio of its first side to its second log-uniform."""
    stream = numpy_generator()
    for _ in range(10):
        target = area * stream.uniform(min(scale), max(scale))
        aspect = math.exp(stream.uniform(math.log(min(ratio)), math.log(max(ratio))))
        yield round(math.sqrt(target * aspect)), round(math.sqrt(target / aspect))
