"""The Trainer, with its callbacks, metrics and history."""

from microdl.training._callbacks import EMA, BestModel, Callback, EarlyStopping
from microdl.training._feed import steps_per_epoch
from microdl.training._guard import NonFiniteError
from microdl.training._history import History
from microdl.training._loggers import CSVLogger, TensorBoardLogger
from microdl.training._metrics import F1, ConfusionMatrix, Dice, IoU, Precision, Recall, TopK, accuracy
from microdl.training._rate_finder import RateCurve
from microdl.training._trainer import Trainer

__all__ = [
    "EMA", "F1", "BestModel", "CSVLogger", "Callback", "ConfusionMatrix", "Dice", "EarlyStopping", "History", "IoU",
    "NonFiniteError", "Precision", "RateCurve", "Recall", "TensorBoardLogger", "TopK", "Trainer", "accuracy",
    "steps_per_epoch",
]  # fmt: skip
