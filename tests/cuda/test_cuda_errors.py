import importlib
import subprocess
import sys

import numpy as np
import pytest

import microdl
import microdl.nn.functional as F
from microdl._device import backend_of
from microdl._errors import ShapeError
from microdl._kernels import cuda


def test_cuda_is_not_imported_until_it_is_used():
    script = "import sys, microdl; microdl.cuda.synchronize(); microdl.cuda.empty_cache(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "microdl.cuda" in loaded
    assert not [name for name in loaded if name.startswith(("cupy", "microdl._kernels.cuda."))]


def test_cuda_without_cupy_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(cuda, "in_use", None)
    assert (microdl.cuda.is_available(), microdl.cuda.device_count()) == (False, 0)
    with pytest.raises(RuntimeError, match=r'pip install "\.\[cuda12\]"'):
        microdl.nn.Linear(2, 2).to("cuda")


def test_cuda_without_a_driver(shim, monkeypatch):
    monkeypatch.setattr(cuda, "in_use", None)
    monkeypatch.setattr(shim.settings, "devices", 0)
    assert not microdl.cuda.is_available()
    with pytest.raises(RuntimeError, match=r"needs an NVIDIA GPU and a driver.*cudaErrorNoDevice"):
        microdl.zeros(1, device="cuda")


def test_cuda_process_uses_the_gpu_that_it_chooses_first(shim, monkeypatch):
    monkeypatch.setattr(cuda, "in_use", None)
    for name in ("current", "allocator"):
        monkeypatch.setattr(shim.settings, name, getattr(shim.settings, name))
    assert (microdl.cuda.device_count(), microdl.cuda.current_device()) == (2, 0)
    with pytest.raises(RuntimeError, match="no cuda:2: this process sees 2 GPUs"):
        microdl.cuda.set_device(2)
    with pytest.raises(ValueError, match="set_device needs a CUDA device, got cpu"):
        microdl.cuda.set_device("cpu")
    microdl.cuda.set_device(1)
    assert microdl.ones(1, device="cuda").device == microdl.device("cuda:1")
    assert (shim.settings.current, microdl.cuda.get_device_name()) == (1, "Shim 1")
    with pytest.raises(RuntimeError, match="has cuda:1, so it cannot use cuda:0"):
        microdl.ones(1).to("cuda:0")


def test_cuda_memory_is_counted(device):
    x = microdl.empty(2**22, device=device)
    with_it = microdl.cuda.memory_allocated()
    assert microdl.cuda.memory_reserved(device) >= with_it >= x.nbytes
    del x
    microdl.cuda.empty_cache()
    assert microdl.cuda.max_memory_allocated() >= with_it >= microdl.cuda.memory_allocated() + 2**24
    microdl.cuda.reset_peak_memory_stats()
    assert microdl.cuda.max_memory_allocated() < with_it
    assert microdl.cuda.memory_allocated("cuda:7") == 0


def test_cuda_describes_and_times_the_gpu(device):
    start, end = (microdl.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    microdl.ones(9, device=device).exp()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0
    assert microdl.cuda.get_device_capability() >= (5, 0)
    assert microdl.cuda.is_bf16_supported()


def test_cuda_memory_runs_out(device):
    with pytest.raises(microdl.cuda.OutOfMemoryError, match=r"CUDA out of memory on cuda:0.*smaller batch") as caught:
        microdl.empty(2**45, device=device)
    assert isinstance(caught.value, backend_of(device).xp.cuda.memory.OutOfMemoryError)
    assert microdl.ones(2, device=device).sum().item() == 2


def test_cuda_and_cpu_tensors_do_not_mix(device):
    there, here = microdl.ones(1, 1, 3, device=device), microdl.ones(1, 1, 3)
    for mix in (microdl.add, F.conv1d, lambda *both: microdl.cat(both), lambda x, y: x + y.numpy()):
        with pytest.raises(RuntimeError, match="on one device, got cuda and cpu"):
            mix(there, here)
    with pytest.raises(TypeError, match=r"tensor\.cpu\(\)\.numpy\(\)"):
        there.numpy()
    assert (there * microdl.tensor(2.0)).sum().item() == 6  # as in PyTorch, a 0-d tensor is a number
    assert there[0, 0, microdl.tensor([0, 2])].tolist() == [1, 1]  # and indices may be on the CPU


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: F.conv2d(x, x[:, :2]),
        lambda x: F.max_pool2d(x, 9),
        lambda x: F.batch_norm(x, None, None, x[0, 0, 0], training=True),
        lambda x: x + x[..., :2],
        lambda x: microdl.inverse(x[0, 0]),
        lambda x: microdl.cholesky(-x[0, 0]),
    ],
)
def test_cuda_errors_read_as_on_the_cpu(device, mistake):
    messages = []
    for where in ("cpu", device):
        with pytest.raises(RuntimeError) as caught:
            mistake(microdl.ones(2, 3, 4, 4, device=where))
        messages.append((caught.type, str(caught.value)))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (F.cross_entropy, "Target 7 is out of bounds: 3 classes need 0 to 2"),
        (lambda x, index: x[index], r"index 7 is out of range for axis 0 of shape \(2, 3\)"),
    ],
)
@pytest.mark.parametrize("read", [lambda x: x.tolist(), lambda x: microdl.cuda.synchronize()])
def test_cuda_bad_index_is_raised_when_values_are_read(device, mistake, message, read):
    x = microdl.ones(2, 3, device=device)
    good = x[:, microdl.tensor([-3, 2], device=device)]
    result = mistake(x, microdl.tensor([1, 7], device=device))
    with pytest.raises(IndexError, match=message):
        read(result)
    assert good[microdl.tensor([1], device=device)].tolist() == [[1, 1]]


def test_cuda_launcher_checks_every_argument(device):
    upload = backend_of(device).upload
    launcher = importlib.import_module("microdl._kernels.cuda.launcher")
    launch = launcher.kernel("direct.cu", "add_partials", np.dtype("float32"))
    partials, result = upload(np.ones(8, "float32")), upload(np.zeros(4, "float32"))
    for error, message, arguments in [
        (TypeError, "takes 7 arguments, got 6", (1, partials, result, 2, 1, 1, 4)),
        (TypeError, "CuPy array of float32 .* got numpy", (1, np.ones(8, "float32"), result, 2, 1, 1, 4, 1)),
        (TypeError, r"`Stored\* result`.*float64", (1, partials, result.astype("float64"), 2, 1, 1, 4, 1)),
        (TypeError, "NoneType", (1, partials, None, 2, 1, 1, 4, 1)),
        (TypeError, "integer", (1, partials, result, 2.5, 1, 1, 4, 1)),
        (ValueError, "contiguous", (1, partials, partials[::2], 2, 1, 1, 4, 1)),
        (ShapeError, "sizes of at most", (1, partials, result, 2**31, 1, 1, 4, 1)),
        (ShapeError, "at most 2147483647 blocks", (2**31, partials, result, 2, 1, 1, 4, 1)),
    ]:
        with pytest.raises(error, match=message):
            launch(*arguments)
    for blocks in (0, 1):
        launch(blocks, partials, result, 2, 1, 1, 4, 1)
        assert result.get().tolist() == [2 * blocks] * 4
