"""Lets the Trainer hear which loss a step computed, however the call is wrapped.

From that it knows what the loss is a mean over, which targets are ignored, and whether scores are logits.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from microdl._tensor import Tensor


class LossCall(NamedTuple):
    """The arguments of a classification loss."""

    reads: str  # what it takes `input` for: "classes", or for yes-or-no labels "logits" or "probabilities"
    input: Tensor
    target: Tensor
    reduction: str = "none"
    weight: Tensor | None = None
    ignore_index: int | None = None


class _Listener(threading.local):
    heard: list[Any] | None = None


_listener = _Listener()


def announce(event: Any) -> None:
    """Tell this thread's listener, if there is one."""
    if _listener.heard is not None:
        _listener.heard.append(event)


def heard(kind: type) -> list[Any]:
    """The events of this kind since `listening` began."""
    return [event for event in _listener.heard or () if isinstance(event, kind)]


@contextmanager
def listening() -> Iterator[None]:
    """Collect what this thread announces in the block."""
    outer, _listener.heard = _listener.heard, []
    try:
        yield
    finally:
        _listener.heard = outer
