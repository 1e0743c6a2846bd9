"""Training steps of timm's networks at 224 pixels, beside PyTorch, with each process's peak memory.

python benchmarks/zoo.py             # all of them
python benchmarks/zoo.py resnet vit  # those whose names hold these words
python benchmarks/zoo.py --publish   # all, and rewrite the table and chart in docs/
"""

import argparse
from functools import partial

import harness
import networks
from models import TOLERANCE, Training

STEPS = {
    name: Training(partial(networks.from_timm, name), (batch, 3, 224, 224), optimizer)
    for name, batch, optimizer in [
        ("resnet18", 16, "SGD"),
        ("resnet50", 8, "SGD"),
        ("resnext50_32x4d", 8, "SGD"),
        ("seresnet50", 8, "SGD"),
        ("vgg11_bn", 8, "SGD"),
        ("densenet121", 8, "SGD"),
        ("inception_v3", 8, "SGD"),
        ("regnety_008", 16, "SGD"),
        ("mobilenetv2_100", 16, "SGD"),
        ("mobilenetv3_large_100", 16, "SGD"),
        ("efficientnet_b0", 16, "AdamW"),
        ("tf_efficientnetv2_b0", 16, "AdamW"),
        ("convnext_pico", 8, "AdamW"),
        ("vit_tiny_patch16_224", 8, "AdamW"),
    ]
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=4, help="turns for each runner")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    rows, speedups, shares = [], {}, []
    for name, case in STEPS.items():
        if any(map(name.count, arguments.words)):
            ((_, timing),) = harness.compare({name: case}, arguments.rounds, TOLERANCE)  # new processes for each peak
            speedups[name] = timing.speedup
            shares.append(timing.peaks[0] / timing.peaks[1])
            times = f"{timing.ours * 1e3:.0f}", f"{timing.theirs * 1e3:.0f}", f"{timing.speedup:.2f}x"
            rows.append([name, str(case.input[0]), *times, *(f"{peak / 2**20:.0f}" for peak in timing.peaks)])
            print(*rows[-1], sep="\t", flush=True)
    means = f"Geometric means: **{harness.geometric_mean(speedups.values()):.2f}x** the speed, in "
    print(means := f"{means}**{harness.geometric_mean(shares):.2f}x** the memory.")
    if arguments.publish and len(rows) == len(STEPS):
        header = ["Network", "Batch", "microdl ms", "PyTorch ms", "Speed-up", "microdl MB", "PyTorch MB"]
        text = f"Measured on {harness.hardware()}.\n\n{harness.table(header, rows)}\n\n{means}"
        harness.publish_by_processor("zoo", text, speedups, "Training steps of timm's networks")


if __name__ == "__main__":
    main()
