"""The switches and names that PyTorch scripts touch before they get to work."""

import fnmatch
import importlib.util

import pytest

import microdl
from microdl import nn
from microdl._compat.advice import _ADVICE


def test_device_queries_agree_with_one_another():
    available = microdl.cuda.is_available()
    assert microdl.accelerator.is_available() is available is (microdl.cuda.device_count() > 0)
    assert microdl.accelerator.current_accelerator() == (microdl.device("cuda") if available else None)
    assert not microdl.mps.is_available()


def test_speed_switches_leave_a_training_step_as_it_was():
    def plain(model, optimizer, x):
        model(x).square().mean().backward()
        optimizer.step()

    @microdl.compile(mode="max-autotune")
    def tuned(model, optimizer, x):
        microdl.set_float32_matmul_precision("highest")
        scaler = microdl.cuda.amp.GradScaler(enabled=True)
        model.to(memory_format=microdl.channels_last, non_blocking=True).compile()
        with microdl.autocast("cpu", dtype=microdl.bfloat16):
            loss = microdl.autocast("cpu")(microdl.compile(model).forward)(x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        microdl.cuda.synchronize()
        microdl.cuda.empty_cache()

    weights = []
    for step in (plain, tuned):
        microdl.manual_seed(0)
        model = nn.Conv2d(2, 2, 3)
        step(model, microdl.optim.SGD(model.parameters(), lr=0.1), microdl.randn(1, 2, 4, 4))
        weights.append(model.weight)
    assert microdl.equal(*weights)


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        (microdl, "jit", "ir.trace"),
        (microdl.autograd, "forward_ad", "func.jvp"),
        (microdl, "hub", "python -m microdl"),
        (nn, "LazyLinear", "input size"),
        (nn, "Nonsense", "has no attribute 'Nonsense'$"),
    ],
)
def test_a_missing_name_comes_with_advice(module, name, advice):
    assert not hasattr(module, name)
    with pytest.raises(AttributeError, match=advice):
        getattr(module, name)


def test_no_advice_is_for_a_name_that_exists():
    for module, advice in _ADVICE.items():
        names = importlib.import_module(module).__all__
        assert [name for patterns in advice for each in patterns.split() for name in fnmatch.filter(names, each)] == []


@pytest.mark.parametrize("name", ["microdl.export", "microdl.jit", "microdl.nn.LazyLinear"])
def test_asking_whether_a_module_exists_does_not_raise(name):
    assert importlib.util.find_spec(name) is None
