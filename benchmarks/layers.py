"""Convolution layers beside PyTorch: forward, input gradient and weight gradient together.

python benchmarks/layers.py                 # everything
python benchmarks/layers.py depthwise 1x1   # the rows whose names hold one of these words
python benchmarks/layers.py --publish       # everything, and rewrite the tables and chart in docs/
"""

import argparse
import math
from typing import NamedTuple

import harness
import numpy as np


class Layer(NamedTuple):
    input: tuple[int, ...]
    filters: int
    kernel: int | tuple[int, ...] = 3
    stride: int = 1
    padding: int | tuple[int, ...] = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    first: bool = False  # a network's first layer: its input is planar and needs no gradient

    def build(self, torch):
        kind = getattr(torch.nn, f"Conv{'Transpose' * self.transposed}{len(self.input) - 2}d")
        options = {"dilation": self.dilation, "groups": self.groups, "bias": False}
        return kind(self.input[1], self.filters, self.kernel, self.stride, self.padding, **options)

    def start(self, torch, tuned):
        return LayerTrial(self, torch, tuned)

    def flops(self):
        """The arithmetic that the direct algorithm would do."""
        import microdl

        layer = self.build(microdl)
        image = microdl.zeros(1, *self.input[1:])
        pixels = math.prod((image if self.transposed else layer(image)).shape[2:])
        return 2 * self.input[0] * pixels * layer.weight.numel() * (2 if self.first else 3)


class LayerTrial(harness.Trial):
    def __init__(self, case, torch, tuned):
        rng = np.random.default_rng(1)

        def normal(shape, channels_last):
            array = rng.standard_normal(shape, np.float32)
            return torch.from_numpy(np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if channels_last else array)

        # Between layers, activations lie as each framework's convolutions leave them.
        channels_last = tuned or torch.__name__ == "microdl"
        self.layer = case.build(torch)
        self.layer.weight = torch.nn.Parameter(normal(tuple(self.layer.weight.shape), tuned))
        self.input = normal(case.input, tuned if case.first else channels_last).requires_grad_(not case.first)
        self.upstream = normal(tuple(self.layer(self.input).shape), channels_last)

    def reset(self):
        self.input.grad = self.layer.weight.grad = None
        self.layer.weight.data.neg_()  # as in training, nothing made from the last step's weights is of any use

    def step(self):
        output = self.layer(self.input)
        output.backward(self.upstream)
        return output

    def results(self):
        tensors = {"output": self.step(), "weight gradient": self.layer.weight.grad, "input gradient": self.input.grad}
        return {name: tensor.detach().numpy() for name, tensor in tensors.items() if tensor is not None}


COMMON = {
    "MNIST stem, 1-32": Layer((64, 1, 28, 28), 32, padding=0, first=True),
    "CIFAR stem, 3-64": Layer((64, 3, 32, 32), 64, first=True),
    "ImageNet stem, 7x7 stride 2": Layer((8, 3, 224, 224), 64, 7, 2, 3, first=True),
    "3x3, 16 channels": Layer((64, 16, 32, 32), 16),
    "3x3, 32-64 unpadded": Layer((64, 32, 26, 26), 64, padding=0),
    "3x3, 64 channels": Layer((64, 64, 32, 32), 64),
    "3x3, 128 channels": Layer((64, 128, 16, 16), 128),
    "3x3, 256 channels": Layer((64, 256, 8, 8), 256),
    "3x3, 512 channels": Layer((64, 512, 4, 4), 512),
    "3x3 stride 2, 64-128": Layer((64, 64, 32, 32), 128, stride=2),
    "3x3 dilation 2": Layer((16, 64, 32, 32), 64, padding=2, dilation=2),
    "5x5, 6-16": Layer((128, 6, 14, 14), 16, 5, padding=0),
    "5x5, 32-64": Layer((64, 32, 16, 16), 64, 5, padding=2),
    "1x1, 256-64": Layer((32, 256, 28, 28), 64, 1, padding=0),
    "3x3 in groups of 4": Layer((32, 128, 16, 16), 128, groups=32),
    "3x3 depthwise": Layer((32, 144, 32, 32), 144, groups=144),
    "7x7 depthwise": Layer((16, 96, 28, 28), 96, 7, padding=3, groups=96),
    "4x4 transposed, stride 2": Layer((64, 128, 8, 8), 64, 4, 2, transposed=True),
    "3x3x3, 32 channels": Layer((2, 32, 24, 24, 24), 32),
    "1-D, 5 taps": Layer((16, 128, 1024), 128, 5, padding=2),
}
ODD = {
    "3x3, 37-53, 31x45 image": Layer((7, 37, 31, 45), 53),
    "3x3, 100 channels, 13x13": Layer((9, 100, 13, 13), 100),
    "3x3, 64 channels, batch 1": Layer((1, 64, 113, 77), 64),
    "3x3, 512 channels, batch 1": Layer((1, 512, 7, 7), 512),
    "3x3 RGB head, 48-3": Layer((5, 48, 67, 67), 3),
    "3x3 stride 2, 45-90": Layer((11, 45, 37, 37), 90, stride=2),
    "3x3 dilation 6": Layer((3, 120, 33, 33), 72, padding=6, dilation=6),
    "3x3 in 3 groups": Layer((10, 72, 21, 21), 60, groups=3),
    "1x7, 96-80": Layer((12, 96, 17, 17), 80, (1, 7), padding=(0, 3)),
    "11x11 stride 4 stem": Layer((6, 3, 227, 227), 96, 11, 4, 2, first=True),
    "1x1, 58-116": Layer((17, 58, 27, 27), 116, 1, padding=0),
    "5x5 depthwise x2, stride 2": Layer((13, 42, 39, 39), 84, 5, 2, 2, groups=42),
    "3x3 transposed, 70-35": Layer((6, 70, 19, 23), 35, stride=2, transposed=True),
    "3x3x3, 12-20": Layer((1, 12, 19, 33, 27), 20),
    "1-D, 9 taps, dilation 3": Layer((5, 50, 3001), 70, 9, padding=12, dilation=3),
}
LARGE = {
    "3x3, 64 channels, batch 64": COMMON["3x3, 64 channels"],
    "3x3, 256 channels, batch 64": COMMON["3x3, 256 channels"],
    "3x3, 64 channels, one 224x224 image": Layer((1, 64, 224, 224), 64),
    "3x3, 256 channels, one 56x56 image": Layer((1, 256, 56, 56), 256),
    "3x3, 512 channels, one 28x28 image": Layer((1, 512, 28, 28), 512),
}


def speed_table(cases, rounds, peak):
    rows, speedups = [], {}
    for name, timing in harness.compare(cases, rounds):
        rate, speedups[name] = cases[name].flops() / timing.ours, timing.speedup
        times = [f"{seconds * 1e3:.1f}" for seconds in timing[:2]]
        shape = "x".join(map(str, cases[name].input))
        rows.append([name, shape, *times, f"{timing.speedup:.2f}x", f"{rate / 1e9:.0f}", f"{rate / peak:.0%}"])
        print(*rows[-1], sep="\t", flush=True)
    header = ["Layer", "Input", "microdl ms", "PyTorch ms", "Speed-up", "GFLOP/s", "Of peak"]
    summary = f"Geometric mean: **{harness.geometric_mean(speedups.values()):.2f}x**."
    print(summary)
    return f"{harness.table(header, rows)}\n\n{summary}", speedups


def scaling_table(rounds):
    """Two threads against one, and ten times the batch against the batch.

    Two one-thread processes that share nothing show how much the machine's second core has to give.
    """
    rows = []
    one, other, two, tenfold = (harness.Runner("microdl", environment={"OMP_NUM_THREADS": count}) for count in "1122")
    with one, other, two, tenfold:
        for name, case in LARGE.items():
            for runner in (one, other, two):
                runner.ask("start", case)
            tenfold.ask("start", case._replace(input=(10 * case.input[0], *case.input[1:])))
            # Both cores are seldom undisturbed at once, so these three get more turns.
            serial, parallel, apart = harness.best_times([one, two, harness.Together([one, other])], 6 * rounds)
            small, large = harness.best_times([two, tenfold], rounds)
            rows.append([name, f"{serial / parallel:.2f}x", f"{serial / apart:.2f}x", f"{large / small:.1f}x"])
            print(*rows[-1], sep="\t", flush=True)
    return harness.table(["Layer", "Speed on two threads", "Of two processes", "Time for ten times the batch"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=6, help="turns for each runner")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    peak = harness.fma_peak()
    machine = f"Measured on {harness.hardware()}; the FMA peak was {peak / 1e9:.0f} GFLOP/s."
    print(machine)
    if arguments.words:
        chosen = {name: case for name, case in (COMMON | ODD).items() if any(map(name.count, arguments.words))}
        if arguments.publish or not chosen:
            parser.error("words must match a row, and cannot go with --publish")
        speed_table(chosen, arguments.rounds, peak)
        return
    (common, speedups), (odd, odd_speedups) = (speed_table(cases, arguments.rounds, peak) for cases in (COMMON, ODD))
    scaling = scaling_table(arguments.rounds)
    if arguments.publish:
        for section, text in {"layers": f"{machine}\n\n{common}", "odd layers": odd, "scaling": scaling}.items():
            harness.publish(section, text)
        harness.chart("layers.svg", speedups | odd_speedups, "Convolution layers, forward and backward")


if __name__ == "__main__":
    main()
