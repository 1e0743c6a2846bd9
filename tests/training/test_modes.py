import threading

import pytest

import microdl
from microdl import nn
from microdl.training import Trainer
from microdl.utils.data import DataLoader
from tests.training.runs import On, normed, plain_trainer, points

LOADER = DataLoader(points(24), 8)


def modes_in_training(model, *callbacks, epochs=2):
    """Whether the two batch norms were in training mode, in each step."""
    seen = []
    model.register_forward_pre_hook(
        lambda model, _: seen.append((model[1].training, model[3].training)) if microdl.is_grad_enabled() else None
    )
    plain_trainer(model, callbacks=callbacks).fit(LOADER, LOADER, epochs=epochs)
    return seen


@pytest.mark.parametrize("event", ["fit_start", "epoch_start", "step_end", "epoch_end"])
def test_training_goes_on_after_a_callback_calls_eval(event):
    model = normed()
    model[1].eval()
    assert set(modes_in_training(model, On(**{event: lambda *_: model.eval()}))) == {(False, True)}


@pytest.mark.parametrize("event", ["step_end", "epoch_end"])
def test_a_callback_that_switches_there_and_back_thaws_nothing(event):
    model = normed()
    model[1].eval()
    assert set(modes_in_training(model, On(**{event: lambda *_: model.eval().train()}))) == {(False, True)}


def test_layers_freeze_and_thaw_at_an_epochs_start_and_freeze_after_a_step():
    model = normed()
    callback = On(
        epoch_start=lambda trainer: model[1].train(trainer.epoch != 1),
        step_end=lambda trainer: model[3].eval() if trainer.step == 4 else None,
    )
    expected = [(True, True)] * 3 + [(False, True)] + [(False, False)] * 2 + [(True, False)] * 3
    assert modes_in_training(model, callback, epochs=3) == expected


def test_a_frozen_layer_thaws_at_an_epochs_end():
    model = normed()
    model[1].eval(), model[3].eval()
    assert modes_in_training(model, On(epoch_end=lambda *_: model[1].train()))[2:4] == [(False, False), (True, False)]


@pytest.mark.parametrize("event", ["epoch_end", "fit_end"])
def test_drawing_samples_leaves_batch_norm_alone(event):
    def draw(trainer, *_):
        trainer.model(microdl.full((8, 4), 50.0))
        trainer.model.train()

    trainer = plain_trainer(normed(), callbacks=[On(**{event: draw}), On(**{event: draw})])
    assert trainer.fit(LOADER, LOADER, epochs=2)["val_loss"][-1] == trainer.evaluate(LOADER)["loss"]
    assert trainer.model.training


def test_the_models_own_train_method_decides():
    class Freezing(nn.Sequential):
        freezes = True

        def train(self, mode=True):
            super().train(mode)
            self[1].train(mode and not self.freezes)
            self.last_told = mode
            return self

    model = Freezing(*normed())
    thaw = On(epoch_start=lambda trainer: setattr(model, "freezes", trainer.epoch == 0))
    assert modes_in_training(model, thaw) == [(False, True)] * 3 + [(True, True)] * 3
    Trainer(model, progress=False).predict(LOADER)
    assert model.last_told is True


def test_a_frozen_layer_outlasts_eval_between_fits_but_not_train():
    trainer = plain_trainer(normed())
    trainer.model[1].eval()
    for switch, steps in ((trainer.model.modules, 0), (trainer.model.eval, 0), (trainer.model.train, 3)):
        switch()
        trainer.fit(LOADER, epochs=1)
        assert trainer.model[1].num_batches_tracked == steps
    assert trainer.model[3].num_batches_tracked == 9


def test_threads_predict_in_eval_mode_while_another_trains():
    class Check(nn.Module):
        def forward(self, x):
            threading.Event().wait(1e-4)  # let the other threads run
            wrong.extend([self.training] if self.training != microdl.is_grad_enabled() else [])
            return x

    wrong, model = [], nn.Sequential(Check(), *normed(), Check())
    trainer = plain_trainer(model)
    threads = [
        threading.Thread(target=lambda method=method: [method(LOADER) for _ in range(5)])
        for method in (trainer.predict, trainer.evaluate, Trainer(model).predict)
    ]
    for thread in threads:
        thread.start()
    trainer.fit(LOADER, LOADER, epochs=4)
    for thread in threads:
        thread.join()
    assert (wrong, model.training, model[2].num_batches_tracked) == ([], True, 12)
