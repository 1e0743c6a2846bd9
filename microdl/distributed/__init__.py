"""Rank, size and collectives under PyTorch's names, over MPI.

Start the script with `mpiexec`. Without a launcher it is a job of one rank, and needs no MPI. Every rank must call the
same collectives in the same order; if they do not, all raise an error that says where each one was.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from microdl._engine import no_grad
from microdl._errors import DTypeError, ShapeError
from microdl._tensor import Tensor
from microdl.distributed._job import World, current_job, is_connected
from microdl.distributed._tensors import broadcast_tensors, reduce_tensors

__all__ = [
    "ReduceOp", "Work", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "barrier",
    "broadcast", "broadcast_object_list", "destroy_process_group", "gather", "get_backend", "get_rank",
    "get_world_size", "group", "init_process_group", "is_available", "is_initialized", "reduce", "scatter",
]  # fmt: skip

_initialized = False


class ReduceOp(enum.Enum):
    """How `all_reduce` and `reduce` combine the ranks' values."""

    SUM = "SUM"
    AVG = "AVG"
    PRODUCT = "PROD"
    MIN = "MIN"
    MAX = "MAX"
    BAND = "BAND"  # these three are bitwise, and take integers and bools
    BOR = "BOR"
    BXOR = "BXOR"


ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]  # PyTorch's name for the members' type


class group:
    """The process groups. There is one, of all ranks, and it is every function's default."""

    WORLD = None


class Work:
    """What a collective returns for `async_op=True`. Collectives here finish before they return."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Return at once."""
        return True

    def is_completed(self) -> bool:
        """Always true."""
        return True


def is_available() -> bool:
    """Always true: a job of one rank needs no MPI."""
    return True


def init_process_group(
    backend: str | None = None, init_method: str | None = None, timeout: timedelta | None = None,
    world_size: int = -1, rank: int = -1, store: None = None, group_name: str = "", pg_options: None = None,
    device_id: Any = None,
) -> None:  # fmt: skip
    """Join the ranks that the launcher started, and set RANK, LOCAL_RANK and WORLD_SIZE in the environment.

    The transport is MPI and the launcher introduces the ranks, so `backend`, `init_method`, `group_name` and
    `device_id` have no effect. The ranks have `timeout`, or 30 minutes, to get here. With a `timeout`, a rank that
    later waits longer for the others raises.
    """
    global _initialized
    if store is not None or pg_options is not None:
        raise NotImplementedError("init_process_group: store and pg_options are not supported; mpiexec sets up the job")
    seconds = None if timeout is None else timeout.total_seconds()
    job = current_job(seconds)
    if world_size not in (-1, job.size) or rank not in (-1, job.rank):
        raise RuntimeError(
            f"init_process_group was told rank {rank} of {world_size}, but this is rank {job.rank} of {job.size}: "
            "start the script with `mpiexec -n RANKS python ...`"
        )
    job.timeout = seconds
    os.environ.update(RANK=str(job.rank), LOCAL_RANK=str(job.local_rank), WORLD_SIZE=str(job.size))
    _initialized = True


def destroy_process_group(group: None = None) -> None:
    """Undo `init_process_group`. MPI itself stays up until the process ends."""
    global _initialized
    _job_of(group)
    _initialized = False


def is_initialized() -> bool:
    """Whether `init_process_group` has been called, or a Trainer has joined other ranks."""
    return _initialized or is_connected()


def get_backend(group: None = None) -> str:
    """Always "mpi"."""
    _job_of(group)
    return "mpi"


def get_rank(group: None = None) -> int:
    """This process's number in the job, from 0."""
    return _job_of(group).rank


def get_world_size(group: None = None) -> int:
    """The number of ranks."""
    return _job_of(group).size


def barrier(group: None = None, async_op: bool = False, device_ids: Sequence[int] | None = None) -> Work | None:
    """Wait until every rank is here."""
    _job_of(group).meet("barrier")
    return _done(async_op)


def broadcast(tensor: Tensor, src: int, group: None = None, async_op: bool = False) -> Work | None:
    """Overwrite `tensor` with that of rank `src`."""
    _job_of(group, src)
    broadcast_tensors([tensor], src, "broadcast")
    return _done(async_op)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False) -> Work | None:
    """Combine `tensor` over all ranks, in place."""
    job = _job_of(group)
    if op.name.startswith("B") and tensor.is_floating_point():
        raise DTypeError(f"all_reduce by {op.name} needs integers or bools, got {tensor.dtype}")
    reduce_tensors([tensor], "SUM" if op is ReduceOp.AVG else op.value, f"all_reduce {op.name}")
    if op is ReduceOp.AVG:
        with no_grad():
            tensor.div_(job.size)
    return _done(async_op)


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False
) -> Work | None:
    """Combine `tensor` over all ranks into that of rank `dst`."""
    return all_reduce(tensor if _job_of(group, dst).rank == dst else tensor.detach().clone(), op, group, async_op)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: None = None, async_op: bool = False) -> Work | None:
    """Fill `tensor_list` with each rank's `tensor`."""
    _fill("all_gather", tensor_list, _job_of(group).gather(tensor.detach().cpu(), "all_gather"))
    return _done(async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: None = None, async_op: bool = False
) -> Work | None:
    """Fill `output_tensor` with the ranks' `input_tensor`, joined or stacked along the first axis."""
    parts = list(output_tensor.view(_job_of(group).size, *input_tensor.shape))
    return all_gather(parts, input_tensor, group, async_op)


def gather(
    tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0, group: None = None, async_op: bool = False
) -> Work | None:
    """Fill `gather_list`, on rank `dst`, with each rank's `tensor`."""
    job = _job_of(group, dst)
    parts = job.gather(tensor.detach().cpu(), f"gather to rank {dst}")
    if job.rank == dst:
        _fill("gather", gather_list or [], parts)
    return _done(async_op)


def scatter(
    tensor: Tensor, scatter_list: list[Tensor] | None = None, src: int = 0, group: None = None, async_op: bool = False
) -> Work | None:
    """Overwrite `tensor` with this rank's entry in the `scatter_list` of rank `src`."""
    job = _job_of(group, src)
    parts = job.share([part.detach().cpu() for part in scatter_list or []], "scatter", src)
    if len(parts) != job.size:
        raise ValueError(f"scatter needs a list of {job.size} tensors, one for each rank, got {len(parts)}")
    _fill("scatter", [tensor], [parts[job.rank]])
    return _done(async_op)


def all_gather_object(object_list: list[Any], obj: Any, group: None = None) -> None:
    """Fill `object_list` with each rank's `obj`, which travels by pickle."""
    object_list[:] = _job_of(group).gather(obj, "all_gather_object")


def broadcast_object_list(object_list: list[Any], src: int = 0, group: None = None, device: Any = None) -> None:
    """Overwrite `object_list` with that of rank `src`, which travels by pickle, through the host for any `device`."""
    object_list[:] = _job_of(group, src).share(object_list, "broadcast_object_list", src)


def _job_of(group: None, rank: int = 0) -> World:
    if group is not None:
        raise NotImplementedError("process groups are not supported: every collective spans all ranks")
    job = current_job()
    if not 0 <= rank < job.size:
        raise ValueError(f"expected a rank from 0 to {job.size - 1}, got {rank}")
    return job


def _fill(name: str, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    room, arrived = ([tuple(tensor.shape) for tensor in tensors] for tensors in (targets, sources))
    if room != arrived:
        raise ShapeError(f"{name} received tensors of shapes {arrived}, but was given room for {room}")
    with no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _done(async_op: bool) -> Work | None:
    return Work() if async_op else None
