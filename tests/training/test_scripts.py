"""Scripts that a Trainer could take for something else than they say."""

import dataclasses
import gc
import warnings
import weakref

import numpy as np
import pytest

import microdl
from microdl import nn, optim
from microdl.optim import lr_scheduler
from microdl.training import EMA, F1, BestModel, EarlyStopping, Trainer
from microdl.utils.data import BatchSampler, DataLoader, Subset, TensorDataset
from tests.training.runs import assert_same_weights, linear, plain_trainer, points, weights_of

LOADER = DataLoader(points(24), 4)


def line(target):
    return DataLoader(TensorDataset(microdl.ones(4, 1), microdl.full((4, 1), target)), 2)


def line_trainer(*callbacks, lr=0.1):
    model = nn.Linear(1, 1)
    return Trainer(model, optim.SGD(model.parameters(), lr), nn.MSELoss(), callbacks=callbacks, progress=False)


@pytest.mark.parametrize("new_trainer", [False, True])
def test_watchers_start_afresh_on_other_data_or_another_model(new_trainer):
    callbacks = EarlyStopping(), BestModel(), EMA(0.5)
    trainer = line_trainer(*callbacks)
    trainer.fit(line(0.0), line(0.0), epochs=8)
    trainer = line_trainer(*callbacks) if new_trainer else trainer
    trainer.fit(line(5.0), line(5.0), epochs=20)
    assert trainer.model(microdl.ones(1)).item() == pytest.approx(5, abs=0.01)


def test_watchers_go_on_with_the_same_data_and_have_new_patience():
    best = BestModel()
    trainer = line_trainer(EarlyStopping(patience=2), best)
    trainer.fit(line(1.0), line(1.0), epochs=3)
    kept = weights_of(trainer.model)
    trainer.optimizer = optim.SGD(trainer.model.parameters(), 0.6)  # which diverges
    assert len(trainer.fit(line(1.0), line(1.0), epochs=9)["epoch"]) == 5
    assert_same_weights(trainer.model, kept)


@pytest.mark.parametrize("kind", [EMA, BestModel])
def test_no_callback_brings_back_weights_that_were_replaced(kind):
    trainer = plain_trainer(callbacks=[kind()])
    start = weights_of(trainer.model)
    trainer.fit(LOADER, LOADER, epochs=3)
    trainer.model.load_state_dict(start)
    trainer.optimizer.param_groups[0]["lr"] = 0.0
    trainer.fit(LOADER, LOADER, epochs=1)
    assert_same_weights(trainer.model, start)


def test_assignments_work_as_arguments_do():
    def options(model):
        optimizer = optim.Adam(model.parameters(), 0.05)
        return {
            "model": model, "optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 2),
            "metrics": ["accuracy", F1], "callbacks": [EMA()], "device": "cpu", "clip_grad_norm": 0.1, "accumulate": 2,
            "loss_fn": nn.NLLLoss(), "scheduler_interval": "step", "progress": False,
        }  # fmt: skip

    built, assigned = Trainer(**options(linear())), plain_trainer(linear(seed=1))
    for name, value in options(linear()).items():
        setattr(assigned, name, value)
    assert assigned.fit(LOADER, epochs=2) | {"seconds": 0} == built.fit(LOADER, epochs=2) | {"seconds": 0}
    assert_same_weights(assigned.model, built.model)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("optimizer", optim.SGD(linear().parameters(), 0.1), ValueError, "StepLR belongs to an optimizer that"),
        ("model", linear(), ValueError, "no optimizer holds weight, bias.*not in the model"),
        ("optimizers", optim.SGD(linear().parameters(), 0.1), TypeError, "optimizers must be a list"),
        ("callbacks", [EMA], TypeError, "callbacks must be a list of Callback objects"),
        ("accumulate", 0, ValueError, "accumulate"),
        ("lr", 0.1, AttributeError, "set trainer.optimizer.param_groups"),
        ("epoch", 3, AttributeError, "epoch"),
    ],
)
def test_an_assignment_that_cannot_work_raises(name, value, error, message):
    trainer = plain_trainer()
    trainer.scheduler = lr_scheduler.StepLR(trainer.optimizer, 1)
    with pytest.raises(error, match=message):
        setattr(trainer, name, value)
        trainer.fit(LOADER, epochs=1)


def test_a_layer_that_no_optimizer_holds_is_named():
    trainer = plain_trainer(nn.Sequential(linear()))
    trainer.model.append(nn.Linear(3, 3))
    with pytest.warns(UserWarning, match="no optimizer holds 1.weight, 1.bias"):
        trainer.fit(LOADER, epochs=1)


def test_a_step_that_never_optimizes_raises_and_saves_nothing(tmp_path):
    class Returning(Trainer):
        def train_step(self, batch):
            return self.loss_fn(self.model(batch[0]), batch[1])

    with pytest.raises(RuntimeError, match=r"must call self.optimize"):
        plain_trainer(kind=Returning, checkpoint_dir=tmp_path).fit(LOADER, epochs=2)
    assert not list(tmp_path.iterdir())


def test_a_loss_that_skips_a_steps_last_batch_still_trains():
    class Skipping(Trainer):
        def train_step(self, batch):
            return super().train_step(batch) if len(batch[0]) == 4 else {}

    skipping, plain, (inputs, labels) = plain_trainer(kind=Skipping, accumulate=2), plain_trainer(), points(6).tensors
    skipping.fit([(inputs[:4], labels[:4]), (inputs[4:], labels[4:])], epochs=1)
    plain.fit([(inputs[:4], labels[:4])], epochs=1)
    assert_same_weights(skipping.model, plain.model, 1e-6)


def test_metrics_that_a_step_never_feeds_are_named():
    class Forgetful(Trainer):
        def train_step(self, batch):
            self.optimize(loss := self.loss_fn(self.model(batch[0]), batch[1]))
            return loss

    with pytest.warns(UserWarning, match="f1 have no value"):
        plain_trainer(kind=Forgetful, metrics=[F1]).fit(LOADER, epochs=1)


def warm_cosine(optimizer, steps):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.CosineAnnealingLR(optimizer, steps - 4)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


def scheduled(make, length, **options):
    trainer = plain_trainer(**options)
    trainer.scheduler = make(trainer.optimizer, length)
    return trainer.fit(LOADER, epochs=3)["lr"]


@pytest.mark.parametrize("make", [lr_scheduler.CosineAnnealingLR, lr_scheduler.PolynomialLR, warm_cosine])
def test_a_schedule_sized_in_steps(make):
    with pytest.raises(ValueError, match="takes 18 steps, but is stepped once in each of 3 epochs"):
        scheduled(make, 18)
    with pytest.warns(UserWarning, match="takes 15 steps"):
        scheduled(make, 15)
    assert scheduled(make, 18, scheduler_interval="step")[-1] == pytest.approx(0, abs=1e-9)
    with warnings.catch_warnings(action="error"):
        assert scheduled(make, 18, scheduler_interval="epoch")[-1] > 0.06
        scheduled(make, 6)  # it may span two fits
    if make is warm_cosine:
        with pytest.raises(ValueError, match="this run has 9: size it with"):
            scheduled(make, 18, scheduler_interval="step", accumulate=2)
    else:
        assert scheduled(make, 18, scheduler_interval="step", accumulate=2)[-1] == pytest.approx(0, abs=1e-9)


def test_a_function_of_the_step_and_a_cycle_of_epochs():
    def made_of(function):
        return lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda step: function(step, length))

    with pytest.raises(ValueError, match="LambdaLR takes 18 steps"):
        scheduled(made_of(lambda step, length: min(step / 4, 1 - step / length)), 18)
    with pytest.warns(UserWarning, match="LambdaLR takes"):
        scheduled(made_of(lambda step, length: min(step / length, 1)), 100)
    with warnings.catch_warnings(action="error"):
        for function in (
            lambda epoch, _: 0.5**epoch,
            lambda epoch, n: 1 - epoch / n,
            lambda epoch, _: [1, 1, 1, 0][epoch],
        ):
            scheduled(made_of(function), 3)
    with pytest.raises(ValueError, match="has 3 of its total_steps left, but this fit takes 18"):
        scheduled(lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, 0.1, length), 3)


def test_a_subclass_may_set_attributes_before_init():
    class Early(Trainer):
        def __init__(self, model):
            self.lr, self.device, self.checkpoint_dir = 0.1, "cpu", None
            super().__init__(model, optim.SGD(model.parameters(), self.lr), nn.CrossEntropyLoss(), progress=False)

    assert Early(linear()).fit(LOADER, epochs=1)["loss"] == plain_trainer().fit(LOADER, epochs=1)["loss"]


def test_a_trainer_frees_its_model_without_the_garbage_collector(tmp_path):
    gc.disable()
    try:
        trainer = plain_trainer(callbacks=[EMA(), BestModel()], metrics=[F1], checkpoint_dir=tmp_path)
        trainer.fit(LOADER, LOADER, epochs=1)
        model = weakref.ref(trainer.model)
        del trainer
        assert model() is None
    finally:
        gc.enable()


def test_a_batch_sampler_is_told_the_epoch():
    class Told(list):
        def set_epoch(self, epoch):
            told.append(epoch)

    told = []
    plain_trainer().fit(DataLoader(points(), batch_sampler=Told([[0, 1], [2, 3]])), epochs=2)
    assert told == [0, 1]


@pytest.mark.parametrize(("names", "message"), [(["ant", "cat"], "'cat' is 2"), (["ant", "ape"], "1 is 'bee'")])
def test_classes_that_are_numbered_differently_are_refused(names, message):
    train, val = points(), points()
    train.class_to_idx, val.class_to_idx = {"ant": 0, "bee": 1, "cat": 2}, {name: n for n, name in enumerate(names)}
    with pytest.raises(ValueError, match=message):
        plain_trainer().fit(DataLoader(Subset(train, [0, 1]), 2), DataLoader(val), epochs=1)


ROWS = microdl.arange(30.0).reshape(10, 3)


def predict(function, size=4, **options):
    model = type("Model", (nn.Module,), {"forward": lambda self, x: function(x)})()
    return Trainer(model).predict(DataLoader(TensorDataset(ROWS), size, **options))


@pytest.mark.parametrize(
    "options",
    [{"drop_last": True}, {"shuffle": True}, {"size": 1, "batch_sampler": BatchSampler(range(10), 4, drop_last=True)}],
)
def test_predict_gives_every_row_in_order(options):
    assert predict(lambda x: x, **options).tolist() == ROWS.tolist()


@pytest.mark.parametrize("size", [2, 3])
def test_predict_keeps_the_structure(size):
    def model(x):
        boxes = [{"box": row} for row in x]
        return {
            "pair": (x, x.sum(1, keepdim=True).squeeze()),
            "maps": [x, -x],
            "boxes": boxes,
            "no": None,
            "np": x.numpy(),
        }

    found = predict(model, size)
    assert [type(found[name]) for name in ("pair", "maps", "no")] == [tuple, list, type(None)]
    assert (found["pair"][1].tolist(), found["maps"][1].tolist()) == (ROWS.sum(1).tolist(), (-ROWS).tolist())
    assert [each["box"].tolist() for each in found["boxes"]] == ROWS.tolist()
    np.testing.assert_array_equal(found["np"], ROWS.numpy())


def test_predict_joins_a_dataclass():
    kind = dataclasses.make_dataclass("Output", ["logits"])
    assert predict(kind).logits.tolist() == ROWS.tolist()


def test_predict_does_not_join_time_major_outputs_along_time():
    with pytest.raises(ValueError, match=r"movedim\(1, 0\)"):
        predict(lambda x: x.t(), 5)
