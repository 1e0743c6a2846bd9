import pytest

from tests.cuda.shimmed import has_gpu


@pytest.fixture
def device(request):
    """The GPU if there is one or `--device cuda` insists, and otherwise the shim."""
    if request.config.getoption("--device") != "cuda" and not has_gpu():
        request.getfixturevalue("shim")
    return "cuda"
