"""Showing how an epoch is going: a bar on a terminal or in a notebook, and plain lines in a log file."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

_BAR_SECONDS = 0.25  # reading the means waits for the device, so it is not done at every step
_LOG_SECONDS = 60.0


def describe(values: Mapping[str, Any]) -> str:
    """The values that are single numbers, on one line."""
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items() if isinstance(value, int | float))


def notebook() -> Any:
    """The shell of the Jupyter kernel that this runs in, or None."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


def print_clear_of_bars(*values: object) -> None:
    """Print a line, and draw any bar again below it."""
    with _bar_class().external_write_mode():
        print(*values, flush=True)


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm  # its bar of text needs no widgets in a notebook

    tqdm.monitor_interval = 0  # its thread would make forking the loader's workers unsafe
    # From Python 3.14 on, tqdm's own lock starts a helper process, which outlives the script.
    return type("Bar", (tqdm,), {"_lock": threading.RLock()})


class Progress:
    """One pass over the data."""

    def __init__(self, title: str, total: int | None, done: int, shown: bool) -> None:
        in_notebook = notebook() is not None
        self._bar = _bar_class()(
            desc=title, total=total, initial=done, leave=False, miniters=1,
            file=sys.stdout if in_notebook else None, ncols=110 if in_notebook else None, dynamic_ncols=not in_notebook,
            disable=not shown or (False if in_notebook else None),  # None: unless stderr is a terminal
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]" if total else None,
        )  # fmt: skip
        self._title, self._total, self._done, self._shown = title, total, done, shown
        self._samples = 0
        self._started = self._reported = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def speed(self) -> str:
        """The images that all ranks have taken a second."""
        return f"{self._samples / (time.perf_counter() - self._started):.0f} img/s"

    def advance(self, batches: int, samples: int, read_means: Callable[[], Mapping[str, float]]) -> None:
        """Count some batches, and report if it is time to."""
        first = self._samples == 0
        self._done += batches
        self._samples += samples
        waited = time.perf_counter() - self._reported
        if self._shown and (waited > _LOG_SECONDS if self._bar.disable else first or waited > _BAR_SECONDS):
            self._reported += waited
            status = f"{describe(read_means())}  {self.speed()}"
            if self._bar.disable:
                print(f"{self._title}  batch {self._done}/{self._total or '?'}  {status}", flush=True)
            else:
                self._bar.set_postfix_str(status)
        self._bar.update(batches)
