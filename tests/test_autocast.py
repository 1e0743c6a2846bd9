"""What `autocast` and `set_float32_matmul_precision` switch, and for whom."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import microdl
from microdl import amp, nn
from microdl._kernels.cpu import forms
from microdl._kernels.mode import mode
from microdl.backends import cpu
from microdl.nn import functional as F
from microdl.utils.checkpoint import checkpoint
from microdl.utils.data import DataLoader, TensorDataset

PRODUCTS = {
    "linear": (F.linear, (300, 256), (256, 256)),
    "matmul": (microdl.matmul, (2, 200, 256), (2, 256, 200)),
    "1x1": (F.conv2d, (2, 256, 14, 14), (256, 256, 1, 1)),
    "3x3": (lambda x, weight: F.conv2d(x, weight, padding=1), (4, 256, 6, 6), (256, 256, 3, 3)),
    "transposed": (lambda x, weight: F.conv_transpose2d(x, weight, stride=2), (4, 256, 12, 12), (256, 256, 2, 2)),
}


@pytest.fixture(autouse=True)
def matrix_unit():
    """A model of it, so that the modes differ on any processor."""
    forms.offer(tuple(forms.Form(pieces, modelled=True) for pieces in (3, 2, 1)))
    yield
    forms.offer(None)
    microdl.set_float32_matmul_precision("highest")


def errors(name, forward_cast, backward_cast=False, wrap=lambda function, *args: function(*args)):
    """The relative errors of a product and of its two gradients."""
    function, *shapes = PRODUCTS[name]
    found = []
    for dtype in (microdl.float32, microdl.float64):
        microdl.manual_seed(0)
        operands = [microdl.randn(shape).to(dtype).requires_grad_() for shape in shapes]
        with microdl.autocast("cpu", enabled=forward_cast):
            result = wrap(function, *operands)
        assert result.dtype is dtype
        with microdl.autocast("cpu", enabled=backward_cast):
            found.append([result, *microdl.autograd.grad(result, operands, microdl.randn(result.shape).to(dtype))])
    return np.array([((single - double).norm() / double.norm()).item() for single, double in zip(*found, strict=True)])


@pytest.mark.parametrize("name", PRODUCTS)
def test_both_gradients_follow_the_mode_that_they_were_recorded_under(name):
    assert (errors(name, False, backward_cast=True) < 3e-6).all()
    coarse = errors(name, True)
    assert (coarse > 4e-6).all()
    assert (coarse < 4e-3).all()


def test_the_precision_is_a_setting_of_the_process():
    microdl.set_float32_matmul_precision("medium")
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(errors, "linear", False).result() > 2e-5).all()
    microdl.set_float32_matmul_precision("high")
    assert microdl.get_float32_matmul_precision() == "high"
    np.testing.assert_allclose(errors("linear", False), 4.5e-6, rtol=0.2)
    with pytest.raises(ValueError, match=r"'highest', 'high', 'medium'.*got 'low'"):
        microdl.set_float32_matmul_precision("low")


def test_a_checkpoint_repeats_its_function_in_the_same_mode():
    def twice(function, x, weight):
        return function(function(x, weight).tanh(), weight)

    plain = errors("linear", True, wrap=twice)
    assert (errors("linear", True, wrap=lambda *args: checkpoint(twice, *args)) == plain).all()


def test_blocks_nest_and_belong_to_one_thread_and_one_device():
    def settings():
        return microdl.is_autocast_enabled("cpu"), microdl.get_autocast_dtype("cpu"), mode.precision

    block, off = microdl.autocast("cpu", microdl.float16), (False, microdl.bfloat16, "highest")
    with block, block, ThreadPoolExecutor(1) as pool:
        assert not microdl.is_autocast_enabled()  # of the GPU, as in PyTorch
        assert pool.submit(settings).result() == off
        assert microdl.autocast("cpu", enabled=False)(settings)() == off
        assert microdl.autocast("cpu", microdl.float32)(settings)() == off
        assert microdl.autocast("cpu")(settings)() == (True, microdl.float16, "medium")
        assert microdl.cuda.amp.autocast(False)(settings)() == (True, microdl.float16, "medium")
    with pytest.raises(KeyError), block:
        raise KeyError
    assert settings() == microdl.autocast("cuda")(settings)() == off


def test_one_object_serves_several_threads_and_need_not_be_kept():
    block = microdl.autocast("cpu")
    with ThreadPoolExecutor(1) as pool:
        with block:
            pool.submit(lambda: microdl.autocast("cpu").__enter__() and None).result()
        assert not microdl.is_autocast_enabled("cpu")
        assert pool.submit(microdl.is_autocast_enabled, "cpu").result()
        pool.submit(block.__exit__).result()
        assert not pool.submit(microdl.is_autocast_enabled, "cpu").result()


def test_a_vector_may_have_another_type_too():
    with microdl.autocast("cpu"):
        assert (microdl.ones(2, 3).bfloat16() @ microdl.ones(3)).tolist() == [3, 3]


@pytest.mark.parametrize("arguments", [("gpu",), (microdl.device("cpu"),), ("cpu", "bfloat16")])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises((ValueError, TypeError), match="autocast needs"):
        microdl.autocast(*arguments)


@pytest.mark.parametrize("dtype", [microdl.float16, microdl.bfloat16])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(5, 3), lambda: nn.Conv1d(4, 3, 2), lambda: nn.ConvTranspose1d(4, 3, 2)]
)
def test_sixteen_bit_inputs_may_meet_float32_weights_only_under_autocast(make, dtype):
    layer, x = make(), microdl.randn(2, 4, 5).to(dtype).requires_grad_()
    with microdl.autocast("cpu"):
        result = layer(x)
    result.sum().backward()
    assert microdl.equal(result, layer(x.float()))
    assert (x.grad.dtype, layer.weight.grad.dtype) == (dtype, microdl.float32)
    with pytest.raises(RuntimeError, match="one dtype"):
        layer(x)


@pytest.mark.parametrize("cast_inputs", [None, microdl.float32])
def test_a_custom_function_can_keep_or_leave_the_mode(cast_inputs):
    seen = []

    class Double(microdl.autograd.Function):
        @staticmethod
        @amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, x):
            seen.append((x.dtype, microdl.is_autocast_enabled("cpu")))
            return 2 * x

        @staticmethod
        @amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            seen.append((gradient.dtype, microdl.is_autocast_enabled("cpu")))
            return 2 * gradient

    x = microdl.ones(3, dtype=microdl.float16, requires_grad=True)
    with microdl.autocast("cpu"):
        result = Double.apply(x)
    result.sum().backward()
    assert seen == [(cast_inputs or microdl.float16, cast_inputs is None)] * 2
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("autocast", [False, True])
def test_the_trainer_runs_every_kind_of_step_under_it(autocast):
    model, seen = nn.Linear(2, 1), []
    model.register_forward_hook(lambda *_: seen.append(microdl.is_autocast_enabled("cpu")))
    data = DataLoader(TensorDataset(microdl.randn(4, 2), microdl.randn(4, 1)), 4)
    optimizer = microdl.optim.SGD(model.parameters(), 0.1)
    trainer = microdl.Trainer(model, optimizer, nn.MSELoss(), autocast=autocast, progress=False)
    trainer.fit(data, data, epochs=1)
    trainer.predict(data)
    assert seen == [autocast] * 3
    assert not microdl.is_autocast_enabled("cpu")


def test_the_planner_keeps_float32_where_that_is_quicker():
    with microdl.autocast("cpu"):
        assert " in " in cpu.conv_algorithms(nn.Conv2d(256, 256, 3), microdl.empty(16, 256, 18, 18))["forward"]
        assert " in " not in cpu.conv_algorithms(nn.Conv2d(3, 8, 3), microdl.empty(16, 3, 18, 18))["forward"]


def test_without_the_matrix_unit_every_mode_is_float32(monkeypatch):
    forms.offer(None)
    monkeypatch.setattr(forms, "real_forms", tuple)  # as when the system refuses it
    assert (errors("linear", True) == errors("linear", False)).all()
