"""Convolution layers and a ResNet-9 training step on a GPU, beside PyTorch with cuDNN.

Both compute in true float32 (no TF32). cuDNN may search for its best algorithm, and the quicker of PyTorch's two
memory formats counts. Words choose rows, as in `python benchmarks/gpu.py depthwise ResNet`.
"""

import argparse
import math
import time

import harness
import layers
import networks
import numpy as np
import torch

import microdl


def normal(framework, shape, channels_last=False):
    """The same numbers for both frameworks, on the GPU."""
    tensor = framework.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32)).cuda()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


def layer_step(case):
    def prepare(framework, channels_last):
        layer = case.build(framework)
        weight = normal(framework, tuple(layer.weight.shape), channels_last and framework is torch)
        layer.weight = framework.nn.Parameter(weight)
        input = normal(framework, case.input, channels_last).requires_grad_(not case.first)
        upstream = normal(framework, tuple(layer(input).shape), channels_last)

        def step():
            input.grad = layer.weight.grad = None
            output = layer(input)
            output.backward(upstream)
            return [output, layer.weight.grad, *([] if case.first else [input.grad])]

        return step

    return prepare


def training_step(network, shape):
    def prepare(framework, channels_last):
        model = network(framework)
        torch.manual_seed(0)
        model.load_state_dict({name: framework.tensor(x.numpy()) for name, x in network(torch).state_dict().items()})
        model = model.cuda()
        if channels_last and framework is torch:
            model = model.to(memory_format=torch.channels_last)
        optimizer = framework.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        images, labels = normal(framework, shape, channels_last), (framework.arange(shape[0]) % 10).cuda()

        def step():
            optimizer.zero_grad()
            scores = model(images)
            framework.nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            return [scores]

        return step

    return prepare


CASES = {name: layer_step(case) for name, case in layers.COMMON.items()}
CASES["ResNet-9 step, batch 128"] = training_step(networks.resnet9, (128, 3, 32, 32))


def measure(framework, step, rounds=5, steps=20):
    """The first step's results, and the best seconds for one of several steps queued back to back."""
    results, times = [tensor.detach().cpu().numpy() for tensor in step()], []
    for _ in range(rounds):
        framework.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        framework.cuda.synchronize()
        times.append((time.perf_counter() - start) / steps)
    return results, min(times)


def compare(name, prepare):
    ours, our_time = measure(microdl, prepare(microdl, True))
    (theirs, planar_time), (_, last_time) = (measure(torch, prepare(torch, last)) for last in (False, True))
    for found, expected in zip(ours, theirs, strict=True):
        if not (error := math.sqrt(np.square(found - expected).sum() / np.square(expected).sum())) <= 1e-4:
            raise SystemExit(f"{name}: a result differs from PyTorch's by {error:.1e}")
    return harness.Timing(our_time, min(planar_time, last_time))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    if not (chosen := [name for name in CASES if any(word in name for word in words)]):
        parser.error("words must match a row")
    card = microdl.cuda.get_device_name()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA build of PyTorch")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    rows = []
    for name in chosen:
        timing = compare(name, CASES[name])
        rows.append([name, *(f"{seconds * 1e3:.2f}" for seconds in timing), f"{timing.speedup:.2f}x"])
        print(*rows[-1], sep="\t", flush=True)
    print(f"\nMeasured on {card}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}.\n")
    print(harness.table(["Work", "microdl ms", "PyTorch ms", "Speed relative to PyTorch"], rows))


if __name__ == "__main__":
    main()
