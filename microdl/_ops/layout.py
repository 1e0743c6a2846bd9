"""A tensor's memory as users see it: strides, addresses, and windows given by strides alone."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from microdl import _dtype
from microdl._engine import ViewOp, linear, storage
from microdl._engine.strides import Spec, Strides, agree, extent, is_dense, overlaps, row_major, unless_row_major
from microdl._engine.variable import strides_of
from microdl._errors import ShapeError
from microdl._kernels.backend import META, Array
from microdl._size import Shape, axis_of, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["as_strided"]

# Both ops see their input as lying in memory by the strides `within`, whatever its own are. The window has `strides`,
# and starts `shift` elements after the input does.


def _window_shape(input: Shape, within: Strides, shape: Shape, strides: Strides, shift: int) -> Shape:
    if len(within) != len(input) or len(strides) != len(shape) or min(shape, default=0) < 0:
        raise ShapeError(f"as_strided needs a size of at least 0 for each stride, got {shape} and {strides}")
    return shape


def _overlay_shape(input: Shape, values: Shape, within: Strides, strides: Strides, shift: int, adds: bool) -> Shape:
    _window_shape(input, within, values, strides, shift)
    return input


def _span(input: Shape, within: Strides, shape: Shape, strides: Strides, shift: int) -> range:
    whole, part = extent(input, within), extent(shape, strides, shift)
    return range(min(whole.start, part.start), max(whole.stop, part.stop))


def _overlay_kernel(
    xp: Any, input: Array, values: Array, within: Strides, strides: Strides, shift: int, adds: bool
) -> Array:
    span = _span(input.shape, within, values.shape, strides, shift)
    memory = xp.zeros(len(span), input.dtype)
    whole = storage.strided(xp, memory, input.shape, within, -span.start)
    part = storage.strided(xp, memory, values.shape, strides, shift - span.start)
    whole[...] = input
    if adds and overlaps(values.shape, strides):
        slots = storage.strided(xp, xp.arange(len(span)), part.shape, strides, shift - span.start)
        xp.add.at(memory, slots.reshape(-1), values.reshape(-1))
    else:
        part[...] = part + values if adds else values
    return whole.copy("C") if overlaps(input.shape, within) else whole


def _is_whole(input: Shape, within: Strides, shape: Shape, strides: Strides, shift: int) -> bool:
    """Whether the window is just the input. Then no gradient need be put in the order of its strides."""
    return shape == input and not shift and agree(shape, within, strides) and not overlaps(shape, within)


def _window_rule(g: Tensor, source: Spec, within: Strides, strides: Strides, shift: int) -> Tensor:
    if _is_whole(source.shape, within, g._array.shape, strides, shift):
        return g
    zeros = g.new_zeros(()).expand(source.shape)
    spread = overlay(zeros, g, within, strides, shift, True)
    if overlaps(source.shape, within):  # elements in one place share its gradient
        return spread / overlay(zeros, g.new_ones(source.shape), within, within, 0, True)
    return spread


def _covered_rule(g: Tensor, source: Spec, within: Strides, strides: Strides, shift: int) -> Tensor:
    where = within, source.shape, strides, shift
    return g if _is_whole(g._array.shape, *where) else window(g, *where)


def _uncovered_rule(g: Tensor, specs: Any, within: Strides, strides: Strides, shift: int, adds: bool) -> Tensor:
    if adds:
        return g
    zeros = g.new_zeros(()).expand(specs[1].shape)
    is_covered = _is_whole(g._array.shape, within, specs[1].shape, strides, shift)
    return zeros if is_covered else overlay(g, zeros, within, strides, shift, False)


def _without_shift(option: Any) -> Any:
    return None if type(option) is int else option


class _Window(ViewOp):
    def convert(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        input, within, shape, strides, shift = args
        _window_shape(input._array.shape, *args[1:])
        if agree(input._array.shape, strides_of(input), within):
            return args
        span = _span(input._array.shape, *args[1:])
        memory = overlay(input.new_zeros(()).expand(len(span)), input, (1,), within, -span.start, False)
        return memory, (1,), shape, strides, shift - span.start

    def array_for(self, input: Tensor, *options: Any) -> Array:
        _, shape, strides, shift = options
        return storage.strided(input._backend.xp, storage.memory_of(input), shape, strides, input._offset + shift)


window: ViewOp = _Window(
    "as_strided", lambda xp, input, within, shape, strides, shift: NotImplemented, _window_shape,
    strides=lambda shape, input, within, same_shape, strides, shift: strides, shift=lambda input, *options: options[-1],
    outline=_without_shift, defers=lambda input, result: True, input=_window_rule,
)  # fmt: skip
overlay: linear = linear(
    "as_strided_scatter", _overlay_kernel, _overlay_shape, outline=_without_shift,
    strides=lambda shape, input, values, within, *options: within if is_dense(shape, within) else row_major(shape),
    input=_uncovered_rule, values=_covered_rule,
)  # fmt: skip


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of the tensor's storage with these sizes and strides, from its own offset unless another is given."""
    shape, strides = integers("as_strided", (size,)), integers("as_strided", (stride,))
    offset = input._offset if storage_offset is None else operator.index(storage_offset)
    if min((offset, *strides)) < 0:
        raise ShapeError(f"as_strided needs strides and an offset of at least 0, got {strides} and {offset}")
    return window(input, strides_of(input), shape, strides, offset - input._offset)


def reinterpreted(input: Tensor, dtype: _dtype.dtype) -> Tensor:
    """The same bytes as another type, outside the graph. If the sizes differ, the last axis grows or shrinks."""
    shape, strides, old, new = input._array.shape, strides_of(input), input._array.itemsize, dtype.itemsize
    if old != new:
        fits = shape and strides[-1] == 1 and not any(n * old % new for n in (shape[-1], input._offset, *strides[:-1]))
        if not fits:
            raise ShapeError(
                f"view from {input.dtype} to {dtype} needs a last axis without gaps, and sizes and strides that are "
                f"whole numbers of the new elements, got shape {shape} with strides {strides}"
            )
        shape, strides = (*shape[:-1], shape[-1] * old // new), (*(step * old // new for step in strides[:-1]), 1)
    array = (
        storage.expose(input).view(dtype.numpy) if input._array.size else input._backend.xp.empty(shape, dtype.numpy)
    )
    result = storage.foreign(array, input._backend)
    result._counter, result._strides = input._counter, unless_row_major(shape, strides)
    return result


@overload
def stride(input: Tensor, dim: None = None) -> tuple[int, ...]: ...
@overload
def stride(input: Tensor, dim: int) -> int: ...
def stride(input: Tensor, dim: int | None = None) -> tuple[int, ...] | int:
    """The step in memory, in elements, along each axis or along one."""
    return strides_of(input) if dim is None else strides_of(input)[axis_of("stride", dim, input.ndim)]


def storage_offset(input: Tensor) -> int:
    """How many elements of its storage come before the tensor's first."""
    return input._offset


def data_ptr(input: Tensor) -> int:
    """The address of the first element. The others lie as `stride()` says."""
    return 0 if input._backend is META else input._backend.address(storage.expose(input))


class UntypedStorage:
    """The memory that a tensor shares with its views."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.device = storage.alias(tensor), tensor.device

    def data_ptr(self) -> int:
        """The address of the first byte."""
        return data_ptr(self._tensor) - (0 if self._tensor.is_meta else self._tensor._offset * self._tensor.itemsize)

    def nbytes(self) -> int:
        """The size in bytes."""
        whole = self._tensor._storage
        return len(extent(whole.array.shape, whole.strides)) * self._tensor.itemsize

    size = __len__ = nbytes


class TypedStorage(UntypedStorage):
    """The same, counted in elements."""

    def size(self) -> int:
        """The number of elements."""
        return self.nbytes() // self._tensor.itemsize

    __len__ = size


def typed_storage(input: Tensor) -> TypedStorage:
    """`untyped_storage`, counted in elements."""
    return TypedStorage(input)


def untyped_storage(input: Tensor) -> UntypedStorage:
    """The memory that this tensor shares with its views."""
    return UntypedStorage(input)
