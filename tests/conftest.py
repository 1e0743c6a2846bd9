import pytest

import microdl


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take a `device` run")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def seeded():
    microdl.manual_seed(0)
