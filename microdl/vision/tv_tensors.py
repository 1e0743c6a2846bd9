"""Tensors that tell the transforms what they are, so that a mask moves with its picture and keeps its labels."""

from typing import Any, Self, TypeVar

import numpy as np

from microdl._errors import ShapeError
from microdl._ops.creation import as_tensor
from microdl._ops.publishing import no_override
from microdl._tensor import Tensor
from microdl.vision._pixels import planes_of

__all__ = ["Image", "Mask", "TVTensor", "wrap"]


def _keeping_kind(name: str) -> Any:
    def method(self: "TVTensor", *args: Any, **kwargs: Any) -> Tensor:
        return wrap(getattr(Tensor, name)(self, *args, **kwargs), like=self)

    return method


class TVTensor(Tensor):
    """The base of `Image` and `Mask`. `data` is a tensor, whose memory is shared, an array or a PIL image.

    Transforms, `clone`, `detach` and `to` keep the class. Any other operation gives a plain tensor.
    """

    __torch_function__ = staticmethod(no_override)
    _least_axes = 0
    _white: float | None = None  # the brightest value, where the element type does not tell it

    def __new__(cls, data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool | None = None) -> Self:
        from PIL.Image import Image as Picture

        tensor = as_tensor(planes_of(data) if isinstance(data, Picture) else data, dtype=dtype, device=device)
        if tensor.ndim < 2:
            raise ShapeError(f"{cls.__name__} needs at least (H, W), got shape {tuple(tensor.shape)}")
        result = super().__new__(cls, tensor if tensor.ndim >= cls._least_axes else tensor[None])
        if dtype is None and isinstance(data, Picture) and data.mode.startswith("I;16"):
            result._white = np.iinfo(np.uint16).max
        elif isinstance(data, TVTensor):
            result = wrap(result, like=data) if type(data) is cls else result
        return result if requires_grad is None else result.requires_grad_(requires_grad)

    clone, detach, to = _keeping_kind("clone"), _keeping_kind("detach"), _keeping_kind("to")


class Image(TVTensor):
    """A picture, (..., C, H, W)."""

    _least_axes = 3


class Mask(TVTensor):
    """A label for each pixel, (..., H, W). Transforms move its pixels, and never blend or recolour them."""


_Kind = TypeVar("_Kind", bound=Tensor)


def wrap(wrappee: Tensor, *, like: _Kind) -> _Kind:
    """`wrappee` as the same class of tensor as `like`, over the same memory."""
    if not isinstance(like, TVTensor) or wrappee is like:
        return wrappee  # type: ignore[return-value]
    result = Tensor.__new__(type(like), wrappee)
    if like._white is not None and wrappee.dtype is like.dtype:
        result._white = like._white
    return result
