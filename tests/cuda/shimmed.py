"""Putting the stand-in in CuPy's place for the length of one test."""

import functools
import importlib
import shutil
import subprocess
import sys

import pytest

import microdl
from microdl._kernels import cuda
from tests.cuda import stand_in

has_gpu = functools.cache(microdl.cuda.is_available)  # first asked before the stand-in is in place


@functools.cache
def has_gcc():
    """The shim's fibers need GCC itself, and on macOS `g++` is Clang."""
    return shutil.which("g++") and b"clang" not in subprocess.check_output(["g++", "--version"])


@functools.cache
def shimmed_gpu():
    """One for all tests, since ops keep their plans by backend."""
    return importlib.import_module("microdl._kernels.cuda.runtime").Gpu(0)


def install(monkeypatch):
    if has_gpu():
        pytest.skip("the kernels' modules can serve only one CuPy, and here is a real GPU")
    if not has_gcc():
        pytest.skip("the shim needs GCC")
    for name, module in stand_in.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(cuda, "in_use", shimmed_gpu())
    stand_in.traffic.clear()
    stand_in.launches.clear()
    return stand_in
