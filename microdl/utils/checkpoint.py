"""Trading time for memory: forget what a function saved for backward, and run it again when that is needed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from microdl._engine import Node, is_tensor, state, switched
from microdl._engine.saved import Saved
from microdl._kernels.mode import mode
from microdl._ops.random import get_rng_state, set_rng_state
from microdl._tensor import Tensor
from microdl._tree import leaves_of

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only its arguments for backward, which calls it a second time.

    That call draws the same random numbers if `preserve_rng_state`. Whatever `use_reentrant` says, every way of
    differentiating works. Side effects, such as a batch norm's update of its statistics, happen twice.
    """
    if refused := sorted(kwargs.keys() & {"context_fn", "debug", "determinism_check", "early_stop"}):
        raise NotImplementedError(f"checkpoint lacks PyTorch's {refused[0]}=, and will not pass it on to the function")
    call, random_state = functools.partial(function, *args, **kwargs), get_rng_state() if preserve_rng_state else None
    if not state.grad_enabled or state.levels or (state.observer is not None and state.observer.plain):
        return call()
    inputs = [each for each in leaves_of((args, kwargs)) if is_tensor(each)]
    versions, settings = [each._version for each in inputs], vars(mode) | {"precision": mode.precision}
    output, nodes = _recorded(call)
    outlines, emptied = [node.outline() for node in nodes], [weakref.ref(node.saved) for node in nodes]

    def refill(needed: Saved) -> None:
        if versions != [each._version for each in inputs]:
            raise RuntimeError("an argument of checkpoint has been modified by an inplace operation; clone() it first")
        with mode.holding(**settings):
            twins = _repeated(call, random_state)
        if [twin.outline() for twin in twins] != outlines:
            raise RuntimeError("checkpoint's function ran different ops in backward than it did in the forward pass")
        for reference, twin in zip(emptied, twins, strict=True):
            if (saved := reference()) is not None and saved.refill is not None:
                saved.take_from(twin.saved)

    for node in nodes:
        node.saved.drop(refill)
    return output


def _recorded(call: Callable[[], Any]) -> tuple[Any, list[Node]]:
    """The call's result, and the nodes on the way to it that the call made and that save something, in order."""
    start, found = Node([]).order, {}
    output = call()
    waiting: list[Any] = [each.grad_fn for each in leaves_of(output) if is_tensor(each)]
    while waiting:
        if isinstance(node := waiting.pop(), Node) and node.order > start and node.order not in found:
            found[node.order] = node
            waiting += [step for step, _ in node.edges]
    return output, [node for _, node in sorted(found.items()) if node.saved.stamps]


def _repeated(call: Callable[[], Any], random_state: Tensor | None) -> list[Node]:
    present = get_rng_state()
    set_rng_state(present if random_state is None else random_state)
    try:
        with switched(grad_enabled=True):
            return _recorded(call)[1]
    finally:
        set_rng_state(present)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply the layers in turn, cut into `segments` runs of which all but the last are a `checkpoint`."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"checkpoint_sequential needs 1 to {len(layers)} segments, got {segments}")

    def run(start: int, stop: int | None, input: Any) -> Any:
        return functools.reduce(lambda value, layer: layer(value), layers[start:stop], input)

    length = len(layers) // segments
    for start in range(0, length * (segments - 1), length):
        input = checkpoint(run, start, start + length, input, preserve_rng_state=preserve_rng_state)
    return run(length * (segments - 1), None, input)
