import math

import numpy as np
import pytest

import microdl
from microdl import nn, optim
from microdl.optim import swa_utils
from microdl.training import EMA, Trainer
from microdl.utils.data import DataLoader
from tests.training.runs import linear, plain_trainer, points

CONSTANTS = {
    "order": microdl.arange(256) + 2**40,
    "flags": microdl.tensor([True, False]),
    "table": microdl.linspace(-3, 3, 257),
    "mask": microdl.tensor([0, -math.inf]),
}


def with_constants():
    model = nn.Sequential(linear(), nn.BatchNorm1d(3))
    for name, value in CONSTANTS.items():
        model.register_buffer(name, value.clone())
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
        {"avg_fn": lambda old, new, _: 0.7 * old + 0.3 * new},
    ],
)
def test_an_averaged_model_keeps_integers_and_constants_exact(options):
    model = with_constants()
    average = swa_utils.AveragedModel(model, use_buffers=True, **options)
    for _ in range(5):
        model(points().tensors[0])
        average.update_parameters(model)
    for name, value in CONSTANTS.items():
        assert microdl.equal(getattr(average.module, name), value), name
    assert average.module[1].num_batches_tracked == 5
    assert not microdl.equal(average.module[1].running_mean, model[1].running_mean)


def test_ema_keeps_integers_and_constants_exact():
    model = with_constants()
    plain_trainer(model, callbacks=[EMA()]).fit(DataLoader(points(), 8), epochs=2)
    for name, value in CONSTANTS.items():
        assert microdl.equal(getattr(model, name), value), name
    assert model[1].num_batches_tracked == 6


def test_averaging_keeps_spectral_norm_vectors_of_length_one():
    layer = nn.utils.spectral_norm(linear())
    average = swa_utils.AveragedModel(layer, use_buffers=True)
    for _ in range(2):
        average.update_parameters(layer)
        trainer = Trainer(layer, optim.Adam(layer.parameters(), 0.3), nn.CrossEntropyLoss(), callbacks=[EMA()])
        trainer.fit(DataLoader(points(), 2), epochs=1)
    for each in (layer, average.module):
        np.testing.assert_allclose([each.weight_u.norm().item(), each.weight_v.norm().item()], 1, 1e-5)
