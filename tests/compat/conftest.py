import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, and returns what it printed. The alias is for life, so it needs a process."""

    def run(*arguments, status=0, **variables):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TORCH_HOME": str(tmp_path / "home")} | variables
        command = [sys.executable, *map(textwrap.dedent, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.fixture
def as_torch(python):
    """Runs a program under `python -m microdl`."""
    return lambda program, **variables: python("-m", "microdl", "-c", program, **variables)
