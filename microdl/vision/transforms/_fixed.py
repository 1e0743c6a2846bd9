"""Transforms that do the same to every image."""

from collections.abc import Callable, Sequence
from typing import Any

from microdl._dtype import dtype as DType
from microdl._dtype import float32
from microdl._tensor import Tensor
from microdl.vision._pixels import height_and_width, unit_range
from microdl.vision.transforms import functional as F
from microdl.vision.transforms._batch import Batch, Transform
from microdl.vision.transforms.functional._kinds import Interpolation, InterpolationMode
from microdl.vision.tv_tensors import Mask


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

    def transform(self, inpt: Any, params: dict[str, Any]) -> Tensor:
        return F.to_tensor(inpt)

    def _on_batch(self, batch: Batch) -> Batch | None:
        return Batch(unit_range(batch.images.numpy()), pictures=False) if batch.pictures else None


class PILToTensor(Transform):
    """Turn a PIL image into a tensor (C, H, W), keeping its type and values."""

    def transform(self, inpt: Any, params: dict[str, Any]) -> Tensor:
        return F.pil_to_tensor(inpt)

    def _on_batch(self, batch: Batch) -> Batch | None:
        return Batch(batch.images, pictures=False) if batch.pictures else None


class ToPILImage(Transform):
    """Turn a tensor (C, H, W) or an array (H, W, C) into a PIL image. Floats run from 0 to 1."""

    def __init__(self, mode: str | None = None) -> None:
        super().__init__()
        self.mode = mode

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.to_pil_image(inpt, self.mode)


class ConvertImageDtype(_Computing):
    """Change a tensor's element type, and its range with it, as from 0..255 to 0..1."""

    def __init__(self, dtype: DType = float32) -> None:
        super().__init__()
        self.dtype = dtype

    def transform(self, inpt: Tensor, params: dict[str, Any]) -> Tensor:
        return inpt if isinstance(inpt, Mask) else F.convert_image_dtype(inpt, self.dtype)


class Lambda(Transform):
    """Apply a function to each image."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        super().__init__()
        self.lambd = lambd

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return self.lambd(inpt)


class Normalize(_Computing):
    """Subtract `mean` from each channel of a float tensor and divide by `std`."""

    def __init__(self, mean: Sequence[float] | float, std: Sequence[float] | float, inplace: bool = False) -> None:
        super().__init__()
        self.mean = mean
        self.std = std
        self.inplace = inplace

    def transform(self, inpt: Tensor, params: dict[str, Any]) -> Tensor:
        return F.normalize(inpt, self.mean, self.std, self.inplace)


class Grayscale(_Computing):
    """Turn an image grey, with 1 channel or 3 equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        super().__init__()
        self.num_output_channels = num_output_channels

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.rgb_to_grayscale(inpt, self.num_output_channels)


class Resize(_Computing):
    """Resample to `size`: (height, width), or one number for the shorter side, with the longer at most `max_size`."""

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        self.size = size
        self.interpolation = InterpolationMode(interpolation)
        self.max_size = max_size
        self.antialias = antialias

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.resize(inpt, self.size, self.interpolation, self.max_size, self.antialias)


class CenterCrop(_Rearranging):
    """Cut out the middle, of `size` (height, width) or a square. A smaller image is padded with zeros."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = height_and_width(size)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.center_crop(inpt, self.size)


class FiveCrop(Transform):
    """Cut out the four corners and the middle, each of `size`, and give them as a tuple."""

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = height_and_width(size)

    def transform(self, inpt: Any, params: dict[str, Any]) -> tuple[Any, ...]:
        return F.five_crop(inpt, self.size)


class TenCrop(FiveCrop):
    """`FiveCrop` of an image and then of its mirror image."""

    def __init__(self, size: int | Sequence[int], vertical_flip: bool = False) -> None:
        super().__init__(size)
        self.vertical_flip = vertical_flip

    def transform(self, inpt: Any, params: dict[str, Any]) -> tuple[Any, ...]:
        return F.ten_crop(inpt, self.size, self.vertical_flip)


class Pad(_Rearranging):
    """Add a border. The arguments are those of `functional.pad`."""

    def __init__(self, padding: int | Sequence[int], fill: Any = 0, padding_mode: str = "constant") -> None:
        super().__init__()
        self.padding = padding
        self.fill = fill
        self.padding_mode = padding_mode

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.pad(inpt, self.padding, self.fill, self.padding_mode)
