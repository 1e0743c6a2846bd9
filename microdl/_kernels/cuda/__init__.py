"""NVIDIA GPUs, through CuPy. This module finds one; the others import CuPy, and so load only once it is found."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from microdl._kernels.cuda.runtime import Gpu

in_use: Gpu | None = None


def find_cupy(index: int = 0) -> Any:
    """CuPy, if it can reach the GPU of this index. Otherwise a RuntimeError that says what is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise RuntimeError(
            'CUDA needs CuPy: in microdl\'s checkout, run `pip install ".[cuda12]"` or `pip install ".[cuda13]"`, '
            f"for the CUDA version that nvidia-smi shows ({error})"
        ) from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CUDA needs an NVIDIA GPU and a driver new enough for this CuPy; see what nvidia-smi shows ({error})"
        ) from error
    if index >= count:
        raise RuntimeError(f"there is no cuda:{index}: this process sees {count} GPUs")
    return cupy


def gpu(index: int | None = None) -> Gpu:
    """The GPU of this process, which the first call chooses."""
    global in_use
    if in_use is None:
        find_cupy(index or 0)
        in_use = importlib.import_module(f"{__name__}.runtime").Gpu(index or 0)
    if index not in (None, in_use.index):
        raise RuntimeError(
            f"a process uses one GPU, and this one has cuda:{in_use.index}, so it cannot use cuda:{index}. "
            "Call microdl.cuda.set_device first, or start a process for each GPU"
        )
    return in_use
