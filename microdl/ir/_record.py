"""A record: one applied op, with a description of each tensor in place of its values."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from microdl import _dtype
from microdl._engine import Op, is_tensor, switched, wrap
from microdl._engine.call import Call
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import META, hollow
from microdl._kernels.geometry import MAX_ELEMENTS
from microdl._size import Shape, integers
from microdl.ir._values import Serializable, register


class TensorStatus(enum.Enum):
    """What an op may assume of a tensor's memory."""

    NotInit = "NotInit"  # there is none yet
    ReadOnly = "ReadOnly"
    ReadWrite = "ReadWrite"  # this is its last use, so it may be overwritten


@dataclasses.dataclass(frozen=True, repr=False)
class TensorSpec(Serializable):
    """A tensor without its values. Within a graph, `id` tells which one."""

    id: int
    shape: Shape
    dtype: _dtype.dtype = _dtype.float32
    status: TensorStatus = TensorStatus.ReadOnly

    def __post_init__(self) -> None:
        shape = integers("a TensorSpec's shape", (self.shape,))
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise ShapeError(f"a TensorSpec needs sizes of at least 0 and at most {MAX_ELEMENTS} elements, got {shape}")
        if not isinstance(self.id, int) or not 0 <= self.id < 2**64:
            raise ValueError(f"a TensorSpec needs an id in [0, 2**64), got {self.id!r}")
        vars(self).update(shape=shape, dtype=_dtype.as_dtype(self.dtype), status=TensorStatus(self.status))

    def __repr__(self) -> str:
        return f"TensorSpec({self.id}, {self.shape}, {self.dtype.name}, {self.status.name})"


register(TensorSpec)


def infer(op: Op, args: Sequence[Any]) -> list[tuple[Shape, _dtype.dtype]]:
    """The shape and dtype of each output. In `args`, a tensor may be given by its TensorSpec."""
    args = tuple(
        wrap(hollow(tuple(arg.shape), arg.dtype.numpy), META) if is_tensor(arg) or isinstance(arg, TensorSpec) else arg
        for arg in args
    )
    with switched(observer=None, grad_enabled=False, levels=()):
        if op.extras:  # which only the definition knows
            return [(tuple(each.shape), each.dtype) for each in op.apply(args)]
        call = Call(op, op.convert(args))
    if call.shape is None:
        raise RuntimeError(f"{op.name} was declared without compute_shape, so its shape is unknown until it runs")
    return [(call.shape, call.dtype)]


class Record(Serializable):
    """The base of all records: frozen dataclasses of an op's arguments, then `out` and any other outputs.

    They compare and hash by all their fields, ids and statuses included.
    """

    _op: ClassVar[Any]
    _arguments: ClassVar[tuple[str, ...]]  # the names of the fields that `create` takes
    _results: ClassVar[tuple[str, ...]]  # and of those that it works out
    out: TensorSpec

    def __init__(self, *fields: Any, **named_fields: Any) -> None:
        raise TypeError("Record is a base class; use one such as ir.Conv2d")

    @classmethod
    def create(cls, *args: Any, **kwargs: Any) -> Self:
        """`create(*arguments, new_id)`: check the arguments, and describe each output under an id from `new_id()`."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in (*cls._arguments, "new_id")])
        *arguments, new_id = signature.bind(*args, **kwargs).args
        draft = cls(*(_frozen(each) for each in arguments), *[None] * len(cls._results))
        outputs = [TensorSpec(new_id(), *each, TensorStatus.NotInit) for each in draft._inferred()]
        return draft._replaced(dict(zip(cls._results, outputs, strict=True)))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The tensors whose values the op reads."""
        return tuple(arg for arg in self._call()[1] if isinstance(arg, TensorSpec))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """`out`, and any others."""
        return tuple(getattr(self, name) for name in self._results)

    def _call(self) -> tuple[Op, tuple[Any, ...]]:
        """The op to apply, and its arguments."""
        args = tuple(getattr(self, name) for name in self._arguments)
        return self._op, (*args[:-1], *args[-1]) if self._op.variadic else args

    def _inferred(self) -> list[tuple[Shape, _dtype.dtype]]:
        op, args = self._call()
        for place, arg in enumerate(args):
            allowed = (TensorSpec, int, float) if op.elementwise else (TensorSpec, type(None))
            if op.parameter_at(place) in op.rules and not isinstance(arg, allowed):
                raise TypeError(f"{type(self).__name__} needs a TensorSpec for {op.parameter_at(place)}, got {arg!r}")
        return infer(op, args)

    def _check(self) -> None:
        for name, spec, (shape, dtype) in zip(self._results, self.outputs, self._inferred(), strict=True):
            if not isinstance(spec, TensorSpec) or spec.shape != shape:
                raise ShapeError(f"{type(self).__name__}'s {name} must have shape {shape}, got {spec}")
            if spec.dtype is not dtype:
                raise DTypeError(f"{type(self).__name__}'s {name} must be {dtype}, got {spec}")

    def _replaced(self, fields: dict[str, Any]) -> Self:
        return type(self)(**vars(self) | fields)

    def _mapped(self, change: Callable[[TensorSpec], TensorSpec]) -> Self:
        """This record with each tensor among its arguments changed."""

        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, TensorSpec) else value

        return self._replaced({name: changed(getattr(self, name)) for name in self._arguments})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value


def declare(name: str, base: type[Record], op: Op, arguments: Sequence[str], **attributes: Any) -> type[Record]:
    """A new record class."""
    results = ("out", *op.extras)
    doc = f"{name}({', '.join([*arguments, *results])})"
    namespace = {"_arguments": tuple(arguments), "_results": results, "_op": op, "__doc__": doc, **attributes}
    kind = dataclasses.make_dataclass(name, [*arguments, *results], bases=(base,), namespace=namespace, frozen=True)
    kind.__module__ = "microdl.ir"
    return kind


def name_of(op: Op) -> str:
    """An op's name in CamelCase."""
    return "".join(word.capitalize() for word in op.name.split("_"))


@functools.cache
def class_for(op: Op) -> type[Record]:
    """The record class whose fields are the op's own parameters."""
    return declare(name_of(op), Record, op, op.parameters)
