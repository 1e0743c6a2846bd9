"""Small training runs. As a script: train with a checkpoint directory and save the final weights."""

import random
import signal
import sys
import time

import numpy as np

import microdl
from microdl import nn, optim
from microdl.training import EMA, BestModel, Callback, CSVLogger, EarlyStopping, Trainer
from microdl.utils.data import DataLoader, Dataset, TensorDataset


def points(count=22, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(count, 4)).astype(np.float32)
    return TensorDataset(microdl.tensor(inputs), microdl.tensor(inputs[:, :3].argmax(1)))


def linear(seed=0):
    microdl.manual_seed(seed)
    return nn.Linear(4, 3)


def plain_trainer(model=None, lr=0.1, kind=Trainer, **options):
    model = model or linear()
    return kind(model, optim.SGD(model.parameters(), lr), nn.CrossEntropyLoss(), **{"progress": False, **options})


def assert_same_weights(ours, theirs, tolerance=0.0):
    ours, theirs = (each if isinstance(each, dict) else each.state_dict() for each in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name].numpy(), value.numpy(), rtol=0, atol=tolerance, err_msg=name)


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, trainer):
        if self.step in (trainer.step, None):
            self.action()


class On(Callback):
    """A callback made of functions, each under the name of its event."""

    def __init__(self, **functions):
        vars(self).update({f"on_{event}": function for event, function in functions.items()})


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def crash():
    raise MemoryError


def normed(seed=0):
    """A model whose layers 1 and 3 are batch norms."""
    return nn.Sequential(linear(seed), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3))


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


class Jittered(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        point, label = self.dataset[index]
        return point + 0.1 * microdl.randn(4) + 0.1 * float(np.random.rand()) + 0.1 * random.random(), label


class NoisyLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(microdl.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target) * (1 + random.random() + np.random.rand())


def rich_run(folder, callbacks=(), workers=0, epochs=3, **options):
    """A run with every kind of state: shuffling, augmentation, dropout, batch norm, moments, schedules, callbacks."""
    microdl.manual_seed(1)
    np.random.seed(2)
    random.seed(3)
    model, loss = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)), NoisyLoss()
    train = DataLoader(Jittered(points(24)), batch_size=5, shuffle=True, num_workers=workers)
    optimizer = optim.AdamW([*model.parameters(), *loss.parameters()])
    callbacks = [EMA(0.8), BestModel(folder / "best"), EarlyStopping(patience=9), CSVLogger(folder / "log"), *callbacks]
    trainer = Trainer(
        model, optimizer, loss, scheduler=optim.lr_scheduler.OneCycleLR(optimizer, 0.05, epochs * len(train)),
        callbacks=callbacks, checkpoint_dir=folder, accumulate=2, clip_grad_norm=1.0,
        **{"metrics": ["accuracy"], "progress": False, **options},
    )  # fmt: skip
    trainer.fit(train, DataLoader(Jittered(points(9, seed=1)), batch_size=4), epochs=epochs)
    return trainer


if __name__ == "__main__":
    from pathlib import Path

    def tick():
        print("step", flush=True)
        time.sleep(float(sys.argv[3]))

    folder = Path(sys.argv[1])
    trainer = rich_run(folder, [AtStep(None, tick)], workers=int(sys.argv[2]), epochs=8)
    if trainer.is_main:
        microdl.save(trainer.model.state_dict(), folder / "final")
