"""Layers, losses and the Module that models are built from."""

from microdl.nn import functional, init, modules, utils
from microdl.nn.modules import *
from microdl.nn.parameter import Buffer, Parameter

__all__ = ["Buffer", "Parameter", "functional", "init", "utils"]
__all__ += modules.__all__
