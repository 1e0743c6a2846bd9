"""The records of convolution, under Burn's names: one table maps each op, rank and direction to a name and fields."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from microdl import _dtype
from microdl._engine import OPS, Op
from microdl._errors import ShapeError
from microdl._kernels.geometry import ConvGeometry
from microdl._ops.conv import conv, conv_bias_grad, conv_input_grad, conv_weight_grad, transposed_geometry_of
from microdl._size import Shape, integers
from microdl.ir._record import Record, TensorSpec, declare
from microdl.ir._values import Serializable, register


class _Options(Serializable):
    def __post_init__(self) -> None:
        name, fields = type(self).__name__, vars(self)
        for field in fields.keys() - {"groups", "padding"}:
            fields[field] = integers(f"{name} {field}", fields[field])
        sides = [integers(f"{name} padding", (each,)) for each in fields["padding"]]
        fields["padding"] = tuple(each[0] if len(set(each)) == 1 else each for each in sides)
        if len({len(value) for field, value in fields.items() if field != "groups"}) != 1:
            raise ShapeError(f"{name} needs an entry for each axis in every option, got {self}")
        if min(*fields["stride"], *fields["dilation"], operator.index(fields["groups"])) < 1:
            raise ShapeError(f"{name} needs positive stride, dilation and groups, got {self}")


@dataclasses.dataclass(frozen=True)
class ConvOptions(_Options):
    """A convolution's options, with an entry for each axis. Padding that is uneven is (before, after)."""

    stride: Shape
    padding: tuple[int | tuple[int, int], ...]
    dilation: Shape
    groups: int


@dataclasses.dataclass(frozen=True)
class ConvTransposeOptions(_Options):
    """A transposed convolution's options, with an entry for each axis."""

    stride: Shape
    padding: Shape
    output_padding: Shape
    dilation: Shape
    groups: int


register(ConvOptions, ConvTransposeOptions)

_FORWARD, _BACKWARD = ("x", "weight", "bias", "options"), ("x", "weight", "output_grad", "options")
_BIAS = ("x", "bias", "output_grad")
# (op, transposed): the name, its fields, and which of those are the op's operands. Others count only for their shapes.
_FORMS: dict[tuple[Op, bool], tuple[str, tuple[str, ...], tuple[str | None, ...]]] = {
    (conv, False): ("Conv{}d", _FORWARD, ("x", "weight", "bias")),
    (conv_input_grad, False): ("Conv{}dXBackward", _BACKWARD, ("output_grad", "weight", None)),
    (conv_weight_grad, False): ("Conv{}dWeightBackward", _BACKWARD, ("x", "output_grad")),
    (conv_bias_grad, False): ("Conv{}dBiasBackward", _BIAS, ("output_grad",)),
    (conv_input_grad, True): ("ConvTranspose{}d", _FORWARD, ("x", "weight", "bias")),
    (conv_weight_grad, True): ("ConvTranspose{}dWeightBackward", _BACKWARD, ("output_grad", "x")),
    (conv_bias_grad, True): ("ConvTranspose{}dBiasBackward", _BIAS, ("output_grad",)),
}
CONV_OPS = {op for op, _ in _FORMS}
CONV_NAMES = {form[0].format(rank): (*key, rank) for key, form in _FORMS.items() for rank in (1, 2, 3)}


class _Convolution(Record):
    _rank: ClassVar[int]
    _transposed: ClassVar[bool]
    _operands: ClassVar[tuple[str | None, ...]]
    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec
    output_grad: TensorSpec
    options: Any

    def _call(self) -> tuple[Op, tuple[Any, ...]]:
        if self._op is conv_bias_grad:  # it has no options to make a geometry of, and is only a sum
            return OPS["sum"], (self.output_grad, (0, *range(2, self._rank + 2)), False)
        options, shapes = self.options, (self.x.shape, self.weight.shape)
        if self._transposed:
            margins = options.padding, options.output_padding
            geometry = transposed_geometry_of(
                self._rank, *shapes, options.stride, *margins, options.groups, options.dilation
            )
        else:
            sides = tuple((each, each) if isinstance(each, int) else each for each in options.padding)
            geometry = ConvGeometry(*shapes, options.stride, sides, options.dilation, options.groups)
        return self._op, (*(field and getattr(self, field) for field in self._operands), geometry)

    def _inferred(self) -> list[tuple[Shape, _dtype.dtype]]:
        name, rank = type(self).__name__, self._rank + 2
        for field in self._arguments:
            value = getattr(self, field)
            kind: Any = _options_class(self._transposed) if field == "options" else TensorSpec
            if not isinstance(value, kind) and not (value is None and field == "bias" and field in self._operands):
                raise TypeError(f"{name} needs a {kind.__name__} for {field}, got {value!r}")
            if field in ("x", "output_grad") and len(value.shape) != rank:
                raise ShapeError(f"{name} needs a {rank}-D {field}, got {value.shape}")
        inferred = super()._inferred()
        if self._op is conv_bias_grad and self.bias.shape != inferred[0][0]:
            raise ShapeError(f"{name} needs a bias for each channel of {self.output_grad.shape}, got {self.bias.shape}")
        return inferred


def _options_class(transposed: bool) -> type:
    return ConvTransposeOptions if transposed else ConvOptions


@functools.cache
def conv_class(op: Op, transposed: bool, rank: int) -> type[Record]:
    """The record class for one row of the table at one rank."""
    name, fields, operands = _FORMS[op, transposed]
    return declare(name.format(rank), _Convolution, op, fields, _rank=rank, _transposed=transposed, _operands=operands)


def conv_record(op: Op, args: Sequence[Any], out: TensorSpec, unread: Callable[[str, Shape], TensorSpec]) -> Record:
    """The record of an applied op. `unread(field, shape)` describes a tensor that the op was not given."""
    *operands, geometry = args
    transposed = geometry.transposed and op is not conv  # a transposed convolution's x gradient is an ordinary one
    _, fields, given = _FORMS[op, transposed]
    values: dict[Any, Any] = dict(zip(given, operands, strict=True))
    padding = [geometry.padding]
    if transposed:  # the output padding was taken off the trailing side
        padding = list(zip(*((before, before - after) for before, after in geometry.padding), strict=True))
    values["options"] = _options_class(transposed)(geometry.stride, *padding, geometry.dilation, geometry.groups)
    x_shape = geometry.output_shape if transposed else geometry.input_shape
    arguments = (
        values[each] if each in values else unread(each, x_shape if each == "x" else out.shape) for each in fields
    )
    return conv_class(op, transposed, geometry.rank)(*arguments, out)
