"""Backward through an activation and the norm before it in one kernel, which saves three of eight passes over memory.

The kernel `<norm>_<activation>_backward` recomputes the norm's result. So none of the values involved may have changed
since the forward pass, even behind backward's back. And so an activation that works in place need not copy its input
first: if its own gradient is wanted after all, the norm is applied again.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from microdl._engine import Fused, is_tensor, pointwise, state, wrap, writes
from microdl._engine.call import Call
from microdl._engine.graph import Deferred, OpNode
from microdl._engine.saved import Saved

if TYPE_CHECKING:
    from microdl._tensor import Tensor


class Gated(Fused):
    """A norm, whose backward kernel may take an activation's deferred gradient."""

    def finish(
        self, call: Call, args: tuple[Any, ...], outputs: tuple[Tensor, ...], recording: bool
    ) -> tuple[Tensor, ...]:
        # A parameter's pointer has often left, for logging or to set it from NumPy. It is small, so it is compared.
        if (node := super().finish(call, args, outputs, recording)[0]._node) is not None:
            node.notes = {  # type: ignore[attr-defined]
                place: args[place]._array.tobytes() for place in call.specs if place and args[place]._storage.exposed
            }
        return outputs

    def kernel_after(self, node: OpNode, deferred: Deferred) -> Callable[..., Any] | None:
        kernel, saved = _kernel(node, deferred.node.title), deferred.node.saved
        if kernel is None or not _is_unchanged(node):
            return None
        if isinstance(saved, _Recipe) and saved.refill is not None:
            return functools.partial(kernel, gate=saved.options)
        return functools.partial(kernel, gate=deferred.options) if saved.is_intact() else None


def _kernel(norm: OpNode, activation: str) -> Callable[..., Any] | None:
    return norm.call.backend.kernels.get(f"{norm.title}_{activation.removesuffix('_inplace')}_backward")


def _is_unchanged(norm: Any) -> bool:
    """Whether all that a norm's node keeps is as the forward pass saw it."""
    if (values := norm.saved.values) is None:
        return False
    for place, _, _, earlier_writes in norm.saved.stamps:
        storage = values[place]._storage
        if storage.writes != earlier_writes and place not in norm.notes:
            return False
        if storage.exposed and (place == 0 or values[place]._array.tobytes() != norm.notes.get(place)):
            return False
    return True


def _is_fresh(input: Tensor, own_writes: int) -> bool:
    """Whether a tensor is a norm's result, just as that computed it."""
    node, storage = input._node, input._storage
    is_norm = type(node) is OpNode and isinstance(node.call.op, Gated)
    return is_norm and storage.writes == own_writes and not storage.exposed


def follows_norm(input: Tensor, result: Tensor) -> bool:
    """The `defers` of an activation."""
    return _is_fresh(input, int(input._storage is result._storage))


class _Recipe(Saved):
    """In place of an activation's input, the arguments of the norm that made it."""

    def __init__(self, norm: Any, options: tuple[Any, ...]) -> None:
        source, *rest = norm.saved.values[: norm.call.arity]
        self.norm, self.options, self.values, self.results, self.refill = norm, options, None, {}, _Recipe.recompute
        self.arrays = [source._array, *[each._array.copy() if is_tensor(each) else each for each in rest]]
        self.stamps = [(0, source._counter, 0, 0)]  # only to say that there is something to release
        source._storage.borrower = weakref.ref(self)

    def recompute(self) -> None:
        call = self.norm.call
        outputs = call.kernel(*self.arrays)
        input = self.norm.adopt(wrap(outputs[0] if call.op.extras else outputs, call.backend, call.strides), 0)
        Saved.__init__(self, [input, *self.options, None], (0,), {})
        self.arrays = None  # type: ignore[assignment]

    def copy_values(self) -> None:
        if self.arrays is not None:  # the norm's input is about to change
            self.recompute()

    def drop(self, refill: Callable[[Saved], None]) -> None:
        self.arrays = None  # type: ignore[assignment]
        super().drop(refill)

    def release(self) -> None:
        self.arrays = None  # type: ignore[assignment]
        super().release()


class Gate(pointwise):
    """An activation whose rule reads its input."""

    def __init__(self, name: str, kernel: Any, **rules: Any) -> None:
        super().__init__(name, kernel, floating=True, defers=follows_norm, **rules)

    def __call__(self, input: Any, *options: Any, out: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if not (out is input and is_tensor(input) and self._can_recompute(input)) or any(map(is_tensor, options)):
            return super().__call__(input, *options, out=out)
        norm = input._node
        result = writes.write(input, self, (input, *options), saves=False)
        node: Any = result._node
        node.saved, node.defers = _Recipe(norm, options), True
        return result

    def _can_recompute(self, input: Tensor) -> bool:
        norm: Any = input._node
        if not state.grad_enabled or state.levels or (state.observer and state.observer.plain):
            return False
        if not (_is_fresh(input, 0) and _kernel(norm, self.name) and _is_unchanged(norm)):
            return False
        borrower = norm.saved.values[0]._storage.borrower
        return borrower is None or borrower() is None
