"""Layers, losses and the Module that models are built from."""

from microdl.nn import functional, init, modules, parallel, utils
from microdl.nn.modules import *
from microdl.nn.parallel import DataParallel
from microdl.nn.parameter import Buffer, Parameter

__all__ = ["Buffer", "DataParallel", "Parameter", "functional", "init", "parallel", "utils"]
__all__ += modules.__all__
