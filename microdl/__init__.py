"""microdl: a small deep learning framework for convolutional networks, with PyTorch's API."""

import importlib as _importlib
from math import e, inf, nan, pi
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from microdl import _moved, distributed  # not lazy: under a launcher, it makes one rank's error end the job
from microdl._device import device
from microdl._dtype import *
from microdl._engine.kinds import result_type
from microdl._engine.state import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from microdl._engine.variable import is_tensor
from microdl._missing import missing as _no_such_name
from microdl._ops.activation import relu
from microdl._ops.arithmetic import *
from microdl._ops.compare import *
from microdl._ops.copying import *
from microdl._ops.creation import *
from microdl._ops.einsum import *
from microdl._ops.gather import *
from microdl._ops.join import *
from microdl._ops.legacy import *
from microdl._ops.linalg import *
from microdl._ops.matmul import *
from microdl._ops.order import *
from microdl._ops.printing import *
from microdl._ops.random import *
from microdl._ops.reduce import *
from microdl._ops.sampling import *
from microdl._ops.selection import *
from microdl._ops.slicing import *
from microdl._ops.softmax import *
from microdl._ops.sparse import *
from microdl._ops.subscript import index_put
from microdl._ops.transcendental import *
from microdl._ops.views import *
from microdl._size import Size
from microdl._switches import *
from microdl._tensor import Tensor

if _TYPE_CHECKING:
    from microdl import (
        accelerator,
        amp,
        autograd,
        backends,
        cuda,
        func,
        ir,
        linalg,
        mps,
        nn,
        onnx,
        optim,
        serialization,
        training,
        utils,
        vision,
    )
    from microdl._config import get_num_threads, set_num_threads, show_config
    from microdl._profile import profile
    from microdl._summary import summary
    from microdl.amp import GradScaler, autocast
    from microdl.autograd._anomaly import is_anomaly_enabled
    from microdl.nn.functional import conv1d, conv2d, conv3d, cosine_similarity, pairwise_distance
    from microdl.serialization import load, save
    from microdl.training import Trainer

__version__ = "0.1.0"

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
clip, concat, concatenate, moveaxis, swapaxes = clamp, cat, cat, movedim, transpose
absolute, divide, multiply, negative, subtract = abs, div, mul, neg, sub
numel, is_floating_point, is_complex, detach = Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.detach

# Imported on first use, to keep `import microdl` quick.
_LAZY_MODULES = [
    "accelerator", "amp", "autograd", "backends", "cuda", "func", "ir", "linalg", "mps", "nn", "onnx", "optim",
    "serialization", "training", "utils", "vision",
]  # fmt: skip
_LAZY_NAMES = {  # each with the module that it comes from
    "get_num_threads": "_config",
    "set_num_threads": "_config",
    "show_config": "_config",
    "profile": "_profile",
    "summary": "_summary",
    "Trainer": "training",
    "GradScaler": "amp",
    "autocast": "amp",
    "is_anomaly_enabled": "autograd._anomaly",
    **dict.fromkeys(["conv1d", "conv2d", "conv3d", "cosine_similarity", "pairwise_distance"], "nn.functional"),
    "load": "serialization",
    "save": "serialization",
}

__all__ = sorted([*(name for name in globals() if not name.startswith("_")), *_LAZY_MODULES, *_LAZY_NAMES])


def __getattr__(name: str) -> _Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"microdl.{name}")
    if name in _LAZY_NAMES:
        globals()[name] = getattr(_importlib.import_module(f"microdl.{_LAZY_NAMES[name]}"), name)
        return globals()[name]
    raise _no_such_name(__name__, name)


def __dir__() -> list[str]:
    return __all__
