"""The kinds of op. Knowing an op's mathematical kind turns its reverse-mode rules into forward mode for free."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._device import CPU
from microdl._engine import storage
from microdl._engine.call import Call
from microdl._engine.graph import Deferred
from microdl._engine.op import Op, positional
from microdl._engine.precision import unmixed
from microdl._engine.state import state
from microdl._engine.strides import following, overlaps
from microdl._engine.variable import is_tensor, strides_of
from microdl._size import Shape, broadcast

if TYPE_CHECKING:
    from microdl._tensor import Tensor

OPS: dict[str, Op] = {}  # every built-in op, by name
_SETTINGS = ("dtype", "floating", "extras", "strides", "outline", "defers", "borrows_result")


class general(Op):
    """A built-in op with no structure to exploit. Keywords are its rules and the settings of `Op`."""

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any] | None,
        shape_rule: Callable[..., Shape],
        parameters: Sequence[str] = (),
        **rules: Any,
    ) -> None:
        settings = {setting: rules.pop(setting) for setting in _SETTINGS if setting in rules}
        super().__init__(name, kernel, shape_rule, rules, parameters=parameters, **settings)
        OPS[name] = self


class pointwise(general):
    """An op on each element alone. Operands broadcast, are promoted to one type, and may be Python numbers.

    `kernel` may be the name of a NumPy ufunc. With `floating=True`, integers become floats first.
    """

    elementwise = True

    def __init__(self, name: str, kernel: str | Callable[..., Any], **rules: Any) -> None:
        rules = {"strides": following, "outline": type, **rules}

        def shape_rule(*args: Any) -> Shape:
            return broadcast(name, *(arg for arg in args if isinstance(arg, tuple)))

        def ufunc(xp: Any, *arrays: Any, out: Any = None) -> Any:
            if out is None or out.flags.c_contiguous:
                return getattr(xp, str(kernel))(*arrays, out=out)
            out[...] = ufunc(xp, *arrays)  # NumPy 2's `negative` and `isfinite` go wrong on an `out` with gaps
            return out

        if isinstance(kernel, str):
            super().__init__(name, ufunc, shape_rule, [each for each in rules if each not in _SETTINGS], **rules)
        else:
            super().__init__(name, kernel, shape_rule, **rules)

    def convert(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(args) != len(self.parameters):
            raise TypeError(f"{self.name} takes ({', '.join(self.parameters)}), got {len(args)} arguments")
        values = [self._as_operand(arg) for arg in args]
        places = [place for place, name in enumerate(self.parameters) if name in self.rules]
        common = result_type(*(values[place] for place in places))
        if self.floating and not common.is_floating_point:
            common = _dtype.get_default_dtype()
        elsewhere = [value.device for value in values if is_tensor(value) and value._backend is not CPU]
        for place, value in enumerate(values):
            if is_tensor(value):
                # A 0-d tensor on the CPU mixes with any device, as a number does.
                value = value.to(elsewhere[0]) if elsewhere and not value.ndim and value._backend is CPU else value
                values[place] = value.to(common) if place in places else value
        return args if all(map(operator.is_, args, values)) else tuple(values)

    def _as_operand(self, arg: Any) -> Any:
        if isinstance(arg, np.generic):
            return arg.item()
        if isinstance(arg, np.ndarray):
            return storage.as_it_lies(arg, CPU)
        if not is_tensor(arg) and not isinstance(arg, (int, float)):
            raise TypeError(f"{self.name} needs Tensors or numbers, got {type(arg).__name__}")
        return arg

    def jvp(self, call: Call, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        # The Jacobian is diagonal, so it is its own transpose.
        terms = [call.rules[place](tangent, values) for place, tangent in tangents.items() if place in call.rules]
        return functools.reduce(operator.add, terms).expand(call.shape) if terms else None


class linear(general):
    """An op that is linear in its operands taken together. Each rule is a transpose."""

    def jvp(self, call: Call, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        args = values[: call.arity]
        for place in call.operands:
            args[place] = tangents[place] if place in tangents else args[place].new_zeros(args[place].shape)
        return self(*args)


class bilinear(general):
    """A product, linear in each of its first two operands, plus an optional third: the bias."""

    multiplies = True

    def convert(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return unmixed(*args) or args  # a call with mixed types is never remembered, so each one comes here

    def jvp(self, call: Call, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        left, right, *options = values[: call.arity]
        biased = len(self.rules) == 3
        terms = []
        if 0 in tangents or 2 in tangents:
            change = tangents[0] if 0 in tangents else left.new_zeros(left.shape)
            terms.append(self(change, right, *([tangents.get(2), *options[1:]] if biased else options)))
        if 1 in tangents:
            terms.append(self(left, tangents[1], *([None, *options[1:]] if biased else options)))
        return functools.reduce(operator.add, terms)


class ViewOp(linear):
    """A linear op whose result shares its input's memory.

    The kernel takes the view of the array, and `strides` and `shift(input, *options)` say what it does to the strides
    and offset that users see. A kernel that returns NotImplemented is asked again once the storage has settled.
    """

    computes = False

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any],
        shape_rule: Callable[..., Shape],
        *,
        shift: Callable[..., int] | None = None,
        **rules: Any,
    ) -> None:
        super().__init__(name, kernel, shape_rule, positional(kernel)[1:], **rules)
        self.shift = shift

    def array_for(self, input: Tensor, *options: Any) -> Any:
        """The result's array."""
        array = self.kernel(input._backend.xp, input._array, *options)  # type: ignore[misc]
        if array is NotImplemented:
            storage.settle(input)
            return self.array_for(input, *options)
        return array

    def compute(
        self, call: Call, args: tuple[Any, ...], arrays: list[Any], recording: bool, out: Tensor | None
    ) -> tuple[Tensor, ...]:
        input = args[0]
        shift = self.shift(input, *args[1:]) if self.shift else 0
        with storage.lock:
            array = self.array_for(*args)
            result = storage.alias(input)
            result._array, result._strides, result._offset = array, call.strides, input._offset + shift
        if self.rules["input"] is not None:
            starts_chain = input._base is None or (input._requires_grad and input._node is None)
            result._base = input if starts_chain else input._base
            if (state.grad_enabled or state.levels) and (starts_chain or input._seen is not None):
                result._seen = input._counter.count
        return self.finish(call, args, (result,), recording)

    def add_gradient(self, total: Tensor, deferred: Deferred) -> bool:
        part = self(total, *deferred.options)
        if part._storage is not total._storage or overlaps(part._array.shape, strides_of(part)):
            return False
        part.add_(deferred.gradient)
        return True


def result_type(*operands: Tensor | float) -> _dtype.dtype:
    """The type in which tensors and numbers are combined."""
    return _dtype.common_type(
        (each.dtype for each in operands if is_tensor(each) and each.ndim),
        (each.dtype for each in operands if is_tensor(each) and not each.ndim),
        (_dtype.of_number(each) for each in operands if isinstance(each, (int, float))),
    )
