"""Layers, losses and the Module that models are built from."""

from microdl._errors import explain_missing_names
from microdl.nn import functional, grad, init, modules, parallel, tf, utils
from microdl.nn.modules import *
from microdl.nn.parallel import DataParallel
from microdl.nn.parameter import Buffer, Parameter

__all__ = sorted(
    ["Buffer", "DataParallel", "Parameter", "functional", "grad", "init", "parallel", "tf", "utils", *modules.__all__]
)
explain_missing_names(__name__)
