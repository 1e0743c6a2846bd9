"""The base of all image datasets, and those that need no files."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.utils.data import Dataset
from microdl.utils.data._collate import Columns
from microdl.vision.transforms._batch import Batch, transform_batch
from microdl.vision.transforms.functional import to_pil_image

Transform = Callable[[Any], Any] | None


class VisionDataset(Dataset[tuple[Any, Any]]):
    """A dataset of (image, target) pairs, with a `transform` for the one and a `target_transform` for the other."""

    def __init__(
        self, root: str | os.PathLike[str] = "", *, transform: Transform = None, target_transform: Transform = None
    ) -> None:
        self.root = os.path.expanduser(root)
        self.transform = transform
        self.target_transform = target_transform

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} images, root={self.root!r}, transform={self.transform})"

    def _transformed(self, image: Any, target: Any) -> tuple[Any, Any]:
        return image if self.transform is None else self.transform(image), self._transformed_target(target)

    def _transformed_target(self, target: Any) -> Any:
        return target if self.target_transform is None else self.target_transform(target)


class ImageArray(VisionDataset):
    """Images held in memory, on which a DataLoader runs the built-in transforms a whole batch at a time.

    `data` is a uint8 array or tensor, (N, H, W) for grey or (N, H, W, 3) for RGB. `targets` has a label for each image.
    """

    def __init__(
        self, data: Any, targets: Any, transform: Transform = None, target_transform: Transform = None
    ) -> None:
        super().__init__(transform=transform, target_transform=target_transform)
        pixels = np.asarray(data)
        if pixels.dtype != np.uint8:
            raise DTypeError(f"ImageArray needs uint8 pixels, got {pixels.dtype}")
        if pixels.ndim < 3 or pixels.shape[3:] not in ((), (3,)) or len(pixels) != len(targets):
            count = len(targets)
            raise ShapeError(f"{count} targets need images ({count}, H, W) or ({count}, H, W, 3), got {pixels.shape}")
        self.data = data
        self.targets = targets

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        [target] = self._targets_at([int(index)])
        return self._transformed(to_pil_image(np.asarray(self.data)[int(index)]), target)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[tuple[Any, Any]]:
        rows = [int(index) for index in indices]
        pixels = np.asarray(self.data)[rows]
        planes = pixels[:, None] if pixels.ndim == 3 else np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
        images = transform_batch(self.transform, Batch(from_numpy(planes), pictures=True))
        return Columns(images, [self._transformed_target(target) for target in self._targets_at(rows)])

    def _targets_at(self, rows: list[int]) -> list[Any]:
        if isinstance(self.targets, Tensor | np.ndarray) and self.targets.ndim == 1:
            return np.asarray(self.targets)[rows].tolist()
        return [self.targets[row] for row in rows]


class FakeData(VisionDataset):
    """`size` images of noise with random labels, the same each time, for trying a pipeline without data."""

    def __init__(
        self,
        size: int = 1000,
        image_size: tuple[int, int, int] = (3, 224, 224),
        num_classes: int = 10,
        transform: Transform = None,
        target_transform: Transform = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__(transform=transform, target_transform=target_transform)
        self.size = size
        self.image_size = image_size
        self.num_classes = num_classes
        self.random_offset = random_offset

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        stream = np.random.default_rng(range(self.size)[index] + self.random_offset)
        pixels = from_numpy(stream.integers(256, size=self.image_size, dtype=np.uint8))
        return self._transformed(to_pil_image(pixels), int(stream.integers(self.num_classes)))
