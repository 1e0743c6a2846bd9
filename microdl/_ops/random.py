"""Random number generators. Every draw is made on the host, so a seed means the same on every device."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl._device import CPU, DeviceLike
from microdl._device import device as Device
from microdl._engine import values_of, wrap
from microdl._errors import ShapeError

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]

_STATE_FIELDS, _FIELD_BYTES = 5, 16
_thread = threading.local()  # its `fields`, while a block has the default generator to itself


def _field(name: str) -> Any:
    def fields(generator: Generator) -> dict[str, Any]:
        own = getattr(_thread, "fields", None)
        return own if own is not None and generator is default_generator else vars(generator)

    return property(lambda self: fields(self)[name], lambda self, value: fields(self).__setitem__(name, value))


class Generator:
    """A stream of random numbers (PCG64). The stream is microdl's own, not PyTorch's."""

    _seed, _stream = _field("_seed"), _field("_stream")

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = Device(device)
        self.manual_seed(0)

    @property
    def _numpy(self) -> np.random.Generator:
        if self._stream is None:  # numpy.random is slow to import
            self._stream = np.random.Generator(np.random.PCG64(self._seed))
        return self._stream

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream from `seed`."""
        self._seed = operator.index(seed) % 2**64
        self._stream = None
        return self

    def seed(self) -> int:
        """Restart the stream from an unpredictable seed, and return that."""
        return self.manual_seed(int.from_bytes(os.urandom(7)))._seed

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self._seed

    def get_state(self) -> Tensor:
        """The position in the stream, as a uint8 tensor."""
        state = self._numpy.bit_generator.state
        fields = self._seed, state["state"]["state"], state["state"]["inc"], state["has_uint32"], state["uinteger"]
        data = b"".join(field.to_bytes(_FIELD_BYTES, "little") for field in fields)
        return wrap(np.frombuffer(data, np.uint8).copy(), CPU)

    def set_state(self, new_state: Tensor) -> Generator:
        """Go back to a position from `get_state`."""
        data = values_of(new_state).tobytes()
        if len(data) != _STATE_FIELDS * _FIELD_BYTES:
            raise ShapeError(f"set_state needs the {_STATE_FIELDS * _FIELD_BYTES} bytes of get_state, got {len(data)}")
        fields = (int.from_bytes(data[at : at + _FIELD_BYTES], "little") for at in range(0, len(data), _FIELD_BYTES))
        self._seed, position, increment, has_spare, spare = fields
        self._numpy.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": position, "inc": increment},
            "has_uint32": has_spare,
            "uinteger": spare,
        }
        return self


default_generator = Generator()
default_generator.seed()


@contextmanager
def private_stream(seed: int) -> Iterator[None]:
    """For this thread and this block alone, the default generator is a new stream from `seed`."""
    outer, _thread.fields = getattr(_thread, "fields", None), {"_seed": seed, "_stream": None}
    try:
        yield
    finally:
        _thread.fields = outer


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, so that a run repeats."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Give the default generator an unpredictable seed, and return that."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed of the default generator."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The state of the default generator."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Restore the state of the default generator."""
    default_generator.set_state(new_state)
