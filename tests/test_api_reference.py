import pytest

from docs import make_api

PAGE = make_api.PAGE.read_text(encoding="utf-8")


def test_no_released_name_or_argument_is_withdrawn():
    assert make_api.withdrawn(PAGE, make_api.render()) == []


def test_the_api_reference_is_current():
    assert make_api.render() == PAGE, "run: python docs/make_api.py"


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("- `tanh(input", "- `tan_h(input", ["microdl.tanh", "microdl.nn.functional.tanh"]),
        ("  - `topk(k, dim=-1,", "  - `topk(k, dim=0,", ["microdl.Tensor.topk"]),
        ("  - `topk(k, dim=-1,", "  - `topk(k, new=0, dim=-1,", ["microdl.Tensor.topk"]),
        ("- `addmm(input, mat1, mat2, *, beta=1,", "- `addmm(input, mat1, mat2, *,", ["microdl.addmm"]),
        ("- `addmm(input, mat1, mat2, *,", "- `addmm(input, mat1, mat2, new=0, *, newer=0,", []),
    ],
)
def test_what_counts_as_withdrawn(old, new, lost):
    assert old in PAGE and make_api.withdrawn(PAGE, PAGE.replace(old, new)) == lost
