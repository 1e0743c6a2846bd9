"""Where the time goes, by op and by layer."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from microdl._device import CPU
from microdl._engine import Node, Observer, is_tensor, observing
from microdl._engine.graph import OpNode
from microdl._kernels.cpu import conv_algorithm
from microdl._tensor import Tensor

_PASSES = {"conv": "forward", "conv_input_grad": "input_grad", "conv_weight_grad": "weight_grad"}


@dataclasses.dataclass
class Row:
    """The calls of one op in one layer. `seconds` leaves out the time in other ops that it called."""

    layer: str
    op: str
    backward: bool
    algorithm: str = ""
    calls: int = 0
    seconds: float = 0.0
    flops: int = 0  # of the direct algorithm, so that a faster algorithm shows as a higher rate


class Profile:
    """What `microdl.profile()` measured. Print it, or read `rows`."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str, bool, str], Row] = {}

    @property
    def rows(self) -> list[Row]:
        """A row for each op in each layer, slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def table(self, by: str | None = None, limit: int | None = 30) -> str:
        """The slowest `limit` rows as text; `by` "op" or "layer" adds up the rows that share one."""
        if by not in (None, "op", "layer"):
            raise ValueError(f"table needs by to be None, 'op' or 'layer', got {by!r}")
        rows = self.rows if by is None else _merged(self.rows, by)
        total = sum(row.seconds for row in rows)
        cells = [["layer", "op", "algorithm", "calls", "ms", "share", "GFLOP/s"]]
        for row in rows[:limit]:
            name = f"{row.op} (backward)" if row.backward else row.op
            figures = f"{row.seconds * 1e3:.2f}", f"{row.seconds / total:.0%}"
            rate = f"{row.flops / row.seconds / 1e9:.0f}" if row.flops else ""
            cells.append([row.layer, name, row.algorithm, str(row.calls), *figures, rate])
        cells.append(["total", "", "", "", f"{total * 1e3:.2f}", "", ""])
        return aligned(cells, "<<<>>>>")

    def __str__(self) -> str:
        return self.table()


def aligned(cells: list[list[str]], sides: str) -> str:
    """Rows of cells as a table. `sides` has a "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, line, sides, widths)).rstrip() for line in cells)


def _merged(rows: list[Row], by: str) -> list[Row]:
    sums: dict[tuple[str, str, bool], Row] = {}
    for row in rows:
        key = ("", row.op, row.backward) if by == "op" else (row.layer, "", False)
        total = sums.setdefault(key, Row(*key))
        total.calls += row.calls
        total.seconds += row.seconds
        total.flops += row.flops
    return sorted(sums.values(), key=lambda row: -row.seconds)


class _Stopwatch(Observer):
    def __init__(self, rows: dict[tuple[str, str, bool, str], Row]) -> None:
        self.rows = rows
        self.layer, self.backward = "", False
        self.paths: dict[int, str] = {}  # of the modules inside the outermost one that is running
        self.layers: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()
        self.inner_seconds = 0.0

    def module(self, module: Any, args: tuple[Any, ...], proceed: Callable[[], Any]) -> Any:
        outer = self.layer
        if not outer:
            self.paths = {id(each): path for path, each in module.named_modules()}
        self.layer = self.paths.get(id(module)) or type(module).__name__
        try:
            return proceed()
        finally:
            self.layer = outer

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        algorithm, flops = "", 0
        if op.name in _PASSES:
            source, *_, geometry = args
            flops = 2 * geometry.multiply_adds
            algorithm = (
                conv_algorithm(geometry, source._array.dtype, _PASSES[op.name]) if source._backend is CPU else ""
            )
        backend = next(arg._backend for arg in args if is_tensor(arg))
        outputs = self._timed(op.name, proceed, backend.synchronize, algorithm, flops)
        if outputs and outputs[0]._node is not None:
            self.layers[outputs[0]._node] = self.layer
        return outputs

    def node(self, node: Node, proceed: Callable[[], Any]) -> Any:
        outer = self.layer, self.backward
        self.layer, self.backward = self.layers.get(node, ""), True
        try:
            if isinstance(node, OpNode) and node.title in _PASSES:
                node.has_kernel = False  # so that each pass has a row of its own
            elif isinstance(node, OpNode) and node.call.backward_kernel is not None:
                return self._timed(node.call.op.name, proceed, node.call.backend.synchronize)
            return proceed()  # its rules are ops, which are timed one by one
        finally:
            self.layer, self.backward = outer

    def _timed(
        self, name: str, proceed: Callable[[], Any], wait: Callable[[], None], algorithm: str = "", flops: int = 0
    ) -> Any:
        earlier, self.inner_seconds = self.inner_seconds, 0.0
        start = time.perf_counter()
        result = proceed()
        wait()
        elapsed = time.perf_counter() - start
        key = self.layer, name, self.backward, algorithm
        row = self.rows.setdefault(key, Row(*key))
        row.calls += 1
        row.seconds += elapsed - self.inner_seconds
        row.flops += flops
        self.inner_seconds = earlier + elapsed
        return result


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time every op that this thread runs in a `with` block, forward and backward. Print the result afterwards."""
    result = Profile()
    with observing(_Stopwatch(result._rows)):
        yield result
