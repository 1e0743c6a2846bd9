"""Tensors of random numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from microdl import _dtype
from microdl._device import CPU
from microdl._engine import is_tensor, relaid, values_of
from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import LikeOptions, Options, build, like, made_like, sizes_of
from microdl._ops.random import Generator, default_generator
from microdl._size import Shape, broadcast, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "bernoulli", "multinomial", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm",
]  # fmt: skip


def _stream(generator: Generator | None) -> np.random.Generator:
    return (generator or default_generator)._numpy


def _floats(name: str, shape: Shape, draw: Callable[..., np.ndarray], options: Options) -> Tensor:
    def make(xp: Any, dtype: np.dtype[Any]) -> np.ndarray:
        if not _dtype.from_numpy_dtype(dtype).is_floating_point:
            raise DTypeError(f"{name} needs a floating-point dtype, got {dtype}")
        values = draw(shape, np.float64 if dtype == np.float64 else np.float32)
        if name == "rand" and dtype.itemsize == 2:  # rounding must not reach 1
            values = np.minimum(values, 1 - _dtype.finfo(_dtype.from_numpy_dtype(dtype)).eps / 2)
        return np.asarray(values, dtype)

    return build(name, shape, make, **options)


def _normals(stream: np.random.Generator, shape: Shape, dtype: Any) -> np.ndarray:
    if dtype is np.float32:
        return CPU.kernels["standard_normal"](stream.bit_generator, shape)
    return stream.standard_normal(shape)


def rand(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Uniform numbers in [0, 1)."""
    return _floats("rand", sizes_of("rand", sizes, size), _stream(generator).random, options)


def randn(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Standard normal numbers."""
    return _floats("randn", sizes_of("randn", sizes, size), functools.partial(_normals, _stream(generator)), options)


def randint(
    *args: Any,
    low: int = 0,
    high: int | None = None,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high), called as `randint([low,] high, size)`."""
    given = [*args, *(each for each in (high, size) if each is not None)]
    if len(given) not in (2, 3):
        raise TypeError(f"randint needs ([low,] high, size), got {tuple(given)}")
    (start, stop), shape = integers("randint", [low, *given][-3:-1]), integers("randint", given[-1:])
    if start >= stop:
        raise ShapeError(f"randint needs low < high, got {start} and {stop}")
    draw = _stream(generator).integers
    return build("randint", shape, lambda xp, dtype: draw(start, stop, shape).astype(dtype), _dtype.int64, **options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n`, shuffled."""
    shape, draw = integers("randperm", (n,)), _stream(generator).permutation
    return build("randperm", shape, lambda xp, dtype: draw(*shape).astype(dtype), _dtype.int64, **options)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]) -> Tensor:
    """`rand` with the shape, dtype, device and memory order of `input`."""
    return made_like("rand_like", input, functools.partial(rand, generator=generator), options)


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]) -> Tensor:
    """`randn` with the shape, dtype, device and memory order of `input`."""
    return made_like("randn_like", input, functools.partial(randn, generator=generator), options)


def randint_like(input: Tensor, *bounds: int, **options: Any) -> Tensor:
    """`randint` with the shape, dtype, device and memory order of `input`, as `randint_like(input, [low,] high)`."""
    return made_like("randint_like", input, lambda size, **chosen: randint(*bounds, size=size, **chosen), options)


def normal(
    mean: Tensor | float = 0.0, std: Tensor | float = 1.0, size: Sequence[int] | None = None, **options: Any
) -> Tensor:
    """Normal numbers. `mean` and `std` may be tensors; if neither is, give a `size`."""
    if not is_tensor(std) and std < 0:
        raise ShapeError(f"normal needs a std of at least 0, got {std}")
    if tensors := [each for each in (mean, std) if is_tensor(each)]:
        size, options = broadcast("normal", *(each._array.shape for each in tensors)), like(tensors[0], options)
    elif size is None:
        raise TypeError("normal needs a size when mean and std are both numbers")
    requires_grad = options.pop("requires_grad", False)
    return relaid((randn(size, **options) * std + mean).detach()).requires_grad_(requires_grad)


def bernoulli(input: Tensor, p: Tensor | float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones with the probabilities in `input` (or `p`, in the shape of `input`), and otherwise zeros."""
    chance = input if p is None else p
    values = np.asarray(values_of(chance) if is_tensor(chance) else chance)
    if not np.all((values >= 0) & (values <= 1)):
        raise ShapeError(f"bernoulli needs probabilities in [0, 1], got {values.min()} to {values.max()}")
    return relaid((rand(input.shape, device=input.device, generator=generator) < chance).to(input.dtype))


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to the weights in each row."""
    weights = np.atleast_2d(values_of(input)).astype(np.float64)
    if input.ndim not in (1, 2) or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any(-1).all():
        raise ShapeError("multinomial needs a vector or matrix of finite weights, none negative and some positive")
    stream, weights = _stream(generator), weights / weights.max(1, keepdims=True, initial=0)  # to keep sums in range
    if replacement or num_samples == 1:
        edges, draws = weights.cumsum(1), stream.random((len(weights), num_samples))
        rows = [edge.searchsorted(draw * edge[-1], "right") for edge, draw in zip(edges, draws, strict=True)]
    else:
        rows = [stream.choice(len(row), num_samples, False, row / row.sum()) for row in weights]
    shape = (*input.shape[:-1], num_samples)
    return build("multinomial", shape, lambda xp, dtype: np.reshape(rows, shape), _dtype.int64, device=input.device)


def uniform_(input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with uniform numbers in [a, b)."""
    if a > b:
        raise ShapeError(f"uniform_ needs its lower bound first, got {a} and {b}")
    return input.copy_(rand_like(input, generator=generator).mul_(b - a).add_(a))


def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with normal numbers."""
    return input.copy_(normal(mean, std, input.shape, **like(input, {"generator": generator})))


def bernoulli_(input: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones at probability `p`, and otherwise zeros."""
    return input.copy_(bernoulli(input, p, generator=generator))


def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential numbers of rate `lambd`."""
    if lambd <= 0:
        raise ShapeError(f"exponential_ needs a positive lambd, got {lambd}")
    return input.copy_((-rand_like(input, generator=generator)).log1p() / -lambd)


def random_(input: Tensor, *bounds: int, to: int | None = None, generator: Generator | None = None) -> Tensor:
    """Fill with uniform integers, as `random_([from,] to)`; by default from 0 to the largest that the dtype holds."""
    if to is None and not bounds:
        if input.is_floating_point():
            to = int(2 / _dtype.finfo(input.dtype).eps) + 1
        else:
            to = 2 if input.dtype is _dtype.bool else _dtype.iinfo(input.dtype).max + 1
    return input.copy_(randint(*bounds, high=to, size=input.shape, generator=generator))
