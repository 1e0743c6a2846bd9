"""Turning a photo upright only once it has been cropped and shrunk.

Phones store portraits sideways, and turning twelve million pixels takes nearly as long as decoding them.
"""

from typing import Any

from PIL.Image import Image, Resampling, Transpose

# For each of EXIF's orientations: whether the axes are swapped, and then whether x and y run backwards.
_TURNS = {
    2: (Transpose.FLIP_LEFT_RIGHT, False, True, False),
    3: (Transpose.ROTATE_180, False, True, True),
    4: (Transpose.FLIP_TOP_BOTTOM, False, False, True),
    5: (Transpose.TRANSPOSE, True, False, False),
    6: (Transpose.ROTATE_270, True, True, False),
    7: (Transpose.TRANSVERSE, True, True, True),
    8: (Transpose.ROTATE_90, True, False, True),
}


def upright(stored: Image, orientation: int) -> Image:
    """A stored image as it is meant to be seen."""
    return _Sideways(stored, orientation) if orientation in _TURNS else stored


class _Sideways(Image):
    """An upright image that, like one of Pillow's opened files, makes its pixels when `load` is called."""

    _stored: Image | None = None

    def __init__(self, stored: Image, orientation: int) -> None:
        super().__init__()
        self._stored, self._orientation = stored, orientation
        self._turn, self._swapped, *self._backwards = _TURNS[orientation]
        self._mode, self._size = stored.mode, (stored.height, stored.width) if self._swapped else stored.size

    def load(self) -> Any:
        if (stored := self._stored) is not None:
            self.im, self._stored = stored.transpose(self._turn).im, None
        return super().load()

    def crop(self, box: Any = None) -> Image:
        if self._stored is None or box is None:
            return super().crop(box)
        left, top, right, bottom = (round(edge) for edge in box)
        if self._backwards[0]:
            left, right = self.width - right, self.width - left
        if self._backwards[1]:
            top, bottom = self.height - bottom, self.height - top
        box = (top, left, bottom, right) if self._swapped else (left, top, right, bottom)
        return _Sideways(self._stored.crop(box), self._orientation)

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image:
        # The filters left out break ties towards one side.
        symmetric = resample in (None, Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS)
        if self._stored is None or not symmetric or box is not None or reducing_gap is not None:
            return super().resize(size, resample, box, reducing_gap)
        # Pillow resizes the width and rounds, and then the height. The same order gives the same bytes.
        narrowed = self._stored.resize((self.height, size[0]) if self._swapped else (size[0], self.height), resample)
        return narrowed.transpose(self._turn).resize(size, resample)

    def __eq__(self, other: object) -> bool:
        return self.copy() == (other.copy() if isinstance(other, _Sideways) else other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Image, (), self.copy().__getstate__()
