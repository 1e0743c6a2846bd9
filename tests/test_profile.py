import itertools

import pytest

import microdl
from microdl import nn


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)  # a second between any two readings
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Sequential(nn.ReLU(), nn.Conv2d(8, 4, 1)))
    optimizer = microdl.optim.SGD(model.parameters(), lr=0.1)
    with microdl.profile() as profile:
        for _ in range(2):
            model(microdl.randn(2, 3, 6, 6)).sum().backward()
            optimizer.step()
    return profile


def test_ops_are_charged_to_their_layers_in_both_directions(measured):
    rows = {(row.layer, row.op, row.backward): row for row in measured.rows}
    first = rows["0", "conv", False]
    assert (first.calls, first.seconds, first.flops) == (2, 2, 2 * 2 * (2 * 8 * 4 * 4) * 27)
    assert (
        first.algorithm == microdl.backends.cpu.conv_algorithms(nn.Conv2d(3, 8, 3), microdl.ones(2, 3, 6, 6))["forward"]
    )
    assert rows["1.1", "conv_input_grad", True].calls == 2
    assert ("0", "conv_input_grad", True) not in rows
    assert rows["", "sgd_update", False].calls == 8


def test_tables(measured):
    assert "conv_weight_grad (backward)" in str(measured)
    by_layer = measured.table("layer", limit=None).splitlines()
    assert {"0", "1.0", "1.1"} <= {line.split("  ")[0] for line in by_layer}
    assert by_layer[-1].split() == measured.table("op", limit=1).splitlines()[2].split()
    with pytest.raises(ValueError, match="'op' or 'layer'"):
        measured.table("size")
