"""Models and optimizers that a release pickled open whole, and go on as they would have.

To add a release's file, run `write()` under that release.
"""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import microdl
from microdl import nn, optim

OPTIMIZERS = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"]


def double(module, args, kwargs, output):
    return output * 2


def build():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(2), nn.PReLU(),
        nn.utils.weight_norm(nn.Conv2d(2, 2, 1, bias=False)), nn.GroupNorm(1, 2), nn.ReLU6(), nn.MaxPool2d(2),
        nn.utils.spectral_norm(nn.ConvTranspose2d(2, 2, 2, 2)), nn.LeakyReLU(), nn.Upsample(scale_factor=2),
        nn.ZeroPad2d(1), nn.AvgPool2d(2), nn.InstanceNorm2d(2), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Dropout(0.0),
        nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 2), nn.LogSoftmax(1),
    )  # fmt: skip
    head = model[-2]
    head.register_buffer("scratch", microdl.ones(1), persistent=False)
    head.extras = nn.ModuleDict({"tied": model[0], "listed": nn.ParameterList([microdl.ones(1)])})
    head.handle = head.register_forward_hook(double, with_kwargs=True)
    head.settings = microdl.float16, microdl.device("cpu"), microdl.Size([2]), microdl.FloatTensor, nn.functional.gelu
    optimizers = [getattr(optim, name)(model[-2:].parameters(), lr=0.01) for name in OPTIMIZERS]
    return model, nn.NLLLoss(), optimizers, optim.lr_scheduler.StepLR(optimizers[0], 1)


def step(model, criterion, optimizers, scheduler):
    model.zero_grad()
    output = model(microdl.arange(32.0).sin().view(2, 1, 4, 4))
    criterion(output, microdl.tensor([0, 1])).backward()
    for each in (*optimizers, scheduler):
        each.step()
    return output.tolist()


def write(path):
    run = build()
    step(*run)
    stored, keys = pickle.dumps(run), list(run[0].state_dict())
    Path(path).write_bytes(pickle.dumps((stored, keys, [step(*run), step(*run)])))


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("release-*.pickle")), ids=lambda path: path.stem)
def test_a_pickled_run_goes_on(path):
    stored, keys, outputs = pickle.loads(path.read_bytes())
    model, *rest = pickle.loads(stored)
    head = model[-2]
    assert list(model.state_dict()) == keys and head.extras["tied"] is model[0] and head.settings[0] is microdl.float16
    np.testing.assert_allclose([step(model, *rest), step(model, *rest)], outputs, rtol=1e-3, atol=1e-4)
    assert not any(model.load_state_dict(copy.deepcopy(model.state_dict()))) and "Conv2d(1, 2" in repr(model)
    hooked = head(microdl.ones(8))
    head.handle.remove()
    assert microdl.equal(head(microdl.ones(8)) * 2, hooked)
    nn.utils.remove_weight_norm(model[3])
    assert list(model[3].state_dict()) == ["weight"]
