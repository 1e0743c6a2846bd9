"""The shim can show the CUDA path wrong only if it is as strict as CuPy and a GPU are."""

import importlib.util
import inspect
import os
import pkgutil
import re
import subprocess
import sys

import numpy as np
import pytest

from microdl._kernels import cuda
from tests.cuda import stand_in


def real_parameters(function):
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # a Cython method, whose docstring begins with its signature
        declarations = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1].split(", ")
        return [each.split("=")[0].split()[-1].lstrip("*") for each in declarations]


def assert_subset(name, offered, real):
    for place, parameter in enumerate(offered.parameters.values()):
        assert parameter.name in (real if parameter.kind is parameter.KEYWORD_ONLY else real[place : place + 1]), name


def test_cuda_stand_in_offers_only_what_cupy_has():
    cupy = pytest.importorskip("cupy")
    tables = stand_in.FUNCTIONS | stand_in.VIEWS | stand_in.CONSTRUCTORS
    for name, offered in stand_in.OFFERED.items():
        if name.startswith("cupyx.scipy.linalg"):  # importing it loads cuBLAS
            continue
        real, short = pkgutil.resolve_name(name), name.partition(".")[2]
        if short in tables:
            assert_subset(name, stand_in.signature_of(tables[short]), real_parameters(real))
        elif short in ("array", "asarray", "empty", "empty_like", "result_type", "errstate"):
            assert_subset(name, inspect.signature(offered), real_parameters(real))
        elif short in stand_in.UFUNCS:
            assert isinstance(real, cupy.ufunc), name
    for name, parameters in (stand_in.METHODS | stand_in.VIEW_METHODS).items():
        assert_subset(name, stand_in.signature_of(f"self, {parameters}"), real_parameters(getattr(cupy.ndarray, name)))
    for ours in (stand_in.ndarray, stand_in.Device, stand_in.Event, stand_in.MemoryPool):
        theirs = getattr(cupy.cuda, ours.__name__, cupy.ndarray)
        assert set(dir(ours)) - set(dir(theirs)) <= {
            "_key",
            *dir(type("Blank", (), {})),
            "__static_attributes__",
            "__firstlineno__",
        }


def test_cuda_stand_in_refuses_what_cupy_refuses(shim):
    cupy = importlib.import_module("cupy")
    there, here = cupy.zeros(3, "float32"), np.zeros(3, "float32")
    for misuse in (
        lambda: there + here,
        lambda: here * there,
        lambda: np.asarray(there),
        lambda: cupy.exp(here),
        lambda: cupy.where(True, there, 0),
        lambda: there.sum(0, "float64", initial=1),
    ):
        with pytest.raises(TypeError):
            misuse()
    assert not there.any()
    assert shim.traffic["round trips"] == 1


PLANTED = """
KERNEL reverse(int* values, int mistake) {
    __shared__ int copy[256];
    copy[threadIdx.x] = values[threadIdx.x];
    if (mistake == 1 && threadIdx.x == 9) return;
    if (mistake != 2) __syncthreads();
    values[threadIdx.x] = copy[255 - threadIdx.x];
}
"""


def test_cuda_shim_notices_planted_mistakes(shim):
    launch = shim.RawModule('#define KERNEL extern "C" void' + PLANTED).get_function("reverse")

    def reverses(mistake, start):
        values = cuda.in_use.backend.upload(np.arange(start, start + 256, dtype=np.int32))
        launch((1,), (256,), (values, mistake))
        return values.get().tolist() == list(range(start + 255, start - 1, -1))

    with pytest.raises(RuntimeError, match="skipped a barrier"):
        reverses(np.int32(1), 0)
    with pytest.raises(RuntimeError, match="wrong widths"):
        reverses(0, 0)
    assert reverses(np.int32(0), 0)
    assert not reverses(np.int32(2), 1000)


STRAYING = """
import numpy as np
from tests.cuda import stand_in
module = stand_in.RawModule('''#define KERNEL extern "C" void
KERNEL stray(int* values, int one) { __shared__ int shared[256]; int own[4] = {}; values[0] = %s; }
''')
module.get_function("stray")((1,), (256,), (stand_in.asarray(np.zeros(256, np.int32)), np.int32(1)))
"""


@pytest.mark.skipif(not os.environ.get("MICRODL_SHIM_SANITIZE"), reason="needs the sanitizers, as in .ci/full")
@pytest.mark.parametrize(
    ("read", "report"),
    [
        ("values[threadIdx.x + one]", "heap-buffer-overflow"),
        ("(shared[threadIdx.x] = one, (shared + one)[threadIdx.x])", "global-buffer-overflow"),
        ("own[3 + one]", "out of bounds"),
        ("*(long long*)(values + one)", "misaligned"),
    ],
)
def test_cuda_sanitizers_notice_planted_mistakes(shim, read, report):
    assert report in subprocess.run([sys.executable, "-c", STRAYING % read], capture_output=True, text=True).stderr
