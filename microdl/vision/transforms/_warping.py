"""Random rotations and other warps. `fill` is for what comes in from beyond the edges."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from microdl.utils.data._seeding import numpy_generator
from microdl.vision.transforms import functional as F
from microdl.vision.transforms._batch import Transform
from microdl.vision.transforms._draws import happens, interval, probability, standing_for, uniform
from microdl.vision.transforms.functional._kinds import Interpolation, InterpolationMode


class RandomRotation(Transform):
    """Turn by up to `degrees` either way, or by an angle within (low, high). The rest is as in `functional.rotate`."""

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Interpolation = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = 0,
    ) -> None:
        super().__init__()
        self.degrees = interval("RandomRotation: degrees", degrees)
        self.interpolation = InterpolationMode(interpolation)
        self.expand = expand
        self.center = center
        self.fill = fill

    @staticmethod
    def get_params(degrees: Sequence[float]) -> float:
        """A random angle."""
        return uniform(degrees)

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        return {"angle": self.get_params(self.degrees)}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.rotate(inpt, params["angle"], self.interpolation, self.expand, self.center, self.fill)


class RandomAffine(Transform):
    """A random `functional.affine`.

    `degrees` and `shear` are a reach either way or (low, high), and four numbers shear along y too. `translate` is the
    largest move, as shares of the width and the height. `scale` is (low, high).
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Any = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if translate is not None and not (np.shape(translate) == (2,) and 0 <= min(translate) <= max(translate) <= 1):
            raise ValueError(f"RandomAffine: translate must be two shares from 0 to 1, got {translate}")
        if scale is not None and not (np.shape(scale) == (2,) and 0 < scale[0] <= scale[1]):
            raise ValueError(f"RandomAffine: scale must be a positive (low, high), got {scale}")
        shears = [] if shear is None else np.reshape(shear, (2, 2)).tolist() if np.shape(shear) == (4,) else [shear]
        self.degrees = interval("RandomAffine: degrees", degrees)
        self.translate = translate
        self.scale = scale
        self.shear = [bound for axis in shears for bound in interval("RandomAffine: shear", axis)] or None
        self.interpolation = InterpolationMode(interpolation)
        self.fill = fill
        self.center = center

    @staticmethod
    def get_params(
        degrees: Sequence[float],
        translate: Sequence[float] | None,
        scale_ranges: Sequence[float] | None,
        shears: Sequence[float] | None,
        img_size: Sequence[int],
    ) -> tuple[float, tuple[int, int], float, tuple[float, float]]:
        """A random (angle, translate, scale, shear), for an image of `img_size` (width, height)."""
        reaches = np.multiply(0 if translate is None else translate, img_size)
        right, down = (round(uniform((-reach, reach))) for reach in reaches)
        scale = 1.0 if scale_ranges is None else uniform(scale_ranges)
        bounds = [*(() if shears is None else shears), 0, 0, 0, 0]
        return uniform(degrees), (right, down), scale, (uniform(bounds[:2]), uniform(bounds[2:4]))

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        size = F.get_image_size(standing_for(self, flat_inputs))
        drawn = self.get_params(self.degrees, self.translate, self.scale, self.shear, size)
        return dict(zip(("angle", "translate", "scale", "shear"), drawn, strict=True))

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return F.affine(inpt, **params, interpolation=self.interpolation, fill=self.fill, center=self.center)


class RandomPerspective(Transform):
    """With probability `p`, pull each corner inwards, by up to `distortion_scale` of the way to the middle."""

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        fill: Any = 0,
    ) -> None:
        super().__init__()
        if not 0 <= distortion_scale <= 1:
            raise ValueError(f"RandomPerspective: distortion_scale must be from 0 to 1, got {distortion_scale}")
        self.distortion_scale = distortion_scale
        self.p = probability(self, p)
        self.interpolation = InterpolationMode(interpolation)
        self.fill = fill

    @staticmethod
    def get_params(width: int, height: int, distortion_scale: float) -> tuple[list[list[int]], list[list[int]]]:
        """The four corners (x, y), clockwise from the top left, and a random place for each to move to."""
        far = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        reach = [int(distortion_scale * (side // 2)) for side in (width, height)]
        corners = far * [width - 1, height - 1]
        pulls = numpy_generator().integers(0, reach, (4, 2), endpoint=True)
        return corners.tolist(), (corners + np.where(far, -pulls, pulls)).tolist()

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        width, height = F.get_image_size(standing_for(self, flat_inputs))
        return {"points": self.get_params(width, height, self.distortion_scale) if happens(self.p) else None}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if params["points"] is None:
            return inpt
        starts, ends = params["points"]
        return F.perspective(inpt, starts, ends, self.interpolation, self.fill)
