"""Module and the layers, one file for each family."""

from microdl.nn.modules.activation import *
from microdl.nn.modules.batchnorm import *
from microdl.nn.modules.container import *
from microdl.nn.modules.conv import *
from microdl.nn.modules.distance import *
from microdl.nn.modules.dropout import *
from microdl.nn.modules.flatten import *
from microdl.nn.modules.linear import *
from microdl.nn.modules.loss import *
from microdl.nn.modules.module import *
from microdl.nn.modules.normalization import *
from microdl.nn.modules.padding import *
from microdl.nn.modules.pooling import *
from microdl.nn.modules.sparse import *
from microdl.nn.modules.upsampling import *

__all__ = sorted(name for name in globals() if name[0].isupper())
