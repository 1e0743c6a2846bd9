"""A row of the op table."""

import zlib
from typing import NamedTuple

import numpy as np


class Uniform(NamedTuple):
    """A float input drawn from [low, high), for functions with a limited domain."""

    shape: tuple
    low: float
    high: float


def positive(*shape):
    return Uniform(shape, 0.5, 2.0)


def unit(*shape):
    return Uniform(shape, -0.9, 0.9)


class Case:
    """`call(framework, *tensors)` runs under microdl and PyTorch alike; `oracle(*arrays)` is plain float64 NumPy.

    Each input is a shape (normal floats), a Uniform, or an array to use as it is. Float inputs are differentiated.
    `in_pytorch` stands in for `call` where PyTorch spells it differently, and is False where it has no such thing.
    """

    def __init__(self, name, call, oracle, *inputs, in_pytorch=None, needs_values=False):
        self.name, self.call, self.oracle, self.inputs = name, call, oracle, inputs
        self.in_pytorch = call if in_pytorch is None else in_pytorch
        self.needs_values = needs_values  # the result's shape depends on the data

    def generator(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.name} {purpose}".encode()))

    def arrays(self):
        rng = self.generator("inputs")

        def draw(spec):
            if isinstance(spec, np.ndarray):
                return spec.copy()
            values = (
                rng.uniform(spec.low, spec.high, spec.shape) if isinstance(spec, Uniform) else rng.normal(size=spec)
            )
            return np.asarray(values, np.float32).astype(np.float64)  # exact in both precisions

        return [draw(spec) for spec in self.inputs]


def function(name, oracle, *inputs, **options):
    """A row for `framework.name(*tensors, **options)`."""
    return Case(name, lambda fw, *xs: getattr(fw, name)(*xs, **options), oracle, *inputs)


def functional(name, oracle, *inputs, **options):
    """A row for `framework.nn.functional.name(*tensors, **options)`."""
    return Case(name, lambda fw, *xs: getattr(fw.nn.functional, name)(*xs, **options), oracle, *inputs)
