"""The DataLoader: sampling, fetching and collating, in this process or ahead of it in workers.

An epoch is a pure function of a seed and the epoch's number. Its order is drawn under one derived seed and each batch
is loaded under another, so the batches do not depend on the number of workers, and an epoch can start at any of them.
"""

import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count, islice
from typing import Any, Generic, NamedTuple, TypeVar, cast

from microdl._ops import random as _random
from microdl.utils.data import _workers
from microdl.utils.data._collate import Columns, default_collate, default_convert, fetch
from microdl.utils.data._seeding import derive_seed, numpy_generator, seeded
from microdl.utils.data.dataset import Dataset, IterableDataset
from microdl.utils.data.distributed import DistributedSampler
from microdl.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

__all__ = ["DataLoader", "default_collate"]

_Sample = TypeVar("_Sample", covariant=True)

# Seeding costs about as much as loading a small batch, so a sampler is read this many batches at a time.
_SAMPLER_READ_AHEAD = 64


class _Task(NamedTuple):
    """One rank's part of a step."""

    seed: int
    keys: list[Any]  # indices, or an IterableDataset's samples themselves


class Part(NamedTuple):
    """A loaded task. It is empty, with None for a batch, when the last step has fewer samples than there are ranks."""

    batch: Any
    samples: int


class DataLoader(Generic[_Sample]):
    """An iterable over a dataset in batches.

    Args:
        dataset: anything with `__getitem__` and `__len__`, or an `IterableDataset`.
        batch_size: samples in a batch; None yields single samples.
        shuffle: visit the samples in a new random order each epoch.
        sampler: an iterable of indices, in place of `shuffle`.
        batch_sampler: an iterable of lists of indices, in place of `batch_size`, `shuffle`, `sampler` and `drop_last`.
        num_workers: forked processes that load ahead. The batches are the same for any number.
        collate_fn: joins a list of samples into a batch; by default, `default_collate`.
        drop_last: leave out a last batch that is short.
        timeout: seconds to wait for a worker's batch; 0 waits for ever.
        worker_init_fn: called in each new worker with its number.
        generator: gives each epoch its seed; by default, the generator that `manual_seed` sets.
        prefetch_factor: batches that each worker loads ahead; by default 2.

    `pin_memory`, `pin_memory_device`, `persistent_workers`, `multiprocessing_context` and `in_order` only tune
    PyTorch's speed, and have no effect.
    """

    def __init__(
        self,
        dataset: Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: _random.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if min(num_workers, timeout, prefetch_factor or 0) < 0:
            raise ValueError(f"DataLoader: {num_workers=}, {timeout=} and {prefetch_factor=} must not be negative")
        if isinstance(dataset, IterableDataset) and (shuffle or sampler is not None or batch_sampler is not None):
            raise ValueError("DataLoader: an IterableDataset has its own order, so it takes no shuffle or sampler")
        if sampler is not None and shuffle:
            raise ValueError("DataLoader: sampler and shuffle both set the order; pass only one")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise ValueError("DataLoader: batch_sampler replaces batch_size, shuffle, sampler and drop_last")
        if batch_size is None and drop_last:
            raise ValueError("DataLoader: drop_last needs a batch_size")

        self.dataset = cast(Any, dataset)
        if isinstance(dataset, IterableDataset):
            sampler = dataset
        elif sampler is None:
            sampler = RandomSampler(self.dataset) if shuffle else SequentialSampler(self.dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.generator = generator
        self.num_workers = num_workers
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.prefetch_factor = prefetch_factor
        self.pin_memory = pin_memory
        self.persistent_workers = persistent_workers

    def __len__(self) -> int:
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        seed = self._draw_seed()
        return (part.batch for part in self._load_all(self._tasks(seed, epoch=0, rank=0, ranks=1), seed))

    # The Trainer's interface. It keeps the position (seed, epoch, step) itself, and so can resume anywhere.

    def _draw_seed(self) -> int:
        return int(numpy_generator(self.generator or self._sampler_generator).integers(2**63))

    def _steps(
        self, seed: int, epoch: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Part, None, None]:
        """This rank's part of each step from `start` on. The ranks together take `ranks` batches in a step."""
        if hasattr(self._index_sampler, "set_epoch"):
            self._index_sampler.set_epoch(epoch)
        return self._load_all(islice(self._tasks(seed, epoch, rank, ranks), start, None), seed + epoch)

    def _step_count(self, ranks: int = 1) -> int:
        if isinstance(self._index_sampler, DistributedSampler):
            return len(self)
        return len(self) // ranks if self.drop_last else math.ceil(len(self) / ranks)

    # Sampling

    @property
    def _index_sampler(self) -> Any:
        return getattr(self.batch_sampler, "sampler", self.sampler)

    @property
    def _sampler_generator(self) -> _random.Generator | None:
        generator = getattr(self._index_sampler, "generator", None)
        return generator if isinstance(generator, _random.Generator) else None

    def _sample(self, seed: int, epoch: int) -> Iterator[list[Any]]:
        """The keys of each batch. Samplers may be endless, so they are read a stretch at a time."""
        batches = None
        stretch_length = 1 if isinstance(self.dataset, IterableDataset) else _SAMPLER_READ_AHEAD
        for number in count():
            with seeded(derive_seed("order", seed, epoch, number), self._sampler_generator):
                if batches is None:
                    batches = (
                        ([key] for key in self.sampler) if self.batch_sampler is None else iter(self.batch_sampler)
                    )
                stretch = [list(keys) for keys in islice(batches, stretch_length)]
            yield from stretch
            if len(stretch) < stretch_length:
                return

    def _tasks(self, seed: int, epoch: int, rank: int, ranks: int) -> Iterator[_Task]:
        batches = self._sample(seed, epoch)
        already_split = isinstance(self._index_sampler, DistributedSampler)
        parts, part = (1, 0) if already_split else (ranks, rank)
        for step in count():
            group = list(islice(batches, parts))
            if not group or (self.drop_last and len(group) < parts):
                return
            keys = [key for batch in group for key in batch]
            size, extra = divmod(len(keys), parts)
            first, end = (index * size + min(index, extra) for index in (part, part + 1))
            yield _Task(derive_seed("batch", seed, epoch, step, rank), keys[first:end])

    # Loading

    def _load(self, task: _Task) -> Part:
        with seeded(task.seed):
            batch = self._collated(task.keys) if task.keys else None
        return Part(batch, len(task.keys))

    def _collated(self, keys: list[Any]) -> Any:
        streamed = isinstance(self.dataset, IterableDataset)
        if self.batch_sampler is None:
            return self.collate_fn(keys[0] if streamed else self.dataset[keys[0]])
        samples = keys if streamed else fetch(self.dataset, keys)
        if isinstance(samples, Columns) and self.collate_fn is not default_collate:
            samples = list(samples)
        return self.collate_fn(samples)

    def _load_all(self, tasks: Iterator[_Task], seed: int) -> Generator[Part, None, None]:
        workers = self.num_workers
        if workers and (isinstance(self.dataset, IterableDataset) or not _workers.FORK_IS_SAFE):
            reason = "an IterableDataset is one stream" if _workers.FORK_IS_SAFE else "fork is unsafe on this system"
            warnings.warn(f"DataLoader loads in this process, without workers: {reason}", stacklevel=1)  # shown once
            workers = 0
        if not workers:
            return (self._load(task) for task in tasks)
        infos = [_workers.WorkerInfo(n, workers, derive_seed("worker", seed, n), self.dataset) for n in range(workers)]
        prefetch, timeout = self.prefetch_factor or 2, self.timeout or None
        return _workers.map_in_workers(self._load, tasks, infos, self._start_worker, prefetch, timeout)

    def _start_worker(self, info: _workers.WorkerInfo) -> None:
        if self.worker_init_fn is not None:
            with seeded(info.seed):
                self.worker_init_fn(info.id)
