"""Utilities around training: `data` loads it in batches."""

from microdl.utils import data

__all__ = ["data"]
