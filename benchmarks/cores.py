"""Models a training step on more cores than this machine has.

The step is cut up as for that many threads, and run on one while each task is timed. Then each job's tasks are dealt
out to the imagined cores as the runtime deals them. The model knows nothing of shared caches or memory's bandwidth.

python benchmarks/cores.py --cores 16 [--publish]
"""

import argparse
import heapq
import time
from collections import Counter, deque

import harness
import models
import numpy as np
import zoo

import microdl
from microdl._kernels.cpu import runtime

LAUNCH_SECONDS = 5e-6  # to wake a team and wait for it
STEPS = {
    "ResNet-9": models.STEPS["ResNet-9"],
    "ResNet-50": zoo.STEPS["resnet50"]._replace(input=(32, 3, 224, 224)),
    "MobileNetV3": zoo.STEPS["mobilenetv3_large_100"]._replace(input=(64, 3, 224, 224)),
}


def logged(trial, threads, repeats=4):
    """The time outside any job, and each job's name, threads and task times: the least over a few steps."""
    microdl.set_num_threads(threads)
    logs, outside = [], []
    for _ in range(repeats):
        runtime.log_jobs(log := [])
        start = time.perf_counter()
        trial.step()
        outside.append(time.perf_counter() - start - sum(times[-1] - times[0] for _, _, times in log))
        runtime.log_jobs(None)
        logs.append(log)
    steady = [log for log in logs if [len(job[2]) for job in log] == [len(job[2]) for job in logs[-1]]]
    jobs = zip(*steady, strict=True)
    return min(outside), [(*same[0][:2], np.min([np.diff(job[2]) for job in same], axis=0)) for same in jobs]


def replay(tasks, threads):
    """The time of a job, when each thread does its own run of the tasks and then helps the others."""
    runs = [deque(tasks[len(tasks) * each // threads : len(tasks) * (each + 1) // threads]) for each in range(threads)]
    free = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        now, thread = free[0]
        run = next(filter(None, runs[thread:] + runs[:thread]))
        heapq.heapreplace(free, (now + run.popleft(), thread))
    return max(free)[0] + (LAUNCH_SECONDS if threads > 1 else 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("--publish", action="store_true")
    arguments, rows = parser.parse_args(), []
    for name, case in STEPS.items():
        trial = case.start(microdl, False)
        outside, jobs = logged(trial, 1)
        alone = outside + sum(tasks.sum() for _, _, tasks in jobs)
        outside, jobs = logged(trial, arguments.cores)
        together, idle = outside, Counter({"outside any job": outside * (1 - 1 / arguments.cores)})
        for kind, threads, tasks in jobs:
            together += (seconds := replay(tasks, threads))
            idle[kind] += seconds - tasks.sum() / arguments.cores
        times = (f"{seconds * 1e3:.0f}" for seconds in (alone, together, outside))
        rows.append([name, str(case.input[0]), *times, f"{alone / together / arguments.cores:.0%}"])
        print(*rows[-1], "idle ms:", *(f"{kind} {each * 1e3:.1f}" for kind, each in idle.most_common(5)), sep="  ")
    if arguments.publish:
        header = ["Network", "Batch", "One core, ms", f"{arguments.cores} cores, ms", "Of it in Python", "Efficiency"]
        harness.publish("cores", harness.table(header, rows))


if __name__ == "__main__":
    main()
