"""Optimizers and learning-rate schedules."""

from microdl import _missing
from microdl.optim import lr_scheduler
from microdl.optim._algorithms import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from microdl.optim.optimizer import Optimizer

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
__getattr__ = _missing.reporter(__name__)
