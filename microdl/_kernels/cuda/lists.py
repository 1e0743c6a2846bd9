"""One launch for a whole list of arrays: an optimizer's step, and the copies that guard against a bad loss.

An update's kernel is written by its own definition, which is run on `_Element`s in place of tensors.
"""

from __future__ import annotations

import collections
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cupy
import numpy as np

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import FLOAT32, THREADS, ceil_div, kernel, real_of

_CHUNK, _ARRAYS, _NUMBERS = 4 * THREADS, 6, 16  # as in lists.cu
_ENTRY = struct.Struct(f"2q{_ARRAYS}Q{_NUMBERS}d")
_Entry = tuple[int, Sequence[Array | None], Sequence[float]]  # the elements, their arrays and some numbers

_EXPRESSIONS = {
    "neg": "-{0}", "abs": "fabs({0})", "sqrt": "sqrt({0})", "add": "{0} + {1}", "sub": "{0} - {1}",
    "mul": "{0} * {1}", "div": "{0} / {1}", "maximum": "maximum({0}, {1})", "copy": "{1}",
    "clamp_min": "maximum({0}, {1})", "lerp": "{0} + ({1} - {0}) * {2}",
}  # fmt: skip


class Program:
    """What an update does to one element of each array, in C++. Its numbers stay apart, so steps share a kernel."""

    def __init__(self, definition: Callable[..., None], present: Sequence[bool], options: Sequence[Any]) -> None:
        self.lines: list[str] = []
        self.numbers: list[float] = []
        self.written: list[int] = []
        types = ["Stored", "Stored", *["Real"] * (len(present) - 2)]  # the parameter, its gradient and the state
        elements = [_Element(self, f"Real(ELEMENT({kind}, {place}))") if present[place] else None
                    for place, kind in enumerate(types)]  # fmt: skip
        loaded = [element and element.name for element in elements]
        definition(*elements, *options)
        for place, element in enumerate(elements):
            if element and element.name != loaded[place]:
                self.written.append(place)
                self.lines.append(f"ELEMENT({types[place]}, {place}) = {types[place]}({element.name});")
        self.statements = " ".join(self.lines)

    def spell(self, operand: Any) -> str:
        """An element or a number, in C++."""
        if isinstance(operand, _Element):
            return operand.name
        self.numbers.append(float(operand))
        return f"NUMBER({len(self.numbers) - 1})"


class _Element:
    """Stands for a tensor, with the methods that updates use. Each adds a line to the program."""

    def __init__(self, program: Program, expression: str) -> None:
        self.program, self.name = program, f"v{len(program.lines)}"
        program.lines.append(f"const Real {self.name} = {expression};")

    def _apply(self, method: str, *others: Any, alpha: float | None = None, value: float | None = None) -> _Element:
        if method in ("addcmul", "addcdiv"):
            return self._apply("add", others[0]._apply(method[4:], others[1]), alpha=value)
        operands = (self, *others) if alpha is None else (self, others[0] * alpha)
        return _Element(self.program, _EXPRESSIONS[method].format(*map(self.program.spell, operands)))

    def __getattr__(self, method: str) -> Callable[..., _Element]:
        def call(*others: Any, **scale: float) -> _Element:
            result = self._apply(method.rstrip("_"), *others, **scale)
            if not method.endswith("_"):
                return result
            self.name = result.name
            return self

        return call

    def __neg__(self) -> _Element:
        return self._apply("neg")

    def __add__(self, other: Any) -> _Element:
        return self._apply("add", other)

    def __sub__(self, other: Any) -> _Element:
        return self._apply("sub", other)

    def __mul__(self, other: Any) -> _Element:
        return self._apply("mul", other)

    def __truediv__(self, other: Any) -> _Element:
        return self._apply("div", other)


def _launch(launch: Callable[..., None], entries: Iterable[_Entry], loss: Array | None) -> None:
    """Upload the table, which does not wait for the GPU, and run a kernel over it."""
    rows, blocks = [], 0
    for size, arrays, numbers in entries:
        if size:
            pointers = [0 if array is None else array.data.ptr for array in arrays] + [0] * (_ARRAYS - len(arrays))
            rows.append(_ENTRY.pack(blocks, size, *pointers, *numbers, *[0] * (_NUMBERS - len(numbers))))
            blocks += ceil_div(size, _CHUNK)
    if rows:
        launch(blocks, cupy.asarray(np.frombuffer(b"".join(rows), np.int64)), len(rows), loss)


def update_each(
    definition: Callable[..., None], calls: Iterable[tuple[Sequence[Any], tuple[Any, ...]]], loss: Array | None
) -> None:
    """Run `definition(*arrays, *options)` for each call, unless there is a float64 `loss` and it is not finite.

    The arrays have one shape: a parameter, its gradient, and states or None. All calls that take the same branches of
    the definition, on one type, share a launch.
    """
    programs: dict[Any, Program] = {}
    batches, staged = collections.defaultdict(list), []
    for arrays, options in calls:
        dtype, present = arrays[0].dtype, tuple([array is not None for array in arrays])
        if (program := programs.get((present, options))) is None:
            program = programs[present, options] = Program(definition, present, options)
        types = dtype, dtype, *[real_of(dtype)] * (len(arrays) - 2)
        dense = [
            None if each is None else cupy.asarray(each, kind, "C") for each, kind in zip(arrays, types, strict=True)
        ]
        staged += [(arrays[place], dense[place]) for place in program.written if dense[place] is not arrays[place]]
        batches[dtype, program.statements].append((arrays[0].size, dense, program.numbers))
    for (dtype, statements), entries in batches.items():
        _launch(kernel("lists.cu", "update_each", dtype, STATEMENTS=statements), entries, loss)
    for array, copy in staged:
        array[...] = copy


def copy_each(pairs: Iterable[tuple[Array, Array | None]], loss: Array | None = None) -> None:
    """`target[...] = source`, or zeros for None, for pairs of one shape and type; but not if `loss` is finite."""
    entries, staged = [], []
    for target, source in pairs:
        dense = cupy.asarray(target, order="C"), None if source is None else cupy.asarray(source, order="C")
        if dense[0] is not target:
            staged.append((target, dense[0]))
        unit = 1 if target.itemsize % 4 else 4
        entries.append((target.nbytes // unit, dense, (unit,)))
    _launch(kernel("lists.cu", "copy_each", FLOAT32), entries, loss)
    for array, copy in staged:
        array[...] = copy
