import importlib
from pathlib import Path

import pytest

import microdl


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take a `device` run: cpu, cuda or shim")


def pytest_terminal_summary(terminalreporter):
    for built in Path(microdl.__file__).parent.glob("_engine/*.so"):
        source = built.with_name(f"{built.name.partition('.')[0]}.py")
        if source.stat().st_mtime > built.stat().st_mtime:
            terminalreporter.write_line(f"{source} is newer than what ran: `pip install -e .` compiles it", red=True)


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
