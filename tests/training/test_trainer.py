import io
import math
import sys

import numpy as np
import pytest

import microdl
from microdl import nn, optim
from microdl.optim import lr_scheduler
from microdl.training import Callback, NonFiniteError, Trainer, accuracy, steps_per_epoch
from microdl.utils.data import DataLoader, TensorDataset
from tests.training.runs import AtStep, assert_same_weights, linear, plain_trainer, points

F = nn.functional


@pytest.mark.parametrize("clip", [None, 0.2])
def test_fit_equals_a_hand_written_loop(clip):
    loader, model, losses = DataLoader(points(), batch_size=8), linear(), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        total = 0
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            total += loss.item() * len(inputs)
        losses.append(total / 22)
    trainer = plain_trainer(clip_grad_norm=clip)
    history = trainer.fit(loader, epochs=2)
    assert_same_weights(trainer.model, model)
    assert history["loss"] == pytest.approx(losses)
    assert (history["epoch"], trainer.step) == ([1, 2], 6)


def test_accumulation_equals_larger_batches_to_the_ragged_end():
    small, large = plain_trainer(accumulate=3), plain_trainer()
    small.fit(DataLoader(points(), batch_size=3, shuffle=True, generator=microdl.Generator().manual_seed(1)), epochs=2)
    large.fit(DataLoader(points(), batch_size=9, shuffle=True, generator=microdl.Generator().manual_seed(1)), epochs=2)
    assert_same_weights(small.model, large.model, 1e-6)
    assert small.step == large.step == 2 * steps_per_epoch(DataLoader(points(), batch_size=3), accumulate=3)


def test_any_iterable_of_batches_will_do():
    class Doubled(DataLoader):
        def __iter__(self):
            return ((2 * inputs, labels) for inputs, labels in super().__iter__())

    subclassed, listed = plain_trainer(), plain_trainer()
    subclassed.fit(Doubled(points(), batch_size=8), epochs=2)
    listed.fit([(2 * x.numpy(), y.numpy()) for x, y in DataLoader(points(), batch_size=8)], epochs=1)
    listed.fit(((2 * x, y) for x, y in DataLoader(points(), batch_size=8)), epochs=1)
    assert_same_weights(subclassed.model, listed.model)
    assert listed.history["loss"] == subclassed.history["loss"]


def test_evaluate_and_predict_cover_every_sample_in_eval_mode():
    frozen = nn.BatchNorm1d(3).eval()
    model = nn.Sequential(linear(), nn.Dropout(0.5), frozen)
    trainer, (inputs, labels) = plain_trainer(model, metrics=[accuracy]), points().tensors
    loader = DataLoader(points(), batch_size=8)
    history = trainer.fit(loader, loader, epochs=1)
    results, predicted = trainer.evaluate(loader), trainer.predict(loader)
    assert (model.training, frozen.training, frozen.running_mean.tolist()) == (True, False, [0, 0, 0])
    output = model.eval()(inputs).detach()
    np.testing.assert_allclose(predicted.numpy(), output.numpy(), atol=1e-6)
    assert results["loss"] == history["val_loss"][0] == pytest.approx(F.cross_entropy(output, labels).item())
    assert results["accuracy"] == pytest.approx((output.numpy().argmax(1) == labels.numpy()).mean(), abs=1e-15)


def test_accuracy_of_pixels_soft_targets_and_binary_logits():
    scores = microdl.tensor([[[1.0, 0, 2], [0, 1, 3]]])
    assert accuracy(scores, microdl.tensor([[0, 1, 0]])).item() == 2 / 3
    assert accuracy(scores, microdl.tensor([[[0.9, 0.6, 0.6], [0.1, 0.4, 0.4]]])).item() == 1 / 3
    assert accuracy(microdl.tensor([[2.0], [-1], [0.2], [-3]]), microdl.tensor([1, 0, 1, 1])).item() == 3 / 4


@pytest.mark.parametrize(
    ("make", "options", "steps"),
    [
        (lambda o: lr_scheduler.StepLR(o, 1), {}, 2),
        (lambda o: lr_scheduler.StepLR(o, 1), {"scheduler_interval": "step"}, 6),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 6), {}, 6),
        (
            lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.OneCycleLR(o, 1, 4)], [2]),
            {},
            6,
        ),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o), {"scheduler_interval": "step"}, 2),
    ],
)
def test_each_scheduler_steps_as_it_needs(make, options, steps):
    model = linear()
    optimizer = optim.SGD(model.parameters(), 0.1)
    scheduler = make(optimizer)
    trainer = Trainer(model, optimizer, F.cross_entropy, scheduler=scheduler, progress=False, **options)
    trainer.fit(DataLoader(points(), batch_size=8), epochs=2)
    assert scheduler.last_epoch == steps


def test_one_cycle_fits_the_real_steps_and_plateau_watches_validation():
    model, loader = linear(), DataLoader(points(), batch_size=2)
    first, second = optim.SGD([model.weight], 0.1), optim.SGD([model.bias], 0.1)
    cycle, plateau = (
        lr_scheduler.OneCycleLR(first, 0.1, 3 * len(loader)),
        lr_scheduler.ReduceLROnPlateau(second, "max", threshold=0),
    )
    history = Trainer(
        model, [first, second], F.cross_entropy, scheduler=[cycle, plateau], metrics=["accuracy"], accumulate=4
    ).fit(loader, DataLoader(points(seed=1), batch_size=8), epochs=3)
    assert cycle.last_epoch == cycle.total_steps == 9
    assert plateau.best == max(history["val_accuracy"])


class Gan(Trainer):
    def train_step(self, batch):
        real, critic = batch[0], self.model["critic"]
        fake = self.model["generator"](real.flip(1))
        critic_loss = (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean()
        self.optimize(critic_loss, self.optimizers[0])
        generator_loss = F.softplus(-critic(fake)).mean()
        self.optimize(generator_loss, self.optimizers[1])
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def gan(**options):
    microdl.manual_seed(0)
    model = nn.ModuleDict({"critic": nn.Linear(4, 1), "generator": nn.Linear(4, 4)})
    return Gan(model, [optim.SGD(part.parameters(), 0.1) for part in model.values()], progress=False, **options)


def test_an_overridden_step_with_two_optimizers():
    trainer, by_hand, loader = gan(), gan(), DataLoader(points(), batch_size=8)

    def optimize(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    by_hand.optimize = optimize
    history = trainer.fit(loader, epochs=2)
    assert by_hand.fit(loader, epochs=2)["generator_loss"] == history["generator_loss"]
    assert_same_weights(trainer.model, by_hand.model)


def test_one_networks_loss_does_not_accumulate_in_the_other():
    small, large = gan(accumulate=2), gan()
    small.fit(DataLoader(points(8), batch_size=4), epochs=1)
    large.fit(DataLoader(points(8), batch_size=8), epochs=1)
    assert_same_weights(small.model["critic"], large.model["critic"], 1e-6)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_loss_reaches_neither_weights_nor_checkpoint(poison, tmp_path):
    data, model, before = points(), nn.Sequential(linear(), nn.BatchNorm1d(3)), {}

    def spoil():
        before.update({name: value.clone() for name, value in model.state_dict().items()})
        data.tensors[0][9] = poison

    trainer = plain_trainer(model, callbacks=[AtStep(4, spoil)], checkpoint_dir=tmp_path)
    with pytest.raises(NonFiniteError, match=r"loss is nan at step 5 \(epoch 2\)"):
        trainer.fit(DataLoader(data, batch_size=8), epochs=3)
    assert_same_weights(model, before)
    assert microdl.load(tmp_path / "checkpoint.safetensors")["position"]["step"] == 3


def test_weights_spoiled_by_a_gradient_are_not_saved(tmp_path):
    trainer = plain_trainer(checkpoint_dir=tmp_path)
    trainer.loss_fn = lambda output, target: (output * 0).sum().sqrt()
    with pytest.raises(NonFiniteError, match="weight is not finite after step 1"):
        trainer.fit(DataLoader(points(), batch_size=22), epochs=1)
    assert not list(tmp_path.iterdir())


def test_output_is_a_bar_on_a_terminal_and_lines_in_a_log(capsys, monkeypatch):
    loader = DataLoader(points(), batch_size=8)
    plain_trainer(progress=True, metrics=[accuracy]).fit(loader, loader, epochs=2)
    out, err = capsys.readouterr()
    assert (err, len(out.splitlines())) == ("", 2)
    assert all(word in out for word in ("epoch 2/2", "loss", "val_accuracy", "img/s"))

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    plain_trainer(progress=True, metrics=[accuracy]).fit(loader, epochs=1)
    assert all(word in terminal.getvalue() for word in ("\r", "/3 [", "loss", "accuracy", "img/s"))


def test_callbacks_run_in_order_and_can_stop():
    events = []

    class Log(Callback):
        def on_fit_start(self, trainer):
            events.append("start")

        def on_epoch_start(self, trainer):
            events.append(f"epoch {trainer.epoch}")

        def on_step_end(self, trainer):
            events.append(trainer.step)
            trainer.stop()

        def on_epoch_end(self, trainer, results):
            events.append(sorted(results))

        def on_fit_end(self, trainer):
            events.append("end")

    plain_trainer(callbacks=[Log()]).fit(DataLoader(points(), batch_size=11), epochs=5)
    assert events == ["start", "epoch 0", 1, 2, ["epoch", "loss", "lr", "seconds"], "end"]


def loader_of(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=4)


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda x, y: plain_trainer().fit(loader_of(x[:0], y[:0]), epochs=1), ValueError, "training data is empty"),
        (lambda x, y: plain_trainer().fit(iter([(x, y)]), epochs=2), ValueError, "epoch 2/2.*used up"),
        (lambda x, y: plain_trainer().evaluate([]), ValueError, "data to evaluate is empty"),
        (lambda x, y: plain_trainer().predict([]), ValueError, "data to predict is empty"),
        (lambda x, y: plain_trainer().fit(TensorDataset(x, y), epochs=1), TypeError, "in a DataLoader"),
        (lambda x, y: plain_trainer().fit(loader_of(x, y, y), epochs=1), TypeError, "got 3 items"),
        (lambda x, y: plain_trainer(metrics=["dice"]), TypeError, "got 'dice'"),
        (lambda x, y: plain_trainer(metrics=[accuracy, accuracy]), ValueError, "'accuracy' is taken"),
        (lambda x, y: plain_trainer(metrics={"raw": lambda o, t: o}).evaluate([(x, y)]), RuntimeError, "one number"),
        (lambda x, y: plain_trainer(accumulate=0), ValueError, "accumulate"),
        (lambda x, y: Trainer(linear()).fit([(x, y)], epochs=1), TypeError, "needs an optimizer"),
    ],
)
def test_bad_input(run, error, message):
    with pytest.raises(error, match=message):
        run(*points().tensors)
