"""Transforms that do the same to every image."""

from collections.abc import Callable, Sequence
from typing import Any

from microdl._tensor import Tensor
from microdl.vision.transforms import functional as F
from microdl.vision.transforms._batch import Batch, Transform
from microdl.vision.transforms._pixels import height_and_width, unit_range
from microdl.vision.transforms.functional import InterpolationMode


class _Rearranging(Transform):
    """A transform that only moves pixels, and so treats a PIL image and its tensor alike."""

    def _on_batch(self, batch: Batch) -> Batch:
        return Batch(self(batch.images), batch.pictures)


class _Computing(Transform):
    """A transform that computes new values. Pictures are left to Pillow, one at a time, so that it rounds them."""

    def _on_batch(self, batch: Batch) -> Batch | None:
        return None if batch.pictures else Batch(self(batch.images), pictures=False)


class ToTensor(Transform):
    """Turn a PIL image or an array (H, W, C) into a tensor (C, H, W). Bytes become floats from 0 to 1."""

    def forward(self, pic: Any) -> Tensor:
        return F.to_tensor(pic)

    def _on_batch(self, batch: Batch) -> Batch | None:
        return Batch(unit_range(batch.images.numpy()), pictures=False) if batch.pictures else None


class PILToTensor(Transform):
    """Turn a PIL image into a tensor (C, H, W), keeping its type and values."""

    def forward(self, pic: Any) -> Tensor:
        return F.pil_to_tensor(pic)

    def _on_batch(self, batch: Batch) -> Batch | None:
        return Batch(batch.images, pictures=False) if batch.pictures else None


class ToPILImage(Transform):
    """Turn a tensor (C, H, W) or an array (H, W, C) into a PIL image. Floats run from 0 to 1."""

    def __init__(self, mode: str | None = None) -> None:
        super().__init__()
        self.mode = mode

    def forward(self, pic: Any) -> Any:
        return F.to_pil_image(pic, self.mode)


class Lambda(Transform):
    """Apply a function to each image."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        super().__init__()
        self.lambd = lambd

    def forward(self, img: Any) -> Any:
        return self.lambd(img)


class Normalize(_Computing):
    """Subtract `mean` from each channel of a float tensor and divide by `std`."""

    def __init__(self, mean: Sequence[float] | float, std: Sequence[float] | float, inplace: bool = False) -> None:
        super().__init__()
        self.mean = mean
        self.std = std
        self.inplace = inplace

    def forward(self, tensor: Tensor) -> Tensor:
        return F.normalize(tensor, self.mean, self.std, self.inplace)


class Grayscale(_Computing):
    """Turn an image grey, with 1 channel or 3 equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        super().__init__()
        self.num_output_channels = num_output_channels

    def forward(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, self.num_output_channels)


class Resize(_Computing):
    """Resample to `size`: (height, width), or one number for the shorter side, with the longer at most `max_size`."""

    def __init__(
        self,
        size: int | Sequence[int],
        interpolation: InterpolationMode | int = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        self.size = size
        self.interpolation = InterpolationMode(interpolation)
        self.max_size = max_size
        self.antialias = antialias

    def forward(self, img: Any) -> Any:
        return F.resize(img, self.size, self.interpolation, self.max_size, self.antialias)


class CenterCrop(_Rearranging):
    """Cut out the middle, of `size` (height, width) or a square. A smaller image is padded with zeros."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = height_and_width(size)

    def forward(self, img: Any) -> Any:
        return F.center_crop(img, self.size)


class Pad(_Rearranging):
    """Add a border. The arguments are those of `functional.pad`."""

    def __init__(self, padding: int | Sequence[int], fill: Any = 0, padding_mode: str = "constant") -> None:
        super().__init__()
        self.padding = padding
        self.fill = fill
        self.padding_mode = padding_mode

    def forward(self, img: Any) -> Any:
        return F.pad(img, self.padding, self.fill, self.padding_mode)
