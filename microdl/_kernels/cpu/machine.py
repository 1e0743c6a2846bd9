"""How many threads this process may really use, and how they wait."""

import importlib
import os
from collections.abc import Iterator


def load_runtime() -> None:
    """Imports the native runtime, and with it OpenMP, whose idle threads are told to spin only briefly.

    GNU's spin for milliseconds by default, on cores that NumPy's BLAS threads or a data loader are waiting for.
    The setting is read once, as the library loads, so it need not stay in the environment.
    """
    ours = not os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    if ours:
        os.environ["GOMP_SPINCOUNT"] = "10000"  # 0.2 ms or so: it bridges the Python between two ops; more slows BLAS
    try:
        importlib.import_module("microdl._kernels.cpu.runtime")
    except ModuleNotFoundError as error:
        raise ImportError(
            "microdl's kernels are not built: run `pip install -e .` in the checkout (it needs a C++ compiler)"
        ) from error
    finally:
        if ours:
            del os.environ["GOMP_SPINCOUNT"]


def default_threads(bound: int = 0) -> int:
    """`OMP_NUM_THREADS` if it is set, else the smaller of the CPU affinity and the container's quota.

    When OpenMP binds threads, this one's affinity has shrunk to one place, and `bound` counts the CPUs of them all.
    """
    explicit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # a list sets nested levels
    if explicit.isdecimal() and int(explicit) > 0:
        return int(explicit)
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([bound or visible, *_quotas()]))


def _quotas() -> Iterator[int]:
    """The whole CPUs allowed by each control group, of version 1 or 2, that holds this process."""
    for line in _read("/proc/self/cgroup").splitlines() or ["0::/", "1:cpu:/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        steps = group.rstrip("/").split("/")
        for depth in range(len(steps)):
            folder = f"/sys/fs/cgroup/{'cpu' if controllers else ''}{'/'.join(steps[: depth + 1])}"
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
