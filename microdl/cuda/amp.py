"""The older home of `microdl.amp`."""

from microdl import amp
from microdl.amp import autocast

__all__ = ["GradScaler", "autocast"]


class GradScaler(amp.GradScaler):
    """`amp.GradScaler` for the GPU."""

    def __init__(
        self, init_scale: float = 2.0**16, growth_factor: float = 2.0, backoff_factor: float = 0.5,
        growth_interval: int = 2000, enabled: bool = True,
    ) -> None:  # fmt: skip
        super().__init__("cuda", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
