"""Random changes of colour, levels and sharpness. They leave a mask as it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl._ops.creation import from_numpy
from microdl.utils.data._seeding import numpy_generator
from microdl.vision.transforms import functional as F
from microdl.vision.transforms._batch import Transform
from microdl.vision.transforms._draws import Sometimes, interval, uniform

_Range = Sequence[float] | None


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is (low, high), or one number: how far the factor may be from 1, or the hue from 0 (at most 0.5).
    """

    def __init__(
        self,
        brightness: float | _Range = 0,
        contrast: float | _Range = 0,
        saturation: float | _Range = 0,
        hue: float | _Range = 0,
    ) -> None:
        super().__init__()
        self.brightness = _jitter("brightness", brightness, middle=1, least=0)
        self.contrast = _jitter("contrast", contrast, middle=1, least=0)
        self.saturation = _jitter("saturation", saturation, middle=1, least=0)
        self.hue = _jitter("hue", hue, middle=0, least=-0.5, most=0.5)

    @staticmethod
    def get_params(brightness: _Range, contrast: _Range, saturation: _Range, hue: _Range) -> tuple[Any, ...]:
        """A random order of the four changes, and then an amount for each, or None where it has no range."""
        amounts = (None if bounds is None else uniform(bounds) for bounds in (brightness, contrast, saturation, hue))
        return from_numpy(numpy_generator().permutation(4)), *amounts

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        order, *amounts = self.get_params(self.brightness, self.contrast, self.saturation, self.hue)
        changes = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
        return {"steps": [(changes[index], amounts[index]) for index in order.tolist() if amounts[index] is not None]}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        for change, amount in params["steps"]:
            inpt = change(inpt, amount)
        return inpt


def _jitter(name: str, value: float | _Range, middle: float, **limits: float) -> _Range:
    bounds = interval(f"ColorJitter: {name}", 0 if value is None else value, middle, **limits)
    return None if bounds == (middle, middle) else bounds


class GaussianBlur(Transform):
    """Blur as `functional.gaussian_blur` does, with a `sigma` that is fixed or drawn from (low, high)."""

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        super().__init__()
        self.kernel_size = tuple(np.resize(kernel_size, 2).tolist())
        self.sigma = tuple(np.resize(sigma, 2).tolist())
        if np.size(kernel_size) > 2 or any(size < 0 or size % 2 != 1 for size in self.kernel_size):
            raise ValueError(f"GaussianBlur: kernel_size must be one or two positive odd numbers, got {kernel_size}")
        if np.size(sigma) > 2 or not 0 < self.sigma[0] <= self.sigma[1]:
            raise ValueError(f"GaussianBlur: sigma must be a positive number or (low, high), got {sigma}")

    @staticmethod
    def get_params(sigma_min: float, sigma_max: float) -> float:
        """A random sigma."""
        return uniform((sigma_min, sigma_max))

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        return {"sigma": self.get_params(*self.sigma)}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.gaussian_blur(inpt, self.kernel_size, params["sigma"])


class RandomGrayscale(Sometimes):
    """With probability `p`, turn an image grey. It keeps its number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _change(self, img: Any) -> Any:
        return F.rgb_to_grayscale(img, F.get_image_num_channels(img))


class RandomInvert(Sometimes):
    """With probability `p`, take the negative."""

    def _change(self, img: Any) -> Any:
        return F.invert(img)


class RandomAutocontrast(Sometimes):
    """With probability `p`, stretch each channel from black to white."""

    def _change(self, img: Any) -> Any:
        return F.autocontrast(img)


class RandomEqualize(Sometimes):
    """With probability `p`, make each channel's levels about equally common."""

    def _change(self, img: Any) -> Any:
        return F.equalize(img)


class RandomPosterize(Sometimes):
    """With probability `p`, keep only the highest `bits` bits of each value."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        super().__init__(p)
        self.bits = bits

    def _change(self, img: Any) -> Any:
        return F.posterize(img, self.bits)


class RandomSolarize(Sometimes):
    """With probability `p`, invert the values that reach `threshold`."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.threshold = threshold

    def _change(self, img: Any) -> Any:
        return F.solarize(img, self.threshold)


class RandomAdjustSharpness(Sometimes):
    """With probability `p`, multiply the sharpness by `sharpness_factor`."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        super().__init__(p)
        self.sharpness_factor = sharpness_factor

    def _change(self, img: Any) -> Any:
        return F.adjust_sharpness(img, self.sharpness_factor)
