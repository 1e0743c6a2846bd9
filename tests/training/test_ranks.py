"""Numbers under MPI. As a script: train on however many ranks there are, and save what came out."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import microdl
from microdl import nn, optim
from microdl.distributed._job import current_job
from microdl.training import F1, ConfusionMatrix, Trainer, accuracy
from microdl.utils.data import DataLoader
from tests.training.runs import AtStep, On, ctrl_c, linear, points


class MedianScore:
    def reset(self):
        self.scores = []

    def update(self, output, target):
        self.scores.append(output[:, 0])

    def compute(self):
        return microdl.cat(self.scores).median()


def run(folder, *callbacks):
    data, model, losses, size = points(19), linear(), [], 6 // current_job().size
    data.tensors[1][[0, 1, 2, 7]] = 255  # the whole of one rank's first batch
    trainer = Trainer(
        model, optim.SGD(model.parameters(), 0.2), nn.CrossEntropyLoss(microdl.tensor([1.0, 5, 2]), ignore_index=255),
        metrics=[accuracy, F1, ConfusionMatrix, MedianScore], checkpoint_dir=folder, progress=False,
        callbacks=[On(step_end=lambda trainer: losses.append(trainer.step_results["loss"])), *callbacks],
    )  # fmt: skip
    rates = trainer.find_rate(DataLoader(data, size), end=1, steps=5)
    for _ in range(2):
        history = trainer.fit(DataLoader(data, size), DataLoader(data, 2, drop_last=True), epochs=1)
    matrix = trainer.evaluate(DataLoader(data, 4))["confusion_matrix"]
    return history | {
        "seconds": 0,
        "step": losses[-1],
        "rates": rates.losses,
        "bias": model.bias.tolist(),
        "all": matrix,
    }


def test_two_ranks_that_are_interrupted_give_the_numbers_of_one_process(tmp_path):
    pytest.importorskip("mpi4py")
    if not (launcher := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        pytest.skip("needs mpich's mpiexec")
    command = [launcher, "-n", "2", sys.executable, "-m", "tests.training.test_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=120)
    found, expected = microdl.load(tmp_path / "results"), run(None)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-5, 1e-6, err_msg=name)


if __name__ == "__main__":
    import signal

    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder = Path(sys.argv[1])
    with suppress(KeyboardInterrupt):
        run(folder, *[AtStep(6, ctrl_c)] * current_job().rank)
    results = run(folder)
    if current_job().rank == 0:
        microdl.save(results, folder / "results")
