import csv
import math

import numpy as np
import pytest

import microdl
from microdl.training import EMA, BestModel, CSVLogger, EarlyStopping, Trainer
from microdl.utils.data import DataLoader
from tests.training.runs import AtStep, assert_same_weights, linear, plain_trainer, points

BATCHES = [points().tensors]


def scripted(values, **options):
    """A trainer whose validation loss takes the given values."""

    class Scripted(Trainer):
        def eval_step(self, batch):
            return {"loss": values[self.epoch]}

    return plain_trainer(kind=Scripted, **options)


@pytest.mark.parametrize(
    ("options", "epochs"), [({"patience": 2}, 6), ({"patience": 2, "min_delta": 0.5}, 4), ({"mode": "max"}, 4)]
)
def test_early_stopping(options, epochs, tmp_path):
    for _ in range(2):  # a second run finds it stopped
        trainer = scripted(
            [5, 3, 4, 2.9, math.nan, 3, 1], callbacks=[EarlyStopping(**options)], checkpoint_dir=tmp_path
        )
        assert len(trainer.fit(BATCHES, BATCHES, epochs=7)["epoch"]) == trainer.step == epochs


@pytest.mark.parametrize("order", [1, -1])
def test_the_best_averaged_model_is_saved_and_restored(order, tmp_path):
    trainer = scripted([3, 1, 2, 4], callbacks=[EMA(), BestModel(tmp_path / "new" / "best")][::order])
    trainer.fit(BATCHES, BATCHES, epochs=4)
    shorter = plain_trainer(callbacks=[EMA()])
    shorter.fit(BATCHES, epochs=2)
    assert_same_weights(trainer.model, shorter.model)
    assert_same_weights(microdl.load(tmp_path / "new" / "best"), shorter.model)


def test_ema_is_validated_and_returned_but_not_trained_on():
    model, seen, loader = linear(), [], DataLoader(points(), batch_size=8)
    average = model.weight.detach().numpy().astype(np.float64)
    record = AtStep(None, lambda: seen.append(model.weight.detach().numpy().copy()))
    trainer, plain = plain_trainer(model, callbacks=[EMA(0.3), record]), plain_trainer()
    history = trainer.fit(loader, loader, epochs=2)
    plain.fit(loader, epochs=2)
    for step, weight in enumerate(seen, 1):
        average += (1 - min(0.3, (1 + step) / (10 + step))) * (weight - average)
    np.testing.assert_array_equal(seen[-1], plain.model.weight.detach().numpy())
    np.testing.assert_allclose(model.weight.detach().numpy(), average, atol=1e-6)
    assert history["val_loss"][-1] == trainer.evaluate(loader)["loss"]


def test_a_watcher_names_what_it_cannot_find():
    with pytest.raises(ValueError, match=r"watches 'val_loss', but the results are \['epoch', 'loss'"):
        plain_trainer(callbacks=[EarlyStopping()]).fit(BATCHES, epochs=1)
    with pytest.raises(ValueError, match="mode='min' or 'max' to watch 'val_error'"):
        BestModel(monitor="val_error")


def test_names_stay_text_in_the_csv_log(tmp_path):
    metrics = {"=1+1": lambda *_: -0.5, 'café, "au lait"': lambda *_: 2}
    history = plain_trainer(metrics=metrics, callbacks=[CSVLogger(tmp_path / "log.csv")]).fit(BATCHES, epochs=2)
    header, *rows = csv.reader((tmp_path / "log.csv").read_text(encoding="utf-8").splitlines())
    assert header == ["epoch", "loss", "'=1+1", 'café, "au lait"', "lr", "seconds"]
    assert [list(map(float, column)) for column in zip(*rows, strict=True)] == list(history.values())


def test_the_history_plots_itself(tmp_path):
    pytest.importorskip("matplotlib")
    history = plain_trainer(metrics={r"$\bad{$": lambda *_: 1}).fit(BATCHES, BATCHES, epochs=2)
    figure = history.plot(tmp_path / "curves.png")
    assert [axes.get_title() for axes in figure.axes] == ["loss", r"$\bad{$"]
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [history["loss"], history["val_loss"]]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
