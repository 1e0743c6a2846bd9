"""Holding back Ctrl-C and SIGTERM until the Trainer is between steps and can save."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

_ECHO_SECONDS = 0.5  # wrappers such as `timeout` deliver one signal twice


class Signals:
    """Notes the first signal in `received`. A second Ctrl-C is not held back."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold signals for the block. Only the main thread can, and an ignored signal stays ignored."""
        self._process = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        try:
            yield
            if self.received:  # it came after the last step
                self.deliver(self.received)
        finally:
            for number_held, handler in self._handlers.items():
                signal.signal(number_held, handler)
            self.received, self._handlers = 0, {}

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
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
