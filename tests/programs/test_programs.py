"""Everyday PyTorch programs, run as they are written but for what `import torch` finds.

Each takes three optimizer steps and leaves what it computed in `results`, a dict of tensors and numbers.
"""

import builtins
import functools
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = sorted(path for path in (Path(__file__).parent / "scripts").glob("*.py"))


def import_as(framework, name, *args):
    package, dot, rest = name.partition(".")
    return __import__(framework + dot + rest if package == "torch" else name, *args)


def run(path, framework):
    scope = {
        "__name__": "__main__",
        "__builtins__": {**vars(builtins), "__import__": functools.partial(import_as, framework)},
    }
    exec(compile(path.read_text(), path, "exec"), scope)
    assert scope["torch"].__name__ == framework
    return {
        name: value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)
        for name, value in scope["results"].items()
    }


@pytest.fixture(params=PROGRAMS, ids=lambda path: path.stem)
def program(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def test_program_runs_and_repeats(program):
    first, second = run(program, "microdl"), run(program, "microdl")
    assert first and all(np.isfinite(value).all() for value in first.values())
    np.testing.assert_equal(first, second)


@pytest.mark.filterwarnings("ignore")
def test_program_agrees_with_pytorch(program):
    pytest.importorskip("torch")
    ours, theirs = run(program, "microdl"), run(program, "torch")
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-3, atol=1e-4, err_msg=name, strict=True)
