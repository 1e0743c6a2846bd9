"""Ending a rank that waits in MPI's start-up for another that will never come.

That wait holds the GIL and has no limit, so this file runs as a script in a process of its own. It needs only the
standard library.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 1


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    """End this process if the block takes more than `seconds`, or if a rank on this machine has gone."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _watch(rank: int, seconds: float) -> None:
    deadline, misses = time.monotonic() + seconds, 0
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:  # the pipe closes if the rank dies
        misses = misses + 1 if _a_neighbour_has_gone(rank) else 0
        if misses > 2:  # at first, the launcher may still be starting them
            reason = "another rank ended before it joined the MPI job"
        elif time.monotonic() > deadline:
            reason = f"the other ranks did not join the MPI job in {seconds:g} s (the timeout of init_process_group)"
        else:
            continue
        print(f"microdl: {reason}, so this one stops", file=sys.stderr, flush=True)
        time.sleep(0.1)  # the launcher drops whatever output it has not yet passed on
        os.kill(rank, signal.SIGKILL)  # before MPI has started, only death by a signal makes it end the rest
        return


def _a_neighbour_has_gone(process: int) -> bool:
    """Whether MPICH's launcher has fewer children than it started here. Other launchers notice that themselves."""
    with suppress(OSError, KeyError):  # no such launcher above this process, or no /proc
        while not Path(f"/proc/{process}/comm").read_text().startswith("hydra_pmi_proxy"):
            process = int(_status(process)[1])
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        return sum(_status(int(child))[0] != "Z" for child in children) < int(os.environ["MPI_LOCALNRANKS"])
    return False


def _status(process: int) -> list[str]:
    """A process's state, its parent, and more."""
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _watch(int(sys.argv[1]), float(sys.argv[2]))
