"""Functions that only tune PyTorch's speed. They are accepted, so that scripts run as they are, and have no effect."""

from __future__ import annotations

from typing import Any

__all__ = ["compile", "set_num_interop_threads"]


def compile(model: Any = None, **options: Any) -> Any:
    """`model` itself; with no model, a decorator that does the same."""
    return compile if model is None else model


def set_num_interop_threads(count: int) -> None:
    """No effect: ops run one at a time. See `set_num_threads`."""
