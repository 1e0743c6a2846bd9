"""Utilities around training: `data` loads it in batches, and `checkpoint` saves memory."""

from microdl import _missing
from microdl.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
__getattr__ = _missing.reporter(__name__)
