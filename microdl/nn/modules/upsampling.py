"""Resizing layers."""

from __future__ import annotations

from collections.abc import Sequence

from microdl._size import Ints
from microdl.nn import functional as F
from microdl.nn.modules.utils import _Layer

Scale = float | Sequence[float]


class Upsample(_Layer, function=F.interpolate):
    """Resize (N, C, *space) to `size`, or by `scale_factor`, with `interpolate`."""

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: Scale | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self._keep(size=size, scale_factor=scale_factor, mode=mode, align_corners=align_corners)
        self._keep(recompute_scale_factor=recompute_scale_factor)


class UpsamplingNearest2d(Upsample):
    """Upsample in "nearest" mode."""

    def __init__(self, size: Ints | None = None, scale_factor: Scale | None = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """Upsample in "bilinear" mode, with `align_corners=True`."""

    def __init__(self, size: Ints | None = None, scale_factor: Scale | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
