import copy
import inspect
import pickle

import numpy as np
import pytest

import microdl
from microdl import optim
from microdl.optim.optimizer import _use_grad_for_differentiable

OPTIONS = {
    "SGD": [
        {},
        {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True},
        {"weight_decay": 0.2, "foreach": True},
    ],
    "Adam": [
        {},
        {"betas": (0.5, 0.9), "eps": 1e-2, "weight_decay": 0.1},
        {"amsgrad": True, "betas": (0.0, 0.3), "maximize": True, "weight_decay": 0.1},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "fused": True},
    ],
    "AdamW": [{}, {"weight_decay": 0.3, "amsgrad": True, "maximize": True}],
    "Adamax": [{}, {"betas": (0.5, 0.8), "eps": 1e-2, "weight_decay": 0.1, "maximize": True}],
    "NAdam": [{"weight_decay": 0.1}, {"momentum_decay": 0.5, "weight_decay": 0.1, "decoupled_weight_decay": True}],
    "RAdam": [{"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}],
    "RMSprop": [
        {},
        {"alpha": 0.7, "eps": 1e-2, "momentum": 0.5},
        {"centered": True, "alpha": 0.5, "weight_decay": 0.1, "maximize": True},
    ],
    "Adagrad": [{}, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}],
    "Adadelta": [{}, {"rho": 0.5, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}],
}
CASES = [(name, options) for name, cases in OPTIONS.items() for options in cases]
SHAPES = [(5, 3, 3), (37,), (), (0, 2)]


def build(framework, name, options, dtype="float32"):
    rng = np.random.default_rng(0)
    params = [framework.tensor(rng.normal(size=shape).astype(dtype), requires_grad=True) for shape in SHAPES]
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.03}]
    return params, getattr(framework.optim, name)(groups, lr=0.1, **options)


def advance(framework, params, optimizer, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        optimizer.zero_grad()
        for number, param in enumerate(params):
            if (step, number) != (2, 1):  # a parameter may sit a step out
                param.grad = framework.tensor(rng.normal(size=tuple(param.shape)), dtype=param.dtype)
        optimizer.step()


def assert_same(ours, theirs, tolerance=0.0):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine.detach().numpy(), other.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_weights_and_state_match_pytorch(name, options, dtype, tolerance):
    torch = pytest.importorskip("torch")
    results = []
    for framework in (microdl, torch):
        params, optimizer = build(framework, name, options, dtype)
        advance(framework, params, optimizer, range(8))
        results.append((params + [param.grad for param in params], optimizer.state_dict()))
    (ours, our_state), (theirs, their_state) = results
    assert_same(ours, theirs, tolerance)
    assert our_state["param_groups"] == their_state["param_groups"]
    assert our_state["state"].keys() == their_state["state"].keys()
    for number, state in their_state["state"].items():
        assert our_state["state"][number].keys() == state.keys()
        assert_same([our_state["state"][number][key] for key in state], state.values(), tolerance)


@pytest.mark.parametrize("dtype", [microdl.float16, microdl.bfloat16])
@pytest.mark.parametrize("name", OPTIONS)
def test_16_bit_weights_take_the_float32_step_rounded_once(name, dtype):
    narrow = microdl.randn(4).to(dtype).requires_grad_()
    wide = narrow.detach().float().requires_grad_()
    optimizers = [getattr(optim, name)([each], 0.01, **OPTIONS[name][1]) for each in (narrow, wide)]
    for scale in (1, 0, 0, 1, 1, 0, 1):  # a small square must outlast the zero gradients after it
        narrow.grad = microdl.tensor([0, 1e-4, 0.5, 300], dtype=dtype) * scale
        wide.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        wide.data.copy_(wide.to(dtype))
        assert narrow.dtype is dtype and narrow.tolist() == wide.tolist() and narrow.isfinite().all()


def test_adamw_stays_decoupled_after_loading_adams_state():
    weight = microdl.ones(1, requires_grad=True)
    optimizer, weight.grad = optim.AdamW([weight]), microdl.zeros(1)
    optimizer.load_state_dict(optim.Adam([weight], 0.1, weight_decay=0.5).state_dict())
    optimizer.step()
    assert weight.item() == pytest.approx(0.95)


def test_hooks_run_once_in_order_and_are_not_copied():
    class Logged(optim.SGD):
        def step(self, closure=None):
            events.append("step")
            return super().step(closure)

    events, optimizer = [], Logged([microdl.ones(1, requires_grad=True)], 0.5)
    optimizer.register_step_pre_hook(lambda owner, args, kwargs: (args, {"closure": lambda: 7}))
    with optimizer.register_step_post_hook(lambda owner, args, kwargs: events.append((args, list(kwargs)))):
        assert optimizer.step() == 7 and copy.deepcopy(optimizer).step() is None
    optimizer.step()
    assert events == ["step", ((optimizer,), ["closure"]), "step", "step"]

    events.clear()
    optimizer.register_state_dict_pre_hook(lambda owner: events.append("second"))
    optimizer.register_state_dict_pre_hook(lambda owner: events.append("first"), prepend=True)
    optimizer.register_state_dict_post_hook(lambda owner, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda owner, state: state["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda owner: events.append(owner.param_groups[0]["lr"]))
    state = optimizer.state_dict()
    optimizer.param_groups[0]["lr"] = 9
    optimizer.load_state_dict(state)
    assert events == ["first", "second", 0.5]


@pytest.mark.parametrize("name", OPTIONS)
def test_signature_matches_pytorch(name):
    torch = pytest.importorskip("torch")
    ours, theirs = (inspect.signature(getattr(each.optim, name)).parameters.values() for each in (microdl, torch))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_adam_matches_its_equations():
    weight, mean, square = np.array([1.0, -2.0, 0.5]), 0, 0
    param = microdl.tensor(weight, requires_grad=True)
    optimizer = optim.AdamW([param], lr=0.1, weight_decay=0.5)
    for step in range(1, 5):
        optimizer.zero_grad()
        (param * param).sum().backward()
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * 2 * weight, 0.999 * square + 0.001 * (2 * weight) ** 2
        weight = 0.95 * weight - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    np.testing.assert_allclose(param.detach().numpy(), weight, rtol=1e-12)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_saved_state_continues_exactly(name, options, tmp_path):
    params, optimizer = build(microdl, name, options)
    advance(microdl, params, optimizer, range(3))
    microdl.save(optimizer.state_dict(), tmp_path / "state")
    resumed_params, resumed = build(microdl, name, {})
    for resumed_param, param in zip(resumed_params, params, strict=True):
        resumed_param.data.copy_(param.data)
    resumed.load_state_dict(microdl.load(tmp_path / "state"))
    advance(microdl, params, optimizer, range(3, 6))
    advance(microdl, resumed_params, resumed, range(3, 6))
    assert_same(resumed_params, params)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_independently(duplicate):
    original = build(microdl, "Adam", {})
    advance(microdl, *original, range(2))
    twin = duplicate(original)
    twin[1].load_state_dict(original[1].state_dict())
    advance(microdl, *original, range(2, 4))
    advance(microdl, *twin, range(2, 4))
    assert_same(twin[0], original[0])


def test_state_of_another_model_is_refused_whole():
    params, optimizer = build(microdl, "Adam", {})
    advance(microdl, params, optimizer, range(1))
    other = optim.Adam([{"params": params[1:2]}, {"params": params[:1] + params[2:]}], lr=7)
    with pytest.raises(RuntimeError, match=r"exp_avg has shape \(5, 3, 3\).*\(37,\)"):
        other.load_state_dict(optimizer.state_dict())
    assert not other.state
    assert other.param_groups[0]["lr"] == 7
    with pytest.raises(ValueError, match=r"sizes \[1, 3\], the optimizer \[4\]"):
        optim.Adam(params).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_before_backward_is_an_error(name):
    weight = microdl.ones(3, requires_grad=True)
    weight.grad = microdl.ones(3)
    loss = (weight * weight).sum()
    getattr(optim, name)([weight]).step()
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()


def test_a_duplicate_parameter_is_updated_once():
    weight = microdl.zeros(2, requires_grad=True)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = optim.SGD([weight, weight], lr=1)
    weight.grad = microdl.ones(2)
    optimizer.step()
    assert weight.tolist() == [-1, -1]
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": weight})


def test_closure_and_zero_grad():
    weight = microdl.ones(2, requires_grad=True)
    optimizer = optim.SGD([("weight", weight)], lr=microdl.tensor(0.25))

    def closure():
        loss = (weight * weight).sum()
        loss.backward()
        return loss

    with microdl.no_grad():
        assert optimizer.step(closure).item() == 2
    assert weight.tolist() == [0.5, 0.5]
    grad = weight.grad
    optimizer.zero_grad(set_to_none=False)
    assert weight.grad is grad
    assert grad.tolist() == [0, 0]
    assert optimizer.param_groups[0]["param_names"] == ["weight"]


def test_a_users_own_optimizer():
    class Sign(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr, "differentiable": False})

        def __setstate__(self, state):
            super().__setstate__(state)
            self.restored = True

        @_use_grad_for_differentiable
        def step(self):
            for group in self.param_groups:
                for param in group["params"]:
                    self.state[param].setdefault("seen", []).append(param.grad.clone())
                    param -= group["lr"] * param.grad.sign()

    weight = microdl.zeros(2, requires_grad=True)
    weight.grad = microdl.tensor([3.0, -4.0])
    optimizer, other = Sign([weight], 0.5), Sign([weight], 0.1)
    optimizer.step()
    other.load_state_dict(copy.deepcopy(optimizer).state_dict())
    other.step()
    assert weight.tolist() == [-1, 1] and other.restored
    assert (len(optimizer.state[weight]["seen"]), len(other.state[weight]["seen"])) == (1, 2)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda w: optim.SGD([]), ValueError, "empty parameter list"),
        (lambda w: optim.SGD(w), TypeError, "wrap it in a list"),
        (lambda w: optim.SGD({w}), TypeError, "fixed order"),
        (lambda w: optim.SGD([1.0]), TypeError, "got float"),
        (lambda w: optim.SGD([("w", w)]).add_param_group({"params": w.detach()}), ValueError, "names or none"),
        (lambda w: optim.SGD([w * 2]), ValueError, "non-leaf"),
        (lambda w: optim.SGD([w], lr=-1), ValueError, "lr must be at least 0, got -1"),
        (lambda w: optim.SGD([w], nesterov=True), ValueError, "nesterov needs a momentum"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), ValueError, "betas"),
        (lambda w: optim.Adam([w], differentiable=True), NotImplementedError, "differentiable"),
        (lambda w: optim.Adadelta([w], rho=2), ValueError, "rho"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(microdl.ones(2, requires_grad=True))
