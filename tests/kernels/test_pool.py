import os
import subprocess
import sys

import numpy as np
import pytest

from microdl._kernels.cpu import KERNELS, convolution, empty, runtime
from microdl.backends import cpu
from tests.kernels.conv_oracle import geometry_of

MIB = 2**20


@pytest.fixture(autouse=True)
def fresh_pool():
    limit = cpu.pool_usage().limit
    cpu.empty_pool()
    cpu.set_pool_limit(64 * MIB)
    yield
    cpu.set_pool_limit(limit)


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 4), (2, 3, 400, 5), (0, 3, 4), (2, 1, 1, 9000, 1)])
def test_arrays_are_dense_in_the_order_asked_for(shape):
    plain, last = empty(shape, np.float32), empty(shape, "int64", channels_last=True)
    assert (plain.shape, plain.dtype, last.shape, last.dtype) == (shape, np.float32, shape, np.int64)
    assert plain.flags.c_contiguous
    assert plain.flags.writeable
    assert (np.moveaxis(last, 1, -1) if len(shape) > 2 else last).flags.c_contiguous


def test_a_buffer_is_reused_once_its_last_view_has_gone():
    view = empty((MIB,), np.uint8)[::2]
    address, other = view.ctypes.data, empty((MIB,), np.uint8)
    assert other.ctypes.data != address
    idle = cpu.pool_usage().idle
    del view
    assert cpu.pool_usage().idle == idle + MIB
    assert empty((MIB,), np.uint8).ctypes.data == address
    cpu.empty_pool()
    assert cpu.pool_usage().idle == 0


def test_freed_buffers_merge_and_split():
    for count, size in ((8, 4 * MIB), (1, 32 * MIB), (32, MIB), (3, 10 * MIB)):
        buffers = [empty((size,), np.uint8) for _ in range(count)]
        del buffers
        assert 32 * MIB <= cpu.pool_usage().idle < 34 * MIB


def test_live_buffers_never_overlap():
    rng, live = np.random.default_rng(0), {}
    cpu.set_pool_limit(3 * MIB)
    for mark in range(1500):
        slot = rng.integers(30)
        if slot in live:
            array, expected = live.pop(slot)
            assert (array == expected).all()
        else:
            live[slot] = empty((int(2 ** rng.uniform(13, 18)),), np.int32), mark
            live[slot][0].fill(mark)
        assert cpu.pool_usage().idle <= 3 * MIB


def test_the_pool_keeps_much_only_while_it_is_used_again_and_again():
    def step():  # the pages are never touched, so they cost nothing
        buffers = [empty((100 * MIB,), np.uint8) for _ in range(15)]
        return sum(buffer.size for buffer in buffers)

    cpu.set_pool_limit(2**40)
    size = step()
    assert cpu.pool_usage().idle <= 256 * MIB
    for _ in range(40):
        step()
        assert size <= cpu.pool_usage().idle < 1.1 * size
    for _ in range(2000):
        empty((30 * MIB,), np.uint8)
    assert cpu.pool_usage().idle <= 256 * MIB


SHORT_OF_MEMORY = """
import concurrent.futures, resource, numpy as np
from microdl._kernels.cpu import empty, pool

thread = concurrent.futures.ThreadPoolExecutor(1)
thread.submit(np.ones, 10**6).result()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 300 * 2**20,) * 2)
for make in (np.empty, np.zeros, empty):
    buffers = [empty((50 * 2**20,), np.uint8) for _ in range(5)]
    del buffers[::2]
    assert pool.usage()[1] >= 150 * 2**20
    thread.submit(make, (170 * 2**20,), np.uint8).result()
    assert isinstance(thread.submit(make, (400 * 2**20,), np.uint8).exception(), MemoryError)
    del buffers
"""


@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="limits the address space")
def test_idle_pages_give_way_before_memory_runs_out():
    subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY], check=True, timeout=120)


@pytest.mark.parametrize(
    ("shape", "error"), [((-1, 2), ValueError), ((2**40, 2**40), MemoryError), ((2**55,), MemoryError)]
)
def test_impossible_sizes_raise(shape, error):
    with pytest.raises(error):
        empty(shape, np.float32)


def test_memory_stays_bounded_over_many_shapes():
    cpu.set_pool_limit(MIB)
    weight, in_use = np.ones((2, 1, 1), np.float32), cpu.pool_usage().in_use
    for length in range(10_000, 130_000, 100):
        KERNELS["conv"](np.ones((1, 1, length), np.float32), weight, None, geometry_of((1, 1, length), weight.shape))
        assert cpu.pool_usage().idle <= MIB
    assert cpu.pool_usage().in_use <= in_use
    assert convolution._best_recipe.cache_info().currsize < 1200


@pytest.mark.parametrize("groups", [1, 16])
def test_scratch_does_not_grow_with_the_batch(groups):
    runtime.set_num_threads(2)

    def scratch(batch):
        geometry = geometry_of((batch, 16, 16, 16), (16, 16 // groups, 3, 3), padding=1, groups=groups)
        x, weight = empty(geometry.input_shape, np.float32, True), np.ones(geometry.weight_shape, np.float32)
        x.fill(1)
        cpu.empty_pool()
        _results = KERNELS["conv"](x, weight, None, geometry), KERNELS["conv_weight_grad"](x, x, geometry)
        return cpu.pool_usage().idle

    assert scratch(2500) <= 1.25 * scratch(500) + 2 * MIB  # the pool grows by huge pages


def test_kept_scratch_counts_as_idle_and_is_given_up_with_the_rest():
    geometry = geometry_of((8, 32, 16, 16), (32, 32, 3, 3), padding=1)
    x, weight = np.ones(geometry.input_shape, np.float32), np.ones(geometry.weight_shape, np.float32)
    in_use = cpu.pool_usage().in_use
    for give_up in (cpu.empty_pool, lambda: cpu.set_pool_limit(0)):
        assert KERNELS["conv"](x, weight, None, geometry)[0, 0, 1, 1] == pytest.approx(32 * 9)
        assert cpu.pool_usage().in_use <= in_use
        assert cpu.pool_usage().idle > 0
        give_up()
        assert cpu.pool_usage().idle == 0
