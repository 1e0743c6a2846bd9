"""The kinds of op. Knowing an op's mathematical kind turns its reverse-mode rules into forward mode for free."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._device import CPU
from microdl._engine.op import Op, RuleFunction, positional
from microdl._engine.plan import Plan
from microdl._engine.state import state
from microdl._engine.variable import View, is_tensor, wrap
from microdl._size import Shape, broadcast

if TYPE_CHECKING:
    from microdl._tensor import Tensor

OPS: dict[str, Op] = {}  # every built-in op, by name
_SETTINGS = ("dtype", "floating", "extras", "gate", "spares_result")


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

    def __init__(self, name: str, kernel: str | Callable[..., Any], doc: str = "", **rules: Any) -> None:
        def shape_rule(*args: Any) -> Shape:
            return broadcast(name, *(arg for arg in args if isinstance(arg, tuple)))

        def ufunc(xp: Any, *arrays: Any, out: Any = None) -> Any:
            return getattr(xp, str(kernel))(*arrays, out=out)

        if isinstance(kernel, str):
            super().__init__(name, ufunc, shape_rule, [each for each in rules if each not in _SETTINGS], **rules)
        else:
            super().__init__(name, kernel, shape_rule, **rules)
        self.__doc__ = doc and f"{name}({', '.join(self.parameters)}): {doc}"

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
            return wrap(arg, CPU)
        if not is_tensor(arg) and not isinstance(arg, (int, float)):
            raise TypeError(f"{self.name} needs Tensors or numbers, got {type(arg).__name__}")
        return arg

    def jvp(self, plan: Plan, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        # The Jacobian is diagonal, so it is its own transpose.
        terms = [plan.rules[place](tangent, values) for place, tangent in tangents.items() if place in plan.rules]
        return functools.reduce(operator.add, terms).expand(plan.shape) if terms else None


class linear(general):
    """An op that is linear in its operands taken together. Each rule is a transpose."""

    def jvp(self, plan: Plan, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        args = values[: plan.arity]
        for place in plan.operands:
            args[place] = tangents[place] if place in tangents else args[place].new_zeros(args[place].shape)
        return self(*args)


class bilinear(general):
    """A product, linear in each of its first two operands, plus an optional third: the bias."""

    def jvp(self, plan: Plan, values: list[Any], tangents: dict[int, Tensor]) -> Tensor | None:
        left, right, *options = values[: plan.arity]
        biased = len(self.rules) == 3
        terms = []
        if 0 in tangents or 2 in tangents:
            change = tangents[0] if 0 in tangents else left.new_zeros(left.shape)
            terms.append(self(change, right, *([tangents.get(2), *options[1:]] if biased else options)))
        if 1 in tangents:
            terms.append(self(left, tangents[1], *([None, *options[1:]] if biased else options)))
        return functools.reduce(operator.add, terms)


class ViewOp(linear):
    """A linear op whose result stays tied to its input: a write to either one reaches the other.

    `put_back(parent, view, *options)` returns the op and arguments that give the parent the view's new values.
    It is None where elements repeat, which makes the view read-only.
    """

    computes = False

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any],
        shape_rule: Callable[..., Shape],
        put_back: Callable[..., tuple[Op, tuple[Any, ...]]] | None,
        input: RuleFunction,
    ) -> None:
        super().__init__(name, kernel, shape_rule, positional(kernel)[1:], input=input)
        self.put_back = put_back

    def finish(
        self, plan: Plan, args: tuple[Any, ...], outputs: tuple[Tensor, ...], recording: bool
    ) -> tuple[Tensor, ...]:
        (result,), parent = outputs, args[0]
        result._memory, result._versioned = parent._memory, parent._versioned
        result._view = View(parent, self, args[1:], state.grad_enabled, parent._memory.writes, parent._generation)
        return super().finish(plan, args, outputs, recording)


def result_type(*operands: Tensor | float) -> _dtype.dtype:
    """The type in which tensors and numbers are combined."""
    return _dtype.common_type(
        (each.dtype for each in operands if is_tensor(each) and each.ndim),
        (each.dtype for each in operands if is_tensor(each) and not each.ndim),
        (_dtype.of_number(each) for each in operands if isinstance(each, (int, float))),
    )
