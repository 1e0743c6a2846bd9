"""This process's place in an MPI job, and the rule that no rank waits for ever.

Before each collective the ranks meet and compare what they are about to do, and they meet once more at exit.
A rank that has strayed or left early thus turns into an error on all of them, where MPI alone would hang.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from types import TracebackType
from typing import Any

import numpy as np

from microdl._kernels.cpu.machine import default_threads
from microdl._kernels.cpu.runtime import get_num_threads, set_num_threads
from microdl.distributed._launcher import Launch, announced_launch
from microdl.distributed._watchdog import watched

_CONNECT_SECONDS = 30 * 60  # PyTorch's default
_PURPOSE_BYTES = 160
_SPIN_SECONDS = 1e-3  # how long a waiting rank polls before it starts to sleep between polls


class World:
    """All the ranks. This one is a single process, in which every collective is trivial."""

    rank = local_rank = 0
    size = 1
    timeout: float | None = None  # seconds to wait for the other ranks

    def meet(self, purpose: str) -> None:
        """Wait for all ranks, and raise unless all came for the same `purpose`."""

    def gather(self, value: Any, purpose: str) -> list[Any]:
        """Every rank's Python `value`, in rank order."""
        return [value]

    def share(self, value: Any, purpose: str, source: int = 0) -> Any:
        """The Python `value` of rank `source`."""
        return value

    def reduce(self, array: np.ndarray, operation: str, purpose: str) -> None:
        """Combine a contiguous array over all ranks, in place, by the MPI operation of that name."""

    def broadcast(self, array: np.ndarray, source: int, purpose: str) -> None:
        """Overwrite a contiguous array with that of rank `source`."""


class _MpiWorld(World):
    def __init__(self, launch: Launch) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # RuntimeError: mpi4py found no MPI library
            raise RuntimeError(
                f"a launcher started {launch}, but MPI cannot be loaded: "
                f"pip install mpi4py, and mpich too if the system has no MPI ({error})"
            ) from error
        self._mpi, self._world = MPI, MPI.COMM_WORLD.Dup()  # a channel apart from the user's own messages
        self.rank, self.size = self._world.rank, self._world.size
        if launch.size not in (None, self.size) or (launch.rank or 0) >= self.size:
            raise RuntimeError(
                f"a launcher started {launch}, but MPI connects {self.size}: "
                f"use the mpiexec that belongs to mpi4py's library, {MPI.get_vendor()[0]}"
            )
        self._share_cores()
        self._process, self._report = os.getpid(), sys.excepthook
        sys.excepthook = self._abort
        atexit.register(self._leave)

    def meet(self, purpose: str) -> None:
        mine = np.array([purpose.encode()], f"S{_PURPOSE_BYTES}")
        purposes = np.empty(self.size, mine.dtype)
        request = self._world.Iallgather(mine.view(np.uint8), purposes.view(np.uint8))
        start = time.monotonic()
        while not request.Test():  # a blocking wait would spin on a core that a slower rank may need
            waited = time.monotonic() - start
            if self.timeout is not None and waited > self.timeout:
                raise TimeoutError(f"rank {self.rank} waited {self.timeout:g} s for the others at: {purpose}")
            if waited > _SPIN_SECONDS:
                time.sleep(_SPIN_SECONDS / 10)
        if (purposes != mine).any():
            places = "; ".join(f"rank {rank} at: {text.decode()}" for rank, text in enumerate(purposes))
            raise RuntimeError(f"the ranks are out of step, so every one of them stops. {places}")

    def gather(self, value: Any, purpose: str) -> list[Any]:
        self.meet(purpose)
        return self._world.allgather(value)

    def share(self, value: Any, purpose: str, source: int = 0) -> Any:
        self.meet(f"{purpose} from rank {source}")
        return self._world.bcast(value, source)

    def reduce(self, array: np.ndarray, operation: str, purpose: str) -> None:
        self.meet(f"{purpose} ({operation} of {array.dtype} {array.shape})")
        self._world.Allreduce(self._mpi.IN_PLACE, array.reshape(-1), getattr(self._mpi, operation))

    def broadcast(self, array: np.ndarray, source: int, purpose: str) -> None:
        self.meet(f"{purpose} ({array.dtype} {array.shape} from rank {source})")
        self._world.Bcast(array.reshape(-1).view(np.uint8), source)

    def _share_cores(self) -> None:
        """Divide the default threads among the ranks that may run on the same cores."""
        host, cores = os.uname().nodename, os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = self.gather((host, cores), "start")
        self.local_rank = sum(other == host for other, _ in places[: self.rank])
        rivals = sum(other == host and bool(other_cores & cores) for other, other_cores in places)
        if "OMP_NUM_THREADS" not in os.environ and get_num_threads() == default_threads():
            set_num_threads(max(1, get_num_threads() // rivals))

    def _leave(self) -> None:
        if os.getpid() != self._process or self._mpi.Is_finalized():  # a forked child is no rank
            return
        self.timeout = None
        try:
            self.meet("the end of the script")
        except RuntimeError as error:
            self._abort(type(error), error, None)

    def _abort(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Report an uncaught exception, and bring every rank down."""
        try:
            self._report(kind, error, trace)
        finally:
            if os.getpid() == self._process and not self._mpi.Is_finalized():
                sys.stdout.flush()
                sys.stderr.flush()
                time.sleep(0.1)  # the launcher drops whatever output it has not yet passed on
                self._world.Abort(1)


_world: World | None = None


def current_job(timeout: float | None = None) -> World:
    """The ranks that this process belongs to. Under a launcher, the first call connects them, within `timeout`."""
    global _world
    if _world is None:
        launch = announced_launch()
        if launch.size == 1:
            _world = World()
        else:
            with watched(timeout or _CONNECT_SECONDS):
                _world = _MpiWorld(launch)
    return _world


def connected_place() -> World | None:
    """This process's rank and the job's size, without the connection, if it has joined other ranks."""
    if not is_connected():
        return None
    place, world = World(), current_job()
    place.rank, place.local_rank, place.size = world.rank, world.local_rank, world.size
    return place


def adopt(place: World | None) -> None:
    """In a rank's helper process, answer with the rank's `place`. The launcher's variables would say to connect."""
    global _world
    _world = _world or place


def is_connected() -> bool:
    """Whether this process has joined other ranks."""
    return _world is not None and _world.size > 1
