"""How the Trainer reads data: in epochs that can start at any batch, shared out among the ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from microdl._device import device
from microdl._tensor import Tensor
from microdl.distributed._job import current_job
from microdl.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
)  # fmt: skip
from microdl.utils.data._seeding import derive_seed
from microdl.utils.data.dataloader import Part

WHY_EMPTY = "the dataset has no samples, drop_last left no batch, or an iterator is used up"


class _Stream(IterableDataset[Any]):
    """Any iterable of ready-made batches, as a dataset, so that it is seeded and shared out as a loader's are."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class Feed:
    """A DataLoader, or any other iterable of batches, read from a position: a seed, an epoch and a batch number."""

    def __init__(self, data: Iterable[Any], share: bool, exact: bool = False, ordered: bool = False) -> None:
        """`share` divides the data among the ranks. `exact` takes each sample once, and `ordered` does not shuffle."""
        if isinstance(data, Tensor | Dataset) and not isinstance(data, IterableDataset):
            raise TypeError(f"expected batches, got a {type(data).__name__}: wrap a dataset in a DataLoader")
        job, self.data = current_job(), data
        if isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__:
            loader = _whole(data, ordered) if exact else data
            share = share or (exact and isinstance(_batching(data)[0], DistributedSampler))
        elif ordered and isinstance(data, DataLoader) and _whole(data, ordered) is not data:
            raise ValueError(f"to predict, build the {type(data).__name__} without shuffle or drop_last")
        else:
            loader = DataLoader(_Stream(data), batch_size=None)
        self.loader = loader
        self.source = data.dataset if isinstance(data, DataLoader) else data
        # Ranks whose data differ in length have plainly divided it themselves.
        lengths = job.gather(_length(lambda: len(loader.dataset)), "comparing the data")
        self.shared = share and len(set(lengths)) == 1
        self._rank, self._ranks = (job.rank, job.size) if self.shared else (0, 1)
        self.batches = _length(lambda: loader._step_count(self._ranks))  # in an epoch, if that is known
        if not self.shared:
            counts = job.gather(self.batches, "counting batches")
            self.batches = None if None in counts else max(counts)

    def steps(self, accumulate: int) -> int | None:
        """The number of optimizer steps in an epoch, if it is known."""
        return None if self.batches is None else math.ceil(self.batches / accumulate)

    def parts(self, seed: int, epoch: int = 0, start: int = 0) -> Generator[Part, None, None]:
        """This rank's part of each batch from number `start` on. Closing the generator ends the loader's workers."""
        seed = seed if self.shared else derive_seed(seed, current_job().rank)
        batch_sampler = getattr(self.data, "batch_sampler", None)
        stream = self.source if isinstance(self.source, IterableDataset) else None
        for each in (self.data, stream, batch_sampler, getattr(self.data, "sampler", None)):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)
        with closing(self.loader._steps(seed, epoch, start, self._rank, self._ranks)) as steps:
            for batch, size in steps:
                ready_made = size and self.loader.batch_sampler is None
                yield Part(batch, _count_samples(batch) if ready_made else size)


def _batching(loader: DataLoader[Any]) -> tuple[Any, int | None, bool]:
    """The sampler, the batch size and `drop_last`, whether the loader was given them or a BatchSampler was."""
    batches = loader.batch_sampler
    if type(batches) is BatchSampler:
        return batches.sampler, batches.batch_size, batches.drop_last
    return (loader.sampler if batches is None else None), None, False


def _whole(loader: DataLoader[Any], ordered: bool) -> DataLoader[Any]:
    """The loader, or one like it that drops no sample, repeats none to even out the ranks, and is `ordered`."""
    sampler, batch_size, drops = _batching(loader)
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)
    plain = isinstance(sampler, DistributedSampler) or (ordered and shuffles)
    if not (drops or plain):
        return loader
    return DataLoader(
        loader.dataset, batch_size, sampler=None if plain or isinstance(loader.dataset, IterableDataset) else sampler,
        num_workers=loader.num_workers, collate_fn=loader.collate_fn, timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn, multiprocessing_context=loader.multiprocessing_context,
    )  # fmt: skip


def class_numbers(feed: Feed) -> Mapping[str, int]:
    """The number of each class by its name, if the dataset says."""
    source = feed.source
    while isinstance(source, Subset):
        source = source.dataset
    return getattr(source, "class_to_idx", None) or {}


def steps_per_epoch(data: Iterable[Any], accumulate: int = 1) -> int:
    """How many optimizer steps the Trainer takes in an epoch of `data`, for sizing a per-batch schedule.

    That is `len(data)` in one process without accumulation. Under MPI, every rank must call it.
    """
    steps = Feed(data, share=True).steps(accumulate)
    if steps is None:
        raise TypeError(f"the length of this {type(data).__name__} is not known")
    return steps


def never_idle(window: list[Part], counts: list[list[int]]) -> list[Part]:
    """This rank's batches of a step, given all ranks' sample `counts`.

    A rank with none borrows one and gives it no weight. So it runs `train_step`, and every collective in it, too.
    """
    own = [part for part in window if part.samples]
    if all(map(any, counts)):
        return own
    lender = next(rank for rank, samples in enumerate(counts) if any(samples))
    borrowed = current_job().share(own[0].batch if own else None, "lending a batch", lender)
    return own or [Part(borrowed, 0)]


def moved(value: Any, where: device | str) -> Any:
    """`value` with every tensor in it on the device `where`."""
    if isinstance(value, Tensor):
        return value.to(where)
    if isinstance(value, dict):
        return {key: moved(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [moved(item, where) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _count_samples(batch: Any) -> int:
    """The length of the first tensor in a batch."""
    while isinstance(batch, Mapping | list | tuple) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if isinstance(batch, Tensor) and batch.dim() else 1


def _length(measure: Callable[[], int]) -> int | None:
    try:
        return measure()
    except TypeError:  # a stream with no __len__
        return None
