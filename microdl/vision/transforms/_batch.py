"""The base of the transforms, and running a chain of them on a whole batch.

A built-in transform may define `_on_batch(batch)`, which does to every image what a call would do to each, with
separate random draws. Any other transform is called image by image, and its results are stacked again if need be.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from microdl._ops.creation import from_numpy
from microdl._tensor import Tensor
from microdl.nn.modules.module import Module
from microdl.vision import tv_tensors
from microdl.vision._pixels import planes_of
from microdl.vision.transforms.functional import to_pil_image


class Batch(NamedTuple):
    """Images of one size as a CPU tensor (N, C, H, W). With `pictures`, they are uint8 and stand for PIL images."""

    images: Tensor
    pictures: bool


class Transform(Module):
    """The base of the built-in transforms. They are modules, so that a model can contain one.

    A call makes its random draws and then uses them, in two steps, so that `v2` can use one draw on several images.
    """

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        """Draw what these images are to share."""
        return {}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        """Transform one image, with what `make_params` drew."""
        raise NotImplementedError(f"{type(self).__name__} must define transform")

    def forward(self, img: Any) -> Any:
        return self.transform(img, self.make_params([img]))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}


class Compose:
    """Several transforms, applied one after another."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = transforms

    def __call__(self, img: Any, *others: Any) -> Any:
        return in_turn(self.transforms, img, *others)

    def __repr__(self) -> str:
        return f"Compose({list(self.transforms)})"


def in_turn(transforms: Iterable[Callable[..., Any]], *inputs: Any) -> Any:
    """Give each transform the last one's results, as one argument or as several, as `inputs` were given."""
    if len(inputs) == 1:
        return functools.reduce(lambda sample, transform: transform(sample), transforms, inputs[0])
    return functools.reduce(lambda sample, transform: transform(*sample), transforms, inputs)


def transform_batch(transform: Callable[[Any], Any] | None, batch: Batch) -> Tensor | list[Any]:
    """The transformed images: one tensor if they could stay together, and otherwise a list."""
    result = batch if transform is None else _apply(transform, batch)
    return result.images if isinstance(result, Batch) and not result.pictures else _unstack(result)


def _apply(transform: Callable[[Any], Any], images: Batch | list[Any]) -> Batch | list[Any]:
    if type(transform) is Compose:
        for step in transform.transforms:
            images = _apply(step, images)
        return images
    if (on_batch := _short_cut(transform)) and (batch := _stack(images)) and (result := on_batch(batch)):
        return Batch(tv_tensors.wrap(result.images, like=batch.images), result.pictures)
    return [transform(image) for image in _unstack(images)]


def _short_cut(transform: Any) -> Callable[[Batch], Batch | None] | None:
    # A user's subclass may have changed what a call does, and a fill by class would take the pictures for tensors.
    if type(transform).__module__.startswith(__package__) and not isinstance(getattr(transform, "fill", 0), dict):
        return getattr(transform, "_on_batch", None)
    return None


def _unstack(images: Batch | list[Any]) -> list[Any]:
    if not isinstance(images, Batch):
        return images
    pixels = images.images.numpy()
    if images.pictures:
        return list(map(to_pil_image, pixels.transpose(0, 2, 3, 1)))
    return [tv_tensors.wrap(from_numpy(planes), like=images.images) for planes in pixels]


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
    return Batch(tv_tensors.wrap(from_numpy(np.stack(arrays)), like=images[0]), pictures) if alike else None
