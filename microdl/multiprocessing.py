"""Python's `multiprocessing`, and `spawn`. A tensor that is sent is copied, unless `share_memory_` has moved it."""

import multiprocessing as _standard
import traceback
from collections.abc import Callable
from multiprocessing import *  # noqa: F403
from multiprocessing.connection import wait
from typing import Any

__all__ = [
    "ProcessContext", "ProcessExitedException", "ProcessRaisedException", "set_sharing_strategy", "spawn",
    "start_processes", *_standard.__all__,
]  # fmt: skip

_GRACE = 30  # seconds between asking a process to end and killing it


class ProcessRaisedException(Exception):
    """A process of `spawn` raised an exception. The message holds its traceback."""


class ProcessExitedException(Exception):
    """A process of `spawn` exited with a status other than 0, or was killed."""


class ProcessContext:
    """The processes that `spawn` started."""

    def __init__(self, processes: list[Any], reports: list[Any]) -> None:
        self.processes, self._reports = processes, reports
        self._running = dict(enumerate(processes))

    def pids(self) -> list[int]:
        """Their process ids."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None) -> bool:
        """Wait until one has ended, and say whether all have. If it failed, end the others and raise."""
        signs = {index: (each.sentinel, self._reports[index]) for index, each in self._running.items()}
        ready = wait([sign for pair in signs.values() for sign in pair], timeout) if signs else []
        for index, (sentinel, report) in signs.items():
            if sentinel in ready or report in ready:
                try:
                    failure = report.recv() if report.poll() else None
                except EOFError:
                    failure = None
                if failure is None:
                    self._running.pop(index).join()
                if failure or (status := self.processes[index].exitcode):
                    self._end_all()
                    if failure:
                        raise ProcessRaisedException(f"process {index} raised:\n\n{failure}")
                    raise ProcessExitedException(f"process {index} terminated with exit code {status}")
        return not self._running

    def _end_all(self) -> None:
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.join(_GRACE)
            process.kill()
            process.join()


def _run(fn: Callable[..., object], index: int, args: tuple[Any, ...], report: Any) -> None:
    try:
        fn(index, *args)
    except Exception:
        report.send(traceback.format_exc())
        raise SystemExit(1) from None


def start_processes(
    fn: Callable[..., object], args: tuple[Any, ...] = (), nprocs: int = 1, join: bool = True, daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:  # fmt: skip
    """Run `fn(index, *args)` in each of `nprocs` processes. Wait for them, or without `join` return them."""
    method: Any = _standard.get_context(start_method)
    processes, reports = [], []
    for index in range(nprocs):
        receiver, sender = method.Pipe(duplex=False)
        with sender:
            processes.append(method.Process(target=_run, args=(fn, index, args, sender), daemon=daemon))
            processes[-1].start()
        reports.append(receiver)
    context = ProcessContext(processes, reports)
    while join and not context.join():
        pass
    return None if join else context


spawn = start_processes


def set_sharing_strategy(new_strategy: str) -> None:
    """No effect: shared memory always travels as an open file."""
