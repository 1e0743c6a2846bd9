"""Losses, steps and metrics, against NumPy on the whole data."""

from functools import partial

import numpy as np
import pytest

import microdl
from microdl import nn, optim
from microdl.training import F1, ConfusionMatrix, Dice, IoU, Precision, Recall, TopK, Trainer, accuracy
from microdl.utils.data import DataLoader, TensorDataset
from tests.training.runs import On, assert_same_weights, plain_trainer, points

F = nn.functional
WEIGHT = microdl.tensor([1.0, 7.0, 0.5])


def masks():
    """Scores (7, 3, 2, 2), and labels of which some pixels and one whole picture are 255."""
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(7, 3, 2, 2)).astype(np.float32), rng.integers(0, 3, (7, 2, 2))
    labels[rng.random(labels.shape) < 0.3], labels[2] = 255, 255
    return scores, labels


def loader(output, target, size):
    return DataLoader(TensorDataset(microdl.tensor(output), microdl.tensor(target)), size)


def evaluate(output, target, size, metrics, loss_fn=None, model=None):
    trainer = Trainer(model or nn.Identity(), None, loss_fn, metrics=metrics, progress=False)
    return trainer.evaluate(loader(output, target, size))


LOSSES = {
    "module": nn.CrossEntropyLoss(WEIGHT, ignore_index=255),
    "partial": partial(F.cross_entropy, weight=WEIGHT, ignore_index=255),
    "lambda": lambda output, target: F.nll_loss(output.log_softmax(1), target, WEIGHT, ignore_index=255),
}


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("loss_fn", LOSSES.values(), ids=LOSSES)
def test_loss_and_accuracy_with_class_weights_and_ignored_pixels(loss_fn, size):
    scores, labels = masks()
    rows, kept = np.moveaxis(scores, 1, -1)[labels != 255].astype(float), labels[labels != 255]
    losses = np.log(np.exp(rows).sum(1)) - rows[np.arange(len(kept)), kept]
    expected = {"loss": np.average(losses, weights=WEIGHT.numpy()[kept]), "accuracy": np.mean(rows.argmax(1) == kept)}
    assert evaluate(scores, labels, size, [accuracy], loss_fn) == pytest.approx(expected, rel=1e-6)


class OwnSteps(Trainer):
    def train_step(self, batch):
        output = self.model(batch[0])
        loss = 2 * self.loss_fn(output, batch[1])
        self.optimize(loss)
        return {"loss": loss.detach(), "right": accuracy(output, batch[1])}


@pytest.mark.parametrize("kind", [Trainer, OwnSteps])
@pytest.mark.parametrize("loss_fn", [*LOSSES.values(), nn.CrossEntropyLoss(ignore_index=255, reduction="sum")])
def test_accumulation_equals_one_large_batch(loss_fn, kind):
    if kind is OwnSteps and getattr(loss_fn, "reduction", "") == "sum":
        loss_fn = nn.CrossEntropyLoss(ignore_index=255, label_smoothing=0.1)
    runs = []
    for size, accumulate in ((4, 1), (1, 4), (2, 2)):
        microdl.manual_seed(0)
        model = nn.Conv2d(3, 3, 1)
        trainer = kind(model, optim.SGD(model.parameters(), 0.1), loss_fn, accumulate=accumulate, progress=False)
        history = trainer.fit(loader(*masks(), size), epochs=2)
        runs.append((model, history["loss"] + history.get("right", [])))
        assert_same_weights(model, runs[0][0], 1e-6)
        assert runs[-1][1] == pytest.approx(runs[0][1], rel=1e-5)


def test_a_step_whose_targets_are_all_ignored_changes_nothing():
    model = nn.Conv2d(3, 3, 1)
    before, (scores, labels) = model.weight.tolist(), masks()
    Trainer(model, optim.Adam(model.parameters()), LOSSES["module"]).fit(loader(scores[2:3], labels[2:3], 1), epochs=1)
    assert model.weight.tolist() == before


def by_numpy(right, guessed, actual):
    with np.errstate(invalid="ignore"):
        return {
            "precision": np.nan_to_num(right / guessed), "recall": np.nan_to_num(right / actual),
            "f1": 2 * right / (guessed + actual), "dice": 2 * right / (guessed + actual),
            "iou": right / (guessed + actual - right),
        }  # fmt: skip


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
def test_scores_of_classes(average, size):
    scores, labels = masks()
    scores = np.concatenate([scores, np.full((7, 1, 2, 2), -9, np.float32)], 1)  # a class that never occurs
    truth, guess = labels[labels != 255], scores.argmax(1)[labels != 255]
    matrix = np.array([[np.sum((truth == row) & (guess == column)) for column in range(4)] for row in range(4)])
    counts = np.array([matrix.diagonal(), matrix.sum(0), matrix.sum(1)])[:, :3]
    metrics = [kind(average) for kind in (Precision, Recall, F1, Dice, IoU)]
    found = evaluate(scores, labels, size, [*metrics, ConfusionMatrix, TopK(2), TopK()])
    for name, each in by_numpy(*(counts.sum(1, keepdims=True) if average == "micro" else counts)).items():
        weights = counts[2] if average == "weighted" else None
        np.testing.assert_allclose(found[name], np.average(each, weights=weights) if average else [*each, np.nan])
    best = np.argsort(-np.moveaxis(scores, 1, -1)[labels != 255])[:, :2]
    assert (found["top2"], found["top5"]) == (np.mean((best == truth[:, None]).any(1)), 1)
    assert found["confusion_matrix"] == matrix.tolist()


@pytest.mark.parametrize("size", [1, 12])
@pytest.mark.parametrize("shape", [(12,), (12, 1), (12, 3), (12, 1, 2, 2)], ids=str)
@pytest.mark.parametrize(
    ("model", "loss_fn"),
    [
        (None, nn.BCEWithLogitsLoss()), (nn.Sigmoid(), nn.BCELoss()), (None, None), (nn.Sigmoid(), nn.MSELoss()),
        (None, lambda output, target: F.binary_cross_entropy(output.sigmoid(), target)),
    ],
)  # fmt: skip
def test_yes_or_no_labels_as_logits_or_probabilities(model, loss_fn, shape, size):
    rng = np.random.default_rng(1)
    logits, truth = rng.normal(0.2, 0.6, shape).astype(np.float32), rng.random(shape) < 0.4
    found = evaluate(logits, truth.astype(np.float32), size, [accuracy, F1, ConfusionMatrix], loss_fn, model)
    guess, truth = (each.reshape(12, shape[1] if shape[1:] else 1, -1) for each in (logits > 0, truth))
    counts = [each.sum((0, 2)) for each in (guess & truth, guess, truth)]
    assert (found["accuracy"], found["f1"]) == pytest.approx((np.mean(guess == truth), by_numpy(*counts)["f1"].mean()))
    assert np.reshape(found["confusion_matrix"], (-1, 2, 2))[:, 0, 1].tolist() == (counts[1] - counts[0]).tolist()


def test_the_loss_says_what_small_logits_and_one_hot_rows_mean():
    output, target = np.float32([[0.2, 0.4], [0.3, 0.1]]), np.float32([[0, 1], [1, 0]])
    assert evaluate(output, target, 1, [accuracy], nn.BCEWithLogitsLoss())["accuracy"] == 0.5
    assert evaluate(output, target, 1, [accuracy], nn.CrossEntropyLoss())["accuracy"] == 1


def test_masked_labels_and_outputs_that_are_classes():
    assert accuracy(microdl.tensor([[3.0, -2], [-1, 4]]), microdl.tensor([[1, 255], [1, -100]])) == 0.5
    assert accuracy(microdl.eye(3), microdl.tensor([0, 2, 2]), ignore_index=0) == 0.5
    matrix = ConfusionMatrix()
    assert matrix(microdl.tensor([0, 1]), microdl.tensor([0, 0])).tolist() == [[1, 1], [0, 0]]
    matrix.update(microdl.tensor([2]), microdl.tensor([1]))
    assert matrix.compute().tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]


class Seen:
    """A metric of the user's own: the samples since `reset`."""

    def reset(self):
        self.targets = []

    def update(self, output, target):
        assert not output.requires_grad
        self.targets.append(target)

    def compute(self):
        return {"samples": sum(map(len, self.targets))}


def test_any_object_of_the_protocol_is_a_metric_and_an_evaluation_does_not_disturb_it():
    metric, val = Seen(), DataLoader(points(9), 4, drop_last=True)
    look = On(step_end=lambda trainer: trainer.step == 2 and trainer.evaluate(val))
    history = plain_trainer(metrics={"seen": metric}, callbacks=[look]).fit(DataLoader(points(), 8), val, epochs=2)
    assert (history["seen_samples"], history["val_seen_samples"]) == ([22, 22], [9, 9])
    assert metric.compute() == {"samples": 9}


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: F1().update(microdl.ones(4, 3), microdl.ones(5)), RuntimeError, r"F1 needs .*\(4, 3\).*\(5,\)"),
        (lambda: F1().update(microdl.ones(4, 3), microdl.ones(3, 4)), RuntimeError, "in the same shape"),
        (lambda: IoU().update(microdl.eye(2), microdl.tensor([0, 2])), IndexError, "ignore_index=2"),
        (lambda: accuracy((microdl.eye(2),), microdl.ones(2)), TypeError, "needs Tensors, got tuple"),
        (lambda: TopK()(microdl.randn(4), microdl.ones(4)), ValueError, "yes-or-no"),
        (lambda: F1().compute(), RuntimeError, "seen no data"),
        (lambda: F1(10), ValueError, "an average of"),
        (lambda: TopK(0), ValueError, "positive"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()
