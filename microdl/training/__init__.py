"""The Trainer, with its callbacks, metrics and history."""

from microdl.training._callbacks import EMA, BestModel, Callback, CSVLogger, EarlyStopping
from microdl.training._feed import steps_per_epoch
from microdl.training._guard import NonFiniteError
from microdl.training._history import History
from microdl.training._metrics import accuracy
from microdl.training._trainer import Trainer

__all__ = [
    "EMA", "BestModel", "CSVLogger", "Callback", "EarlyStopping", "History", "NonFiniteError", "Trainer", "accuracy",
    "steps_per_epoch",
]  # fmt: skip
