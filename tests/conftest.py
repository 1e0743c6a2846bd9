import importlib

import pytest

import microdl


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take a `device` run: cpu, cuda or shim")


@pytest.fixture
def shim(monkeypatch):
    """Makes "cuda" the stand-in for CuPy, which runs the CUDA kernels on the CPU, and returns its module."""
    return importlib.import_module("tests.cuda.shimmed").install(monkeypatch)


@pytest.fixture
def device(request):
    chosen = request.config.getoption("--device")
    if chosen == "shim":
        request.getfixturevalue("shim")
        return "cuda"
    return chosen


@pytest.fixture(autouse=True)
def seeded():
    microdl.manual_seed(0)
