import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import microdl
from microdl._engine import OPS
from microdl.nn import functional as F


def test_numpy_and_dlpack_share_memory():
    array = np.zeros(3, np.float32)
    for tensor in (microdl.from_numpy(array), microdl.as_tensor(array), microdl.from_dlpack(array)):
        for alias in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
            assert np.shares_memory(alias, array)
    assert not np.shares_memory(microdl.tensor(array).numpy(), array)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
@pytest.mark.parametrize("dtype", [microdl.float32, microdl.bfloat16], ids=str)
def test_duplicates_keep_class_values_and_attributes(duplicate, dtype):
    original = microdl.nn.Parameter(microdl.arange(6, dtype=dtype).view(2, 3).t())
    original.note = ["mine"]
    twin = duplicate(original)
    assert (type(twin), twin.dtype, twin.requires_grad, twin.note) == (type(original), dtype, True, ["mine"])
    twin.data.add_(1)
    assert (twin.tolist(), original.tolist()) == ([[1, 4], [2, 5], [3, 6]], [[0, 3], [1, 4], [2, 5]])
    assert duplicate((dtype, twin.device, twin.shape)) == (dtype, microdl.device("cpu"), (3, 2))


def test_repr():
    assert (
        repr(microdl.tensor([1.5, -2], requires_grad=True) * 1) == "tensor([ 1.5000, -2.0000], grad_fn=<MulBackward>)"
    )
    assert repr(microdl.ones(2, dtype=microdl.uint8)) == "tensor([1, 1], dtype=microdl.uint8)"
    assert repr(microdl.empty(2, 3, device="meta")) == "tensor(..., device='meta', size=(2, 3))"
    microdl.set_printoptions(precision=1)
    try:
        assert repr(microdl.tensor(0.26)) == "tensor(0.3)"
    finally:
        microdl.set_printoptions(profile="default")


def test_a_python_number_never_widens_a_tensor():
    x = microdl.ones(2)
    assert {each.dtype for each in (x * 0.1, 1e300 - x, x ** np.float64(2), microdl.arange(2) / 2)} == {microdl.float32}


def test_default_dtype():
    microdl.set_default_dtype(microdl.float64)
    try:
        assert {microdl.tensor(1.0).dtype, microdl.randn(1).dtype, (microdl.arange(2) / 2).dtype} == {microdl.float64}
    finally:
        microdl.set_default_dtype(microdl.float32)
    assert (microdl.arange(2) / 2).dtype is microdl.float32


def test_long_sums_keep_their_precision():
    assert microdl.ones(10_000, dtype=microdl.bfloat16).sum().item() == 9984  # the nearest bfloat16
    assert microdl.full((1_000_000, 2), 0.1).mean(0).tolist() == pytest.approx([0.1, 0.1], rel=1e-6)


def test_a_seed_or_a_saved_state_repeats_the_stream():
    def draws(**options):
        return microdl.cat([microdl.randn(3, **options), microdl.randperm(5, **options), microdl.rand(1, **options)])

    microdl.manual_seed(7)
    first, state, second = draws(), microdl.get_rng_state(), draws()
    microdl.set_rng_state(state)
    assert draws().equal(second) and not first.equal(second) and microdl.initial_seed() == 7
    assert draws(generator=microdl.Generator().manual_seed(7)).equal(first)


@pytest.mark.parametrize(
    ("fill", "mean", "std"),
    [
        (lambda x: x.uniform_(1, 4), 2.5, 0.866),
        (lambda x: x.normal_(2, 3), 2, 3),
        (lambda x: x.bernoulli_(0.2), 0.2, 0.4),
        (lambda x: x.exponential_(2), 0.5, 0.5),
        (lambda x: x.random_(2, 5), 3, 0.816),
        (lambda x: microdl.tensor([1.0, 0, 3]).multinomial(len(x), replacement=True).float(), 1.5, 0.866),
    ],
)
def test_distributions(fill, mean, std):
    sample = fill(microdl.empty(40_000))
    assert (sample.mean().item(), sample.std().item()) == pytest.approx((mean, std), rel=0.03)


def test_sparse_to_dense_adds_duplicates_and_passes_gradients():
    values = microdl.tensor([1.0, 2.0, 3.0], requires_grad=True)
    dense = microdl.sparse_coo_tensor([[0, 1, 0], [2, 0, 2]], values, (2, 3)).to_dense()
    dense.backward(microdl.arange(6.0).view(2, 3))
    assert (dense.tolist(), values.grad.tolist()) == ([[0, 0, 4], [2, 0, 0]], [2, 3, 2])


def test_same_padding_puts_the_odd_cell_at_the_end():
    result = F.conv1d(microdl.tensor([[1.0, 2, 3, 4]]), microdl.tensor([[[1.0, 10]]]), padding="same")
    assert result.tolist() == [[21, 32, 43, 4]]


def ones(*shape, **options):
    return microdl.ones(shape, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ones(2, 3) + ones(2), ValueError, r"add .*\(2, 3\) and \(2,\)"),
        (lambda: ones(2) * "a", TypeError, "mul needs Tensors or numbers, got str"),
        (lambda: ones(2) + ones(2, device="meta"), RuntimeError, "add .* one device, got cpu and meta"),
        (lambda: ones(2, device="meta").sum().item(), RuntimeError, "meta tensor"),
        (lambda: microdl.sum([1]), TypeError, "sum needs a Tensor, got list"),
        (lambda: ones(2).sum(1), IndexError, r"sum needs a dim in \[-1, 0\], got 1"),
        (lambda: ones(2, 3) @ ones(2, 3), ValueError, r"matmul .*\(2, 3\) and \(2, 3\)"),
        (lambda: ones(2, 3).view(4), ValueError, r"6 elements of \(2, 3\), got \(4,\)"),
        (lambda: ones(2, 3)[:, 3], IndexError, r"index 3 .* axis 1 of shape \(2, 3\)"),
        (lambda: ones(2, 3)[:, [0, -4]], IndexError, r"index -4 .* axis 1"),
        (lambda: ones(2).gather(0, microdl.tensor([-1])), IndexError, "index -1"),
        (lambda: microdl.zeros(-1), ValueError, "sizes of at least 0"),
        (lambda: microdl.tensor(["a"]), TypeError, "needs numbers"),
        (lambda: microdl.from_numpy(np.zeros(1, complex)), TypeError, "got complex128"),
        (lambda: microdl.from_numpy(np.zeros(1, ">f4")), TypeError, "native byte order"),
        (lambda: microdl.device("gpu"), RuntimeError, "'cuda'.*got 'gpu'"),
        (lambda: ones(2, 2).inverse(), microdl.linalg.LinAlgError, "singular"),
        (lambda: (-microdl.eye(2)).cholesky(), microdl.linalg.LinAlgError, "not positive definite"),
        (lambda: ones(2, 1).cholesky_solve(microdl.zeros(2, 2)), microdl.linalg.LinAlgError, "singular"),
        (lambda: microdl.sparse_coo_tensor([[2]], [1.0], (2,)), IndexError, "out of range"),
        (lambda: F.conv2d(ones(3, 3), ones(1, 1, 1, 1)), ValueError, r"conv2d .*4-D input.*\(3, 3\)"),
        (lambda: F.conv1d(ones(1, 3, 5), ones(4, 2, 3)), ValueError, r"conv1d needs 2 input channels.*\(1, 3, 5\)"),
        (lambda: F.conv1d(ones(1, 4, 5), ones(3, 2, 3), groups=2), ValueError, "divisible by groups=2"),
        (lambda: F.conv1d(ones(1, 1, 2), ones(1, 1, 3)), ValueError, "extent"),
        (lambda: F.conv1d(ones(1, 1, 4), ones(1, 1, 3), stride=0), ValueError, "positive stride"),
        (lambda: F.conv1d(ones(1, 1, 4), ones(1, 1, 3), padding=2**40), ValueError, "at most"),
        (lambda: F.conv1d(ones(1, 1, 4), ones(1, 1, 3), ones(2)), ValueError, r"bias to be \(1,\), got \(2,\)"),
        (lambda: F.conv1d(ones(1, 1, 4).double(), ones(1, 1, 3)), TypeError, r"conv1d .*float64.*float32"),
        (lambda: F.conv1d(ones(1, 1, 4).long(), ones(1, 1, 3).long()), TypeError, "conv1d needs floating-point"),
        (lambda: F.conv_transpose1d(ones(1, 2, 4), ones(1, 1, 3)), ValueError, "conv_transpose1d needs 1 input chan"),
        (lambda: F.conv_transpose1d(ones(1, 1, 4), ones(1, 1, 3), output_padding=1), ValueError, "output_padding"),
    ],
)
def test_errors_name_the_op_and_what_arrived(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x & x, r"bitwise_and cannot take input \(2, 3\) of microdl.float32"),
        (lambda x: x.byte() + 300, "add cannot take .*uint8.*300"),
        (lambda x: microdl.nn.functional.batch_norm(x, None, None, [1, 2, 3], None, True), "batch_norm .*weight: list"),
        (lambda x: microdl.nn.Conv2d(3, 8 / 2, 3), r"Conv2d needs integers, got \(4.0, 3, 3, 3\)"),
    ],
)
def test_a_wrong_type_is_refused_by_name(call, message):
    with pytest.raises(TypeError, match=message):
        call(microdl.ones(2, 3))


def test_an_unknown_keyword_names_the_constructor():
    with pytest.raises(TypeError, match="randn got an unexpected keyword argument 'require_grad'"):
        microdl.randn(2, require_grad=True)


def test_grad_can_be_deleted():
    x = microdl.ones(1).with_grad()
    del x.grad
    assert x.grad is None


def test_new_dropout_seeds_make_no_new_calls():
    x, calls = microdl.ones(3, 5), OPS["dropout"]._calls
    calls.clear()
    assert len({str(microdl.nn.functional.dropout(x)) for _ in range(9)}) > 1 and len(calls) == 1


def test_prod_keeps_the_order_of_factors_that_would_overflow_apart():
    assert microdl.tensor([16, 1 / 16] * 64).prod().item() == 1


@pytest.mark.parametrize(("dtype", "offset"), [(microdl.float32, 0), (microdl.float32, 1e3), (microdl.float64, 1e8)])
def test_cdist_of_many_rows_puts_each_at_zero_from_itself(dtype, offset):
    x = microdl.randn(150, 64, dtype=dtype) + offset
    found = microdl.cdist(x, x)
    assert not found.diagonal().any() and found[0].allclose((x - x[0]).norm(dim=1))
    assert microdl.cdist(x.float(), x).dtype is dtype


@pytest.mark.parametrize("scale", [1e-24, 1e20])
def test_cdist_of_many_rows_holds_distances_whose_squares_float32_cannot(scale):
    x = microdl.randn(150, 64)
    assert (microdl.cdist(x * scale, x * scale) / scale).allclose(microdl.cdist(x, x))


def test_histc_of_values_on_the_edges():
    assert (microdl.arange(11) / 10).histc(10).tolist() == [1] * 9 + [2]


def test_cdist_of_many_rows_is_accurate_without_writing_out_the_differences():
    x = (microdl.randn(300, 64) + 100).requires_grad_()
    tracemalloc.start()
    try:
        found = microdl.cdist(x, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    differences = (rows := x.detach().double().numpy())[:, None] - rows
    expected = np.linalg.norm(differences, axis=-1)
    np.testing.assert_allclose(found.detach(), expected, atol=1e-4)
    found.sum().backward()
    np.testing.assert_allclose(x.grad, 2 * (differences / (expected + np.eye(300))[..., None]).sum(1), atol=1e-3)
    assert peak < 300 * 300 * 64 * 4 / 2
