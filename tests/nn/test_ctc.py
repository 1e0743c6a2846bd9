"""Connectionist temporal classification: the formula against every path and PyTorch, and the kernel against it."""

import itertools

import numpy as np
import pytest

import microdl
from microdl import nn
from microdl._kernels.cpu import ctc
from tests.parity import agree

F = nn.functional


@pytest.mark.parametrize("dtype", [microdl.float32, microdl.float64])
@pytest.mark.parametrize("labels", [[], [1], [1, 1], [2, 1, 2], [1, 1, 1]])
def test_the_loss_sums_over_every_path(labels, dtype, device):
    logs, likelihood = microdl.randn(4, 3, dtype=dtype).log_softmax(1), 0
    for path in itertools.product(range(3), repeat=4):
        if [label for label, _ in itertools.groupby(path) if label] == labels:
            likelihood += np.exp(logs.numpy()[range(4), path].sum(dtype="float64"))
    loss = F.ctc_loss(logs.to(device), microdl.tensor(labels, dtype=microdl.long), [4], [len(labels)], reduction="sum")
    assert (-loss).exp().item() == pytest.approx(likelihood, rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("targets", [[[0, 0, 1], [3, -1, 9], [1, 3, 1], [7, 7, 7]], [0, 0, 1, 3, 1, 3, 1]])
def test_it_agrees_with_pytorch(targets, zero_infinity, dtype):
    def program(run):
        logs, labels = run.normal(6, 4, 4).to(getattr(run.fw, dtype)), run.fw.tensor(targets)
        return run.F.ctc_loss(logs, labels, (5, 6, 2, 3), (3, 1, 3, 0), 2, "none", zero_infinity)

    agree(program, 1e-5 if dtype == "float32" else 1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_agrees_with_the_formula(seed):
    rng = np.random.default_rng(seed)
    steps, batch, classes, longest = rng.integers((1, 1, 2, 0), (30, 5, 6, 12)).tolist()
    # Very sure predictions make the likely paths far less so than the unfinished ones.
    scores = microdl.tensor(rng.normal(size=(batch, steps, classes)) * rng.choice([1, 60])).transpose(0, 1)
    targets = microdl.tensor(rng.integers(1, classes, (batch, longest)))
    lengths = rng.integers(0, steps + 1, batch).tolist(), rng.integers(0, longest + 1, batch).tolist()
    results = []
    for dtype in (microdl.float32, microdl.float64):
        logs = scores.log_softmax(2).float().to(dtype).requires_grad_()
        losses = F.ctc_loss(logs, targets, *lengths, reduction="none", zero_infinity=bool(seed % 2))
        losses.backward(microdl.arange(1, batch + 1, dtype=dtype))
        results.append([*losses.tolist(), *logs.grad.flatten().tolist()])
    np.testing.assert_allclose(*results, 1e-5, 1e-5)


def test_a_long_unlikely_target_and_classes_that_are_ruled_out():
    logs = microdl.tensor([0, -50, -50, -microdl.inf]).repeat(400, 3, 1)
    logs[7, 2, 0] = microdl.nan
    targets = microdl.tensor([[1, 2] * 200, [1, 3] * 200, [1, 2] * 200])
    losses = F.ctc_loss(logs, targets, [400] * 3, [400, 2, 2], reduction="none")
    np.testing.assert_allclose(losses.tolist(), [20_000, np.inf, np.nan], 1e-6)
    uniform = microdl.zeros(3000, 1, 2)  # the one label starts and ends at any two of 3001 places
    assert F.ctc_loss(uniform, targets[:1], [3000], [1]).item() == pytest.approx(-np.log(3001 * 1500), 1e-6)


def test_the_kernel_declines_what_is_out_of_range():
    kernel, logs, one = ctc.KERNELS["ctc_loss"], np.zeros((2, 1, 3), "float32"), np.array([1])
    assert kernel(logs, one[None], one, one, 0, False).tolist() == [0]
    for label, steps, count in ((3, 1, 1), (-1, 1, 1), (1, 3, 1), (1, -1, 1), (1, 1, 2), (1, 1, -1)):
        assert kernel(logs, one[None] * label, one * steps, one * count, 0, False) is NotImplemented


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_lengths": [5, 4]}, r"input_lengths to be 2 integers from 0 to 4, got \[5, 4\]"),
        ({"target_lengths": [1]}, "target_lengths to be 2 integers from 0 to 2"),
        ({"target_lengths": [1.0, 1.0]}, "2 integers"),
        ({"targets": microdl.ones(3, dtype=microdl.long)}, "that sum to 3"),
        ({"targets": microdl.full((2, 2), 3)}, "index 3 is out of range"),
        ({"blank": 3}, "a blank among the 3 classes"),
    ],
)
def test_bad_arguments(changes, message):
    good = {"targets": microdl.ones(2, 2, dtype=microdl.long), "input_lengths": [4, 4], "target_lengths": [2, 2]}
    with pytest.raises((RuntimeError, IndexError), match=message):
        F.ctc_loss(microdl.zeros(4, 2, 3), **good | changes)
