import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import microdl
from microdl._kernels.cpu import KERNELS, machine, runtime
from tests.kernels.conv_oracle import geometry_of, operands

GEOMETRY = geometry_of((8, 16, 32, 32), (16, 16, 3, 3), padding=1)
PACKAGE = Path(microdl.__file__).parent


def convolve(scale=1.0):
    x, weight, _ = operands(np.random.default_rng(0), GEOMETRY)
    return KERNELS["conv"](x, weight * np.float32(scale), None, GEOMETRY)


def python(code, folder=PACKAGE.parent, **variables):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | variables
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "9000000 100000\n"}, 64),
        ({"pod/cpu.max": "300000 100000\n", "pod/box/cpu.max": "max 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_default_threads_respect_the_quota_unless_told_otherwise(monkeypatch, files, threads):
    tree = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    tree["/proc/self/cgroup"] = "3:memory:/other\n2:cpu,cpuacct:/docker/abc\n0::/pod/box\n"
    monkeypatch.setattr(machine, "_read", lambda path: tree.get(os.path.normpath(path), ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for variable, expected in {"": threads, "many": threads, "0": threads, "7": 7, " 5,2": 5}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
        assert machine.default_threads() == expected


@pytest.mark.parametrize(("count", "error"), [(0, RuntimeError), (10**6, RuntimeError), (1.5, TypeError)])
def test_an_impossible_thread_count_is_refused(count, error):
    with pytest.raises(error):
        microdl.set_num_threads(count)


@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_binding_threads_keeps_them_all(binding):
    code = "import microdl; print(microdl.get_num_threads())"
    assert int(python(code, **binding).stdout) == int(python(code).stdout)


def test_tiny_jobs_get_one_thread():
    microdl.set_num_threads(4)
    assert (runtime.threads_for(1e3), runtime.threads_for(1e7)) == (1, microdl.get_num_threads())


def convolve_on_two_threads():
    microdl.set_num_threads(2)
    return convolve(), microdl.get_num_threads()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_computes_the_same_on_one_thread():
    expected, _ = convolve_on_two_threads()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual, threads = pool.apply_async(convolve_on_two_threads).get(timeout=120)
    np.testing.assert_array_equal(actual, expected)
    assert threads == 1


def test_denormals_are_flushed_in_every_thread_and_only_inside_kernels():
    microdl.set_num_threads(3)
    assert not convolve(scale=1e-41).any()
    assert np.float32(1e-41) * np.float32(2) > np.float32(1e-41)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs a library with an OpenMP runtime of its own")
@pytest.mark.parametrize("order", ["microdl, torch", "torch, microdl"])
def test_another_openmp_runtime_can_share_the_process(order):
    code = f"""
import os, {order}
for module in {order}, {order}:
    print(round(module.nn.functional.conv2d(module.ones(8, 16, 32, 32), module.ones(16, 16, 3, 3)).max().item()))
print(*(name for name in os.environ if "MP_" in name and name.startswith(("GOMP", "KMP"))))
"""
    assert python(code, OMP_NUM_THREADS="2").stdout.split() == ["144"] * 4


def test_the_instruction_set_can_be_chosen():
    assert "instruction set: baseline" in python("import microdl; microdl.show_config()", MICRODL_ISA="baseline").stdout
    assert "MICRODL_ISA must be one of baseline" in python("import microdl", MICRODL_ISA="sse9").stderr


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "microdl", ignore=shutil.ignore_patterns("*.so"))
    # An editable install's finder would supply the missing modules from the real checkout.
    code = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]; import microdl"
    assert "pip install -e ." in python(code, tmp_path).stderr.splitlines()[-1]
