"""Loading ahead in other processes.

Each worker has one pipe, and answers its tasks in the order that they came. Threads of its own read and write the pipe,
so neither side can block the other, however large a task or a batch is.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from microdl._kernels.cpu.runtime import set_num_threads

FORK_IS_SAFE = hasattr(os, "fork") and sys.platform != "darwin"  # macOS's system libraries do not survive a fork

# Ctrl-C and job schedulers signal the whole process group. Workers let both signals pass, so that the parent alone
# decides when to stop, and can finish its step and save first.
_GROUP_SIGNALS = signal.SIGINT, signal.SIGTERM
_PR_SET_PDEATHSIG = 1


class WorkerInfo(NamedTuple):
    """Which worker this process is."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


class Failure(NamedTuple):
    """What a task gives in place of its result."""

    error: Exception


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a DataLoader's worker, its `id`, `num_workers`, `seed` and `dataset`; elsewhere None."""
    return _this_worker


class Pool:
    """Processes that answer tasks, each with the function that `start()` gives it. They end with the pool."""

    def __init__(self, start: Callable[[], Callable[[Any], Any]], infos: list[WorkerInfo], context: Any) -> None:
        import multiprocessing.util

        method = multiprocessing.get_start_method(allow_none=True) or ("fork" if FORK_IS_SAFE else "spawn")
        self.workers: list[_Worker] = []
        self.owner, self.round, self.is_sound = os.getpid(), 0, True
        self.stop = multiprocessing.util.Finalize(self, _stop, (self.workers,), exitpriority=100)
        try:
            for info in infos:
                self.workers.append(_Worker(context or multiprocessing.get_context(method), start, info, self.workers))
            for worker in self.workers:
                worker.send_parcel()
        except BaseException:
            self.stop()
            raise

    def answers(
        self, tasks: Iterator[Any], prefetch: int, timeout: float | None, in_order: bool
    ) -> Generator[Any, None, None]:
        """The answer to each task, or its Failure. A worker that answers None has run out, and is asked no more."""
        from multiprocessing.connection import wait

        self.round, self.is_sound = self.round + 1, False  # unsound while a message may be half sent or half read
        busy: deque[_Worker] = deque()

        def employ(worker: _Worker) -> None:
            if (task := next(tasks, None)) is not None:
                worker.send(self.round.to_bytes(8) + pickle.dumps(task, pickle.HIGHEST_PROTOCOL))
                busy.append(worker)

        for worker in self.workers * prefetch:
            employ(worker)
        while busy:
            if not (ready := wait([each.connection for each in ({busy[0]} if in_order else set(busy))], timeout)):
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
            worker = next(each for each in busy if each.connection in ready)
            round, answer = worker.receive()
            if round == self.round:  # and not to a loop that was left early
                busy.remove(worker)
                if answer is not None:
                    employ(worker)
                    self.is_sound = True
                    yield answer
                    self.is_sound = False
        self.is_sound = True


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.connection.close()
        worker.process.kill()
    for worker in workers:
        worker.process.join()


class _Parcel:
    """What a worker needs. A forked one inherits it, and a spawned one gets it through its pipe.

    Pickling it while the process starts lets locks and queues come along. Sending it later means that the workers
    start side by side, and that one which dies in its imports does not leave the parent writing for ever.
    """

    def __init__(self, *contents: Any) -> None:
        self.contents, self.pickled = contents, b""

    def __reduce__(self) -> Any:
        from multiprocessing.reduction import ForkingPickler

        try:
            self.pickled = bytes(ForkingPickler.dumps(self.contents))
        except Exception as error:
            error.add_note("Workers that are not forked need a dataset, collate_fn and worker_init_fn that pickle.")
            raise
        return _Parcel, ()


class _Worker:
    """The parent's handle on one process."""

    def __init__(self, context: Any, start: Any, info: WorkerInfo, siblings: list[_Worker]) -> None:
        self.name, self.method = f"DataLoader worker {info.id}", context.get_start_method()
        self.connection, far_end = context.Pipe()
        self.parcel = _Parcel(start, info)
        inherited = [each.connection for each in (self, *siblings)] if self.method == "fork" else []
        parent = None if self.method == "forkserver" else os.getpid()
        lasting = threading.current_thread() is threading.main_thread()
        self.process = context.Process(
            target=_serve, args=(far_end, self.parcel, inherited, parent, lasting), name=self.name, daemon=False
        )
        with far_end, _starting(context):
            self.process.start()

    def send_parcel(self) -> None:
        if self.parcel.pickled:
            self.send(self.parcel.pickled)
        self.parcel = _Parcel()

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead worker, after the batches that it did finish
            self.connection.send_bytes(message)

    def receive(self) -> Any:
        try:
            reply = self.connection.recv_bytes()
        except (EOFError, OSError):
            guard = "" if self.method == "fork" else ', or the script may lack `if __name__ == "__main__":`'
            raise RuntimeError(
                f"{self.name} (pid {self.process.pid}) exited unexpectedly; it may have crashed or run out of memory"
                f"{guard}. num_workers=0 loads in this process, where the cause is easier to see"
            ) from None
        return pickle.loads(reply)


@contextmanager
def _starting(context: Any) -> Iterator[None]:
    """Let even a daemon start a worker, which never outlives it. Hold signals until that can let them pass."""
    this, holds = context.current_process(), context.get_start_method() == "fork"
    daemon, this.daemon = this.daemon, False
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS) if holds else ()
    try:
        yield
    finally:
        this.daemon = daemon
        if holds:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(connection: Any, parcel: _Parcel, inherited: list[Any], parent: int | None, lasting: bool) -> NoReturn:
    """A worker's life: answer tasks until the parent stops it, or has gone."""
    global _this_worker
    for each in inherited:
        each.close()
    _let_signals_pass(held=bool(inherited))
    if sys.platform == "linux" and parent and lasting:  # this works even if native code hangs with the GIL
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # it comes when the starting *thread* ends
    inbox, outbox = SimpleQueue[bytes](), SimpleQueue[bytes]()

    def read() -> None:
        while parent in (None, os.getppid()):  # another child of the parent's may hold the pipe open
            if connection.poll(1):
                inbox.put(connection.recv_bytes())

    def write() -> None:
        while True:
            connection.send_bytes(outbox.get())

    for loop in (read, write):
        threading.Thread(target=_exit_after, args=(loop,), daemon=True).start()
    set_num_threads(1)
    answer: Any
    try:
        start, _this_worker = parcel.contents or pickle.loads(inbox.get())
        answer = start()
    except Exception as error:
        answer = _portable(error)
    while True:
        message = inbox.get()
        round = int.from_bytes(message[:8])
        try:
            result = answer if isinstance(answer, Failure) else answer(pickle.loads(message[8:]))
            reply = pickle.dumps((round, result), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            reply = pickle.dumps((round, _portable(error)))
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, ValueError, OSError):  # it may be None, or closed
                stream.flush()
        outbox.put(reply)


def _exit_after(loop: Callable[[], None]) -> NoReturn:
    try:
        loop()
    finally:
        os._exit(0)


def _let_signals_pass(held: bool) -> None:
    """By a handler, because the worker's own children would inherit a signal that is blocked or ignored."""
    worker = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if os.getpid() != worker:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.set_wakeup_fd(-1)  # which is the parent's event loop's
    for number in _GROUP_SIGNALS:
        signal.signal(number, handle)
    if held:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS)


def _portable(error: Exception) -> Failure:
    """The exception with its traceback as a note, or a RuntimeError with that text if it does not survive pickling."""
    from multiprocessing import current_process

    report = f"Raised in {current_process().name}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        error.add_note(report)
        return Failure(pickle.loads(pickle.dumps(error)))
    except Exception:
        return Failure(RuntimeError(report))
