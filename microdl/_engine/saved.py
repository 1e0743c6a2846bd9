"""What a graph node keeps for backward, and the check that it still holds what the forward pass saw."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from microdl._engine.state import state, unrecorded
from microdl._engine.storage import without_node

if TYPE_CHECKING:
    from microdl._engine.graph import Node
    from microdl._engine.variable import Counter
    from microdl._tensor import Tensor


class Saved:
    """A list of values, of which those at the places `kept` are tensors.

    `results` maps the places of the node's own outputs to their numbers. Holding an output would be a cycle, so an
    alias is kept, which gets its history back when it is needed.
    """

    values: list[Any] | None
    stamps: list[tuple[int, Counter, int, int]]  # for each tensor: its place, its counter, that count and its writes
    refill: Callable[[Any], None] | None  # if the values were dropped to save memory, what gives them back to this

    def __init__(self, values: list[Any], kept: Sequence[int], results: Mapping[int, int]) -> None:
        for place in results:
            values[place] = without_node(values[place])
        self.values, self.results, self.refill = values, results, None
        self.stamps = [_stamp(place, values[place]) for place in kept]

    def unpack(self, node: Node) -> list[Any]:
        """The values, unless backward has freed them or a write has spoiled them."""
        if self.refill is not None:
            self.refill(self)
        if (values := self.values) is None:
            raise RuntimeError(
                f"backward through {node.title} a second time: the first pass freed what it had saved. "
                "Pass retain_graph=True to the first, or detach() values that carry over between steps"
            )
        for place, counter, count, _ in self.stamps:
            if counter.count != count:
                raise RuntimeError(
                    f"backward through {node.title} needs its {node.role_of(place)} {values[place]._array.shape}, "
                    "which has been modified by an inplace operation or an optimizer step (it is at version "
                    f"{counter.count}, and was saved at {count}). clone() it before changing it"
                )
        if self.results and state.grad_enabled:  # a higher order flows through the results too
            values = list(values)
            for place, output in self.results.items():
                values[place] = node.adopt(without_node(values[place]), output)
        return values

    def is_intact(self) -> bool:
        """Whether no value can have changed even behind backward's back, through `.data` or a pointer."""
        if self.values is None:
            return False
        for place, _, _, writes in self.stamps:
            tensor = self.values[place]
            if tensor._storage.writes != writes or tensor._storage.exposed:
                return False
        return True

    def release(self) -> None:
        """Let go of the tensors. With none, backward may pass again."""
        if self.stamps:
            self.values = self.refill = None

    def borrow(self, tensor: Tensor) -> None:
        """Have a later change to this tensor copy the values, rather than spoil them."""
        if tensor._storage.exposed:
            self.copy_values()
        else:
            tensor._storage.borrower = weakref.ref(self)

    def copy_values(self) -> None:
        """Keep copies, which no write can reach."""
        if self.values is not None:
            with unrecorded():
                for place, *_ in self.stamps:
                    self.values[place], tangents = self.values[place].clone(), self.values[place]._tangents
                    self.values[place]._tangents = tangents
            self.stamps = [(place, self.values[place]._counter, 0, 0) for place, *_ in self.stamps]

    def drop(self, refill: Callable[[Saved], None]) -> None:
        """Forget the values until `refill` has called `take_from`."""
        self.values, self.refill = None, refill

    def take_from(self, twin: Saved) -> None:
        """Take the values that a repeat of the step saved. Those that both read must not have changed in between."""
        if twin.refill is not None:
            twin.refill(twin)
        self.values, self.refill = twin.values, None
        self.stamps = [old if old[1] is new[1] else new for old, new in zip(self.stamps, twin.stamps, strict=True)]


def _stamp(place: int, tensor: Tensor) -> tuple[int, Counter, int, int]:
    return place, tensor._counter, tensor._counter.count, tensor._storage.writes
