"""PyTorch's mixed-precision switches. Every op computes in the type of its tensors, whatever `autocast` says."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from microdl._dtype import float32
from microdl._engine import no_grad
from microdl._tensor import Tensor

__all__ = ["GradScaler", "autocast"]


class autocast(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """A context manager and decorator with no effect."""

    def __init__(
        self, device_type: str = "cuda", dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        super().__init__()


class GradScaler:
    """Multiplies the loss so that small gradients survive, and skips any step whose gradients are not finite.

    After a skipped step the scale shrinks by `backoff_factor`, and after `growth_interval` good ones it grows by
    `growth_factor`. If `device` is a GPU and there is none, the scale stays 1 as in PyTorch, but bad steps are
    still skipped.
    """

    def __init__(
        self,
        device: Any = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and not backoff_factor < 1 < growth_factor:
            raise ValueError(f"GradScaler needs {backoff_factor=} below 1 and {growth_factor=} above 1")
        from microdl import cuda  # whose `amp` imports this module

        self._skips = enabled
        self._enabled = enabled and (not str(device).startswith("cuda") or cuda.is_available())
        self._state: dict[str, Any] = {
            "scale": float(init_scale),
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
            "_growth_tracker": 0,  # good steps in a row
        }
        self._finite: dict[int, bool] = {}  # for each optimizer that is unscaled and has yet to step
        self._overflowed = False  # since the last update

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each of several, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * outputs.new_full((), self.get_scale(), dtype=float32)  # past float16's range
        return (
            type(outputs)(map(self.scale, outputs)) if isinstance(outputs, list | tuple) else map(self.scale, outputs)
        )

    @no_grad()
    def unscale_(self, optimizer: Any) -> None:
        """Divide the optimizer's gradients by the scale, as before clipping them. `step` then does not."""
        if not self._skips:
            return
        if self._enabled and id(optimizer) in self._finite:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
        grads = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        for grad in grads if self._enabled else ():
            grad.mul_(1 / self.get_scale() if self.get_scale() else math.inf)
        self._finite[id(optimizer)] = all(grad.isfinite().all() for grad in grads)
        self._overflowed |= not self._finite[id(optimizer)]

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and return `optimizer.step(...)` if all are finite, or else None."""
        if self._enabled and ("closure" in kwargs or any(map(callable, args))):
            raise RuntimeError("GradScaler.step takes no closure, since the gradients that it made would stay scaled")
        if id(optimizer) not in self._finite:
            self.unscale_(optimizer)
        return optimizer.step(*args, **kwargs) if self._finite.pop(id(optimizer), True) else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale, once all optimizers have stepped, or set it."""
        state = self._state
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif self._overflowed:
            state.update(scale=state["scale"] * state["backoff_factor"], _growth_tracker=0)
        else:
            state["_growth_tracker"] += 1
            if state["_growth_tracker"] >= state["growth_interval"]:
                grown = state["scale"] * state["growth_factor"]
                state.update(scale=grown if grown < 2.0**128 else state["scale"], _growth_tracker=0)
        self._finite, self._overflowed = {}, False

    def get_scale(self) -> float:
        """The current scale, or 1 if nothing is scaled."""
        return self._state["scale"] if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """The factor by which the scale grows."""
        return self._state["growth_factor"]

    def set_growth_factor(self, new_factor: float) -> None:
        """Change the factor by which the scale grows."""
        self._state["growth_factor"] = new_factor

    def get_backoff_factor(self) -> float:
        """The factor by which the scale shrinks."""
        return self._state["backoff_factor"]

    def set_backoff_factor(self, new_factor: float) -> None:
        """Change the factor by which the scale shrinks."""
        self._state["backoff_factor"] = new_factor

    def get_growth_interval(self) -> int:
        """The number of good steps after which the scale grows."""
        return self._state["growth_interval"]

    def set_growth_interval(self, new_interval: int) -> None:
        """Change the number of good steps after which the scale grows."""
        self._state["growth_interval"] = new_interval

    def is_enabled(self) -> bool:
        """Whether the loss is scaled."""
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """The scale and the settings, or nothing if the loss is not scaled."""
        return dict(self._state) if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` gave. An empty one changes nothing."""
        if state_dict:
            self._state = {name: state_dict[name] for name in self._state}
