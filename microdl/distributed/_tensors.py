"""Moving tensors between ranks. They pass through host memory, many at a time in flat buckets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from microdl._engine import no_grad
from microdl._ops.creation import from_numpy, zeros_like
from microdl._tensor import Tensor
from microdl.distributed._job import current_job

BUCKET_BYTES = 25 * 2**20
_WIDER = {"bool": np.int32, "bfloat16": np.float32, "float16": np.float32}


def reduce_tensors(tensors: Iterable[Tensor], operation: str, purpose: str, bucket_bytes: float = BUCKET_BYTES) -> None:
    """Combine each tensor over all ranks, in place, by the MPI operation of that name."""

    def reduce(flat: np.ndarray) -> np.ndarray:
        # MPI has no arithmetic on bool or bfloat16, and float16 is a storage type.
        wide = flat.astype(_WIDER.get(flat.dtype.name, flat.dtype), copy=False)
        current_job().reduce(wide, operation, purpose)
        return wide.astype(flat.dtype, copy=False)

    _exchange(tensors, reduce, bucket_bytes)


def broadcast_tensors(tensors: Iterable[Tensor], source: int, purpose: str) -> None:
    """Overwrite each tensor with that of rank `source`."""

    def broadcast(flat: np.ndarray) -> np.ndarray:
        current_job().broadcast(flat, source, purpose)
        return flat

    _exchange(tensors, broadcast, BUCKET_BYTES)


def sum_gradients(parameters: Sequence[Tensor], bucket_bytes: float = BUCKET_BYTES) -> None:
    """Give each parameter the sum of its gradients on all ranks. One that no rank used is left with none."""
    used = np.array([parameter.grad is not None for parameter in parameters], np.int32)
    current_job().reduce(used, "MAX", "finding the parameters in use")
    gradients = []
    for parameter, is_used in zip(parameters, used, strict=True):
        if is_used and parameter.grad is None:
            parameter.grad = zeros_like(parameter)
        if parameter.grad is not None:
            gradients.append(parameter.grad)
    reduce_tensors(gradients, "SUM", "adding gradients", bucket_bytes)


def _exchange(tensors: Iterable[Tensor], collective: Callable[[np.ndarray], np.ndarray], bucket_bytes: float) -> None:
    if current_job().size == 1:
        return
    with no_grad():
        for bucket in _buckets(tensors, bucket_bytes):
            flat = np.concatenate([tensor.detach().cpu().numpy().reshape(-1) for tensor in bucket])
            ends = np.cumsum([tensor.numel() for tensor in bucket])
            for tensor, piece in zip(bucket, np.split(collective(flat), ends[:-1]), strict=True):
                tensor.copy_(from_numpy(piece.reshape(tensor.shape)))


def _buckets(tensors: Iterable[Tensor], bucket_bytes: float) -> Iterator[list[Tensor]]:
    """Runs of tensors of one type, each closed once it holds `bucket_bytes`."""
    for _, same_type in groupby(sorted(tensors, key=lambda tensor: str(tensor.dtype)), lambda tensor: tensor.dtype):
        bucket, filled = [], 0
        for tensor in same_type:
            bucket.append(tensor)
            filled += tensor.numel() * tensor.element_size()
            if filled >= bucket_bytes:
                yield bucket
                bucket, filled = [], 0
        if bucket:
            yield bucket
