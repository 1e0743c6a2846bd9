"""The examples in the manual run, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^(<!-- not run: .+? -->\n+)?```python\n((?s:.*?))^```", re.MULTILINE)


def examples_in(page):
    """Each example to run, padded so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, found.start(2)) + found[2] for found in EXAMPLE.finditer(text) if not found[1]]


@pytest.mark.filterwarnings("ignore:cannot read the image pets", "ignore:Module globals is missing")
@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", script)
    for example in examples_in(page):
        try:
            exec(compile(example, str(page), "exec"), vars(script))
        except ImportError as error:
            missing = error.name or getattr(error.__cause__, "name", None)
            if missing not in ("matplotlib", "onnx", "onnxruntime"):
                raise
            pytest.skip(f"the rest of the page needs {missing}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
