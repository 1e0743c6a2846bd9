"""A script that is interrupted and run again, edited, or continued by hand."""

import contextlib
import errno
import os
import random
import shutil
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import microdl
from microdl import nn, optim
from microdl.optim import lr_scheduler
from microdl.training import EMA, F1, BestModel, Callback, EarlyStopping, NonFiniteError, Trainer, _signals, accuracy
from microdl.utils.data import DataLoader, Dataset, TensorDataset
from tests.training.runs import (
    AtStep,
    Jittered,
    On,
    assert_same_weights,
    crash,
    ctrl_c,
    linear,
    normed,
    plain_trainer,
    points,
    weights_of,
)  # fmt: skip

CHECKPOINT = "checkpoint.safetensors"
LOADER = DataLoader(points(24), 8)


class Thaw(Callback):
    """Freezes the first two layers when a fit starts, and thaws them in its second epoch."""

    saved = ("epochs",)

    def on_fit_start(self, trainer):
        self.epochs = 0
        trainer.model[:2].requires_grad_(False)
        trainer.model[1].eval()

    def on_epoch_start(self, trainer):
        self.epochs += 1
        if self.epochs == 2:
            trainer.model.train().requires_grad_(True)
            trainer.model[2].p = 0.1
            if len(trainer.optimizer._parameters()) == 2:
                trainer.optimizer.add_param_group({"params": list(trainer.model[:2].parameters()), "lr": 0.01})


class Draw(Callback):
    def on_epoch_end(self, trainer, results):
        results["sample"] = trainer.model(microdl.randn(3, 4)).sum()
        trainer.model.train()


class Margin:
    def reset(self):
        self.margins = []

    def update(self, output, target):
        self.margins.append(output.amax(1) - output.amin(1))

    def compute(self):
        return microdl.cat(self.margins).median()


def drawn_script(seed, folder, stops, live):
    """A script of random stages. It is stopped, each time in a random way, at the events whose numbers are in `stops`.

    With `live`, it catches Ctrl-C and calls `fit` again, as one does in a notebook.
    """
    draw = random.Random(seed)
    microdl.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)

    def event(*_):
        stops["events"] += 1
        stops.pop(stops["events"], lambda: None)()

    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))
    callbacks = draw.sample([EMA(0.8), BestModel(), EarlyStopping(patience=2), Thaw(), Draw()], draw.randint(0, 5))
    grows = any(isinstance(each, Thaw) for each in callbacks) and draw.random() < 0.5
    trainer = Trainer(
        model, loss_fn=nn.CrossEntropyLoss(microdl.tensor([1.0, 3, 2])), checkpoint_dir=folder, progress=False,
        callbacks=[*callbacks, On(step_end=event, epoch_start=event, epoch_end=event)],
        metrics={"accuracy": accuracy, "f1": F1(), "margin": Margin(), "event": lambda *_: event() or 0},
    )  # fmt: skip
    val, data, seen = DataLoader(Jittered(points(8, seed=1)), 4), points(16), []
    for stage in range(draw.randint(1, 3)):
        epochs, trainer.accumulate = draw.randint(1, 3), draw.randint(1, 3)
        generator = microdl.Generator().manual_seed(stage) if draw.random() < 0.3 else None
        train = DataLoader(draw.choice([data, Jittered(data)]), draw.choice([4, 6]), shuffle=True, generator=generator)
        if stage == 0 or draw.random() < 0.5:
            trainer.optimizer = draw.choice([optim.Adam, optim.RMSprop])(
                (model[3] if grows else model).parameters(), 0.02
            )
        schedules = [
            lambda: None,
            lambda: lr_scheduler.StepLR(trainer.optimizer, 1, 0.7),
            lambda: lr_scheduler.ReduceLROnPlateau(trainer.optimizer, patience=0),
            lambda: lr_scheduler.OneCycleLR(trainer.optimizer, 0.05, epochs * len(train)),  # noqa: B023
        ]
        trainer.scheduler = draw.choice(schedules[: 3 if grows else 4])()
        while True:
            with contextlib.suppress(*[KeyboardInterrupt] * live):
                trainer.fit(train, val, epochs=epochs)
                break

        seen.append(model[3].weight.tolist())
        between = draw.randrange(4)
        if between == 0:
            inputs = microdl.randn(12, 4)
            data = TensorDataset(inputs, trainer.predict([inputs]).argmax(1))
        elif between == 1:
            model[3].reset_parameters()
        elif between == 2:
            trainer.optimizer.param_groups[0]["lr"] *= 0.5
            model[1].eval()
    return seen, {name: value.tolist() for name, value in model.state_dict().items()}, trainer.history | {"seconds": 0}


@pytest.mark.parametrize("seed", range(24))
def test_a_drawn_script_that_is_interrupted_at_random_ends_as_an_unbroken_one(seed, tmp_path):
    counter, draw = {"events": 0}, random.Random(-seed)
    expected = repr(drawn_script(seed, None, counter, False))
    live = seed % 3 == 0
    ways = [ctrl_c] if live else [ctrl_c, crash, lambda: signal.raise_signal(signal.SIGTERM)]
    stops = {"events": 0} | {draw.randint(1, counter["events"]): draw.choice(ways) for _ in range(4)}
    folder, found = None if live and seed % 2 else tmp_path, None
    while found is None:
        with contextlib.suppress(KeyboardInterrupt, MemoryError, SystemExit):
            found = drawn_script(seed, folder, stops, live)
    assert list(stops) == ["events"]  # every stop was met
    assert repr(found) == expected
    if folder is not None:  # and once more, when all is finished
        assert repr(drawn_script(seed, folder, {"events": 0, 1: crash}, False)) == expected


def script(
    folder, lr=0.1, step_size=1, p=0.1, weight=1.0, decay=0.9, data=0, size=8, frozen=False, epochs=2, **options
):
    model = nn.Sequential(linear(), nn.Dropout(p))
    model[0].bias.requires_grad_(not frozen)
    optimizer, loss_fn = optim.SGD(model.parameters(), lr), nn.CrossEntropyLoss(microdl.tensor([1, 1, weight]))
    trainer = Trainer(
        model, optimizer, loss_fn, scheduler=lr_scheduler.StepLR(optimizer, step_size), callbacks=[EMA(decay)],
        checkpoint_dir=folder, progress=False, **options,
    )  # fmt: skip
    return trainer, lambda: trainer.fit(DataLoader(points(seed=data), size), epochs=epochs)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"lr": 0.001}, r"lr \(optimizer 0, group 0\) is 0.1 there, but 0.001 here"),
        ({"step_size": 2}, r"step_size \(scheduler 0\) is 1 there, but 2 here"),
        ({"p": 0.5}, "model.1.p is 0.1 there, but 0.5 here"),
        ({"weight": 4.0}, r"loss_fn.weight is \[1, 1, 1\] there, but \[1, 1, 4\] here"),
        ({"decay": 0.5}, r"decay \(EMA 0\)"),
        ({"data": 1}, "the training data is of length 22"),
        ({"size": 4}, "the batch size is 8 there, but 4 here"),
        ({"frozen": True}, "model.0.bias.requires_grad is True there"),
        ({"epochs": 1}, "epochs is 2 there, but 1 here"),
        ({"accumulate": 2}, "accumulate is 1 there, but 2 here"),
        ({"clip_grad_norm": 1}, "clip_grad_norm is None there"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_edited_script_is_refused_with_the_difference_and_the_ways_on(edit, message, tmp_path):
    script(tmp_path)[1]()
    saved, (trainer, fit) = (tmp_path / CHECKPOINT).read_bytes(), script(tmp_path, **edit)
    for _ in range(2):  # a refusal must not turn the second call into a continuation
        with pytest.raises(RuntimeError, match=f"(?s){message}.*start afresh.*resume"):
            fit()
    assert ((tmp_path / CHECKPOINT).read_bytes(), trainer.step) == (saved, 0)


def test_a_number_that_training_changes_is_saved_but_not_one_that_describes_a_cache(tmp_path):
    class Annealed(nn.Module):
        weight, rows, table = 0.0, 0, None

        def forward(self, output, target):
            if self.rows < len(output):
                self.rows, self.table = len(output), microdl.arange(len(output))
            return nn.functional.cross_entropy(output, target) + self.weight * (self.table * output[:, 0]).mean()

    def run(folder, *callbacks):
        anneal = On(epoch_start=lambda trainer: setattr(trainer.loss_fn, "weight", 0.1 * trainer.epoch))
        trainer = plain_trainer(checkpoint_dir=folder, callbacks=[anneal, *callbacks])
        trainer.loss_fn = Annealed()
        return trainer.fit(LOADER, epochs=2)["loss"]

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, AtStep(4, ctrl_c))
    assert run(tmp_path) == run(None)


def test_restore_takes_up_the_run_under_new_settings(tmp_path):
    script(tmp_path)[1]()
    trainer, fit = script(tmp_path, lr=0.5)
    trainer.restore()
    trainer.optimizer.param_groups[0]["lr"] = 0.25
    assert fit()["lr"] == pytest.approx([0.1, 0.01, 0.25, 0.025])


def test_an_edit_after_ctrl_c_holds_and_the_script_still_reruns(tmp_path):
    trainer = plain_trainer(checkpoint_dir=tmp_path, callbacks=[AtStep(4, ctrl_c)])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(LOADER, epochs=3)
    trainer.optimizer.param_groups[0]["lr"] = 0.0
    nn.init.ones_(trainer.model.weight)
    with pytest.raises(ValueError, match="For 1 more, pass epochs=2"):
        trainer.fit(LOADER, epochs=1)
    assert (trainer.fit(LOADER, epochs=3)["lr"], trainer.model.weight.sum()) == ([0.1, 0, 0], 12)
    assert plain_trainer(checkpoint_dir=tmp_path).fit(LOADER, epochs=3) == trainer.history


def test_a_first_stage_of_another_length_is_refused_and_a_missing_one_is_named(tmp_path):
    def stages(first):
        trainer = plain_trainer(checkpoint_dir=tmp_path)
        return [trainer.fit(LOADER, epochs=epochs)["epoch"][-1] for epochs in (first, 1)]

    assert stages(2) == [2, 3]
    for first in (1, 3):
        with pytest.raises(RuntimeError, match=f"epochs is 2 there, but {first} here"):
            stages(first)
    (tmp_path / "checkpoint.fit-0.safetensors").unlink()  # as in a directory of version 1
    with pytest.warns(UserWarning, match="only that of a later one"):
        assert stages(2) == [3, 3]
    (tmp_path / CHECKPOINT).unlink()
    assert stages(1) == [1, 2]


def test_evaluate_does_not_score_fresh_weights_beside_a_checkpoint(tmp_path):
    trained = plain_trainer(checkpoint_dir=tmp_path)
    trained.fit(LOADER, epochs=2)
    fresh, expected = Trainer(linear(), None, trained.loss_fn, checkpoint_dir=tmp_path), trained.evaluate(LOADER)
    for method in (fresh.evaluate, fresh.predict):
        with pytest.raises(RuntimeError, match=r"trained weights lie in .*restore\(\)"):
            method(LOADER)
    fresh.restore()
    assert fresh.evaluate(LOADER) == expected == plain_trainer(trained.model, checkpoint_dir=tmp_path).evaluate(LOADER)


def test_a_script_that_takes_a_baseline_can_resume(tmp_path):
    def run():
        trainer = plain_trainer(checkpoint_dir=tmp_path)
        return trainer.evaluate(LOADER), trainer.fit(LOADER, epochs=1), trainer.evaluate(LOADER)

    first = run()
    with pytest.warns(UserWarning, match="baseline"):
        assert run() == first


def test_one_call_restores_the_best_or_averaged_weights(tmp_path):
    best, average = BestModel(mode="max", restore=False), EMA(0.5)
    trainer = plain_trainer(normed(), callbacks=[best, average], checkpoint_dir=tmp_path)
    trainer.fit(LOADER, LOADER, epochs=3)
    last = microdl.load(tmp_path / CHECKPOINT)["model"]
    for which, expected in (("best", best.weights), ("average", weights_of(trainer.model)), ("last", last)):
        for each in (Trainer(normed(seed=3), checkpoint_dir=tmp_path), trainer):
            each.restore(which)
            assert_same_weights(each.model, expected)
    with pytest.raises(RuntimeError, match=r"no best weights.*BestModel"):
        plain_trainer().restore("best")


@pytest.mark.parametrize("place", [b'\\"step\\",3', None])
def test_damage_to_the_header_or_the_tensors_is_noticed(place, tmp_path):
    plain_trainer(checkpoint_dir=tmp_path).fit(LOADER, epochs=1)
    data = bytearray((tmp_path / CHECKPOINT).read_bytes())
    data[data.index(place) + len(place) - 1 if place else -100] ^= 1
    (tmp_path / CHECKPOINT).write_bytes(data)
    with pytest.raises(RuntimeError, match="checksum does not match"):
        plain_trainer(checkpoint_dir=tmp_path).fit(LOADER, epochs=1)


def test_a_directory_that_a_live_run_holds_is_refused_and_its_result_is_not_overwritten(tmp_path):
    second = plain_trainer(lr=0.5, checkpoint_dir=tmp_path)

    def intrude():
        with pytest.raises(RuntimeError, match="another run is training in"):
            second.fit(LOADER, epochs=1)

    plain_trainer(checkpoint_dir=tmp_path, callbacks=[AtStep(1, intrude)]).fit(LOADER, epochs=1)
    with pytest.raises(RuntimeError, match="other settings"):
        second.fit(LOADER, epochs=1)
    second.checkpoint_dir = None
    second.fit(LOADER, epochs=1)
    second.checkpoint_dir = tmp_path
    with pytest.raises(RuntimeError, match="checkpoint of another run"):
        second.fit(LOADER, epochs=1)


def test_a_directory_that_cannot_be_written_is_found_before_the_first_step(tmp_path, monkeypatch):
    def refuse(**_):
        raise PermissionError(errno.EACCES, "Permission denied")

    plain_trainer(checkpoint_dir=tmp_path).fit(LOADER, epochs=1)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # root may write anywhere, whatever the mode
    trainer = plain_trainer(checkpoint_dir=tmp_path)
    with pytest.raises(PermissionError):
        trainer.fit(LOADER, epochs=2)
    assert trainer.step == 0
    assert trainer.fit(LOADER, epochs=1)["epoch"] == [1]  # a finished run only reads


@pytest.mark.parametrize("spoiled", ["1.running_var", "the optimizer's state"])
def test_no_checkpoint_holds_an_infinite_statistic_and_fit_goes_back_to_the_last(spoiled, tmp_path):
    model = normed()
    model.register_buffer("mask", microdl.tensor([0, -float("inf")]))
    optimizer = optim.Adam(model.parameters())

    def spoil():
        target = model[1].running_var if spoiled == "1.running_var" else optimizer.state[model[0].weight]["exp_avg_sq"]
        target.fill_(float("inf"))

    trainer = Trainer(model, optimizer, nn.CrossEntropyLoss(), checkpoint_dir=tmp_path, callbacks=[AtStep(6, spoil)])
    with pytest.raises(NonFiniteError, match=f"{spoiled}.* is not finite after step 6"):
        trainer.fit(LOADER, epochs=2)
    assert microdl.load(tmp_path / CHECKPOINT)["position"]["step"] == 3
    trainer.callbacks, optimizer.param_groups[0]["lr"] = [], 1e-5
    assert trainer.fit(LOADER, epochs=2)["lr"] == [1e-3, 1e-5]


@pytest.mark.parametrize(("workers", "in_validation"), [(0, False), (1, False), (0, True)])
def test_sigterm_saves_while_the_loader_stalls(workers, in_validation, tmp_path, monkeypatch):
    monkeypatch.setattr(_signals, "_ECHO_SECONDS", 0.01)
    monkeypatch.setattr(_signals, "_STALL_SECONDS", 0.05)
    data, parent = points(24), os.getpid()

    class Stalls(Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            if index == 16 and not (tmp_path / "mended").exists():
                while workers and not (tmp_path / "waiting").exists():
                    time.sleep(0.01)
                os.kill(parent, signal.SIGTERM)
                threading.Event().wait()
            return data[index]

    def run(folder):
        stalls = DataLoader(Stalls(), 8, num_workers=workers)
        trainer = plain_trainer(checkpoint_dir=folder, callbacks=[AtStep(2, (tmp_path / "waiting").touch)])
        trainer.fit(*((LOADER, stalls) if in_validation else (stalls,)), epochs=1)
        return trainer.model

    with pytest.raises(SystemExit, match="143"):
        run(tmp_path)
    assert microdl.load(tmp_path / CHECKPOINT)["position"]["step"] == (3 if in_validation else 2)
    (tmp_path / "mended").touch()
    assert_same_weights(run(tmp_path), run(None))


def test_a_version_1_run_of_two_stages_resumes_in_the_second(tmp_path):
    """The file is of this script on the first release, stopped by Ctrl-C after step 5."""
    shutil.copy(Path(__file__).with_name("checkpoint_v1_stage2.safetensors"), tmp_path / CHECKPOINT)

    def stages(folder):
        trainer = plain_trainer(normed(), metrics=[accuracy], callbacks=[EMA(0.5), BestModel()], checkpoint_dir=folder)
        trainer.fit(LOADER, LOADER, epochs=1)
        trainer.optimizers[0].param_groups[0]["lr"] = 0.05
        trainer.fit(LOADER, LOADER, epochs=2)
        return trainer

    with warnings.catch_warnings(action="ignore"):
        resumed, whole = stages(tmp_path), stages(None)
    assert_same_weights(resumed.model, whole.model, 1e-5)
    for name in ("loss", "accuracy", "val_loss", "lr"):
        assert resumed.history[name] == pytest.approx(whole.history[name], rel=1e-5)
