import copy
import dataclasses
import itertools
import json
import pickle
import re
from pathlib import Path

import pytest

import microdl as md
from microdl import ir
from microdl.ir import ConvOptions, ConvTransposeOptions, TensorSpec, TensorStatus
from microdl.ir._values import FORMER

X, WEIGHT, GRAD = TensorSpec(0, (2, 4, 5, 6)), TensorSpec(1, [4, 3, 3, 2]), TensorSpec(2, (2, 6, 10, 8))
OPTIONS = ConvTransposeOptions(stride=[2, 1], padding=[1, 0], output_padding=[1, 0], dilation=[1, 2], groups=2)


def weight_backward(x=X, grad=GRAD, options=OPTIONS):
    return ir.ConvTranspose2dWeightBackward.create(x, WEIGHT, grad, options, lambda: 7)


def test_create_infers_outputs_under_new_ids():
    new_id = itertools.count(10).__next__
    assert ir.ConvTranspose2d.create(X, WEIGHT, None, OPTIONS, new_id).out.shape == GRAD.shape
    assert weight_backward().out == TensorSpec(7, WEIGHT.shape, md.float32, TensorStatus.NotInit)
    norm = ir.BatchNorm.create(input=X, weight=None, bias=None, eps=1e-5, new_id=new_id)
    assert [(each.id, each.shape) for each in norm.outputs] == [(11, X.shape), (12, (4,)), (13, (4,))]
    assert ir.Cat.create(1, [4, 4], [X, X], new_id).out.shape == (2, 8, 5, 6)
    assert ir.Gt.create(X, 0.5, new_id).out.dtype is md.bool


def test_records_are_values():
    record = weight_backward()
    others = [dataclasses.replace(X, id=9), dataclasses.replace(X, status=TensorStatus.ReadWrite)]
    assert len({record, weight_backward(), *map(weight_backward, others)}) == 3
    stored = json.loads(json.dumps(record.to_dict()))
    for twin in copy.deepcopy(record), pickle.loads(pickle.dumps(record)), ir.Record.from_dict(stored):
        assert twin == record and hash(twin) == hash(record)
    assert repr(record).startswith("ConvTranspose2dWeightBackward(x=TensorSpec(0, (2, 4, 5, 6), float32, ReadOnly)")
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.x = GRAD


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: weight_backward(grad=TensorSpec(2, (2, 6, 9, 8))), r"\(2, 6, 10, 8\), got \(2, 6, 9, 8\)"),
        (lambda: weight_backward(x=TensorSpec(0, X.shape, md.float64)), "one dtype"),
        (lambda: weight_backward(x=TensorSpec(0, (2, 4, 5))), "4-D x"),
        (lambda: weight_backward(options=ConvOptions([1, 1], [0, 0], [1, 1], 1)), "ConvTransposeOptions"),
        (lambda: ConvTransposeOptions([0, 1], [0, 0], [0, 0], [1, 1], 1), "positive stride"),
        (lambda: ConvOptions([1, 1], [0], [1, 1], 1), "each axis"),
        (lambda: ir.Conv2dBiasBackward.create(X, TensorSpec(1, (5,)), GRAD, int), "each channel"),
        (lambda: ir.Matmul.create((2, 2), TensorSpec(0, (2, 2)), int), "TensorSpec for input"),
        (lambda: ir.Relu.from_dict(weight_backward().to_dict()), "expected a Relu"),
        (lambda: TensorSpec(0, (2, -1)), "at least 0"),
    ],
)
def test_bad_records_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_every_record_that_a_graph_may_hold_can_still_be_read():
    """A new op adds a line to records.txt, and no line is ever removed: `FORMER` must migrate it."""
    recorded = set(Path(__file__).with_name("records.txt").read_text().splitlines())
    present = {getattr(ir, name).__doc__ for name in set(dir(ir)) - set(ir.__all__)}
    assert present - recorded == set()
    for line in recorded - present:
        name, *fields = re.findall(r"\w+", line)
        assert not name.startswith("Conv")
        name, migrated = FORMER[name](dict.fromkeys(fields))
        assert migrated.keys() == {field.name for field in dataclasses.fields(getattr(ir, name))}
