"""Public functions are ordinary functions, and subclasses of Tensor can take them over."""

import copy
import inspect
import pickle
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import microdl
import microdl.nn.functional as F
from microdl import Tensor, nn

NAMESPACES = [{name: getattr(module, name) for name in module.__all__} for module in (microdl, F, microdl.linalg)]
NAMESPACES.append({name: getattr(Tensor, name) for name in vars(Tensor) if name[0] != "_"})
PUBLIC = [value for names in NAMESPACES for value in names.values() if callable(value) and not inspect.isclass(value)]
PUBLIC = [value for value in PUBLIC if not getattr(value, "__name__", "").endswith("Tensor")]


def test_each_is_a_function_with_a_signature_that_pickle_finds():
    for function in PUBLIC:
        assert type(function) is types.FunctionType and function.__doc__, function
        assert pickle.loads(pickle.dumps(function)) is function
        signature = inspect.signature(function)
        assert signature.return_annotation is not signature.empty, function
        assert not {"args", "kwargs"} <= signature.parameters.keys(), function


def test_a_model_that_holds_a_function_is_copied():
    model = nn.Linear(2, 2)
    model.act = microdl.tanh
    assert model.act(microdl.zeros(2)).tolist() == [0, 0]
    assert copy.deepcopy(model).act is pickle.loads(pickle.dumps(model)).act is microdl.tanh


def test_a_function_in_a_class_body_takes_no_self():
    class Net(nn.Module):
        act, join = microdl.tanh, microdl.cat

    assert Net().join([Net().act(microdl.zeros(1))] * 2, dim=0).tolist() == [0, 0]


TYPOS = """t.sofmax(1); t.sum(dims=1); nn.Conv2D; t.max(1).valeus; t.size(0).numel(); t.shape[0].foo; t.tanh().foo
(t + 1).foo; t.add_(1, alhpa=2); t.float().foo; microdl.tanh(t, 1); F.conv2d(t, t, strides=2); t.T.foo; t.stride(0)[0]
t.new_zeros(2).foo; microdl.Tensor(2).foo; t.nonzero().foo; F.max_pool2d(t, 2).foo; microdl.sofmax"""
RIGHT = """t.softmax(1); t.sum(dim=1); t.max(1).values; t.max().sqrt(); t.size(0) + t.size()[1]; (2 * t - t / 2).exp_()
microdl.tanh(t, out=t); t.add_(1, alpha=2).float(); F.conv2d(t, t, stride=2); t.new_zeros(2, dtype=microdl.long)
F.max_pool2d(t, 2, return_indices=True)[1].flatten(); t.to("cpu").mT; microdl.where(t > 0, t, 0).sum(); -t @ t"""


def test_a_type_checker_finds_typos(tmp_path):
    pytest.importorskip("mypy")
    typos, right = ([each.strip() for each in text.replace("\n", ";").split(";")] for text in (TYPOS, RIGHT))
    header = ["import microdl", "import microdl.nn.functional as F", "from microdl import nn", "t = microdl.ones(1)"]
    (tmp_path / "typos.py").write_text("\n".join(lines := header + typos + right))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "typos.py")]
    report = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    flagged = {lines[int(number) - 1] for number in re.findall(r"typos.py:(\d+): error", report)}
    assert flagged == set(typos), report


def subclass_results(fw):
    class Picture(fw.Tensor):
        pass

    class Photo(Picture):
        pass

    x, plain = fw.ones(1, 2, 3, 3).as_subclass(Picture), fw.ones(1, 2, 3, 3)
    results = [
        x + 1, plain * x, plain.add(x), 2 - x, x[0], x.mT, x.data, x.detach(), x.double(), x.cpu(), next(iter(x)),
        x.max(1).values, x.split(1, 1)[1], fw.cat([plain, x]), fw.add(plain, other=x), fw.zeros_like(x), x.new_ones(2),
        fw.nn.Conv2d(2, 2, 1)(x), fw.nn.BatchNorm2d(2)(x), fw.nn.MaxPool2d(2)(x), x + plain.as_subclass(Photo),
        x.as_subclass(fw.Tensor), fw.nn.Parameter(plain) * 2, x.mul_(2), Picture([1.0]),
    ]  # fmt: skip
    return [type(each).__name__ for each in results]


def test_results_keep_a_subclass_as_in_pytorch():
    assert subclass_results(microdl) == subclass_results(pytest.importorskip("torch"))


def test_an_override_sees_each_public_call_once_and_gradients_flow():
    class Logged(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    calls, w = [], microdl.ones(3, requires_grad=True)
    F.normalize(microdl.exp(w.as_subclass(Logged)), dim=0).sum().backward()
    assert calls == [microdl.exp, F.normalize, Tensor.sum, Tensor.backward]
    assert type(w.grad) is Tensor


def test_an_object_that_is_no_tensor_may_override():
    class Identity:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return {microdl.trace: "its trace", microdl.matmul: args[0]}.get(func, NotImplemented)

    x = microdl.ones(2, 2)
    assert microdl.trace(Identity()) == "its trace" and microdl.matmul(x, Identity()) is x
    with pytest.raises(TypeError, match="no implementation of tanh"):
        microdl.tanh(Identity())
