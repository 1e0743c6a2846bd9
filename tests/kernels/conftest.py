import os

import pytest

from microdl._kernels.cpu import pool, runtime

if "ASAN_OPTIONS" in os.environ:  # a reused or rounded-up buffer would hide overruns from the sanitizer
    pool.set_limit(0)


@pytest.fixture(params=runtime.INSTRUCTION_SETS[: 4 if runtime.get_isa() == "amx" else 3])
def isa(request):
    """Runs a test once for each vector width that this CPU has, and on its matrix unit if that was asked for."""
    before = runtime.get_isa()
    runtime.set_isa(request.param)
    yield request.param
    runtime.set_isa(before)


@pytest.fixture(autouse=True)
def restore_threads():
    before = runtime.get_num_threads()
    yield
    runtime.set_num_threads(before)
