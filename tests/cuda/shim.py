"""CuPy's RawModule for the CPU: compiles CUDA source against shim.h, and launches it as the driver would.

With MICRODL_SHIM_SANITIZE set, the kernels run under the address and undefined-behaviour sanitizers. Their runtime
must then be preloaded: see the CUDA section of .ci/full.
"""

import ctypes
import hashlib
import os
import re
import subprocess
from pathlib import Path

import numpy as np

HEADER = Path(__file__).with_suffix(".h")
BUILD = Path(__file__).parents[2] / "build" / "cuda-shim"
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing", "-Wl,-Bsymbolic"]
# The sanitizer is not told of the fibers' stacks, so local arrays are left to the bounds checks of `undefined`.
# A tile's sums stay out of memory, and so unchecked and quick, only once -O3 has unrolled their loops. The checks that
# are turned off would prevent that, and `address` catches a bad pointer when it is used.
SANITIZERS = [
    "-O3", "-g1", "-fsanitize=address,undefined", "-fno-sanitize=null,object-size,pointer-overflow",
    "-fno-sanitize-recover=all", "--param=asan-stack=0",
]  # fmt: skip


def build(code):
    """The path of a library with `launch_<name>` for each kernel. Libraries are kept, under a hash of their source."""
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", code, re.MULTILINE))
    source = HEADER.read_text() + re.sub(r"#include <cuda_\w+\.h>", "", code) + exports
    flags = FLAGS + SANITIZERS * bool(os.environ.get("MICRODL_SHIM_SANITIZE"))
    library = BUILD / f"{hashlib.sha256(f'{flags}{source}'.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        library.with_suffix(".cpp").write_text(source)
        partial = library.with_suffix(f".{os.getpid()}")
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run(["g++", *flags, library.with_suffix(".cpp"), "-o", partial], check=True, env=environment)
        partial.rename(library)
    return library


def by_value(argument):
    """The bytes that CuPy would pass."""
    if argument is None or hasattr(getattr(argument, "data", None), "ptr"):
        return np.array(0 if argument is None else argument.data.ptr, np.uint64)
    if np.size(argument) != 1:
        raise TypeError(f"a NumPy array of shape {argument.shape} cannot be a kernel's argument")
    return np.array(argument)  # a Python int or float becomes 64 bits wide


class RawModule:
    def __init__(self, code):
        self._library = ctypes.CDLL(build(code))

    def get_function(self, name):
        function = getattr(self._library, f"launch_{name}")

        def launch(grid, block, args):
            (blocks,), values = grid, [by_value(argument) for argument in args]
            assert block == (256,)
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            widths = (ctypes.c_size_t * (len(values) + 1))(*(value.nbytes for value in values))
            if fault := function(max(blocks, 1), pointers, widths):
                problem = "some threads skipped a barrier" if fault == 1 else f"wrong widths of arguments {widths[:-1]}"
                raise RuntimeError(f"{name}: {problem}")

        return launch
