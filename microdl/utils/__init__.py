"""Utilities around training: `data` loads it in batches."""

from microdl import _missing
from microdl.utils import data

__all__ = ["data"]
__getattr__ = _missing.reporter(__name__)
