"""Datasets, samplers and the DataLoader that turns them into batches."""

from microdl.utils.data import dataloader, dataset, distributed, sampler
from microdl.utils.data._collate import default_collate, default_convert
from microdl.utils.data._workers import get_worker_info
from microdl.utils.data.dataloader import DataLoader
from microdl.utils.data.dataset import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, random_split
from microdl.utils.data.distributed import DistributedSampler
from microdl.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "dataloader",
    "dataset",
    "default_collate",
    "default_convert",
    "distributed",
    "get_worker_info",
    "random_split",
    "sampler",
]
