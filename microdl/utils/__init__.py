"""Utilities around training: `data` loads it in batches, and `checkpoint` saves memory."""

from microdl._errors import explain_missing_names
from microdl.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
explain_missing_names(__name__)
