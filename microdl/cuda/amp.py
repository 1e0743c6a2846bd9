"""The older home of `microdl.amp`."""

from microdl.amp import GradScaler, autocast

__all__ = ["GradScaler", "autocast"]
