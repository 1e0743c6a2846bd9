"""Samplers: the order in which a dataset's indices are visited."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from microdl._ops.random import Generator
from microdl._tensor import Tensor
from microdl.utils.data._seeding import numpy_generator

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

_Index = TypeVar("_Index", covariant=True)


class Sampler(Generic[_Index]):
    """An iterable of indices. Subclasses define `__iter__`, and `__len__` if the loader is to have a length."""

    def __init__(self, data_source: Sized | None = None) -> None:
        """Older subclasses pass their dataset up; it is not used."""

    def __iter__(self) -> Iterator[_Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class RandomSampler(Sampler[int]):
    """`num_samples` indices (by default, as many as there are) in a new random order each time."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source = data_source
        self.replacement = replacement
        self.generator = generator
        self._num_samples = num_samples
        if len(data_source) == 0:
            raise ValueError(f"cannot shuffle an empty dataset: this {type(data_source).__name__} has no samples")
        _check_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices one pass yields."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        stream, size = numpy_generator(self.generator), len(self.data_source)
        if self.replacement:
            return iter(stream.integers(size, size=len(self)).tolist())
        rounds = [stream.permutation(size) for _ in range(0, len(self), size)]
        return iter(np.concatenate(rounds)[: len(self)].tolist())


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new random order each time."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices = indices
        self.generator = generator

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        order = numpy_generator(self.generator).permutation(len(self)).tolist()
        return (self.indices[position] for position in order)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn with a chance in proportion to its weight."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        _check_count("num_samples", num_samples)
        self.weights = np.array(weights.tolist() if isinstance(weights, Tensor) else weights, np.float64)
        if self.weights.ndim != 1 or (self.weights < 0).any() or not 0 < self.weights.sum() < np.inf:
            raise ValueError(
                f"weights must be one row of finite numbers, none negative and not all zero: {self.weights}"
            )
        self.num_samples = num_samples
        self.replacement = replacement
        self.generator = generator

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        chances = self.weights / self.weights.sum()
        return iter(numpy_generator(self.generator).choice(len(chances), len(self), self.replacement, chances).tolist())


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`. The last list is shorter, or dropped with `drop_last`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        _check_count("batch_size", batch_size)
        self.sampler: Any = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __len__(self) -> int:
        full, rest = divmod(len(self.sampler), self.batch_size)
        return full + 1 if rest and not self.drop_last else full

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self.sampler)
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
