"""Running a piece of loading under its own seed, so that its randomness depends on its position and nothing else."""

import hashlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from microdl._ops.random import Generator, default_generator, get_rng_state, private_stream, set_rng_state
from microdl.utils.data._workers import get_worker_info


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
def seeded(seed: int, generator: Generator | None = None, insist: bool = False) -> Iterator[None]:
    """Seed the global generators and one more for the block, then put back the states they had.

    Other threads share the global ones, and would then draw the same numbers twice. So those are left alone if such a
    thread might draw, unless the main thread `insist`s. microdl's is then replaced for this thread only.
    """
    this = threading.current_thread()
    alone = this is threading.main_thread() and (
        insist or all(map(_is_housekeeping, {*threading.enumerate()} - {this}))
    )
    with ExitStack() as restoring:
        sources = [*_global_generators()] if alone or get_worker_info() else []
        if not sources:
            restoring.enter_context(private_stream(seed))
        sources += [(each.get_state, each.set_state, each.manual_seed) for each in [generator] if each is not None]
        for get_state, set_state, set_seed in sources:
            restoring.callback(set_state, get_state())
            set_seed(seed)
        if get_worker_info():
            _seed_for_good(seed)
        yield


def _global_generators() -> Iterator[tuple[Callable[..., Any], ...]]:
    """For each one that is loaded, the functions that get its state, set its state and seed it."""
    yield get_rng_state, set_rng_state, default_generator.manual_seed
    yield np.random.get_state, np.random.set_state, lambda seed: np.random.seed(seed % 2**32)
    yield random.getstate, random.setstate, random.seed
    # torchvision's transforms draw from PyTorch's. `torch` may also be an alias of microdl.
    if (theirs := getattr(sys.modules.get("torch"), "default_generator", default_generator)) is not default_generator:
        yield theirs.get_state, theirs.set_state, theirs.manual_seed


def _seed_for_good(seed: int) -> None:
    """Seed the generators whose states cannot be put back, which only a worker may do."""
    for module, function in (("cv2", "setRNGSeed"), ("imgaug", "seed")):
        if set_seed := getattr(sys.modules.get(module), function, None):
            set_seed(seed % 2**31)


def _is_housekeeping(thread: threading.Thread) -> bool:
    """Whether it is a library's daemon, such as a progress bar's or a notebook's, and so draws no random numbers."""
    module = getattr(getattr(thread, "_target", None) or type(thread), "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = (
        "site-packages" in file or "dist-packages" in file or module.startswith(("microdl.", "multiprocessing.queues"))
    )
    return thread.daemon and (installed or isinstance(thread, threading._DummyThread))
