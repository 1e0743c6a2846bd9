"""Optimizers and learning-rate schedules."""

from microdl._errors import explain_missing_names
from microdl.optim import lr_scheduler, swa_utils
from microdl.optim._algorithms import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from microdl.optim._lbfgs import LBFGS
from microdl.optim.optimizer import Optimizer

__all__ = ["LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler", "swa_utils"]
explain_missing_names(__name__)
