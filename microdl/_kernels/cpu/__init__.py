"""The native CPU kernels, by op name. Each takes and returns NumPy arrays, or declines with `NotImplemented`."""

# ruff: noqa: E402

from collections.abc import Callable
from typing import Any

from microdl._kernels.cpu.machine import load_runtime

load_runtime()

from microdl._kernels.cpu import (
    attention,
    casts,
    channels,
    composed,
    ctc,
    joining,
    lines,
    norm,
    normal,
    one_tap,
    pointwise,
    recurrent,
    rows,
    sampling,
    scatter,
    walk,
    windows,
)
from microdl._kernels.cpu.convolution import conv_algorithm
from microdl._kernels.cpu.matrices import linear, matmul
from microdl._kernels.cpu.pool import empty

__all__ = ["KERNELS", "conv_algorithm", "empty"]

KERNELS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "matmul": matmul,
    **attention.KERNELS,
    **casts.KERNELS,
    **channels.KERNELS,
    **ctc.KERNELS,
    **joining.KERNELS,
    **lines.KERNELS,
    **norm.KERNELS,
    **normal.KERNELS,
    **one_tap.KERNELS,
    **pointwise.KERNELS,
    **recurrent.KERNELS,
    **rows.KERNELS,
    **sampling.KERNELS,
    **scatter.KERNELS,
    **walk.KERNELS,
    **windows.KERNELS,
    **composed.KERNELS,  # last, as some of them pick among the others
}
