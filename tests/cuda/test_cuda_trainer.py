import math
import os
import signal

import pytest

import microdl
from microdl import nn, optim
from microdl.training import EMA, F1, ConfusionMatrix, NonFiniteError, TopK, Trainer, _progress, accuracy
from microdl.utils.data import DataLoader
from tests.ops.test_table import assert_close, values
from tests.training.runs import AtStep, linear, plain_trainer, points, rich_run


def test_cuda_trainer_matches_the_cpu_and_resumes(device, tmp_path):
    def interrupt():
        raise InterruptedError

    expected = rich_run(tmp_path / "cpu").model.state_dict()
    with pytest.raises(InterruptedError):
        rich_run(tmp_path / "cuda", [AtStep(5, interrupt)], device=device)
    steps = []
    found = rich_run(tmp_path / "cuda", [AtStep(None, lambda: steps.append(1))], device=device).model.state_dict()
    assert 0 < len(steps) < 9
    del expected["0.bias"], expected["1.running_mean"]  # batch norm leaves that bias only noise, which Adam amplifies
    for name, value in expected.items():
        assert found[name].is_cuda
        assert_close(values(found[name]), values(value), 1e-4)


def test_cuda_class_weights_and_ignored_targets_count_as_on_the_cpu(device):
    inputs, labels = points(12).tensors
    labels[2:4] = 255
    runs = []
    for where in ("cpu", device):
        trainer = plain_trainer(metrics=[accuracy, F1()], accumulate=3)
        trainer.loss_fn = nn.CrossEntropyLoss(microdl.tensor([1.0, 5, 2]), ignore_index=255)
        trainer.device = where
        history = trainer.fit(list(zip(inputs.split(2), labels.split(2), strict=True)), epochs=2)
        runs.append([*history["loss"], *history["accuracy"], *history["f1"], *trainer.model.bias.tolist()])
    assert runs[1] == pytest.approx(runs[0], abs=1e-5)


@pytest.mark.parametrize("task", ["classes", "shares", "labels", "guesses"])
def test_cuda_metrics_match_the_cpu(device, task):
    inputs, labels = points(12).tensors
    pair = {
        "classes": (inputs.bfloat16(), labels),
        "shares": (inputs, inputs.flip(0).softmax(1)),
        "labels": (inputs, (inputs.flip(0) > 0).float()),
        "guesses": (labels.flip(0), labels),
    }[task]
    metrics = [accuracy, F1(), ConfusionMatrix(), *[TopK(2)] * (task in ("classes", "shares"))]
    loss_fn = nn.BCEWithLogitsLoss() if task == "labels" else None
    expected, found = (
        Trainer(nn.Identity(), None, loss_fn, metrics=metrics, device=where).evaluate([pair, pair]) | {"loss": 0}
        for where in ("cpu", device)
    )
    assert found == expected


class OwnStep(Trainer):
    def train_step(self, batch):
        output = self.model(batch[0])
        loss = self.loss_fn(output, batch[1])
        self.optimizers[0].zero_grad()
        loss.backward()
        self.optimizers[0].step()
        return {"loss": loss} | self.measure(output, batch[1])


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_grad_norm": 1.0}, {"kind": OwnStep}], ids=str)
def test_cuda_trainer_reads_nothing_back_during_an_epoch(shim, tmp_path, options):
    reads = []
    trainer = plain_trainer(
        nn.Sequential(linear(), nn.BatchNorm1d(3)), device="cuda", metrics=[accuracy, F1(), TopK(2)],
        checkpoint_dir=tmp_path, progress=True,
        callbacks=[EMA(), AtStep(None, lambda: reads.append(shim.traffic["round trips"]))], **options,
    )  # fmt: skip
    trainer.fit(DataLoader(points(24), batch_size=4), epochs=1)
    assert reads == [0] * (6 // options.get("accumulate", 1))
    assert shim.traffic["round trips"] > 0


class Poisoned:
    """A run of four steps an epoch, whose sixth step alone has a bad batch."""

    def __init__(self, device, kind=optim.Adam, dtype=microdl.float32, callbacks=(), **options):
        inputs, labels = points(24).tensors
        self.batches = list(zip(inputs.to(dtype).split(6), labels.split(6), strict=True))
        self.model, self.average = nn.Sequential(linear(), nn.BatchNorm1d(3)).to(device, dtype), EMA()
        self.optimizer = kind(self.model.parameters(), 0.01, weight_decay=0.1)
        callbacks = [self.average, AtStep(5, self.spoil), AtStep(6, self.mend), *callbacks]
        self.trainer = Trainer(self.model, self.optimizer, nn.CrossEntropyLoss(), callbacks=callbacks, **options)

    def spoil(self):
        self.before = {name: value.clone() for name, value in self.model.state_dict().items()}
        self.batches[1][0][0] = math.inf

    def mend(self):
        self.batches[1][0][0] = 0

    def fail(self):
        with pytest.raises(NonFiniteError, match=r"the loss is nan at step 6 \(epoch 2\)"):
            self.trainer.fit(self.batches, epochs=3)
        for name, value in self.model.state_dict().items():
            assert microdl.equal(value, self.before[name]), name


class Drifting(optim.Adam):
    """Its step is more than a kernel that knows when to do nothing."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().add_(parameter.grad + 0.01)


def hooked(*args, **options):
    optimizer = optim.SGD(*args, **options)
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0]["params"][0].detach().mul_(0.9))
    return optimizer


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (optim.Adam, microdl.float32), (optim.RMSprop, microdl.float64), (optim.SGD, microdl.bfloat16),
        (Drifting, microdl.float32), (hooked, microdl.bfloat16),
    ],
)  # fmt: skip
def test_cuda_non_finite_loss_leaves_the_weights_of_the_step_before(device, tmp_path, kind, dtype):
    run = Poisoned(device, kind, dtype, checkpoint_dir=tmp_path, clip_grad_norm=1.0)
    run.fail()
    assert run.trainer.step == 8
    assert microdl.load(tmp_path / "checkpoint.safetensors")["position"]["step"] == 4
    moments = [moment for state in run.optimizer.state.values() for moment in state.values()]
    assert all(each.isfinite().all() for each in [*moments, *run.average.average.values()])


def test_cuda_non_finite_loss_is_raised_before_a_signal_can_save_it(device, tmp_path):
    run = Poisoned(device, callbacks=[AtStep(7, lambda: os.kill(os.getpid(), signal.SIGTERM))], checkpoint_dir=tmp_path)
    run.fail()
    assert run.trainer.step == 7
    assert microdl.load(tmp_path / "checkpoint.safetensors")["position"]["step"] == 4


def test_cuda_non_finite_loss_is_raised_when_progress_is_shown_and_training_can_go_on(device, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_LOG_SECONDS", 0)
    run = Poisoned(device)
    run.fail()
    assert run.trainer.step == 6
    assert "nan" not in capsys.readouterr().out
    history = run.trainer.fit(run.batches, epochs=3)
    assert history["loss"][2] < history["loss"][0]
    assert not microdl.equal(run.model[0].weight, run.before["0.weight"])
