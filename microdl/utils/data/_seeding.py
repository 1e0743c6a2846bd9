"""Running a piece of loading under its own seed, so that its randomness depends on its position and nothing else."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from microdl._random import Generator, default_generator


def numpy_generator(generator: Generator | None = None) -> np.random.Generator:
    """The stream behind `generator`, or behind the default one that `manual_seed` sets."""
    return (generator or default_generator)._numpy


def derive_seed(*position: object) -> int:
    """A 63-bit seed that is unrelated to that of any other position."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=8).digest()) >> 1


@contextmanager
def seeded(seed: int, generator: Generator | None = None) -> Iterator[None]:
    """Seed microdl, NumPy, `random` and one more generator for the block, then put back the states they had."""
    generators = [default_generator] if generator is None else [default_generator, generator]
    states = [each.get_state() for each in generators]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        for each in generators:
            each.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
