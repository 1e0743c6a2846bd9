"""What microdl found on this machine, and how it uses threads and precision."""

import platform
import sys

import numpy as np

from microdl._kernels.cpu import convolution, pool, runtime
from microdl._kernels.mode import PRECISIONS, Mode


def get_num_threads() -> int:
    """The number of threads that the CPU kernels use."""
    return runtime.get_num_threads()


def set_num_threads(count: int, /) -> None:
    """Set the number of threads that the CPU kernels use. A forked child always has one."""
    runtime.set_num_threads(count)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Make results on the CPU the same, bit for bit, on any number of threads. On one number they always are.

    No op has to be refused for this, so there is nothing for `warn_only` to turn into a warning.
    """
    convolution.same_bits = bool(mode)


def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` was last given."""
    return convolution.same_bits


def set_float32_matmul_precision(precision: str) -> None:
    """Set how precise convolutions, matrix products and attention must be on the CPU, in every thread.

    "highest" is the default. "high" allows a relative error of about 1e-5, and "medium" what `autocast` does.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"set_float32_matmul_precision needs one of {PRECISIONS}, got {precision!r}")
    Mode.precision = precision


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` was last given."""
    return Mode.precision


def show_config() -> None:
    """Print the versions, the instruction set and the threads in use: the first thing a bug report needs."""
    in_use, idle, limit = (f"{size / 2**20:,.0f} MiB" for size in pool.usage())
    rows = {
        "microdl": sys.modules["microdl"].__version__,
        "Python": f"{platform.python_version()} with NumPy {np.__version__}",
        "platform": platform.platform(),
        "instruction set": f"{runtime.get_isa()} (MICRODL_ISA may be {', '.join(runtime.INSTRUCTION_SETS)})",
        "threads": f"{get_num_threads()} ({'OpenMP' if runtime.OPENMP else 'built WITHOUT OpenMP'})",
        "buffer pool": f"{in_use} in use, {idle} idle of at most {limit}",
    }
    for name, value in rows.items():
        print(f"{name + ':':17}{value}")
