"""Mixed precision. Under `autocast`, products on a matrix unit multiply in 16 bits, but every tensor stays float32."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from microdl import _dtype
from microdl._dtype import float32
from microdl._engine import no_grad
from microdl._kernels.mode import mode
from microdl._tensor import Tensor

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` takes this type of device."""
    return device_type.partition(":")[0] in _DEVICE_TYPES


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is under `autocast` for this type of device."""
    return device_type in mode.autocast


def get_autocast_dtype(device_type: str) -> _dtype.dtype:
    """The `dtype` that `autocast` was given for this type of device, or else its default."""
    return mode.autocast.get(device_type, _dtype.bfloat16 if device_type == "cpu" else _dtype.float16)


class autocast(contextlib.ContextDecorator):
    """In a `with` block or a decorated function, let convolutions, matrix products and attention multiply in 16 bits.

    They do where Intel's matrix unit is in use, and so do their gradients, wherever `backward` is called. No result is
    narrowed, and operands may mix float32 with 16-bit floats. Either 16-bit `dtype` does the same, and any other turns
    this off. Nothing is cached.
    """

    def __init__(
        self, device_type: str = "cuda", dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if not isinstance(device_type, str) or not is_autocast_available(device_type):
            raise ValueError(f"autocast needs a device_type among {_DEVICE_TYPES}, got {device_type!r}")
        if not (dtype is None or isinstance(dtype, _dtype.dtype)):
            raise TypeError(f"autocast needs a dtype or None, got {dtype!r}")
        from microdl import cuda  # whose `amp` imports this module

        self.device, self.fast_dtype = device_type.partition(":")[0], dtype
        is_present = self.device == "cpu" or (self.device == "cuda" and cuda.is_available())
        self._enabled = enabled and is_present and dtype in (None, *_dtype.HALF_TYPES)

    def __enter__(self) -> autocast:
        devices = {name: dtype for name, dtype in mode.autocast.items() if name != self.device}
        if self._enabled:
            devices[self.device] = self.fast_dtype or get_autocast_dtype(self.device)
        mode.enter(autocast=devices, **({"precision": "medium"} if "cpu" in devices else {}))
        return self

    def __exit__(self, *exception: object) -> None:
        mode.leave()


def custom_fwd(fwd: Any = None, *, device_type: str = "cuda", cast_inputs: _dtype.dtype | None = None) -> Any:
    """Decorate a Function's `forward`. With `cast_inputs`, it leaves `autocast` and gets its floats in that type."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(value: Any) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not _dtype.float64
        return value.to(cast_inputs) if is_float and value.device.type == device_type else value

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        casts = cast_inputs is not None and is_autocast_enabled(device_type)
        with autocast(device_type, enabled=False) if casts else contextlib.nullcontext():
            ctx._forward_mode = vars(mode).copy()
            return fwd(ctx, *(map(cast, args) if casts else args))

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str = "cuda") -> Any:
    """Decorate a Function's `backward`, to run it under the `autocast` that its `custom_fwd` had."""
    if bwd is None:
        return custom_bwd

    @functools.wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with mode.holding(**ctx._forward_mode):
            return bwd(ctx, *gradients)

    return backward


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
