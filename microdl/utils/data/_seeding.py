"""Running a piece of loading under its own seed, so that its randomness depends on its position and nothing else."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from microdl._ops.random import Generator, default_generator, get_rng_state, set_rng_state


def numpy_generator(generator: Generator | None = None) -> np.random.Generator:
    """The stream behind `generator`, or behind the default one that `manual_seed` sets."""
    return (generator or default_generator)._numpy


def derive_seed(*position: object) -> int:
    """A 63-bit seed that is unrelated to that of any other position."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=8).digest()) >> 1


def random_state() -> dict[str, Any]:
    """The states of microdl's, NumPy's and Python's global generators."""
    return {"microdl": get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}


def set_random_state(state: dict[str, Any]) -> None:
    """Put back what `random_state` gave."""
    set_rng_state(state["microdl"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


@contextmanager
def seeded(seed: int, generator: Generator | None = None) -> Iterator[None]:
    """Seed the global generators and one more for the block, then put back the states they had."""
    before = random_state()
    own_before = None if generator is None else generator.get_state()
    try:
        for each in filter(None, (default_generator, generator)):
            each.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        set_random_state(before)
        if generator is not None and own_before is not None:
            generator.set_state(own_before)
