"""What can be settled about an op's call from shapes and types alone. Each op keeps its recent calls."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from microdl import _dtype
from microdl._device import CPU, backend_of, device
from microdl._engine.strides import unless_row_major
from microdl._engine.variable import is_tensor, spec_of
from microdl._errors import DTypeError
from microdl._kernels.backend import META, Array, Backend, hollow

if TYPE_CHECKING:
    from microdl._engine.op import Op
    from microdl._tensor import Tensor


class Rule(NamedTuple):
    """The derivative rule for one operand, and where the values that it names stand in [*args, *outputs]."""

    function: Callable[..., Tensor]
    reads: dict[str, int | slice]

    def __call__(self, gradient: Tensor, values: list[Any]) -> Tensor:
        return self.function(gradient, **{name: values[place] for name, place in self.reads.items()})


class Keeping:
    """What a graph node keeps, given the places of the operands that need a gradient."""

    def __init__(self, call: Call, sources: tuple[int, ...]) -> None:
        tensors = {*call.specs, *range(call.arity, call.arity + 1 + len(call.op.extras))}
        kept = tensors & call.op.saves(call, sources)
        self.sources = sources
        self.kept = tuple(sorted(kept))  # the places of the tensors that their rules read
        self.dropped = tuple(tensors - kept)  # and of the other tensors
        self.results = {call.arity: 0} if call.arity in kept else {}  # for `Saved`


class Call:
    """A checked call: its result's shape, strides, type and device, and the kernels that will compute it."""

    def __init__(self, op: Op, args: tuple[Any, ...]) -> None:
        self.op, self.arity = op, len(args)
        self._title, *self._roles = op.titles(args)
        self.specs = {place: spec_of(arg) for place, arg in enumerate(args) if is_tensor(arg)}
        self.operands = tuple(place for place in self.specs if op.parameter_at(place) in op.rules)
        self.backend = _common_backend(self._title, args)
        shapes = (self.specs[place].shape if place in self.specs else arg for place, arg in enumerate(args))
        self.shape = op.shape_rule(*shapes) if op.shape_rule else None
        self.strides = None
        if op.strides_rule is not None and self.shape is not None:
            described = (self.specs.get(place, arg) for place, arg in enumerate(args))
            self.strides = unless_row_major(self.shape, op.strides_rule(self.shape, *described))
        self.operand_dtype = self._operand_dtype()
        # An option that is a dtype or a device names the result's.
        self.dtype = next((arg for arg in args if isinstance(arg, _dtype.dtype)), op.dtype or self.operand_dtype)
        self.result_backend = next((backend_of(arg) for arg in args if isinstance(arg, device)), self.backend)
        self.differentiable = self.dtype.is_floating_point and any(op.rules.values())
        self.kernel = self.backend.kernels.get(op.name)
        self.backward_kernel = self.backend.kernels.get(f"{op.name}_backward")
        is_half = self.operand_dtype in _dtype.HALF_TYPES and self.backend is not META
        self.widens = is_half and op.computes and self.dtype is not _dtype.float32
        self._rules: dict[int, Rule] | None = None
        self._keepings: dict[int, Keeping] = {}

    def _operand_dtype(self) -> _dtype.dtype:
        types = list(dict.fromkeys(self.specs[place].dtype for place in self.operands))
        if not types:
            raise TypeError(f"{self._title} needs a Tensor for {' or '.join(self.op.rules)}")
        if len(types) > 1:
            raise DTypeError(f"{self._title} needs operands of one dtype, got {self._describe_operands()}")
        if self.op.floating and not types[0].is_floating_point:
            raise DTypeError(f"{self._title} needs floating-point operands, got {self._describe_operands()}")
        return types[0]

    def _describe_operands(self) -> str:
        specs = ((self._roles[place], self.specs[place]) for place in self.operands)
        return ", ".join(f"{name} {spec.shape} of {spec.dtype}" for name, spec in specs)

    def run_native(self, arrays: list[Any], out: Array | None) -> Any:
        """The native kernel's result, or NotImplemented."""
        if self.kernel is None:
            return NotImplemented
        return self.kernel(*arrays, out=out) if out is not None and self.op.elementwise else self.kernel(*arrays)

    @np.errstate(all="ignore")  # like PyTorch, answer inf or NaN without a warning
    def run_generic(self, arrays: list[Any], out: Array | None) -> Array:
        """The result, where no native kernel takes the arguments as they are."""
        op, xp = self.op, self.backend.xp
        if self.backend is META and self.result_backend is META:
            if self.shape is None:
                raise RuntimeError(f"{op.name} has no shape rule, so it cannot run on meta tensors")
            return hollow(self.shape, self.dtype.numpy) if out is None else out
        if op.kernel is None:
            raise DTypeError(f"{op.name} has no {self.backend.name} kernel for {self._describe_operands()}")
        run = self.backend.elementwise if op.elementwise else operator.call
        into = {"out": out} if out is not None and op.takes_out else {}
        try:
            result = run(op.kernel, xp, *arrays, **into)
        except (TypeError, OverflowError) as error:  # NumPy's refusal of a type, or of a number beyond its range
            if not op.elementwise:
                raise
            raise DTypeError(f"{op.name} cannot take {self._describe_operands()}: {error}") from error
        return self.result_backend.xp.asarray(result, self.dtype.numpy)

    @property
    def rules(self) -> dict[int, Rule]:
        """The derivative rule for each operand that has one, by place."""
        if self._rules is None:
            self._rules = self._find_rules()
        return self._rules

    def _find_rules(self) -> dict[int, Rule]:
        op, rules = self.op, {}
        outputs = enumerate(("result", *op.extras), self.arity)
        places: dict[str, int | slice] = {name: place for place, name in (*enumerate(op.parameters), *outputs)}
        if op.variadic:
            places[op.parameters[-1]] = slice(len(op.parameters) - 1, self.arity)
        for place in self.operands:
            name = op.parameter_at(place)
            if function := op.rules[name]:
                position = place - op.parameters.index(name)
                constants = {"source": self.specs[place], "specs": self.specs, "position": position}
                bound = {read: constants[read] for read in op.reads[name] if read not in places}
                reads = {read: places[read] for read in op.reads[name] if read in places}
                rules[place] = Rule(functools.partial(function, **bound), reads)
        return rules

    def keeping(self, args: tuple[Any, ...] | None) -> Keeping:
        """What to keep for backward, given the arguments; with None, as if all required a gradient."""
        needs = 0  # a bit for each place
        for place in self.operands:
            if args is None or args[place]._requires_grad:
                needs |= 1 << place
        if (keeping := self._keepings.get(needs)) is None:
            sources = [place for place in self.operands if needs >> place & 1 and place in self.rules]
            keeping = self._keepings[needs] = Keeping(self, tuple(sources))
        return keeping


def _common_backend(name: str, args: tuple[Any, ...]) -> Backend:
    backends = list(dict.fromkeys(arg._backend for arg in args if is_tensor(arg)))
    if len(backends) > 1:
        places = " and ".join(backend.name for backend in backends)
        raise RuntimeError(f"{name} needs all its tensors on one device, got {places}; move them with .to(device)")
    return backends[0] if backends else CPU
