"""Whole networks beside PyTorch: training steps, inference, an MNIST epoch, memory, import time and installed size.

python benchmarks/models.py                    # everything
python benchmarks/models.py ResNet-9 import    # the training rows and the other parts whose names hold these words
python benchmarks/models.py --publish          # everything, and rewrite the tables and chart in docs/
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import harness
import networks
import numpy as np

TOLERANCE = 1e-2  # rounding flips a few choices of ReLU and max pooling, which moves the gradients


def channels_last(torch, thing, rank):
    return thing.to(memory_format={4: torch.channels_last, 5: torch.channels_last_3d}[rank]) if rank > 3 else thing


def initialised(torch, build):
    """The network, with the same weights in either framework."""
    model, rng = build(torch), np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        values = rng.standard_normal(tuple(parameter.shape), np.float32)
        if values.ndim > 1 or name.endswith("bias"):
            parameter.data.copy_(torch.from_numpy(values * (values[0].size ** -0.5 if values.ndim > 1 else 0.1)))
    return model


class Training(NamedTuple):
    """Forward, loss, backward and update. The loss is cross-entropy over ten classes, or else squared error."""

    build: Callable
    input: tuple[int, ...]
    optimizer: str = "SGD"
    classifies: bool = True

    def start(self, torch, tuned):
        return TrainingTrial(self, torch, tuned)


class TrainingTrial(harness.Trial):
    def __init__(self, case, torch, tuned):
        rng, functional = np.random.default_rng(1), torch.nn.functional
        self.model = initialised(torch, case.build)
        self.input = torch.from_numpy(rng.standard_normal(case.input, np.float32))
        with torch.no_grad():
            shape = (len(self.input), *self.model(self.input[:2]).shape[1:])
        target = rng.integers(10, size=shape[:1] + shape[2:]) if case.classifies else rng.random(shape, np.float32)
        self.target = torch.from_numpy(target)
        self.loss = functional.cross_entropy if case.classifies else functional.mse_loss
        options = {"momentum": 0.9} if case.optimizer == "SGD" else {}
        if tuned:
            self.model, self.input = (channels_last(torch, each, len(case.input)) for each in (self.model, self.input))
            self.target = self.target if case.classifies else channels_last(torch, self.target, len(shape))
            options["fused"] = True
        # With a larger rate the one batch would be learnt, and its gradients would sink into denormals.
        self.optimizer = getattr(torch.optim, case.optimizer)(self.model.parameters(), lr=1e-5, **options)

    def step(self):
        self.optimizer.zero_grad()
        output = self.model(self.input)
        self.loss(output, self.target).backward()
        self.optimizer.step()
        return output

    def results(self):
        output = self.step().detach().numpy()
        return {"output": output, "gradient norms": np.array([p.grad.norm().item() for p in self.model.parameters()])}


class Inference(NamedTuple):
    build: Callable
    input: tuple[int, ...]

    def start(self, framework, tuned):
        return InferenceTrial(self, framework, tuned)


class InferenceTrial(harness.Trial):
    def __init__(self, case, framework, tuned):
        array = np.random.default_rng(1).standard_normal(case.input, np.float32)
        exported = framework.__name__ == "onnxruntime"
        torch = importlib.import_module("microdl") if exported else framework
        model, image = initialised(torch, case.build).eval(), torch.from_numpy(array)
        if tuned:
            model, image = (channels_last(torch, each, array.ndim) for each in (model, image))
        self.step = torch.inference_mode()(lambda: model(image).numpy())
        if exported:
            with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
                torch.onnx.export(model, image, file.name)
                session = framework.InferenceSession(file.name)
            self.step = lambda: session.run(None, {"input": array})[0]

    def results(self):
        return {"output": self.step()}


IMAGES = (64, 3, 32, 32)
STEPS = {
    "Perceptron": Training(networks.perceptron, (32, 64), "Adam"),
    "MNIST net": Training(networks.mnist_net, (64, 1, 28, 28), "Adam"),
    "ResNet-9": Training(networks.resnet9, IMAGES),
    "ResNet-20": Training(networks.resnet20, IMAGES),
    "MobileNet": Training(networks.mobilenet, (32, 3, 32, 32)),
    "DCGAN generator": Training(networks.generator, (64, 100, 1, 1), "Adam", classifies=False),
    "3-D U-Net": Training(networks.unet3d, (2, 1, 32, 32, 32), "Adam", classifies=False),
    "Strided ResNet": Training(networks.strided_resnet, (32, 3, 32, 32)),
    "U-Net, group norm": Training(networks.group_norm_unet, (4, 3, 64, 64), "AdamW"),
    "Squeeze-excite, GELU": Training(networks.squeeze_excite_net, IMAGES, "AdamW"),
    "ConvNeXt": Training(networks.convnext, (32, 3, 32, 32), "AdamW"),
}


def steps(cases, rounds):
    rows, speedups = [], {}
    for name, timing in harness.compare(cases, rounds, TOLERANCE):
        speedups[name], case = timing.speedup, cases[name]
        times = [f"{seconds * 1e3:.{1 + (seconds < 0.01)}f}" for seconds in timing[:2]]
        rows.append([name, "x".join(map(str, case.input)), case.optimizer, *times, f"{timing.speedup:.2f}x"])
        print(*rows[-1], sep="\t", flush=True)
    table = harness.table(["Network", "Input", "Optimizer", "microdl ms", "PyTorch ms", "Speed-up"], rows)
    mean = harness.geometric_mean(speedups.values())
    return f"Measured on {harness.hardware()}.\n\n{table}\n\nGeometric mean: **{mean:.2f}x**.", speedups


def inference(arguments):
    case = Inference(networks.resnet18, (1, 3, 224, 224))
    with (
        harness.Runner("microdl") as ours,
        harness.Runner("torch") as plain,
        harness.Runner("torch", tuned=True) as tuned,
        harness.Runner("onnxruntime") as exported,
    ):
        runners = [ours, plain, tuned, exported]
        outputs = [runner.ask("start", case)["output"] for runner in runners]
        for output in outputs:
            np.testing.assert_allclose(output, outputs[1], atol=1e-3 * abs(outputs[1]).max())
        first, *theirs, last = harness.best_times(runners, 3 * arguments.rounds)
    times = {"microdl": first, "PyTorch": min(theirs), f"ONNX Runtime {metadata.version('onnxruntime')}": last}
    rows = [[name, f"{seconds * 1e3:.1f}", f"{min(theirs) / seconds:.2f}x"] for name, seconds in times.items()]
    return harness.table(["Runs it", "ms", "Speed-up over PyTorch"], rows)


def memory(arguments):
    rows = []
    for name, framework in (("microdl", "microdl"), ("PyTorch", "torch")):
        with harness.Runner(framework) as runner:
            imported = runner.ask("memory")
            runner.ask("start", STEPS["ResNet-9"])
            harness.best_times([runner], 2)
            rows.append([name, *(f"{size / 2**20:.0f}" for size in (imported, runner.ask("memory")))])
    return harness.table(["Framework", "MB after import", "Peak MB"], rows)


def epoch(arguments):
    rows = []
    for name, framework in (("microdl's Trainer", "microdl"), ("A PyTorch loop", "torch")):
        command = [sys.executable, harness.HERE / "epoch.py", framework, arguments.data]
        seconds, accuracy = map(float, subprocess.check_output(command).split())
        rows.append([name, f"{seconds:.1f}", f"{accuracy:.2%}"])
    speedup = float(rows[1][1]) / float(rows[0][1])
    return f"{harness.table(['Runs it', 'Seconds', 'Test accuracy'], rows)}\n\nSpeed-up: **{speedup:.2f}x**."


def import_time(arguments):
    def seconds(module):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
        return time.perf_counter() - start

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    best = {module: min(seconds(module) for _ in range(5)) for module in ("sys", "numpy", "microdl", "torch")}
    empty = best.pop("sys")
    rows = [
        [f"`import {module}`", f"{(each - empty) * 1e3:.0f}", f"{(each - empty) / (best['numpy'] - empty):.1f}x"]
        for module, each in best.items()
    ]
    return harness.table(["Statement", "ms", "Of NumPy's"], rows)


def installed_size(arguments):
    from packaging.requirements import Requirement

    def needed(requirements):
        wanted = [each for each in map(Requirement, requirements) if not each.marker or each.marker.evaluate()]
        return {name for each in wanted for name in (each.name, *needed(metadata.requires(each.name) or []))}

    def megabytes(files):
        return sum(file.stat().st_size for file in set(files) if file.is_file() and file.suffix != ".pyc") / 2**20

    def installed(names):
        return megabytes(Path(file.locate()) for name in names for file in metadata.files(name))

    project = tomllib.loads((harness.HERE.parent / "pyproject.toml").read_text())["project"]
    package = Path(importlib.import_module("microdl").__file__).parent
    sizes = {
        "microdl": (megabytes(package.rglob("*")), installed(needed(project["dependencies"]))),
        f"PyTorch {metadata.version('torch')}": (installed(["torch"]), installed(needed(metadata.requires("torch")))),
    }
    rows = [[name, f"{own:.0f}", f"{own + others:.0f}"] for name, (own, others) in sizes.items()]
    return harness.table(["Package", "MB alone", "MB with what it requires"], rows)


PARTS = {"inference": inference, "memory": memory, "epoch": epoch, "import": import_time, "size": installed_size}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=4, help="turns for each runner")
    parser.add_argument("--data", default="data", help="where MNIST is, or will be downloaded to")
    parser.add_argument("--publish", action="store_true", help="with words, only whole parts are rewritten")
    arguments = parser.parse_args()
    cases, parts = (
        {name: each for name, each in table.items() if any(map(name.count, arguments.words or [""]))}
        for table in (STEPS, PARTS)
    )
    cases = STEPS if "steps" in arguments.words else cases
    if not cases and not parts:
        parser.error(f"words must match 'steps' or one of {', '.join(STEPS | PARTS)}")
    if cases:
        text, speedups = steps(cases, arguments.rounds)
        print(text.splitlines()[-1])
        if arguments.publish and cases == STEPS:
            harness.publish_by_processor("steps", text, speedups, "Training steps")
    for name, measure in parts.items():
        print(text := measure(arguments), end="\n\n", flush=True)
        if arguments.publish:
            harness.publish(name, text)


if __name__ == "__main__":
    main()
