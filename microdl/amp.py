"""PyTorch's mixed-precision switches. They have no effect: every op computes in the type of its tensors."""

from __future__ import annotations

import contextlib
from typing import Any

__all__ = ["GradScaler", "autocast"]


class autocast(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """A context manager and decorator with no effect."""

    def __init__(
        self, device_type: str = "cuda", dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        super().__init__()


class GradScaler:
    """A loss scaler whose scale is always 1, since `autocast` makes no float16 gradients to protect."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def scale(self, outputs: Any) -> Any:
        """`outputs`, unchanged."""
        return outputs

    def unscale_(self, optimizer: Any) -> None:
        """Nothing to undo."""

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step(...)`."""
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Any = None) -> None:
        """Nothing to adjust."""

    def get_scale(self) -> float:
        """1.0."""
        return 1.0

    def is_enabled(self) -> bool:
        """False."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """An empty dict."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing to restore."""
