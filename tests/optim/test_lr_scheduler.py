import inspect

import numpy as np
import pytest

import microdl
from microdl.optim import lr_scheduler

STEPS = 14
SCHEDULES = {
    "step": lambda s, o, **k: s.StepLR(o, 3, 0.5, **k),
    "multi-step": lambda s, o, **k: s.MultiStepLR(o, [0, 2, 5, 5], 0.3, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.8, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.25, 4, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, **k),
    "linear to zero": lambda s, o, **k: s.LinearLR(o, 1.0, 0.0, 9, **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, 9, 0.9, **k),
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda e: 1 / (e + 2), lambda e: e], **k),
    "multiplicative": lambda s, o, **k: s.MultiplicativeLR(o, lambda e: 1 - 0.05 * e, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 4, 0.001, **k),
    "restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 4, **k),
    "growing restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 2, 2, 0.002, **k),
    "one cycle": lambda s, o, **k: s.OneCycleLR(o, [1.0, 0.5], STEPS, **k),
    "three phases": lambda s, o, **k: s.OneCycleLR(
        o, 0.4, None, 2, 7, 0.25, "linear", True, [0.7, 0.8], 0.99, 10, 100, True, **k
    ),
    "one cycle, fixed momentum": lambda s, o, **k: s.OneCycleLR(
        o, 0.4, STEPS, pct_start=0.0, cycle_momentum=False, **k
    ),
    "cyclic": lambda s, o, **k: s.CyclicLR(o, 0.01, [0.5, 0.2], 2, 3, "triangular2", **k),
    "cyclic decay": lambda s, o, **k: s.CyclicLR(o, 0.01, 0.5, 3, mode="exp_range", gamma=0.9, **k),
    "cyclic function": lambda s, o, **k: s.CyclicLR(o, 0.01, 0.5, 2, scale_fn=lambda cycle: 1 / cycle, **k),
}
COMPOUND = {
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=2), s.CosineAnnealingLR(o, 6), s.ConstantLR(o, 0.5, 2)], [2, 7]
    ),
    "sequential functions": lambda s, o: s.SequentialLR(
        o, [s.LambdaLR(o, lambda e: (e + 1) / 8), s.MultiplicativeLR(o, lambda e: 0.9)], [4]
    ),
    "chained": lambda s, o: s.ChainedScheduler([s.LinearLR(o), s.CosineAnnealingLR(o, 20), s.StepLR(o, 2)]),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1, factor=0.5, cooldown=1, min_lr=[0.03, 0]),
    "plateau of a score": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.1, 0, 0.3, "abs", eps=1e-4),
}
EVERY = SCHEDULES | COMPOUND


def make_optimizer(framework, name="Adam"):
    first, second = (framework.ones(2, requires_grad=True) for _ in range(2))
    options = {"momentum": 0.9} if name == "SGD" else {}
    return getattr(framework.optim, name)([{"params": [first]}, {"params": [second], "lr": 0.02}], lr=0.1, **options)


def advance(optimizer, scheduler, steps):
    """Train on, and return the rates, momenta and weights at each step."""
    seen = []
    for step in steps:
        for group in optimizer.param_groups:
            (param,) = group["params"]
            param.grad = param.detach() - step
            seen.append([group["lr"], group.get("momentum") or group["betas"][0], param.tolist()[0]])
        optimizer.step()
        scheduler.step(*[abs(step - 2.0) % 5] * (type(scheduler).__name__ == "ReduceLROnPlateau"))
        assert scheduler.get_last_lr() == [group["lr"] for group in optimizer.param_groups]
    return np.array(seen)


@pytest.mark.parametrize("algorithm", ["SGD", "Adam"])
@pytest.mark.parametrize("name", EVERY)
def test_rates_match_pytorch(name, algorithm):
    torch = pytest.importorskip("torch")
    results = []
    for framework in (microdl, torch):
        optimizer = make_optimizer(framework, algorithm)
        scheduler = EVERY[name](framework.optim.lr_scheduler, optimizer)
        seen = advance(optimizer, scheduler, range(6))
        optimizer.param_groups[0]["lr"] *= 0.7  # some schedules carry on from a rate set by hand, some do not
        results.append(
            (
                np.vstack([seen, advance(optimizer, scheduler, range(6, STEPS))]),
                scheduler.last_epoch if name != "chained" else 0,
            )
        )
    np.testing.assert_allclose(results[0][0][:, :2], results[1][0][:, :2], rtol=1e-10, atol=1e-15)
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize("name", lr_scheduler.__all__)
def test_signature_matches_pytorch(name):
    torch = pytest.importorskip("torch")
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (lr_scheduler, torch.optim.lr_scheduler))
    assert [(p.name, p.default) for p in ours.parameters.values()] == [
        (p.name, p.default) for p in theirs.parameters.values()
    ]


def interrupted(name, folder):
    """The last steps of a whole run, and a fresh optimizer with what was saved before them."""
    optimizer, fresh = make_optimizer(microdl), make_optimizer(microdl)
    scheduler = EVERY[name](lr_scheduler, optimizer)
    advance(optimizer, scheduler, range(3))
    microdl.save([optimizer.state_dict(), scheduler.state_dict()], folder / "state")
    for group, fresh_group in zip(optimizer.param_groups, fresh.param_groups, strict=True):
        fresh_group["params"][0].data.copy_(group["params"][0].data)
    return advance(optimizer, scheduler, range(3, STEPS)), fresh, *microdl.load(folder / "state")


@pytest.mark.parametrize("optimizer_first", [True, False])
@pytest.mark.parametrize("name", EVERY)
def test_resuming_keeps_the_schedule_in_either_order(name, optimizer_first, tmp_path):
    expected, optimizer, optimizer_state, scheduler_state = interrupted(name, tmp_path)
    if optimizer_first:
        optimizer.load_state_dict(optimizer_state)
    scheduler = EVERY[name](lr_scheduler, optimizer)
    scheduler.load_state_dict(scheduler_state)
    if not optimizer_first:
        optimizer.load_state_dict(optimizer_state)
    np.testing.assert_array_equal(advance(optimizer, scheduler, range(3, STEPS)), expected)


@pytest.mark.parametrize("name", SCHEDULES)
def test_resuming_with_last_epoch(name, tmp_path):
    expected, optimizer, optimizer_state, _ = interrupted(name, tmp_path)
    optimizer.load_state_dict(optimizer_state)
    scheduler = SCHEDULES[name](lr_scheduler, optimizer, last_epoch=2)
    np.testing.assert_allclose(advance(optimizer, scheduler, range(3, STEPS)), expected, rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize(
    ("name", "epoch", "rate"),
    [("step", 7, 0.025), ("cosine", 2, 0.0505), ("restarts", 5.5, 0.05 + 0.05 * np.cos(np.pi * 1.5 / 4))],
)
def test_jumping_to_an_epoch(name, epoch, rate):
    scheduler = SCHEDULES[name](lr_scheduler, make_optimizer(microdl))
    scheduler.step(epoch)
    assert scheduler.get_last_lr()[0] == pytest.approx(rate)


def test_a_users_own_schedule():
    class Warmup(lr_scheduler._LRScheduler):
        def __init__(self, optimizer, steps):
            self.steps = steps
            super().__init__(optimizer)

        def get_lr(self):
            return [base * min(1, self.last_epoch / self.steps) for base in self.base_lrs]

    optimizer = make_optimizer(microdl)
    assert advance(optimizer, Warmup(optimizer, 2), range(4))[::2, 0].tolist() == [0, 0.05, 0.1, 0.1]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda s, o: s.StepLR([], 1), TypeError, "needs an Optimizer, got list"),
        (lambda s, o: s.StepLR(o, 1, last_epoch=3), KeyError, "initial_lr"),
        (lambda s, o: s.OneCycleLR(o, 1.0, epochs=3), ValueError, "total_steps"),
        (lambda s, o: s.OneCycleLR(o, [1.0], 5), ValueError, "each of the 2 parameter groups, got 1"),
        (lambda s, o: s.OneCycleLR(o, 1.0, 5).step(6), ValueError, "6 times, but total_steps is 5"),
        (lambda s, o: s.OneCycleLR(microdl.optim.Adagrad(o.param_groups[0]["params"]), 1, 5), ValueError, "momentum"),
        (lambda s, o: s.SequentialLR(o, [s.LinearLR(o)], [1]), ValueError, "0 milestones"),
        (lambda s, o: s.SequentialLR(o, [s.ReduceLROnPlateau(o)], []), ValueError, "needs a metric"),
        (lambda s, o: s.ReduceLROnPlateau(o, "least"), ValueError, "'min', 'max', got 'least'"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(lr_scheduler, make_optimizer(microdl))


def test_a_subclass_may_ask_whether_step_is_calling():
    class Halving(microdl.optim.lr_scheduler._LRScheduler):
        def get_lr(self):
            return [base / 2**self.last_epoch for base in self.base_lrs if self._get_lr_called_within_step]

    scheduler = Halving(microdl.optim.SGD([microdl.ones(1)], lr=1))
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("CosineAnnealingWarmRestarts", (3,)),
        ("CosineAnnealingLR", (2,)),
        ("StepLR", (2,)),
        ("LambdaLR", (lambda epoch: 1 / (epoch + 1),)),
        ("MultiplicativeLR", (lambda epoch: 0.9,)),
        ("OneCycleLR", (1.0, 10)),
        ("CyclicLR", (0.1, 1.0, 3)),
    ],
)
def test_a_group_added_later_joins_the_schedule(name, args):
    optimizer = microdl.optim.SGD([microdl.ones(1)], 0.5, momentum=0.9)
    scheduler = getattr(microdl.optim.lr_scheduler, name)(optimizer, *args)
    optimizer.add_param_group({"params": [microdl.ones(1)]})
    for _ in range(5):
        scheduler.step()
        old, new = ((group["lr"], group["momentum"]) for group in optimizer.param_groups)
        assert new == old


def test_an_added_group_that_has_no_schedule_is_refused():
    optimizer = microdl.optim.SGD([{"params": [microdl.ones(1)]} for _ in range(2)], 0.5)
    scheduler = microdl.optim.lr_scheduler.LambdaLR(optimizer, [lambda epoch: 1, lambda epoch: 2])
    optimizer.add_param_group({"params": [microdl.ones(1)]})
    with pytest.raises(ValueError, match="different lr_lambda for each group"):
        scheduler.step()
