"""Copies: to new memory, into existing memory, to another type and to another device."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._device import backend_of
from microdl._device import device as Device
from microdl._engine import is_tensor, linear, pointwise, relaid, spec_of, wrap
from microdl._engine.strides import Spec, Strides, agree, has_channels_last, pixel_major, preserving, row_major
from microdl._engine.variable import strides_of
from microdl._errors import ShapeError
from microdl._kernels.backend import META, Array
from microdl._ops.conventions import flat, same_shape
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "channels_last", "channels_last_3d", "clone", "contiguous_format", "memory_format", "preserve_format",
]  # fmt: skip


class memory_format(enum.Enum):
    """An order of elements in memory, as `stride()` shows it. It changes no value, and convolutions do not need it."""

    preserve_format = "preserve_format"
    contiguous_format = "contiguous_format"
    channels_last = "channels_last"
    channels_last_3d = "channels_last_3d"

    def __repr__(self) -> str:
        return f"microdl.{self.name}"


preserve_format, contiguous_format, channels_last, channels_last_3d = memory_format
_RANKS = {channels_last: 4, channels_last_3d: 5}
_ORDERS = {preserve_format: "kept", contiguous_format: "rows", channels_last: "pixels", channels_last_3d: "pixels"}


def _clone_kernel(xp: Any, input: Array, order: str) -> Array:
    if order == "pixels":
        return xp.moveaxis(xp.moveaxis(input, 1, -1).copy("C"), -1, 1)
    # The strides of an expanded array say nothing of a useful order.
    return input.copy("K" if order == "kept" and 0 not in input.strides else "C")


def _strides_in(shape: Shape, input: Spec, order: str) -> Strides:
    return (
        preserving(shape, input) if order == "kept" else pixel_major(shape) if order == "pixels" else row_major(shape)
    )


def _assign_kernel(xp: Any, input: Array, source: Array, *, out: Array = None) -> Array:
    if out is None:
        out = xp.empty_like(input, shape=np.broadcast_shapes(input.shape, getattr(source, "shape", ())))
    out[...] = source
    return out


class _Transfer(linear):
    """The one op whose result is on another device than its input."""

    computes = False

    def compute(self, call: Any, args: tuple[Any, ...], arrays: list[Any], recording: bool, out: Any) -> Any:
        source, destination = call.backend, call.result_backend
        moved = destination.upload(arrays[0] if destination is META else source.download(arrays[0]))
        return self.finish(call, args, (wrap(moved, destination, call.strides),), recording)


_clone = linear("clone", _clone_kernel, same_shape, strides=_strides_in, input=lambda g: g)
_cast = linear(
    "cast", lambda xp, input, dtype: input.astype(dtype.numpy), same_shape, strides=preserving,
    input=lambda g, source: g.to(source.dtype),
)  # fmt: skip
_transfer = _Transfer(
    "transfer", None, same_shape, ("input", "device"), strides=preserving, input=lambda g, source: g.to(source.device)
)
overwrite = pointwise("copy", _assign_kernel, input=flat, source=lambda g: g)
overwrite_unseen = pointwise("copy_unseen", _assign_kernel, input=lambda g: g, source=None)  # as through `detach()`


def order_of(name: str, input: Tensor, format: memory_format) -> str:
    """Check a `memory_format` argument against the tensor's rank."""
    if format not in _ORDERS:
        raise TypeError(f"{name} needs a memory_format such as microdl.channels_last, got {format!r}")
    if input.ndim != _RANKS.get(format, input.ndim):
        raise ShapeError(f"{name} cannot give a tensor of shape {tuple(input.shape)} the format {format!r}")
    return _ORDERS[format]


def strides_in(name: str, input: Tensor, format: memory_format) -> Strides:
    """The strides of a copy of `input` in that format."""
    return _strides_in(input._array.shape, spec_of(input), order_of(name, input, format))


def is_contiguous(input: Tensor, memory_format: memory_format = contiguous_format) -> bool:
    """Whether the elements lie in that order, without gaps."""
    shape = input._array.shape
    if memory_format in (contiguous_format, preserve_format):
        return input._strides is None or agree(shape, input._strides, row_major(shape))
    if input.ndim != _RANKS.get(memory_format, input.ndim):
        return False
    return agree(shape, strides_of(input), strides_in("is_contiguous", input, memory_format))


def contiguous(input: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    """This tensor if its elements lie in that order without gaps, and otherwise such a copy."""
    if is_contiguous(input, memory_format):
        return input
    if memory_format is preserve_format:
        raise ShapeError("contiguous needs a memory_format other than preserve_format")
    return clone(input, memory_format=memory_format)


def restrided(input: Tensor, format: memory_format) -> Tensor:
    """A copy with the strides of that format, whose array keeps its order: the one in which kernels like weights."""
    return relaid(clone(input), strides_in("to", input, format))


def laid_like(result: Tensor, model: Tensor) -> Tensor:
    """A formula's new result, with the order of axes that `model` has."""
    return relaid(result, model._strides and preserving(model._array.shape, spec_of(model)))


def clone(input: Tensor, *, memory_format: memory_format = preserve_format) -> Tensor:
    """A copy in new memory, through which gradients flow."""
    return _clone(input, order_of("clone", input, memory_format))


def packed_copy(input: Tensor) -> Tensor:
    """A contiguous copy, whose array suits a `view`."""
    return _clone(input, "rows")


def copy_(input: Tensor, src: Tensor | float, non_blocking: bool = False) -> Tensor:
    """Overwrite with `src`, broadcast and converted as needed."""
    if is_tensor(src):
        return overwrite(input, src.to(input), out=input)
    return overwrite(input, input.dtype.numpy.type(src).item(), out=input)


def fill_(input: Tensor, value: Tensor | float) -> Tensor:
    """Set every element to `value`."""
    if is_tensor(value) and value.ndim:
        raise ShapeError(f"fill_ needs a number or a 0-d tensor, got shape {tuple(value.shape)}")
    return copy_(input, value)


def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    return copy_(input, 0)


def assign(input: Tensor, other: Tensor) -> Tensor:
    """A new tensor with the values of `other`, which gets the gradient while `input` gets zeros. Nothing changes."""
    return overwrite(input, other)


def parse_destination(*args: Any, device: Any = None, dtype: Any = None) -> tuple[Any, _dtype.dtype | None]:
    """The device and dtype, either of which may be None, from the arguments of `to`."""
    for arg in args:
        if is_tensor(arg):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, (_dtype.dtype, type)):
            dtype = arg
        elif isinstance(arg, (Device, str, int)) and not isinstance(arg, bool):
            device = arg
        elif arg is not None and not isinstance(arg, bool):  # a bool is `non_blocking`
            raise TypeError(f"to needs a device, a dtype or a Tensor, got {type(arg).__name__}")
    return device, None if dtype is None else _dtype.as_dtype(dtype)


def to(
    input: Tensor,
    *args: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: memory_format | None = None,
) -> Tensor:
    """This tensor with another dtype, on another device, or like another tensor; itself if nothing changes."""
    other = args[0] if len(args) == 1 and not copy and memory_format is None else None
    if is_tensor(other) and other._backend is input._backend and other._array.dtype == input._array.dtype:
        return input  # as in nearly every `copy_`
    flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking and copy, by position
    device, dtype = parse_destination(*args, device=device, dtype=dtype)
    result = input
    if device is not None and backend_of(device) is not input._backend:
        result = _transfer(result, Device(device))
    if dtype is not None and dtype is not input.dtype:
        result = _cast(result, dtype)
    copies = result is input and (copy or flags[1:] == [True])
    if memory_format is None or memory_format is preserve_format:
        return clone(result) if copies else result
    is_last = order_of("to", input, memory_format) == "pixels"
    if result is input and not copies and has_channels_last(spec_of(input)) == is_last:
        return input
    return clone(result, memory_format=memory_format)


def cast_to(dtype: _dtype.dtype, /, input: Tensor, memory_format: memory_format | None = None) -> Tensor:
    """With its first argument fixed, a method such as `float`."""
    return to(input, dtype=dtype, memory_format=memory_format)
