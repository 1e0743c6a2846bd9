"""Every instantiation of every kernel, through NVIDIA's own compiler. That needs no GPU."""

import importlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import microdl
from microdl._device import backend_of
from microdl._engine.op import positional
from microdl._ops import updates

FILES = sorted(path.name for path in Path(microdl._kernels.cuda.__file__).parent.glob("*.cu"))
FLOATS = [microdl.float16, microdl.bfloat16, microdl.float32, microdl.float64]


@pytest.fixture
def compile_for():
    """Gives the function from (source, architecture) to the assembler's report."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    headers = pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart")
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError as error:
        pytest.skip(f"NVRTC is missing: {error}")
    if headers is None:
        pytest.skip("the CUDA headers are missing")

    def compile_for(source, architecture):
        options = [f"-arch={architecture}", "--std=c++17", "-ftz=true", f"-I{headers}"]  # as CuPy sets them
        options += ["--ptxas-options=-v", "--no-cache"]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(program)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        return log.decode()

    return compile_for


def module(name):
    return importlib.import_module(f"microdl._kernels.cuda.{name}")


def variants_of(file, dtype):
    """The macros that the launcher may define."""
    if file == "tiled.cu":
        return [{"ROWS": rows, "COLUMNS": columns} for rows, columns in module("convolution").tiles_for(dtype.itemsize)]
    if file == "pointwise.cu":
        return [{"CASES": module("pointwise").CASES}] * (dtype.itemsize < 8)
    if file != "lists.cu":
        return [{}]
    lines = []  # every update with all its options on, each in a scope of its own
    for update in (each for each in vars(updates).values() if isinstance(each, updates.Update)):
        options = [9 if name == "step" else 0.9 for name in positional(update.definition)[update._tensors :]]
        lines.append(module("lists").Program(update.definition, [True] * update._tensors, options).statements)
    return [{}, {"STATEMENTS": " ".join(f"{{ {line} }}" for line in lines)}]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("file", FILES)
def test_cuda_kernels_compile_cleanly(compile_for, device, file, dtype):
    backend_of(device)
    for macros in variants_of(file, dtype):
        source = module("launcher").source_of(file, dtype.numpy, **macros)
        with ThreadPoolExecutor() as threads:
            reports = list(threads.map(compile_for, [source] * 2, ["sm_80", "sm_90"]))
        for report in reports:
            assert set(re.findall(r"entry function '(\w+)'", report)) == set(re.findall(r"\nKERNEL (\w+)", source))
            assert "warning" not in report, report
            # More than this and a thread's sums have left its registers.
            assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) < 64, report
