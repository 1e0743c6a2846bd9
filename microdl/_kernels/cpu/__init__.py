"""The native CPU kernels, by op name. Each takes and returns NumPy arrays, or declines with `NotImplemented`."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

if find_spec(f"{__name__}.runtime") is None:
    raise ImportError("microdl's kernels are not built: run `pip install -e .` in the checkout (needs a C++ compiler)")

from microdl._kernels.cpu.product import linear, matmul
from microdl._kernels.cpu.pool import empty

__all__ = ["KERNELS", "empty"]

KERNELS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "matmul": matmul,
}
