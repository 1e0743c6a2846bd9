"""The native CPU kernels, by op name. Each takes and returns NumPy arrays, or declines with `NotImplemented`."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

if find_spec(f"{__name__}.runtime") is None:
    raise ImportError("microdl's kernels are not built: run `pip install -e .` in the checkout (needs a C++ compiler)")

from microdl._kernels.cpu import channels, pointwise, rows, walk, windows
from microdl._kernels.cpu.convolution import conv, conv_algorithm, conv_input_grad, conv_weight_grad
from microdl._kernels.cpu.pool import empty
from microdl._kernels.cpu.product import linear, matmul

__all__ = ["KERNELS", "conv_algorithm", "empty"]

KERNELS: dict[str, Callable[..., Any]] = {
    "conv": conv,
    "conv_input_grad": conv_input_grad,
    "conv_weight_grad": conv_weight_grad,
    "linear": linear,
    "matmul": matmul,
    **channels.KERNELS,
    **pointwise.KERNELS,
    **rows.KERNELS,
    **walk.KERNELS,
    **windows.KERNELS,
}
