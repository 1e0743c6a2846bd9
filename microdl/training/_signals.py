"""Holding back Ctrl-C and SIGTERM until the Trainer is between steps and can save."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, TypeVar

from microdl.distributed._job import current_job

_ECHO_SECONDS = 0.5  # wrappers such as `timeout` deliver one signal twice
_STALL_SECONDS = 1.0  # how long after a signal the loader may still take

_Result = TypeVar("_Result")


class _Stalled(BaseException):
    """Ends a wait for data. It is no Exception, so that a dataset's own handlers let it through."""


class _Reminder(threading.Timer):
    """A daemon of microdl's. Any other thread would keep a loader from seeding NumPy's and Python's generators."""

    def __init__(self, remind: Callable[[], None]) -> None:
        super().__init__(_STALL_SECONDS, remind)
        self.daemon = True


class Signals:
    """Notes the first signal in `received`. A second Ctrl-C is not held back."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}
        self._timer: _Reminder | None = None
        self._waiting = self._reminded = False

    @contextmanager
    def held(self, to_save: bool) -> Iterator[None]:
        """Hold signals for the block. Only the main thread can, and an ignored signal stays ignored.

        With nothing `to_save`, only a lone process's plain Ctrl-C is held, so that it leaves no step half taken.
        """
        self._process = os.getpid()
        if threading.current_thread() is threading.main_thread() and (to_save or current_job().size == 1):
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if handler not in (signal.SIG_IGN, None) if to_save else handler is signal.default_int_handler:
                    self._handlers[number] = signal.signal(number, self._note)
        try:
            yield
            if self.received:  # it came after the last step
                self.deliver(self.received)
        finally:
            if self._timer is not None:
                self._timer.cancel()
                self._timer.join()
            for number_held, handler in self._handlers.items():
                signal.signal(number_held, handler)
            self.received, self._handlers, self._timer, self._reminded = 0, {}, None, False

    def unless_received(self, wait: Callable[[], _Result]) -> _Result | None:
        """What `wait` returns, or None if a signal has come already, or comes while it stalls."""
        try:
            try:
                self._waiting = True
                return None if self.received else wait()
            finally:
                self._waiting = False
        except _Stalled:
            return None

    def deliver(self, number: int) -> NoReturn:
        """Call the handler that the script had set, then end the run."""
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child has no checkpoint to write
            signal.signal(number, self._handlers[number])
            signal.raise_signal(number)
        elif not self.received:
            self.received, self._received_at = number, time.monotonic()
            self._timer = _Reminder(self._remind)
            self._timer.start()
        elif time.monotonic() - self._received_at > _ECHO_SECONDS:
            is_reminder, self._reminded = self._reminded, False
            if self._waiting:
                self._waiting = False
                raise _Stalled
            if number == signal.SIGINT and not is_reminder:
                raise KeyboardInterrupt

    def _remind(self) -> None:
        """Send the signal again, since only its handler can end a wait in the main thread."""
        if self._waiting:
            self._reminded = True
            signal.pthread_kill(threading.main_thread().ident or 0, self.received)
