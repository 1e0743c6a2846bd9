"""Fetching samples and joining them into a batch."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from microdl import stack  # the public one, which lets a subclass of Tensor keep its class
from microdl._errors import DTypeError, ShapeError
from microdl._ops.creation import as_tensor, from_numpy
from microdl._tensor import Tensor


class Columns(Sequence[tuple[Any, ...]]):
    """Samples kept field by field, so that a field fetched as one tensor is not split only to be stacked again."""

    def __init__(self, *columns: Any) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        fields = tuple(column[index] for column in self.columns)
        return Columns(*fields) if isinstance(index, slice) else fields


def fetch(dataset: Any, indices: Sequence[Any]) -> Sequence[Any]:
    """The samples at `indices`: all at once if the dataset has `__getitems__`, otherwise one by one."""
    for kind in type(dataset).__mro__:
        if vars(kind).get("__getitems__"):
            return dataset.__getitems__(indices)
        if "__getitem__" in vars(kind):  # an inherited `__getitems__` would bypass this override
            break
    return [dataset[index] for index in indices]


# How to join samples of a library's own types. Each is called as `join(batch, collate_fn_map=default_collate_fn_map)`.
default_collate_fn_map: dict[Any, Callable[..., Any]] = {}


def collate_tensor_fn(batch: Sequence[Tensor], *, collate_fn_map: Any = None) -> Tensor:
    """Stack tensors of one shape."""
    _check_shapes(batch)
    return stack(list(batch))


def default_collate(batch: Sequence[Any]) -> Any:
    """Join samples into a batch of the same structure, with a new first dimension on every tensor.

    Arrays and numbers become tensors (Python floats as float64), strings stay as they are, and tuples become lists.
    """
    if isinstance(batch, Columns):
        return [column if isinstance(column, Tensor) else default_collate(column) for column in batch.columns]
    first = batch[0]
    for kind in (type(first), *default_collate_fn_map):
        if kind in default_collate_fn_map and isinstance(first, kind):
            return default_collate_fn_map[kind](batch, collate_fn_map=default_collate_fn_map)
    match first:
        case str() | bytes():
            return batch
        case Tensor():
            return collate_tensor_fn(batch)
        case np.ndarray() if first.dtype.kind not in "OSU":
            _check_shapes(batch)
            return from_numpy(np.ascontiguousarray(np.stack(batch)))
        case np.number() | np.bool_() | float():
            return from_numpy(np.array(batch))
        case int():
            return as_tensor(list(batch))
        case Mapping():
            return _like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
        case Sequence():
            if len(lengths := {len(sample) for sample in batch}) > 1:
                raise ShapeError(f"default_collate: samples must have equal lengths, got {sorted(lengths)}")
            return _like(first, [default_collate(column) for column in zip(*batch, strict=True)])
    is_image = type(first).__module__.startswith("PIL.")
    cure = "give the dataset transform=transforms.ToTensor()" if is_image else "convert it, or pass a collate_fn"
    raise DTypeError(
        f"default_collate: a batch holds tensors, numeric arrays, numbers, strings, dicts and lists, "
        f"got {type(first).__module__}.{type(first).__name__}; {cure}"
    )


def default_convert(data: Any) -> Any:
    """Turn the NumPy arrays in one sample into tensors. This is the collation when `batch_size` is None."""
    match data:
        case np.ndarray() | np.generic() if data.dtype.kind not in "OSU":
            return from_numpy(np.asarray(data))
        case Mapping():
            return _like(data, {key: default_convert(value) for key, value in data.items()})
        case list() | tuple():
            return _like(data, [default_convert(value) for value in data])
    return data


def _like(sample: Any, fields: Any) -> Any:
    """`fields` in the sample's own kind of dict or named tuple."""
    if isinstance(sample, MutableMapping):
        result = copy(sample)
        result.update(fields)
        return result
    return type(sample)(*fields) if hasattr(sample, "_fields") else fields


def _check_shapes(batch: Sequence[Any]) -> None:
    shape = batch[0].shape
    for index, sample in enumerate(batch):
        if sample.shape != shape:
            raise ShapeError(
                f"default_collate: samples must have equal sizes, got {tuple(shape)} at entry 0 and "
                f"{tuple(sample.shape)} at entry {index}; bring images to one size with "
                f"transforms.Resize((height, width)) or a crop, or pass a collate_fn"
            )
