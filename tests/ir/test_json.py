import contextlib
import json
import math
from pathlib import Path

import pytest

import microdl as md
from microdl import ir

# max_pool2d(relu(conv_transpose2d(x, [[1, -2], [3, 4]], [0.5], stride=2)), 2), with its backward pass
TEXT = Path(__file__).with_name("version1.json").read_text()


def edited(path, value):
    data = parent = json.loads(TEXT)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return json.dumps(data)


def paths(data, path=()):
    children = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths(child, (*path, key))


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), TEXT.encode(), TEXT.encode("utf-16")])
def test_version_1_still_runs(text):
    results = ir.Graph.from_json(text).run(md.tensor([[[[1.0, -1.0]]]]))
    assert [each.flatten().tolist() for each in results] == [[4.5, 2.5], [4, -2], [0, -1, 0, 1], [2]]


def test_version_1_with_views_that_copied_is_migrated():
    """It is `conv1d(x, ones).contiguous().transpose(1, 2).view(-1)`, which no longer runs eagerly."""
    text = Path(__file__).with_name("version1_pack.json").read_text()
    assert '"Pack"' in text and ir.Graph.from_json(text).run(md.tensor([[[1.0, 2.0]]])).tolist() == [1, 1, 2, 2]


def test_a_lerp_that_named_its_nearer_end_is_migrated():
    """It is `x.lerp(y, 0.25), x.lerp(y, 0.75), x.lerp(y, x)`."""
    graph = ir.Graph.from_json(Path(__file__).with_name("version2_lerp.json").read_text())
    assert [each.item() for each in graph.run(md.tensor([2.0]), md.tensor([6.0]))] == [3, 5, 10]


def test_version_2_still_runs():
    """It is `x * x.detach()`."""
    x = md.tensor([2.0, 3.0], requires_grad=True)
    result = ir.Graph.from_json(Path(__file__).with_name("version2.json").read_text()).run(x)
    assert result.tolist() == [4, 9] and md.autograd.grad(result.sum(), x)[0].tolist() == [2, 3]


@pytest.mark.parametrize("dtype", [md.float16, md.bfloat16, md.int64, md.bool])
def test_any_dtype_and_any_float_survives_as_strict_json(dtype):
    constant = md.arange(6).view(2, 3).t().to(dtype)
    graph = ir.trace(lambda x: (x.clamp(-math.inf, math.inf) * math.nan, constant), md.ones(1))
    json.loads(graph.to_json(), parse_constant=pytest.fail)
    nan, found = ir.Graph.from_json(graph.to_json()).run(md.ones(1))
    assert nan.isnan() and found.dtype is dtype and md.equal(found, constant)


BAD = {
    "malformed: Expecting value": "",
    "malformed: .*line": TEXT[: len(TEXT) // 2],
    "malformed: .*decode": b"\x89PNG\r\n",
    "nested too deeply": "[" * 200_000,
    r"ops\[1\]: values are nested more than 8": edited(["ops", 1, "input"], json.loads("[" * 50 + "]" * 50)),
    "not a graph": "[1]",
    "version 3.*newer microdl": edited(["version"], 3),
    'list under "ops"': edited(["ops"], None),
    "unknown type 'os.system'": edited(["ops", 0, "type"], "os.system"),
    "Relu needs the fields": edited(["ops", 1, "extra"], 1),
    "positive stride": edited(["ops", 0, "options", "stride"], [0, 2]),
    "out must have shape": edited(["ops", 1, "out", "shape"], [1]),
    "more than 16777216 entries": edited(["ops", 2, "axes", 0, "kernel"], 2**31),
    "divisor other than 0": edited(["ops", 2, "axes", 0, "divisor"], 0),
    "nothing before gives that": edited(["ops", 1, "input", "id"], 99),
    "given a second time": edited(["ops", 0, "out", "id"], 0),
    r"constants\[0\].* needs 16 bytes of data, got 3": edited(["constants", 0, "data"], "AAAA"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_json_is_refused_by_cause(message):
    with pytest.raises(ValueError, match=f"JSON .*{message}"):
        ir.Graph.from_json(BAD[message])


def test_any_damaged_field_is_refused_or_harmless():
    places, values = list(paths(json.loads(TEXT))), [None, -1, 3, 2**40, 0.5, "x", [], {}, [[]], True]
    for count, path in enumerate(places[::5]):
        try:
            graph = ir.Graph.from_json(edited(path, values[count % len(values)]))
        except ValueError as error:
            assert "JSON" in str(error)
        else:
            with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
                graph.run(md.ones(1, 1, 1, 2))


def test_options_that_no_shape_rule_checks_cannot_mislead_a_native_kernel():
    x, target = md.randn(64, 3), md.zeros(64, dtype=md.int64)
    graph = ir.trace(lambda x, y: md.nn.functional.cross_entropy(md.nn.functional.dropout(x), y), x, target)
    data = json.loads(graph.to_json())
    data["ops"][0]["rank"] = 99
    assert md.allclose(ir.Graph.from_json(json.dumps(data)).run(x, target), graph.run(x, target))
    data["ops"][1]["target"] = [64]  # which the shape rule takes for the tensor's shape
    with pytest.raises((TypeError, AttributeError)):
        ir.Graph.from_json(json.dumps(data)).run(x, target)
