"""`Op`: an operation of the user's own, in one declaration."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from microdl import _engine
from microdl._engine import is_tensor, relaid, state, wrap
from microdl._engine.call import Call
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import Array
from microdl._size import Shape, Size, integers
from microdl._tensor import Tensor
from microdl.autograd._rules import conformed


class Op:
    """An operation given by a kernel on arrays and one backward rule for each input that has a gradient.

        cube = Op("cube", lambda xp, x: x**3, x=lambda g, x: 3 * g * x * x)

    `kernel(xp, *args)` gets the array module (NumPy or CuPy) and the arguments, with arrays in place of tensors. It
    must not change them. Each keyword names a parameter of the kernel and gives its rule: a function of the result's
    gradient and, by name, whichever arguments it needs, or `result`. Only those are saved. Rules are written in Tensor
    operations, which gives higher orders and forward mode too.

    `compute_shape(*args)` gets shapes in place of tensors, and returns the result's or raises. With it the op also runs
    on meta tensors. The inputs that have rules share one dtype, which is the result's.

    `definition(*args)` is the same function in Tensor operations. Tracing records it in the kernel's place, which lets
    the op be stored in a graph or exported to ONNX. Without `compute_shape`, `summary` uses it too.
    """

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any],
        /,
        *,
        compute_shape: Callable[..., Sequence[int]] | None = None,
        definition: Callable[..., Tensor] | None = None,
        **rules: Callable[..., Tensor | None] | None,
    ) -> None:
        if not isinstance(name, str) or not all(map(callable, [kernel, *filter(None, rules.values())])):
            raise TypeError("Op needs a name, a kernel function, and a function or None for each rule")
        self.name, self._op = name, _UserOp(name, kernel, compute_shape, definition, rules)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Apply the op."""
        op = self._op
        missing = op.parameters[len(args) :]
        if not op.variadic and (len(args) > len(op.parameters) or set(kwargs) != set(missing)):
            raise TypeError(f"{self.name} takes ({', '.join(op.parameters)}), got {len(args) + len(kwargs)} arguments")
        for arg in (*args, *kwargs.values()):
            if not isinstance(arg, Hashable):
                raise TypeError(
                    f"{self.name} needs Tensors and hashable options such as tuples, got {type(arg).__name__}"
                )
        args += tuple(kwargs[name] for name in missing if kwargs)
        if op.definition is not None and state.observer is not None and state.observer.plain:
            return op.definition(*args)
        return op(*args)

    def compute_shape(self, *args: Any) -> Size:
        """The result's shape, from the arguments or just their shapes, without running the kernel."""
        if self._op.shape_rule is None:
            raise RuntimeError(f"{self.name} was declared without compute_shape")
        return Size(self._op.shape_rule(*(tuple(arg.shape) if is_tensor(arg) else arg for arg in args)))

    def __repr__(self) -> str:
        return f"<Op {self.name}>"


class _UserOp(_engine.Op):
    """The engine's Op, trusting nothing that the user's functions return."""

    def __init__(
        self, name: str, kernel: Callable[..., Any], compute_shape: Any, definition: Any, rules: dict[str, Any]
    ) -> None:
        def shape_rule(*args: Any) -> Shape:
            return integers(f"{name}'s compute_shape", (compute_shape(*args),))

        super().__init__(name, kernel, compute_shape and shape_rule, rules)
        self.rules = rules or dict.fromkeys(self.parameters[:1])  # the result's dtype has to come from somewhere
        self.kernel, self.definition = functools.partial(self._checked, kernel), definition
        takes = f"its kernel takes ({', '.join(self.parameters)}) after the array module"
        if unknown := set(rules) - set(self.parameters):
            raise TypeError(f"{name} has rules for {sorted(unknown)}, but {takes}")
        if unknown := {read for reads in self.reads.values() for read in reads} - {*self.parameters, "result"}:
            raise TypeError(f"{name}'s rules read {sorted(unknown)}, but may name only `result` and what {takes}")

    def _checked(self, kernel: Callable[..., Any], xp: Any, *arrays: Any) -> Array:
        result = kernel(xp, *arrays)
        if not isinstance(result, (xp.ndarray, np.generic, int, float)):
            raise TypeError(f"{self.name}'s kernel must return one array, got {type(result).__name__}")
        result = xp.array(result)  # a copy: it may be an argument, or a buffer that the kernel will use again
        operand = next(
            each
            for place, each in enumerate(arrays)
            if self.parameter_at(place) in self.rules and hasattr(each, "dtype")
        )
        if not np.can_cast(result.dtype, operand.dtype, "same_kind"):
            raise DTypeError(
                f"{self.name}'s kernel gave {result.dtype}, which does not fit its inputs' {operand.dtype}"
            )
        return result

    def compute(
        self, call: Call, args: tuple[Any, ...], arrays: list[Any], recording: bool, out: Tensor | None
    ) -> tuple[Tensor, ...]:
        call.kernel = call.backward_kernel = None  # those would be a built-in op's of the same name
        values = self._run_widened(call, args) if call.widens else call.run_generic(arrays, None)
        if call.shape not in (None, values.shape):
            raise ShapeError(f"{self.name}'s kernel gave shape {values.shape}, but its compute_shape {call.shape}")
        return self.finish(call, args, (wrap(values, call.result_backend),), recording)

    def finish(
        self, call: Call, args: tuple[Any, ...], outputs: tuple[Tensor, ...], recording: bool
    ) -> tuple[Tensor, ...]:
        outputs = super().finish(call, args, outputs, recording)
        if outputs[0]._node is not None:
            outputs[0]._node.returns_new_tensors = False  # a rule may return a tensor that its author still holds
        return outputs

    def vjp(self, call: Call, values: list[Any], gradient: Tensor, sources: Sequence[int]) -> Sequence[Tensor | None]:
        return [
            conformed(
                f"{self.name}'s gradient of {self.parameter_at(place)}",
                call.rules[place](relaid(gradient.clone()), values),  # it is shared, and a rule might write to it
                call.specs[place],
            )
            for place in sources
        ]
