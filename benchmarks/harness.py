"""Times one piece of work in microdl and in PyTorch, fairly, and writes the results into docs/performance.md.

Every runner has a process of its own and is stopped while another is timed, so that no idle thread spins against a
rival. They take short turns, which spreads the machine's moods evenly, and each is credited with its best time.
PyTorch runs both as installed and tuned, and the quicker counts. Linux only.
"""

import contextlib
import ctypes
import importlib
import math
import multiprocessing
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
TURN_SECONDS = 0.1
# Tuned PyTorch gets a malloc that never hands pages back, which is what microdl's pool does for it.
GREEDY_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


class Trial:
    """A piece of work, set up inside a runner. A case is any picklable object whose `start(torch, tuned)` makes one."""

    def reset(self):
        """Untimed preparation for a step."""

    def step(self):
        """The timed work."""
        raise NotImplementedError

    def results(self):
        """Arrays by name, which must agree between the frameworks."""
        raise NotImplementedError


class Runner:
    """A framework in a process of its own, which runs only while it is being asked something."""

    def __init__(self, framework, tuned=False, environment=None):
        self.connection, remote = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(remote, framework, tuned))
        original = os.environ.copy()
        os.environ.update((GREEDY_MALLOC if tuned else {}) | (environment or {}))
        self.process.start()
        os.environ.clear()
        os.environ.update(original)
        remote.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()

    def ask(self, request, case=None):
        """Requests are "start" (gives the results of a case), "turn" (best seconds) and "memory" (peak bytes)."""
        self.send(request, case)
        return self.receive()

    def send(self, request, case=None):
        os.kill(self.process.pid, signal.SIGCONT)
        self.connection.send((request, case))

    def receive(self):
        reply = self.connection.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return reply


class Together(NamedTuple):
    """Runners that take their turns at the same time."""

    runners: list[Runner]

    def ask(self, request):
        """The seconds for each step that they get done between them."""
        for runner in self.runners:
            runner.send(request)
        return 1 / sum(1 / runner.receive() for runner in self.runners)


def serve(connection, framework, tuned):
    module, trial = importlib.import_module(framework), None
    while True:
        match connection.recv():
            case "start", case:
                trial = case.start(module, tuned)
                connection.send(trial.results())
            case "turn", _:
                connection.send(take_turn(trial))
            case "memory", _:
                connection.send(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024)
                Path("/proc/self/clear_refs").write_text("5")  # the next peak starts afresh


def take_turn(trial):
    times = []
    while sum(times) < TURN_SECONDS:
        trial.reset()
        start = time.perf_counter()
        trial.step()
        times.append(time.perf_counter() - start)
    return min(times)


def best_times(runners, rounds):
    """The best seconds of each runner over `rounds` turns."""
    return np.min([[runner.ask("turn") for runner in runners] for _ in range(rounds)], axis=0).tolist()


class Timing(NamedTuple):
    ours: float
    theirs: float
    peaks: tuple[int, int]  # bytes of our process and of the leaner PyTorch's, while they were timed

    @property
    def speedup(self):
        return self.theirs / self.ours


def compare(cases, rounds=6, tolerance=1e-4):
    """Yields (name, Timing) for each case. Results further apart than `tolerance` in relative L2 norm are an error."""
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(Runner(*who)) for who in (["microdl"], ["torch"], ["torch", True])]
        for name, case in cases.items():
            ours, theirs, _ = [runner.ask("start", case) for runner in runners]
            for key, expected in theirs.items():
                # Not linalg.norm, whose BLAS threads would still be spinning during the first turn.
                error = math.sqrt(np.square(ours[key] - expected).sum() / np.square(expected).sum())
                if not error <= tolerance:
                    raise SystemExit(f"{name}: {key} differs from PyTorch's by {error:.1e}")
            for runner in runners:
                runner.ask("memory")
            ours, *theirs = best_times(runners, rounds)
            peak, *others = [runner.ask("memory") for runner in runners]
            yield name, Timing(ours, min(theirs), (peak, min(others)))


def geometric_mean(values):
    return math.exp(np.mean(np.log(list(values))))


def fma_peak():
    """The float32 FLOP/s of all the cores together, when they do nothing but multiply-add in registers."""
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"
        subprocess.run(["cc", *flags, HERE / "peak.c", "-o", f"{folder}/peak.so"], check=True)
        measure = ctypes.CDLL(f"{folder}/peak.so").flops_per_second
    measure.restype = ctypes.c_double
    return max(measure() for _ in range(1000))  # some seconds, as a busy host can halve it for a while


def hardware():
    """One line on the machine and the versions."""
    from importlib.metadata import version

    import microdl

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else os.uname().machine}, {microdl.get_num_threads()} threads, "
        f"{microdl.backends.cpu.get_cpu_capability()}, PyTorch {version('torch')}"
    )


def table(header, rows):
    """A Markdown table whose first column is text and whose others are numbers."""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish(section, text):
    """Replaces what stands between `<!-- section -->` and `<!-- /section -->` in the performance page."""
    before, opening, rest = PAGE.read_text().partition(f"<!-- {section} -->\n")
    _, closing, after = rest.partition(f"<!-- /{section} -->")
    if not closing:
        raise SystemExit(f"{PAGE} has no section marked {section!r}")
    PAGE.write_text(f"{before}{opening}{text}\n{closing}{after}")


def publish_by_processor(section, text, speedups, title):
    """The same with a chart, for a section that the page has once for each instruction set."""
    from microdl.backends.cpu import get_cpu_capability

    name = f"{section}-{get_cpu_capability().lower()}"
    publish(name, text)
    chart(f"{name}.svg", speedups, f"{title}, {get_cpu_capability()}")


def chart(filename, speedups, title):
    """Draws a bar for each speed-up into docs/images."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1 + 0.22 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a78b5" if speedup >= 1 else "#c2492f" for speedup in speedups.values()]
    axes.bar_label(axes.barh(list(speedups), list(speedups.values()), color=colours), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="times as fast as PyTorch", ylim=(len(speedups) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    (PAGE.parent / "images").mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "microdl"}):
        figure.savefig(PAGE.parent / "images" / filename, metadata={"Date": None})
