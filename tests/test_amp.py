import math

import numpy as np
import pytest

import microdl


def run(framework, clip):
    weights = [framework.ones(2, requires_grad=True) for _ in range(2)]
    optimizers = [framework.optim.SGD([each], 0.1, momentum=0.5) for each in weights]
    scaler, seen = framework.amp.GradScaler("cpu", growth_interval=2), []
    for factors in [(1, 2), (math.nan, 1), (1, 1), (3, 1), (1, 1e36), (2, 2), (1, 1)]:
        for optimizer in optimizers:
            optimizer.zero_grad()
        scaler.scale(sum((each**2).sum() * factor for each, factor in zip(weights, factors, strict=True))).backward()
        if clip:
            scaler.unscale_(optimizers[0])
            framework.nn.utils.clip_grad_value_(weights[:1], 1.0)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        seen.append([*weights[0].tolist(), *weights[1].tolist(), scaler.get_scale()])
    return seen, scaler.state_dict()


@pytest.mark.parametrize("clip", [False, True])
def test_steps_and_scales_are_pytorchs(clip):
    (ours, our_state), (theirs, their_state) = run(microdl, clip), run(pytest.importorskip("torch"), clip)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    assert our_state == their_state


@pytest.mark.parametrize(("options", "skips"), [({"device": "cpu"}, True), ({}, True), ({"enabled": False}, False)])
def test_a_step_with_infinite_gradients_is_skipped(options, skips):
    weight, scaler = microdl.ones(1, requires_grad=True), microdl.amp.GradScaler(**options)
    scaler.scale(weight * math.inf).backward()
    scaler.step(microdl.optim.SGD([weight], 0.1))
    assert weight.item() == (1 if skips else -math.inf)


def test_the_state_is_restored_and_an_empty_one_is_accepted():
    scaler, saved = microdl.amp.GradScaler("cpu"), microdl.amp.GradScaler("cpu", 8.0).state_dict()
    scaler.load_state_dict(saved)
    scaler.load_state_dict({})
    assert scaler.get_scale() == 8
