"""Utilities around training: `data` loads it in batches, `checkpoint` saves memory, `tensorboard` logs."""

from microdl._errors import explain_missing_names
from microdl.utils import checkpoint, data, tensorboard

__all__ = ["checkpoint", "data", "tensorboard"]
explain_missing_names(__name__)
