"""What older PyTorch programs use: typed constructors such as `FloatTensor`, and `resize_`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, overload

from microdl import _dtype
from microdl._device import DeviceLike
from microdl._engine import Supplied, is_tensor
from microdl._ops.creation import as_tensor, empty, tensor
from microdl._size import Size, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip

_PREFIXES = {
    "bool": "Bool", "uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long",
    "float16": "Half", "bfloat16": "BFloat16", "float32": "Float", "float64": "Double",
}  # fmt: skip


def construct(args: tuple[Any, ...], dtype: _dtype.dtype, device: DeviceLike | None) -> Tensor:
    """Integers or a Size give an empty tensor of that shape; anything else gives the values."""
    if len(args) != 1 or isinstance(args[0], Size) or not hasattr(args[0], "__len__"):
        return empty(*args or (0,), dtype=dtype, device=device)
    convert = tensor if isinstance(args[0], (list, tuple, range)) else as_tensor
    return convert(args[0], dtype=dtype, device=device)


class TypedConstructor:
    """Makes tensors of one dtype on one device, and works with `isinstance`."""

    def __init__(self, dtype: _dtype.dtype, device: str = "cpu") -> None:
        self.dtype, self._device = dtype, device
        self.__name__ = f"{_PREFIXES[dtype.name]}Tensor"
        self.__doc__ = f"A {dtype.name} tensor from values, or an empty one from sizes."

    def __call__(self, *args: Any, device: DeviceLike | None = None) -> Tensor:
        return construct(args, self.dtype, device or self._device)

    def __instancecheck__(self, instance: object) -> bool:
        return is_tensor(instance) and instance.dtype is self.dtype and instance.device.type == self._device

    def __or__(self, other: Any) -> Any:
        return Supplied.tensor_class | other  # for annotations

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"{_dtype.prefix}.{'' if self._device == 'cpu' else f'{self._device}.'}{self.__name__}"


BoolTensor, ByteTensor, CharTensor, ShortTensor, IntTensor, LongTensor = (
    TypedConstructor(each)
    for each in (_dtype.bool, _dtype.uint8, _dtype.int8, _dtype.int16, _dtype.int32, _dtype.int64)
)
HalfTensor, BFloat16Tensor, FloatTensor, DoubleTensor = (
    TypedConstructor(each) for each in (_dtype.float16, _dtype.bfloat16, _dtype.float32, _dtype.float64)
)


@overload
def type(input: Tensor, dtype: None = None) -> str: ...
@overload
def type(input: Tensor, dtype: object, non_blocking: bool = False) -> Tensor: ...
def type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Tensor | str:
    """This tensor as a dtype, a typed constructor or the name of one; with no argument, the name of its own."""
    if dtype is None:
        return repr(TypedConstructor(input.dtype, input.device.type))
    if dtype is Supplied.tensor_class:
        dtype = TypedConstructor(_dtype.get_default_dtype())
    if isinstance(dtype, str):
        kinds = (TypedConstructor(each, device) for each in _dtype.DTYPES.values() for device in ("cpu", "cuda"))
        dtype = {repr(kind).partition(".")[2]: kind for kind in kinds}.get(dtype.partition(".")[2], dtype)
    return input.to(dtype._device, dtype.dtype) if isinstance(dtype, TypedConstructor) else input.to(dtype=dtype)


def resize_(input: Tensor, *sizes: Any) -> Tensor:
    """Take a new shape over the same memory, in its order. If that is too small, any further elements are not set."""
    shape = integers("resize_", sizes)
    if shape != input.shape:
        if input.requires_grad:
            raise RuntimeError("a tensor that requires grad cannot be resized")
        room, needed = input.untyped_storage().nbytes() // input.itemsize - input._offset, math.prod(shape)
        memory = input.as_strided((room,), (1,))
        if room < needed:
            memory, kept = input.new_empty(needed), memory
            memory[:room] = kept
        input.data = memory[:needed].view(shape)
    return input


def resize_as_(input: Tensor, other: Tensor) -> Tensor:
    """`resize_` to the shape of `other`."""
    return resize_(input, other.shape)
