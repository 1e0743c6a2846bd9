"""Transforms of whole samples: any nest of tuples, lists and dicts that holds pictures, masks and other things."""

from collections.abc import Callable
from typing import Any

import numpy as np

from microdl._dtype import dtype as DType
from microdl._errors import DTypeError
from microdl._tensor import Tensor
from microdl._tree import leaves_of, rebuilt
from microdl.vision import tv_tensors
from microdl.vision.transforms import _batch, _fixed
from microdl.vision.transforms._batch import Batch
from microdl.vision.transforms.functional._convert import to_dtype, to_image
from microdl.vision.transforms.functional._kinds import setting_for


class Transform(_batch.Transform):
    """The base of these transforms. Define `transform(inpt, params)`, and `make_params(flat_inputs)` if it is random.

    A call transforms each PIL image, `Image` and `Mask` among its arguments, and gives back the rest as it came. If
    there is no picture among them, the first plain tensor is taken for one.
    """

    _takes_arrays = False

    def forward(self, *inputs: Any) -> Any:
        sample = inputs[0] if len(inputs) == 1 else inputs
        leaves = leaves_of(sample)
        places = self._places_of_images(leaves)
        params = self.make_params([leaves[place] for place in places])
        for place in places:
            leaves[place] = self.transform(leaves[place], params)
        return rebuilt(sample, leaves)

    def _places_of_images(self, leaves: list[Any]) -> list[int]:
        from PIL.Image import Image as Picture

        pictures = (Picture, tv_tensors.Image)
        kinds = (*pictures, tv_tensors.TVTensor, *([np.ndarray] if self._takes_arrays else []))
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, kinds)]
        if not any(isinstance(leaf, pictures) for leaf in leaves):
            places += [place for place, leaf in enumerate(leaves) if is_plain_tensor(leaf)][:1]
        if not places:
            found = ", ".join(type(leaf).__name__ for leaf in leaves)
            raise DTypeError(
                f"{type(self).__name__} needs a PIL image or a tensor, got {found}; ToImage() takes arrays"
            )
        return sorted(places)


def is_plain_tensor(value: Any) -> bool:
    """Whether this is a tensor that does not say what it stands for."""
    return isinstance(value, Tensor) and not isinstance(value, tv_tensors.TVTensor)


def for_samples(kind: type[_batch.Transform]) -> Any:
    """The class that does to a sample what `kind` does to one image."""
    return type(kind.__name__, (Transform, kind), {"__doc__": kind.__doc__, "__module__": __package__})


class ToImage(Transform):
    """Turn PIL images, arrays (H, W, C) and a plain tensor into `tv_tensors.Image`, with the same values."""

    _takes_arrays = True

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return inpt if isinstance(inpt, tv_tensors.TVTensor) else to_image(inpt)

    def _on_batch(self, batch: Batch) -> Batch:
        return Batch(self(batch.images), pictures=False)


class ToDtype(Transform, _fixed._Computing):
    """Change the element type of the pictures. `scale` maps the one type's range to the other's, as 0..255 to 0..1.

    A dict such as `{Image: float32, Mask: int64, "others": None}` gives each class of tensor its own type.
    """

    def __init__(self, dtype: DType | dict[Any, DType | None], scale: bool = False) -> None:
        super().__init__()
        if not isinstance(dtype, DType | dict):
            raise DTypeError(f"ToDtype needs a dtype or a dict of them, got {dtype!r}")
        self.dtype = dtype
        self.scale = scale

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if not isinstance(inpt, Tensor) or (isinstance(inpt, tv_tensors.Mask) and not isinstance(self.dtype, dict)):
            return inpt
        dtype = setting_for(inpt, self.dtype, "ToDtype: dtype")
        return inpt if dtype is None else to_dtype(inpt, dtype, self.scale)


class ToTensor(Transform, _fixed.ToTensor):
    """Turn PIL images and arrays (H, W, C) into tensors (C, H, W). Bytes become floats from 0 to 1."""

    _takes_arrays = True

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return inpt if isinstance(inpt, Tensor) else super().transform(inpt, params)


class PILToTensor(Transform, _fixed.PILToTensor):
    """Turn PIL images into tensors (C, H, W), keeping their type and values."""

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return inpt if isinstance(inpt, Tensor) else super().transform(inpt, params)


class ToPILImage(Transform, _fixed.ToPILImage):
    """Turn pictures held as tensors (C, H, W) or arrays (H, W, C) into PIL images. Floats run from 0 to 1."""

    _takes_arrays = True

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        held = isinstance(inpt, Tensor | np.ndarray) and not isinstance(inpt, tv_tensors.Mask)
        return super().transform(inpt, params) if held else inpt


class ToPureTensor(Transform):
    """Turn each `Image` and `Mask` into a plain tensor."""

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return inpt[...] if isinstance(inpt, tv_tensors.TVTensor) else inpt


class Identity(Transform):
    """Change nothing."""

    def forward(self, *inputs: Any) -> Any:
        return inputs[0] if len(inputs) == 1 else inputs


class Lambda(Transform):
    """Apply a function to each thing in a sample, or only to those of the given `types`."""

    def __init__(self, lambd: Callable[[Any], Any], *types: type) -> None:
        super().__init__()
        self.lambd = lambd
        self.types = types or (object,)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        return self.lambd(inpt) if isinstance(inpt, self.types) else inpt

    def _places_of_images(self, leaves: list[Any]) -> list[int]:
        images = super()._places_of_images(leaves) if any(map(is_plain_tensor, leaves)) else []
        return [place for place, leaf in enumerate(leaves) if place in images or not is_plain_tensor(leaf)]
