"""How many threads this process may really use."""

import os
from collections.abc import Iterator


def default_threads() -> int:
    """`OMP_NUM_THREADS` if it is set, else the smaller of the CPU affinity and the container's quota."""
    explicit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # a list sets nested levels
    if explicit.isdecimal() and int(explicit) > 0:
        return int(explicit)
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([visible, *_quotas()]))


def _quotas(root: str = "/") -> Iterator[int]:
    """The whole CPUs allowed by each control group, of version 1 or 2, that holds this process."""
    for line in _read(f"{root}proc/self/cgroup").splitlines() or ["0::/", "1:cpu:/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        steps = group.rstrip("/").split("/")
        for depth in range(len(steps)):
            folder = f"{root}sys/fs/cgroup/{'cpu' if controllers else ''}{'/'.join(steps[: depth + 1])}"
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(f"{folder}/{name}") for name in files).split():
                case [quota, period] if quota.isdecimal():  # no limit is written "max" or "-1"
                    yield int(quota) // int(period)


def _read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
