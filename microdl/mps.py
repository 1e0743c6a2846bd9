"""Apple's GPUs, which microdl does not use."""

from microdl.backends.mps import is_available

__all__ = ["is_available"]
