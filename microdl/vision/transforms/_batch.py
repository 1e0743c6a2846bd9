"""Running a chain of transforms on a whole batch.

A built-in transform may define `_on_batch(batch)`, which does to every image what a call would do to each, with
separate random draws. Any other transform is called image by image, and its results are stacked again if need be.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.nn.modules.module import Module
from microdl.vision.transforms._pixels import planes_of
from microdl.vision.transforms.functional import to_pil_image


class Batch(NamedTuple):
    """Images of one size as a CPU tensor (N, C, H, W). With `pictures`, they are uint8 and stand for PIL images."""

    images: Tensor
    pictures: bool


class Transform(Module):
    """The base of the built-in transforms. They are modules, so that a model can contain one."""

    def extra_repr(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())


class Compose:
    """Several transforms, applied one after another."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = transforms

    def __call__(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img

    def __repr__(self) -> str:
        return f"Compose({list(self.transforms)})"


def transform_batch(transform: Callable[[Any], Any] | None, batch: Batch) -> Tensor | list[Any]:
    """The transformed images: one tensor if they could stay together, and otherwise a list."""
    result = batch if transform is None else _apply(transform, batch)
    return result.images if isinstance(result, Batch) and not result.pictures else _unstack(result)


def _apply(transform: Callable[[Any], Any], images: Batch | list[Any]) -> Batch | list[Any]:
    if type(transform) is Compose:
        for step in transform.transforms:
            images = _apply(step, images)
        return images
    # A user's subclass may have changed what a call does, so only the package's own classes take the short cut.
    on_batch = getattr(transform, "_on_batch", None) if type(transform).__module__.startswith(__package__) else None
    if on_batch and (batch := _stack(images)) and (result := on_batch(batch)):
        return result
    return [transform(image) for image in _unstack(images)]


def _unstack(images: Batch | list[Any]) -> list[Any]:
    if not isinstance(images, Batch):
        return images
    pixels = images.images.numpy()
    return list(map(to_pil_image, pixels.transpose(0, 2, 3, 1)) if images.pictures else map(from_numpy, pixels))


def _stack(images: Batch | list[Any]) -> Batch | None:
    from PIL.Image import Image

    if isinstance(images, Batch):
        return images
    if pictures := all(isinstance(image, Image) and image.mode in ("L", "RGB") for image in images):
        arrays = [planes_of(image) for image in images]
    elif all(isinstance(t, Tensor) and t.ndim == 3 and not (t.is_cuda or t.requires_grad) for t in images):
        arrays = [tensor.numpy() for tensor in images]
    else:
        return None
    alike = len({(array.shape, array.dtype) for array in arrays}) == 1
    return Batch(from_numpy(np.stack(arrays)), pictures) if alike else None
