"""Running one program in microdl and in PyTorch, and comparing all that it gives."""

import numpy as np
import pytest

import microdl


class Run:
    """Makes the same float64 tensors and weights in either framework, and remembers them for their gradients."""

    def __init__(self, fw):
        self.fw, self.nn, self.F = fw, fw.nn, fw.nn.functional
        self.rng, self.leaves = np.random.default_rng(0), []

    def leaf(self, values):
        self.leaves.append(self.fw.tensor(np.asarray(values, "float64"), requires_grad=True))
        return self.leaves[-1]

    def normal(self, *shape):
        return self.leaf(self.rng.normal(size=shape))

    def filled(self, module):
        module.double()
        for parameter in module.parameters():
            parameter.data.copy_(self.fw.tensor(self.rng.uniform(-1, 1, tuple(parameter.shape))))
            self.leaves.append(parameter)
        return module


def flattened(value):
    if isinstance(value, dict):
        value = list(value.items())
    return [leaf for item in value for leaf in flattened(item)] if isinstance(value, list | tuple) else [value]


def observe(program, fw):
    run = Run(fw)
    results = flattened(program(run))
    tracked = [each for each in results if getattr(each, "requires_grad", False)]
    if tracked:
        fw.autograd.backward(tracked, [fw.tensor(run.rng.normal(size=each.shape)).to(each.dtype) for each in tracked])
    results += [fw.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in run.leaves]
    return [each.detach().numpy() if fw.is_tensor(each) else each for each in results]


def agree(program, tolerance=1e-9):
    """Check that `program(run)` gives PyTorch's results, and PyTorch's gradients for the run's tensors and weights."""
    theirs, ours = observe(program, pytest.importorskip("torch")), observe(program, microdl)
    assert theirs
    for place, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        if isinstance(expected, np.ndarray):
            np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=f"result {place}", strict=True)
        else:
            assert found == expected
