"""Joining the outputs of batches into the output of all the data, in the same structure."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from microdl._ops.join import cat
from microdl._tensor import Tensor


def join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """One output from those of batches of these sizes. Lists with an item for each sample become one list."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return cat(_batch_first(outputs, sizes)).cpu()
    if isinstance(first, np.ndarray):
        return np.concatenate(_batch_first(outputs, sizes))
    if isinstance(first, Mapping):
        return {key: join([output[key] for output in outputs], sizes) for key in first}
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        return type(first)(**{name: join([getattr(output, name) for output in outputs], sizes) for name in names})
    if isinstance(first, list) and _is_by_sample(outputs, sizes):
        return [item for output in outputs for item in output]
    if isinstance(first, list | tuple):
        parts = [join(column, sizes) for column in zip(*outputs, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return None if all(output is None for output in outputs) else list(outputs)


def _batch_first(outputs: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    rank = max(1, *(output.ndim for output in outputs))
    outputs = [output[None] if output.ndim < rank else output for output in outputs]  # squeeze() on a batch of one
    axes = [
        axis
        for axis in range(rank)
        if all(output.shape[axis : axis + 1] == (size,) for output, size in zip(outputs, sizes, strict=True))
    ]
    if len(outputs) > 1 and axes and axes[0] > 0:
        raise ValueError(
            f"predict joins outputs along their first axis, but a batch of {sizes[0]} gave shape "
            f"{tuple(outputs[0].shape)}. Override predict_step to put the batch first: output.movedim({axes[0]}, 0)"
        )
    return outputs


def _is_by_sample(outputs: Sequence[list[Any]], sizes: Sequence[int]) -> bool:
    """As a detector's results are, and a pyramid's feature maps are not."""
    pairs = list(zip(outputs, sizes, strict=True))
    if any(len(output) != size for output, size in pairs):
        return False
    are_batches = (isinstance(item, Tensor) and item.shape[:1] == (size,) for output, size in pairs for item in output)
    return len(set(sizes)) > 1 or not all(are_batches)
