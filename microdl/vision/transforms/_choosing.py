"""Transforms that choose among other transforms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from microdl._tensor import Tensor
from microdl.utils.data._seeding import numpy_generator
from microdl.vision.transforms import functional as F
from microdl.vision.transforms._batch import Transform, in_turn
from microdl.vision.transforms._draws import happens, probability, standing_for
from microdl.vision.transforms.functional._kinds import Interpolation, InterpolationMode, white_of
from microdl.vision.tv_tensors import Mask

_Transforms = Sequence[Callable[..., Any]]


class _Choosing(Transform):
    def __init__(self, transforms: _Transforms) -> None:
        super().__init__()
        if not hasattr(transforms, "__getitem__"):
            raise TypeError(f"{type(self).__name__} takes a list of transforms, got {transforms!r}")
        self.transforms = transforms

    def forward(self, img: Any, *others: Any) -> Any:
        return in_turn([self.transforms[index] for index in self._choose(len(self.transforms))], img, *others)

    def _choose(self, count: int) -> Sequence[int]:
        raise NotImplementedError


class RandomApply(_Choosing):
    """With probability `p`, apply all of `transforms` in turn."""

    def __init__(self, transforms: _Transforms, p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = probability(self, p)

    def _choose(self, count: int) -> Sequence[int]:
        return range(count if happens(self.p) else 0)


class RandomChoice(_Choosing):
    """Apply one of `transforms`. `p` gives each a weight."""

    def __init__(self, transforms: _Transforms, p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        weights = np.ones(len(transforms)) if p is None else np.array(p, float)
        if weights.shape != (len(transforms),) or (weights < 0).any() or not weights.sum() > 0:
            raise ValueError(f"RandomChoice needs transforms and a weight for each, got {len(transforms)} and p={p}")
        self.p = (weights / weights.sum()).tolist()

    def _choose(self, count: int) -> Sequence[int]:
        return [int(numpy_generator().choice(count, p=self.p))]


class RandomOrder(_Choosing):
    """Apply all of `transforms`, in a random order."""

    def _choose(self, count: int) -> Sequence[int]:
        return numpy_generator().permutation(count).tolist()


_OPERATIONS = [
    *("identity", "autocontrast", "equalize", "posterize", "solarize"),
    *("brightness", "saturation", "contrast", "sharpness", "rotate", "shear x", "shear y", "move x", "move y"),
]


class _Policy(Transform):
    """Draws among fourteen operations. Each has a strength from 0 to 1, a share of the most that the policy allows."""

    def __init__(self, num_magnitude_bins: int, interpolation: Interpolation, fill: Any) -> None:
        super().__init__()
        if num_magnitude_bins < 2:
            raise ValueError(f"{type(self).__name__}: num_magnitude_bins must be 2 or more, got {num_magnitude_bins}")
        self.num_magnitude_bins = num_magnitude_bins
        self.interpolation = InterpolationMode(interpolation)
        self.fill = fill

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        stream, most = numpy_generator(), self._most(*F.get_image_size(standing_for(self, flat_inputs)))
        strengths = [magnitude / (self.num_magnitude_bins - 1) for magnitude in self._magnitudes()]
        steps = [(_OPERATIONS[stream.integers(14)], strength, -1 if happens(0.5) else 1) for strength in strengths]
        return {"steps": steps, "most": most}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        for name, strength, sign in params["steps"]:
            inpt = self._operate(inpt, name, strength, sign, params["most"])
        return inpt

    def _operate(self, img: Any, name: str, strength: float, sign: int, most: dict[str, float]) -> Any:
        options = {"interpolation": self.interpolation, "fill": self.fill}
        along = np.array([name.endswith(" x"), name.endswith(" y")])
        match name:
            case "autocontrast" | "equalize":
                return getattr(F, name)(img)
            case "posterize":
                return F.posterize(img, 8 - round(strength * most["lost bits"]))
            case "solarize" if not isinstance(img, Mask):
                return F.solarize(img, (1 - strength) * (white_of(img) if isinstance(img, Tensor) else 255))
            case "brightness" | "saturation" | "contrast" | "sharpness":
                return getattr(F, f"adjust_{name}")(img, 1 + sign * strength * most["blend"])
            case "rotate":
                return F.rotate(img, sign * strength * most["degrees"], **options)
            case "shear x" | "shear y":
                degrees = math.degrees(math.atan(sign * strength * most["slope"]))
                return F.affine(img, 0, (0, 0), 1, (along * degrees).tolist(), center=(0, 0), **options)
            case "move x" | "move y":
                return F.affine(img, 0, (along * int(sign * strength * most[name])).tolist(), 1, 0, **options)
        return img

    def _magnitudes(self) -> list[int]:
        raise NotImplementedError

    def _most(self, width: int, height: int) -> dict[str, float]:
        raise NotImplementedError


class RandAugment(_Policy):
    """`num_ops` random operations, all at one `magnitude` out of `num_magnitude_bins` (Cubuk et al., 2019)."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Any = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)
        if num_ops < 0 or not 0 <= magnitude < num_magnitude_bins:
            wanted = f"num_ops of 0 or more and a magnitude from 0 to {num_magnitude_bins - 1}"
            raise ValueError(f"RandAugment needs {wanted}, got {num_ops} and {magnitude}")
        self.num_ops = num_ops
        self.magnitude = magnitude

    def _magnitudes(self) -> list[int]:
        return [self.magnitude] * self.num_ops

    def _most(self, width: int, height: int) -> dict[str, float]:
        moves = {"move x": width * 150 / 331, "move y": height * 150 / 331}  # the paper's 150 pixels of 331
        return {"lost bits": 4, "blend": 0.9, "degrees": 30, "slope": 0.3, **moves}


class TrivialAugmentWide(_Policy):
    """One random operation at a random magnitude (Müller and Hutter, 2021)."""

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Interpolation = InterpolationMode.NEAREST, fill: Any = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _magnitudes(self) -> list[int]:
        return [int(numpy_generator().integers(self.num_magnitude_bins))]

    def _most(self, width: int, height: int) -> dict[str, float]:
        return {"lost bits": 6, "blend": 0.99, "degrees": 135, "slope": 0.99, "move x": 32, "move y": 32}
