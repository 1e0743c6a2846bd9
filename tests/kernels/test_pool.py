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
    del view
    assert cpu.pool_usage().idle == MIB
    assert empty((MIB,), np.uint8).ctypes.data == address
    cpu.empty_pool()
    assert cpu.pool_usage().idle == 0


def test_a_new_buffer_replaces_an_idle_one_whose_work_it_can_do():
    for size in (MIB, 4 * MIB, 6 * MIB, 4 * MIB):
        empty((size,), np.uint8)
    assert cpu.pool_usage().idle == 7 * MIB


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
        assert 0 < cpu.pool_usage().idle <= MIB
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

    assert 0 < scratch(2500) <= 1.25 * scratch(500)
