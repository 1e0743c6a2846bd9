"""Controls for the CPU kernels: the convolution algorithm and the pool of large buffers."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from microdl._engine.state import Observer, observing
from microdl._kernels.cpu import convolution, pool, runtime
from microdl._tensor import Tensor

__all__ = ["conv_algorithms", "empty_pool", "force_direct", "get_cpu_capability", "pool_usage", "set_pool_limit"]


def get_cpu_capability() -> str:
    """The instruction set in use, under PyTorch's names: "DEFAULT", "AVX2" or "AVX512"."""
    return runtime.get_isa().replace("baseline", "default").replace("amx", "avx512").upper()


class force_direct:
    """Use only the direct algorithm, in every thread: from now on or, in a `with` statement, until the block ends."""

    def __init__(self, mode: bool = True) -> None:
        self._previous, convolution.force_direct = convolution.force_direct, bool(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        convolution.force_direct = self._previous


def conv_algorithms(layer: Callable[[Tensor], object], input: Tensor) -> dict[str, str]:
    """The algorithms for "forward", "input_grad" and "weight_grad" of the first convolution in `layer(input)`.

    The call is stopped when it reaches that convolution.
    """
    found: dict[str, str] = {}

    class Reached(BaseException):
        pass

    class Finder(Observer):
        def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
            if op.name not in ("conv", "conv_input_grad"):
                return proceed()
            source, *_, geometry = args
            # A transposed convolution's forward pass is a plain one's input gradient, and the other way round.
            passes = convolution.PASSES if op.name == "conv" else ("input_grad", "forward", "weight_grad")
            for role, name in zip(convolution.PASSES, passes, strict=True):
                found[role] = convolution.conv_algorithm(geometry, source._array.dtype, name)
            raise Reached

    with contextlib.suppress(Reached), observing(Finder()):
        layer(input)
        raise ValueError(f"conv_algorithms needs a layer that applies a convolution, got {layer!r}")
    return found


class _PoolUsage(NamedTuple):
    in_use: int
    idle: int
    limit: int


def pool_usage() -> _PoolUsage:
    """The pool's bytes: `in_use` by tensors, `idle` and waiting for reuse, and the `limit` on the idle ones."""
    return _PoolUsage(*pool.usage())


def empty_pool() -> None:
    """Free the pool's idle buffers."""
    pool.clear()


def set_pool_limit(size: int) -> None:
    """Keep at most `size` bytes of idle buffers, however many a step needs. Zero turns the pool off."""
    if operator.index(size) < 0:
        raise ValueError(f"set_pool_limit needs a number of bytes, at least 0, got {size}")
    pool.set_limit(size)
