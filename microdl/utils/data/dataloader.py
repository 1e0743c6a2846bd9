"""The DataLoader: sampling, fetching and collating, in this process or ahead of it in workers.

An epoch is a pure function of a seed and the epoch's number. Its order is drawn under one derived seed and each batch
is loaded under another, so the batches do not depend on the number of workers, and an epoch can start at any of them.
"""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import count, islice, repeat
from typing import Any, Generic, NamedTuple, TypeVar, cast

from microdl._ops import random as _random
from microdl.distributed._job import World, adopt, connected_place
from microdl.utils.data._collate import Columns, default_collate, default_convert, fetch
from microdl.utils.data._seeding import derive_seed, numpy_generator, seeded
from microdl.utils.data._workers import Failure, Pool, WorkerInfo, get_worker_info
from microdl.utils.data.dataset import Dataset, IterableDataset
from microdl.utils.data.distributed import DistributedSampler
from microdl.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

__all__ = ["DataLoader", "default_collate"]

_Sample = TypeVar("_Sample", covariant=True)

# Seeding costs about as much as loading a small batch, so a sampler is read this many batches at a time.
_SAMPLER_READ_AHEAD = 64
_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


class _Epoch(NamedTuple):
    """One rank's pass over the data."""

    seed: int
    number: int = 0
    rank: int = 0
    ranks: int = 1
    resumable: bool = False  # its order must be the same on every rank, and when it is read again

    def seed_for(self, purpose: str, *position: int) -> int:
        """The seed of one piece of the epoch."""
        return derive_seed(purpose, self.seed, self.number, *position)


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
        num_workers: processes that load ahead. The batches are the same for any number, but each worker reads its own
            copy of an `IterableDataset`, which should take its share by `get_worker_info`.
        collate_fn: joins a list of samples into a batch; by default, `default_collate`.
        drop_last: leave out a last batch that is short.
        timeout: seconds to wait for a worker's batch; 0 waits for ever.
        worker_init_fn: called in each new worker with its number.
        multiprocessing_context: how workers start: "fork", "spawn", "forkserver" or such a context.
        generator: gives each epoch its seed; by default, the generator that `manual_seed` sets.
        prefetch_factor: batches that each worker loads ahead; by default 2.
        persistent_workers: keep the workers, and so their copies of the dataset, from one epoch to the next.
        in_order: False yields whichever worker's batch is ready first.

    `pin_memory` and `pin_memory_device` have no effect.
    """

    __initialized = False  # subclasses written for PyTorch clear this, to swap their sampler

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

        if isinstance(multiprocessing_context, str):
            import multiprocessing

            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        if not (multiprocessing_context is None or hasattr(multiprocessing_context, "Process")):
            raise TypeError(f"DataLoader: {multiprocessing_context=} must be a start method's name or a context")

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
        self.multiprocessing_context = multiprocessing_context
        self.in_order = in_order
        self.__initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in _FIXED:
            raise ValueError(f"DataLoader: {name} cannot be changed once the loader is built; make a new one")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_idle_pool"}

    def __len__(self) -> int:
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self, self._parts(_Epoch(self._draw_seed())))

    # The Trainer's interface. It keeps the position (seed, epoch, step) itself, and so can resume anywhere.

    def _draw_seed(self) -> int:
        return int(numpy_generator(self.generator or self._sampler_generator).integers(2**63))

    def _steps(
        self, seed: int, epoch: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Part, None, None]:
        """This rank's part of each step from `start` on. The ranks together take `ranks` batches in a step."""
        if hasattr(self._index_sampler, "set_epoch"):
            self._index_sampler.set_epoch(epoch)
        with closing(self._parts(_Epoch(seed, epoch, rank, ranks, resumable=True), start)) as parts:
            yield from map(_unless_failed, parts)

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

    def _sample(self, epoch: _Epoch, worker: int) -> Iterator[list[Any]]:
        """The keys of each batch. Samplers may be endless, so they are read a stretch at a time."""
        batches = None
        stretch_length = 1 if isinstance(self.dataset, IterableDataset) else _SAMPLER_READ_AHEAD
        for number in count():
            with seeded(epoch.seed_for("order", number) + worker, self._sampler_generator, epoch.resumable):
                if batches is None:
                    batches = (
                        ([key] for key in self.sampler) if self.batch_sampler is None else iter(self.batch_sampler)
                    )
                stretch = [list(keys) for keys in islice(batches, stretch_length)]
            yield from stretch
            if len(stretch) < stretch_length:
                return

    def _tasks(self, epoch: _Epoch, worker: int = 0) -> Iterator[_Task]:
        batches = self._sample(epoch, worker)
        already_split = isinstance(self._index_sampler, DistributedSampler)
        parts, part = (1, 0) if already_split else (epoch.ranks, epoch.rank)
        for step in count():
            group = list(islice(batches, parts))
            if not group or (self.drop_last and len(group) < parts):
                return
            keys = [key for batch in group for key in batch]
            size, extra = divmod(len(keys), parts)
            first, end = (index * size + min(index, extra) for index in (part, part + 1))
            yield _Task(epoch.seed_for("batch", step, epoch.rank) + worker, keys[first:end])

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

    def _parts(self, epoch: _Epoch, start: int = 0) -> Generator[Part | Failure, None, None]:
        """The epoch's steps from `start` on. A batch that fails to load does not end it."""
        if self.num_workers:
            return self._parts_from_workers(epoch, start)
        return (self._attempt(task) for task in islice(self._tasks(epoch), start, None))

    def _attempt(self, task: _Task) -> Part | Failure:
        try:
            return self._load(task)
        except Exception as error:
            return Failure(error)

    def _parts_from_workers(self, epoch: _Epoch, start: int) -> Generator[Part | Failure, None, None]:
        streamed = isinstance(self.dataset, IterableDataset)
        pool = vars(self).pop("_idle_pool", None)  # a second loop at the same time finds none, and starts its own
        if pool is None or (pool.owner, len(pool.workers)) != (os.getpid(), self.num_workers):
            pool = self._new_pool(epoch)
        tasks = repeat((pool.round, epoch)) if streamed else islice(self._tasks(epoch), start, None)
        try:
            answers = pool.answers(
                tasks, self.prefetch_factor or 2, self.timeout or None, self.in_order or epoch.resumable
            )
            yield from islice(answers, start if streamed else 0, None)
        finally:
            if self.persistent_workers and pool.is_sound:
                self._idle_pool = pool
            else:
                pool.stop()

    def _new_pool(self, epoch: _Epoch) -> Pool:
        # Workers get a plain loader with no sampler, since a subclass or a sampler might not pickle.
        plain = DataLoader(
            self.dataset, None if self.batch_sampler is None else self.batch_size or 1, collate_fn=self.collate_fn,
            drop_last=self.drop_last, worker_init_fn=self.worker_init_fn,
        )  # fmt: skip
        # As in PyTorch the seeds are consecutive, so that a dataset can tell the one that all workers share.
        seed, workers = epoch.seed_for("order", 0), self.num_workers
        infos = [WorkerInfo(number, workers, seed + number, self.dataset) for number in range(workers)]
        return Pool(partial(_Server, plain, connected_place()), infos, self.multiprocessing_context)


class _Server:
    """A worker's side of a loader. A task is a batch's indices, or for a stream the epoch whose next batch is due."""

    def __init__(self, loader: DataLoader[Any], place: World | None) -> None:
        adopt(place)
        self.loader, self.info = loader, cast(WorkerInfo, get_worker_info())
        self.reading: Any = None
        if loader.worker_init_fn is not None:
            with seeded(self.info.seed):
                loader.worker_init_fn(self.info.id)

    def __call__(self, task: Any) -> Part | None:
        if not isinstance(task, _Task):
            if task != self.reading:
                self.reading, self.tasks = task, self.loader._tasks(task[1], self.info.id)
            task = next(self.tasks, None)
        return task and self.loader._load(task)


class _Batches:
    """A loader's iterator. After an exception, it goes on with the next batch."""

    def __init__(self, loader: DataLoader[Any], parts: Iterator[Part | Failure]) -> None:
        self._loader, self._parts = loader, parts

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return _unless_failed(next(self._parts)).batch

    def __len__(self) -> int:
        return len(self._loader)


def _unless_failed(part: Part | Failure) -> Part:
    if not isinstance(part, Failure):
        return part
    if isinstance(part.error, StopIteration):  # which would quietly end the caller's loop
        raise RuntimeError("DataLoader: loading a batch raised StopIteration") from part.error
    try:
        raise part.error
    finally:
        del part  # or the traceback would hold itself, and the workers with it, until the next collection
