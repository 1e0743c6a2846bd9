"""What a run shows: step results, logs, plots, TensorBoard's files and a notebook's output."""

import csv
import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import microdl
from microdl import nn, optim
from microdl.optim import lr_scheduler
from microdl.training import F1, BestModel, ConfusionMatrix, CSVLogger, TensorBoardLogger, Trainer
from microdl.utils.data import DataLoader
from microdl.utils.tensorboard import SummaryWriter
from tests.training.runs import AtStep, On, assert_same_weights, crash, normed, plain_trainer, points, weights_of

LOADER = DataLoader(points(24), 8)


def test_a_callback_reads_each_steps_loss_and_rate():
    seen = []
    trainer = plain_trainer(callbacks=[On(step_end=lambda trainer: seen.append(trainer.step_results))], accumulate=2)
    trainer.scheduler, trainer.scheduler_interval = lr_scheduler.ExponentialLR(trainer.optimizer, 0.5), "step"
    first = trainer.evaluate([points(16).tensors])["loss"]
    history = trainer.fit(LOADER, epochs=1)
    assert [each["lr"] for each in seen] == [0.1, 0.05]
    assert (seen[0]["loss"], history["loss"][0]) == pytest.approx((first, (2 * first + seen[1]["loss"]) / 3))


def test_a_callbacks_results_reach_the_history_the_logs_and_later_callbacks(tmp_path):
    def score(trainer, results):
        results |= {"score": microdl.tensor(-1.0 * trainer.epoch), "picture": microdl.ones(2, 2), "note": "=A1"}
        results |= {"late": 1} if trainer.epoch == 2 else {}

    best = BestModel(monitor="score", mode="max")
    callbacks = [CSVLogger(tmp_path / "log.csv"), On(epoch_end=score), best]
    history = plain_trainer(callbacks=callbacks, metrics=[F1(None), ConfusionMatrix()]).fit(LOADER, epochs=2)
    assert (history["score"], best.best_epoch, math.isnan(history["late"][0])) == ([-1, -2], 1, True)
    assert not {"picture", "confusion_matrix"} & history.keys()
    last = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))[-1]
    assert (last["score"], last["note"], float(last["f1_2"])) == ("-2.0", "'=A1", history["f1"][1][2])


def test_find_rate_finds_where_descent_diverges_and_leaves_everything_as_it_was():
    def build():
        trainer = plain_trainer(nn.Sequential(normed(), nn.Dropout(0.2)), metrics=[F1])
        trainer.optimizer = optim.Adam(trainer.model.parameters())
        trainer.scheduler = lr_scheduler.StepLR(trainer.optimizer, 1)
        trainer.model[0][1].eval()
        trainer.fit(LOADER, epochs=1)
        return trainer

    runs = []
    for looks in (False, True):
        trainer = build()
        if looks:
            before = weights_of(trainer.model)
            trainer.find_rate(LOADER, end=1e30, steps=20)
            assert_same_weights(trainer.model, before)
        runs.append((trainer.fit(LOADER, epochs=1) | {"seconds": 0}, trainer.model[0][0].weight.tolist()))
    assert runs[0] == runs[1]

    # The loss (w - 1) ** 2 falls at any rate below 1, and grows above it.
    model = nn.Linear(1, 1, bias=False)
    curve = Trainer(model, optim.SGD(model.parameters(), 1), nn.MSELoss()).find_rate([(microdl.ones(1, 1),) * 2])
    assert 1 < curve.rates[-1] <= 10 and 0.01 < curve.suggestion < 1
    np.testing.assert_allclose(np.diff(np.log(curve.rates)), math.log(1e7) / 99)


def test_plots(tmp_path):
    pytest.importorskip("matplotlib")
    matrix = ConfusionMatrix(["$a", r"$\b{$", "c"])
    trainer = plain_trainer(metrics=[matrix, F1(None)])
    assert len(trainer.fit(LOADER, LOADER, epochs=2).plot().axes[1].lines) == 3
    axes = matrix.plot(tmp_path / "new" / "matrix.png").axes[0]
    assert [int(text.get_text()) for text in axes.texts] == matrix.compute().flatten().tolist()
    assert [label.get_text() for label in axes.get_yticklabels()] == matrix.classes
    curve = trainer.find_rate(LOADER, tmp_path / "rates.png", steps=5)
    assert list(curve.plot().axes[0].lines[0].get_xdata()) == curve.rates
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


def events_in(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reader.EventAccumulator(str(folder), {"scalars": 0, "images": 0}).Reload()


def test_tensorboard_shows_each_step_once_after_a_crash_and_reruns(tmp_path):
    pytest.importorskip("tensorboardX")

    def run(*callbacks):
        trainer = plain_trainer(callbacks=[TensorBoardLogger(every=1), *callbacks], checkpoint_dir=tmp_path)
        trainer.fit(LOADER, LOADER, epochs=2)
        return trainer.fit(LOADER, LOADER, epochs=1)

    with pytest.raises(MemoryError):
        run(AtStep(6, crash))
    run()
    history, events = run(), events_in(tmp_path / "tensorboard")
    assert [event.step for event in events.Scalars("step/loss")] == list(range(1, 10))
    assert [event.step for event in events.Scalars("val_loss")] == [3, 6, 9]
    assert [event.value for event in events.Scalars("val_loss")] == pytest.approx(history["val_loss"])


def test_the_summary_writer_takes_tensors(tmp_path):
    pytest.importorskip("tensorboardX")
    model, picture = normed(), microdl.rand(3, 4, 5)
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", model[0].weight.sum().bfloat16() * 0 + 2, 7)
        writer.add_scalars("both", {"a": microdl.tensor(1.0), "b": 2}, 1)
        writer.add_histogram("weights", model[0].weight, 7)
        writer.add_image("one", picture, 7)
        writer.add_images("many", microdl.stack([picture] * 2), 7)
        writer.add_image_with_boxes("boxed", picture, microdl.tensor([[0, 0, 2, 2]]), 7)
        writer.add_text("note", "text", 7)
        writer.add_pr_curve("curve", microdl.tensor([0, 1]), microdl.tensor([0.2, 0.7]), 7)
        writer.add_embedding(microdl.eye(2), metadata=microdl.tensor([3, 4]))
        writer.add_hparams({"lr": 0.1, "decay": None}, {"best": microdl.tensor(0.5)}, run_name="trial")
        writer.add_graph(model, microdl.ones(2, 4))
        writer.flush()
        events = events_in(tmp_path)
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(7, 2)]
    assert events.Histograms("weights")[0].histogram_value.num == 12
    assert (events.Images("one")[0].width, events.Images("one")[0].height) == (5, 4)
    assert events_in(tmp_path / "trial").Scalars("best")[0].value == 0.5
    assert (tmp_path / "00000" / "default" / "metadata.tsv").read_text().split() == ["3", "4"]
    first = next(node for node in events.Graph().node if node.op not in ("input", "parameter"))
    assert first.name.startswith("Sequential/0/") and {"input_0", "Sequential/0/weight"} <= set(first.input)
    assert model.training and model[1].num_batches_tracked == 0


def test_tensorboardx_is_asked_for_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match="pip install tensorboardX"):
        TensorBoardLogger()


def test_a_notebook_shows_the_bar_and_each_plot_once(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=Path(__file__).parents[2], env=os.environ | {"IPYTHONDIR": str(tmp_path)})

    def cell(code):
        messages = []
        assert client.execute_interactive(code, output_hook=messages.append, timeout=120)["content"]["status"] == "ok"
        contents = [message["content"] for message in messages]
        streams = [(content["name"], content["text"]) for content in contents if "text" in content]
        return streams, sum("image/png" in content.get("data", ()) for content in contents)

    try:
        cell("from tests.training.runs import *\nrun, data = plain_trainer(progress=True), DataLoader(points(), 8)")
        streams, _ = cell("history = run.fit(data, epochs=1)")
        assert {name for name, _ in streams} == {"stdout"} and "/3 [" in "".join(text for _, text in streams)
        for code in ("history.plot()", "figure = history.plot()", "figure", "run.find_rate(data, steps=4)"):
            assert cell(code)[1] == 1, code
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
