"""How much faster do several one-thread MPI ranks train ResNet-9 than one?

    python benchmarks/distributed.py [--ranks 2] [--width 64] [--batch-size 128]

Jobs of one rank and of several take turns. Each rank keeps the same batch size, and each job's figure is its median
step through the Trainer, loading and gradient averaging included. The best turn of each counts. As many separate
one-rank jobs, run at once, show how much the machine's cores have to give.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import microdl
from microdl import distributed, nn, optim
from microdl.training import Callback
from microdl.utils.data import DataLoader, TensorDataset
from microdl.vision.models import resnet9


class Clock(Callback):
    def __init__(self):
        self.times = []

    def on_step_end(self, trainer):
        self.times.append(time.perf_counter())


def run_job(args):
    """Print the seconds of a step, those of summing one gradient over the ranks, and its bytes."""
    microdl.manual_seed(0)
    samples = (args.steps + 1) * args.batch_size * distributed.get_world_size()  # the first step is not timed
    data = TensorDataset(microdl.randn(samples, 3, 32, 32), microdl.randint(10, (samples,)))
    model, clock = resnet9(width=args.width), Clock()
    optimizer = optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    trainer = microdl.Trainer(model, optimizer, nn.CrossEntropyLoss(), callbacks=[clock], progress=False)
    trainer.fit(DataLoader(data, args.batch_size, shuffle=True), epochs=1)
    step = statistics.median(end - start for start, end in itertools.pairwise(clock.times))

    gradient, sums = microdl.zeros(sum(parameter.numel() for parameter in model.parameters())), []
    for _ in range(5):
        distributed.barrier()
        start = time.perf_counter()
        distributed.all_reduce(gradient)
        sums.append(time.perf_counter() - start)
    trainer.print(step, statistics.median(sums), 4 * gradient.numel())


def take_turn(ranks, copies=1):
    """What the slowest of some simultaneous jobs prints."""
    command = ["mpiexec", "-n", str(ranks), sys.executable, *sys.argv, "--job"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ThreadPoolExecutor(copies) as jobs:
        outputs = jobs.map(lambda _: subprocess.check_output(command, env=environment), range(copies))
        return max([float(word) for word in output.split()] for output in outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
    parser.add_argument("--steps", type=int, default=5, help="timed in each job")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return run_job(args)

    turns = [(take_turn(1), take_turn(args.ranks), take_turn(1, args.ranks)) for _ in range(args.turns)]
    (alone, _, _), (together, summing, size), (apart, _, _) = map(min, zip(*turns, strict=True))
    for ranks, step in (1, alone), (args.ranks, together):
        print(f"{ranks} x 1 thread: {1e3 * step:.0f} ms a step, {ranks * args.batch_size / step:.0f} images/s")
    print(f"summing {size / 1e6:.1f} MB of gradients: {1e3 * summing:.0f} ms")
    print(f"speed-up: {args.ranks * alone / together:.2f}x; of separate jobs: {args.ranks * alone / apart:.2f}x")


if __name__ == "__main__":
    main()
