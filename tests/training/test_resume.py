import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import microdl
from microdl import nn, optim
from microdl.training import Trainer, accuracy
from microdl.utils.data import DataLoader
from tests.training.runs import AtStep, Jittered, assert_same_weights, crash, linear, plain_trainer, points, rich_run

ROOT = Path(__file__).parents[2]
CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return rich_run(tmp_path_factory.mktemp("whole"))


def assert_same_run(ours, theirs):
    assert_same_weights(ours.model, theirs.model)
    assert_same_weights(ours.callbacks[0].average, theirs.callbacks[0].average)
    assert ours.history | {"seconds": None} == theirs.history | {"seconds": None}


@pytest.mark.parametrize("step", [1, 3, 5, 9])
@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
        (crash, MemoryError),
    ],
)
def test_an_interrupted_run_ends_as_a_whole_one(step, action, error, whole, tmp_path, capsys):
    with pytest.raises(error):
        rich_run(tmp_path, [AtStep(step, action)])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    steps = []
    assert_same_run(rich_run(tmp_path, [AtStep(None, lambda: steps.append(1))]), whole)
    kept = (step - 1) // 3 * 3 if error is MemoryError else step
    assert len(steps) == 9 - kept
    assert ("resuming from" in capsys.readouterr().out) == (kept > 0)
    assert len((tmp_path / "log").read_text().splitlines()) == 1 + 3


def test_ctrl_c_while_a_step_has_another_batch_to_load(whole, tmp_path, monkeypatch):
    load, signals = Jittered.__getitem__, []

    def loading(dataset, index):
        if signals:
            signal.raise_signal(signals.pop())
        return load(dataset, index)

    monkeypatch.setattr(Jittered, "__getitem__", loading)
    with pytest.raises(KeyboardInterrupt):
        rich_run(tmp_path, [AtStep(1, lambda: signals.append(signal.SIGINT))])
    assert_same_run(rich_run(tmp_path), whole)


def test_ctrl_c_during_validation(whole, tmp_path):
    calls = []

    def metric(output, target):
        calls.append(1)
        if len(calls) == 7:  # five training batches, then the second of three in validation
            signal.raise_signal(signal.SIGINT)
        return accuracy(output, target)

    with pytest.raises(KeyboardInterrupt):
        rich_run(tmp_path, metrics={"accuracy": metric})
    assert len(calls) == 7
    assert_same_run(rich_run(tmp_path), whole)


def test_a_finished_run_is_loaded_and_can_be_extended(whole, tmp_path, capsys):
    rich_run(tmp_path)
    assert_same_run(rich_run(tmp_path, [AtStep(None, crash)]), whole)
    assert "training has finished" in capsys.readouterr().out
    assert rich_run(tmp_path, epochs=5).history["epoch"] == [1, 2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:no optimizer holds weight")
@pytest.mark.parametrize("step", [2, 6, 7, 10])
def test_a_script_with_two_stages_resumes_in_the_right_one(step, tmp_path):
    def script(folder, *callbacks):
        model, loader = linear(), DataLoader(points(), batch_size=8, shuffle=True)
        optimizer = optim.Adam([model.bias], 0.1)
        trainer = Trainer(model, optimizer, nn.CrossEntropyLoss(), checkpoint_dir=folder, callbacks=callbacks)
        trainer.fit(loader, epochs=2)
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.add_param_group({"params": model.weight})
        trainer.fit(list(DataLoader(points(seed=1), batch_size=8)), epochs=2)
        return model

    with pytest.raises(KeyboardInterrupt):
        script(tmp_path, AtStep(step, lambda: signal.raise_signal(signal.SIGINT)))
    assert_same_weights(script(tmp_path), script(None))


def test_a_new_batch_size_restarts_the_unfinished_epoch(tmp_path):
    stop = AtStep(1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        plain_trainer(checkpoint_dir=tmp_path, callbacks=[stop]).fit(DataLoader(points(), batch_size=8), epochs=1)
    trainer = plain_trainer(checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="starts over"):
        trainer.fit(DataLoader(points(), batch_size=11), epochs=1)
    assert trainer.step == 1 + 2


def test_a_full_disk_leaves_the_last_checkpoint_good(whole, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space left"):
        rich_run(tmp_path, [AtStep(4, lambda: monkeypatch.setattr(os, "fsync", no_space))])
    monkeypatch.undo()
    assert microdl.load(tmp_path / CHECKPOINT)["position"]["epoch"] == 1
    assert_same_run(rich_run(tmp_path), whole)


@pytest.mark.parametrize(
    ("layers", "spoil", "message"),
    [
        ([nn.Linear(4, 5), nn.ReLU()], None, r"0.weight is float32 \(3, 4\) there, but float32 \(5, 4\) here"),
        ([nn.Linear(4, 3), nn.Tanh()], None, "layer 1 is ReLU there, but Tanh here"),
        (None, lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot read"),
        (None, lambda path: microdl.save({"weight": microdl.ones(1)}, path), "not a Trainer's checkpoint"),
        (None, lambda path: microdl.save(microdl.load(path) | {"version": 3}, path), "version 3"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_left_alone(layers, spoil, message, tmp_path):
    path, batches = tmp_path / CHECKPOINT, [points().tensors]
    plain_trainer(nn.Sequential(linear(), nn.ReLU()), checkpoint_dir=tmp_path).fit(batches, epochs=1)
    if spoil:
        spoil(path)
    model = nn.Sequential(*layers or [linear(), nn.ReLU()])
    saved, weights = path.read_bytes(), {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(RuntimeError, match=message) as caught:
        plain_trainer(model, checkpoint_dir=tmp_path).fit(batches, epochs=2)
    assert str(path) in str(caught.value)
    assert path.read_bytes() == saved
    assert_same_weights(model, weights)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(version, tmp_path):
    """The file is from the first epoch of the same run."""
    shutil.copy(Path(__file__).with_name(f"checkpoint_v{version}.safetensors"), tmp_path / CHECKPOINT)
    resumed, whole = plain_trainer(linear(seed=5), checkpoint_dir=tmp_path), plain_trainer()
    for trainer in (resumed, whole):
        trainer.fit([points().tensors], epochs=2)
    assert_same_weights(resumed.model, whole.model, 1e-6)


def start(folder, workers=0, pause=0.0):
    """Start the script in a process group of its own, and wait for its first step or its end."""
    command = [sys.executable, "-m", "tests.training.runs", folder, str(workers), str(pause)]
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    while process.stdout.readline() not in ("step\n", ""):
        pass
    return process


def finish(folder):
    process = start(folder)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    return microdl.load(folder / "final")


@pytest.fixture(scope="module")
def final(tmp_path_factory):
    return finish(tmp_path_factory.mktemp("final"))


def test_a_run_killed_at_random_moments_ends_with_the_same_bits(final, tmp_path):
    moments, endings = random.Random(0), []
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        process = start(tmp_path, pause=0.003)
        time.sleep(moments.uniform(0, 0.04))
        process.send_signal(number)
        process.communicate(timeout=60)
        endings.append(process.returncode)
    assert endings[0] == -signal.SIGKILL
    (tmp_path / f".{CHECKPOINT}.0123abcd.tmp").write_bytes(b"half a file")
    assert_same_weights(finish(tmp_path), final)
    assert not list(tmp_path.glob(f".{CHECKPOINT}*"))


def test_ctrl_c_with_workers_running(final, tmp_path):
    process = start(tmp_path, workers=2, pause=0.2)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    _, errors = process.communicate(timeout=60)
    assert (errors.count("Traceback"), errors.splitlines()[-1]) == (1, "KeyboardInterrupt")
    with pytest.raises(ProcessLookupError):  # no worker is left
        os.killpg(process.pid, 0)
    assert microdl.load(tmp_path / CHECKPOINT)["position"]["step"] >= 1
    assert_same_weights(finish(tmp_path), final)
