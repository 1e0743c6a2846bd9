"""microdl: a small deep learning framework for convolutional networks, with PyTorch's API."""

import importlib as _importlib
from math import e, inf, nan, pi
from typing import TYPE_CHECKING
from typing import Any as _Any

from microdl import _moved
from microdl._device import device
from microdl._dtype import *
from microdl._engine.kinds import result_type
from microdl._engine.state import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from microdl._ops.activation import relu
from microdl._ops.arithmetic import *
from microdl._ops.arranging import *
from microdl._ops.compare import *
from microdl._ops.copying import *
from microdl._ops.creation import *
from microdl._ops.einsum import *
from microdl._ops.factors import *
from microdl._ops.gather import *
from microdl._ops.join import *
from microdl._ops.layout import *
from microdl._ops.legacy import *
from microdl._ops.linalg import *
from microdl._ops.matmul import *
from microdl._ops.order import *
from microdl._ops.printing import *
from microdl._ops.publishing import published as _published
from microdl._ops.random import *
from microdl._ops.reduce import *
from microdl._ops.sampling import *
from microdl._ops.scattering import *
from microdl._ops.searching import *
from microdl._ops.selection import *
from microdl._ops.slicing import *
from microdl._ops.softmax import *
from microdl._ops.sparse import *
from microdl._ops.special import *
from microdl._ops.statistics import *
from microdl._ops.subscript import index_put
from microdl._ops.transcendental import *
from microdl._ops.views import *
from microdl._size import Size
from microdl._tensor import Tensor, is_tensor

if TYPE_CHECKING:
    from microdl import (
        accelerator,
        amp,
        autograd,
        backends,
        cuda,
        distributed,
        distributions,
        func,
        ir,
        linalg,
        mps,
        multiprocessing,
        nn,
        onnx,
        optim,
        serialization,
        training,
        utils,
        vision,
    )
    from microdl._compat.alias import as_torch
    from microdl._compat.switches import *
    from microdl.amp import GradScaler, autocast, get_autocast_dtype, is_autocast_enabled
    from microdl.autograd._anomaly import is_anomaly_enabled
    from microdl.backends._config import (
        are_deterministic_algorithms_enabled,
        get_float32_matmul_precision,
        get_num_threads,
        set_float32_matmul_precision,
        set_num_threads,
        show_config,
        use_deterministic_algorithms,
    )
    from microdl.ir._profile import profile
    from microdl.ir._summary import summary
    from microdl.nn.functional import conv1d, conv2d, conv3d, cosine_similarity, pairwise_distance
    from microdl.serialization import load, save
    from microdl.training import Trainer

__version__ = "0.1.0"

globals().update(_published(globals(), __name__))
half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
clip, concat, concatenate, moveaxis, swapaxes = clamp, cat, cat, movedim, transpose
absolute, divide, multiply, negative, subtract = abs, div, mul, neg, sub
numel, is_floating_point, is_complex, detach = Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.detach

# Imported on first use, to keep `import microdl` quick.
_LAZY_MODULES = [
    "accelerator", "amp", "autograd", "backends", "cuda", "distributed", "distributions", "func", "ir", "linalg",
    "mps", "multiprocessing", "nn", "onnx", "optim", "serialization", "training", "utils", "vision",
]  # fmt: skip
_LAZY_NAMES = {
    name: module
    for module, names in {
        "_compat.advice": "_missing_name",
        "_compat.alias": "as_torch",
        "_compat.switches": "compile set_num_interop_threads",
        "amp": "GradScaler autocast get_autocast_dtype is_autocast_enabled",
        "autograd._anomaly": "is_anomaly_enabled",
        "backends._config": (
            "are_deterministic_algorithms_enabled get_float32_matmul_precision get_num_threads "
            "set_float32_matmul_precision set_num_threads show_config use_deterministic_algorithms"
        ),
        "ir._profile": "profile",
        "ir._summary": "summary",
        "nn.functional": "conv1d conv2d conv3d cosine_similarity pairwise_distance",
        "serialization": "load save",
        "training": "Trainer",
    }.items()
    for name in names.split()
}

if not TYPE_CHECKING:  # a type checker that saw these would accept any misspelt name
    __all__ = sorted(
        name for name in [*globals(), *_LAZY_MODULES, *_LAZY_NAMES] if name[0] != "_" and name != "TYPE_CHECKING"
    )

    def __getattr__(name: str) -> _Any:
        if name in _LAZY_MODULES:
            return _importlib.import_module(f"microdl.{name}")
        if name.startswith("_foreach_") and name in (table := _importlib.import_module("microdl._ops.foreach").FOREACH):
            return globals().setdefault(name, table[name])
        if name not in _LAZY_NAMES:
            raise __getattr__("_missing_name")(__name__, name)
        globals()[name] = getattr(_importlib.import_module(f"microdl.{_LAZY_NAMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
