"""Every row of the op table, against NumPy, finite differences and PyTorch."""

import numpy as np
import pytest

import microdl
from microdl._engine import OPS, Observer, forward, observing
from microdl._engine.reverse import gradients
from tests.ops.table import CASES

STEP = 1e-6
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
LAYOUTS = {
    "rows": lambda x: x,
    "channels last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 2 else x.copy("F"),
    "reversed and stepped": lambda x: np.flip(np.stack([np.flip(x)] * 2, -1)[..., 0]) if x.ndim else x,
}


def is_float(array):
    return array.dtype.kind == "f"


def tensors_of(arrays, device, dtype=np.float64, layout="rows"):
    laid_out = (LAYOUTS[layout](array.astype(dtype) if is_float(array) else array) for array in arrays)
    return [microdl.from_numpy(array).to(device).requires_grad_(is_float(array)) for array in laid_out]


def values(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).detach().cpu().numpy()


def assert_close(found, expected, tolerance):
    assert found.shape == np.shape(expected)
    scale = np.abs(np.nan_to_num(np.asarray(expected, float))).max(initial=1.0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def random_like(case, purpose, arrays):
    rng = case.generator(purpose)
    return [np.asarray(rng.normal(size=array.shape)) if is_float(array) else None for array in arrays]


def along(function, arrays, directions):
    """The derivative of `function` along `directions`, by central differences."""
    ahead, behind = (
        function(*(x if dx is None else np.asarray(x + step * dx) for x, dx in zip(arrays, directions, strict=True)))
        for step in (STEP, -STEP)
    )
    return (ahead - behind) / (2 * STEP)


def pull_back(result, seed, inputs, create_graph=False):
    """The gradient of each input, with zeros where none arrives."""
    found = gradients([(result, seed)], inputs, True, create_graph) if result.requires_grad else [None] * len(inputs)
    return [microdl.zeros_like(x) if gradient is None else gradient for gradient, x in zip(found, inputs, strict=True)]


def vjp(case, inputs, create_graph=False):
    result = case.call(microdl, *inputs)
    seed = microdl.tensor(case.generator("seed").normal(size=result.shape)).to(result)
    return seed, pull_back(result, seed, inputs, create_graph)


def push_forward(function, inputs, directions):
    with forward.new_level() as level:
        pairs = zip(inputs, directions, strict=True)
        result = function(*(x if dx is None else forward.with_tangent(x, x.new_tensor(dx), level) for x, dx in pairs))
        tangent = forward.tangent_of(result, level)
    return values(microdl.zeros_like(result) if tangent is None else tangent)


DIFFERENTIABLE = [case for case in CASES if is_float(np.asarray(case.oracle(*case.arrays())))]
differentiable_case = pytest.mark.parametrize("case", DIFFERENTIABLE, ids=lambda case: case.name)


def test_every_op_has_a_row():
    class Census(Observer):
        plain = True

        def op(self, op, args, proceed):
            reached.add(op.name)
            return proceed()

    reached = set()
    with observing(Census()):
        for case in CASES:
            for dtype in (np.float32, np.float64):
                vjp(case, tensors_of(case.arrays(), "cpu", dtype))
        tensors_of([np.zeros(1)], "meta")  # as test_shape_rule does
    assert set(OPS) - reached == set()


@every_case
def test_value(case, device):
    arrays = case.arrays()
    expected = np.asarray(case.oracle(*arrays))
    for dtype, tolerance in ((np.float64, 1e-10), (np.float32, 2e-5)):
        for layout in LAYOUTS:
            inputs = tensors_of(arrays, device, dtype, layout)
            result = case.call(microdl, *inputs)
            assert result.dtype.numpy == (dtype if is_float(expected) else expected.dtype)
            assert_close(values(result), expected, tolerance)
            for tensor, array in zip(inputs, arrays, strict=True):
                np.testing.assert_array_equal(values(tensor), array.astype(tensor.dtype.numpy))
                shared = tensor._backend.xp.may_share_memory(result._array, tensor._array)
                assert not shared or result._storage is tensor._storage


@differentiable_case
@pytest.mark.parametrize("dtype", [microdl.float16, microdl.bfloat16], ids=str)
def test_16_bit_value(case, dtype, device):
    inputs = [x.to(dtype) if x.requires_grad else x for x in tensors_of(case.arrays(), device)]
    result = case.call(microdl, *inputs)
    assert result.dtype is dtype
    assert_close(values(result), case.oracle(*map(values, inputs)), 8 * microdl.finfo(dtype).eps)


@pytest.mark.parametrize("case", [case for case in CASES if not case.needs_values], ids=lambda case: case.name)
def test_shape_rule(case):
    real, hollow = (case.call(microdl, *tensors_of(case.arrays(), device)) for device in ("cpu", "meta"))
    assert (hollow.shape, hollow.dtype, hollow.is_meta) == (real.shape, real.dtype, True)


@differentiable_case
def test_reverse_mode(case, device):
    arrays = case.arrays()
    seed, found = vjp(case, tensors_of(arrays, device))
    for place, direction in enumerate(random_like(case, "direction", arrays)):
        if direction is not None:
            alone = [direction if other == place else None for other in range(len(arrays))]
            expected = (along(case.oracle, arrays, alone) * values(seed)).sum()
            assert found[place].shape == direction.shape
            assert_close((values(found[place]) * direction).sum(), expected, 1e-6)
    for layout in LAYOUTS:  # float32 is where the native kernels run
        for single, double in zip(vjp(case, tensors_of(arrays, device, np.float32, layout))[1], found, strict=True):
            assert_close(values(single), values(double), 1e-4)


@differentiable_case
def test_forward_mode(case, device):
    arrays = case.arrays()
    directions = random_like(case, "direction", arrays)
    for chosen in (directions, *([dx if dx is one else None for dx in directions] for one in directions)):
        found = push_forward(lambda *xs: case.call(microdl, *xs), tensors_of(arrays, device), chosen)
        assert_close(found, along(case.oracle, arrays, chosen), 1e-6)


@differentiable_case
def test_second_order(case, device):
    """A Hessian-vector product, reverse over reverse and forward over reverse, against differences of gradients."""
    arrays = case.arrays()
    directions, weights = (random_like(case, purpose, arrays) for purpose in ("direction", "weights"))

    def slope(*inputs):
        result = case.call(microdl, *inputs)
        found = pull_back(
            result, result.cos(), inputs, create_graph=True
        )  # a seed that varies, so that rules are tested
        return sum(
            (g * g.new_tensor(weight)).sum() for g, weight in zip(found, weights, strict=True) if weight is not None
        )

    expected = along(lambda *moved: values(slope(*tensors_of(moved, device))), arrays, directions)
    assert_close(push_forward(slope, tensors_of(arrays, device), directions), expected, 1e-5)
    for dtype, tolerance in ((np.float64, 1e-5), (np.float32, 2e-3)):
        inputs = tensors_of(arrays, device, dtype)
        total = slope(*inputs)
        pairs = zip(pull_back(total, microdl.ones_like(total), inputs), directions, strict=True)
        assert_close(sum((values(g) * dx).sum() for g, dx in pairs if dx is not None), expected, tolerance)


def orders_of_axes(rank):
    """Outermost first: as given, channels last, the last two swapped, the first two swapped, and reversed."""
    axes = list(range(rank))
    return [axes, [*axes[:1], *axes[2:], *axes[1:2]], axes[:-2] + axes[:-3:-1], axes[1::-1] + axes[2:], axes[::-1]]


@pytest.mark.parametrize("case", [case for case in CASES if case.in_pytorch is case.call], ids=lambda case: case.name)
def test_strides_and_sharing_are_pytorchs(case):
    torch = pytest.importorskip("torch")

    def outcome(fw, order):
        inputs = []
        for array in case.arrays():
            axes = orders_of_axes(array.ndim)[order]
            array = (array.astype("float32") if is_float(array) else array).transpose(axes).copy()
            inputs.append(fw.from_numpy(array).permute(np.argsort(axes).tolist()))
        try:
            result = case.call(fw, *inputs)
        except RuntimeError as error:
            assert "view size is not compatible" in str(error)
            return "refused"
        steps = [step for size, step in zip(result.shape, result.stride(), strict=True) if size > 1]
        shared = [result.untyped_storage().data_ptr() == each.untyped_storage().data_ptr() for each in inputs]
        return steps, shared, any(shared) and result.storage_offset()

    assert [outcome(microdl, order) for order in range(5)] == [outcome(torch, order) for order in range(5)]


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("case", [case for case in CASES if case.in_pytorch], ids=lambda case: case.name)
def test_parity_with_pytorch(case, device):
    torch = pytest.importorskip("torch")
    full = case.arrays()
    empty = [array[:0] if array.shape[:1] == full[0].shape[:1] != () else array for array in full]
    for arrays in (full, empty):
        theirs = [torch.tensor(array, requires_grad=is_float(array)) for array in arrays]
        try:
            expected = case.in_pytorch(torch, *theirs)
        except (RuntimeError, IndexError, ValueError):
            assert arrays is empty  # emptying made no sense for this row
            continue
        inputs = tensors_of(arrays, device)
        result = case.call(microdl, *inputs)
        assert str(result.dtype) == str(expected.dtype).replace("torch", "microdl")
        assert_close(values(result), expected.detach().numpy(), 1e-10)
        if expected.requires_grad and case in DIFFERENTIABLE:
            seed, found = vjp(case, inputs)
            expected.backward(torch.tensor(values(seed)))
            for ours, tensor in zip(found, theirs, strict=True):
                if tensor.grad is not None:
                    assert_close(values(ours), tensor.grad.numpy(), 1e-7)
