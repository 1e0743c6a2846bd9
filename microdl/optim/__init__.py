"""Optimizers and learning-rate schedules."""

from microdl._errors import explain_missing_names
from microdl.optim import lr_scheduler, swa_utils
from microdl.optim._algorithms import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop
from microdl.optim._lbfgs import LBFGS
from microdl.optim.optimizer import Optimizer

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "Optimizer", "RAdam", "RMSprop",
    "lr_scheduler", "swa_utils",
]  # fmt: skip
explain_missing_names(__name__)
