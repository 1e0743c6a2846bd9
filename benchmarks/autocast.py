"""Training steps under `autocast`, beside microdl's own in float32. They take turns, and each gets its best time.

python benchmarks/autocast.py [--publish]
"""

import argparse

import harness
import models
import numpy as np
import zoo

import microdl

STEPS = {
    "ResNet-9": models.STEPS["ResNet-9"],
    "ResNet-50": zoo.STEPS["resnet50"],
    "ConvNeXt": zoo.STEPS["convnext_pico"],
    "ViT": zoo.STEPS["vit_tiny_patch16_224"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=12, help="turns for each mode")
    parser.add_argument("--publish", action="store_true")
    arguments, rows, speedups = parser.parse_args(), [], []
    turns = [microdl.autocast("cpu", enabled=enabled)(harness.take_turn) for enabled in (False, True)]
    for name, case in STEPS.items():
        trial = case.start(microdl, False)
        plain, cast = np.min([[turn(trial) for turn in turns] for _ in range(arguments.rounds)], axis=0)
        speedups.append(plain / cast)
        rows.append([name, f"{plain * 1e3:.0f}", f"{cast * 1e3:.0f}", f"{plain / cast:.2f}x"])
        print(*rows[-1], sep="\t", flush=True)
    print(mean := f"Geometric mean: **{harness.geometric_mean(speedups):.2f}x**.")
    if arguments.publish:
        table = harness.table(["Network", "float32 ms", "`autocast` ms", "Speed-up"], rows)
        harness.publish("autocast", f"Measured on {harness.hardware()}.\n\n{table}\n\n{mean}")


if __name__ == "__main__":
    main()
