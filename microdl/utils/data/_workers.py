"""Loading ahead in forked processes.

A worker inherits the dataset, so only indices go down its pipe and only batches come back. Tasks are dealt out in turn
and results collected in the same turn, which keeps their order with no bookkeeping.
"""

import os
import pickle
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

FORK_IS_SAFE = hasattr(os, "fork") and sys.platform != "darwin"  # macOS's system libraries do not survive a fork


class WorkerInfo(NamedTuple):
    """Which worker this process is."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a DataLoader's worker, its `id`, `num_workers`, `seed` and `dataset`; elsewhere None."""
    return _this_worker


def map_in_workers(
    function: Callable[[Any], Any],
    tasks: Iterable[Any],
    infos: list[WorkerInfo],
    initialize: Callable[[WorkerInfo], None],
    prefetch: int,
    timeout: float | None,
) -> Generator[Any, None, None]:
    """Yield `function(task)` for each task, in order. The workers end with the generator, however it ends."""
    workers: list[_Worker] = []
    try:
        workers.extend(_Worker(function, info, initialize) for info in infos)
        busy: deque[_Worker] = deque()
        for task, worker in zip(tasks, cycle(workers)):
            worker.send(task)
            busy.append(worker)
            if len(busy) > prefetch * len(workers):
                yield busy.popleft().receive(timeout)
        while busy:
            yield busy.popleft().receive(timeout)
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    """The parent's handle on one forked process."""

    def __init__(
        self, function: Callable[[Any], Any], info: WorkerInfo, initialize: Callable[[WorkerInfo], None]
    ) -> None:
        from multiprocessing import Pipe

        self.name = f"DataLoader worker {info.id}"
        self.parent = os.getpid()
        self.connection, far_end = Pipe()
        _flush_output()  # or the child would print what is buffered a second time
        # Ctrl-C and job schedulers signal the whole process group. The child keeps both signals blocked, so that the
        # parent alone decides when to stop, and can finish its step and save first.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self.connection.close()
                _serve(far_end, function, info, initialize)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            far_end.close()

    def send(self, task: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead worker, after the batches that it did finish
            self.connection.send(task)

    def receive(self, timeout: float | None) -> Any:
        if not self.connection.poll(timeout):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        try:
            reply = self.connection.recv_bytes()
        except (EOFError, OSError):
            raise RuntimeError(
                f"{self.name} (pid {self.pid}) exited unexpectedly; it may have crashed or run out of memory. "
                f"num_workers=0 loads in this process, where the cause is easier to see"
            ) from None
        result, error = pickle.loads(reply)
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        if os.getpid() == self.parent:  # a later fork inherits this handle, but not the worker
            self.connection.close()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


def _serve(
    connection: "Connection", function: Callable[[Any], Any], info: WorkerInfo, initialize: Callable[[WorkerInfo], None]
) -> NoReturn:
    """Answer tasks until one fails, or until the pipe closes because the parent has gone."""
    global _this_worker
    try:
        from concurrent.futures import ThreadPoolExecutor

        _this_worker = info
        sender = ThreadPoolExecutor(1)  # a batch outgrows the pipe's buffer, and waiting for the parent would idle us
        try:
            initialize(info)
            while True:
                reply = pickle.dumps((function(connection.recv()), None), pickle.HIGHEST_PROTOCOL)
                _flush_output()
                sender.submit(connection.send_bytes, reply)
        except Exception as error:
            sender.submit(connection.send_bytes, _pickled_failure(error, info.id)).result()
            while True:  # closing a pipe with unread tasks in it could discard the reply
                connection.recv_bytes()
    finally:
        os._exit(0)  # never unwind into the parent's code or run its exit handlers


def _pickled_failure(error: Exception, worker: int) -> bytes:
    """The exception with its traceback as a note, or a RuntimeError with that text if it does not survive pickling."""
    report = f"Raised in DataLoader worker {worker}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        error.add_note(report)
        reply = pickle.dumps((None, error))
        pickle.loads(reply)
    except Exception:
        return pickle.dumps((None, RuntimeError(report)))
    return reply


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError):  # it may be None, or closed
            stream.flush()
