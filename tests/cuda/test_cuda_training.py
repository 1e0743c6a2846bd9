import copy
import functools
import pickle

import pytest

import microdl
from microdl import nn, optim
from tests.ops.test_table import assert_close, values

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.05),
    "nesterov": functools.partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "damped": functools.partial(optim.SGD, lr=0.05, momentum=0.5, dampening=0.3, maximize=True),
    "adam": functools.partial(optim.Adam, lr=0.01, weight_decay=0.1, maximize=True),
    "amsgrad": functools.partial(optim.AdamW, lr=0.01, betas=(0.8, 0.5), weight_decay=0.1, amsgrad=True),
    "rmsprop": functools.partial(optim.RMSprop, lr=0.01),
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU(), nn.Conv2d(8, 8, 1))
        self.head = nn.Sequential(
            nn.MaxPool2d(2), nn.ConvTranspose2d(8, 6, 3, 2), nn.GroupNorm(2, 6), nn.AvgPool2d(3), nn.Flatten(),
            nn.Dropout(0.2), nn.Linear(54, 5),
        )  # fmt: skip

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


def batch(device, dtype=microdl.float32):
    return microdl.randn(6, 3, 8, 8).to(device, dtype), microdl.randint(5, (6,)).to(device)


def step(model, optimizer, images, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    return loss


def trained(device, optimizer, dtype):
    microdl.manual_seed(1)
    model = Network().to(device, dtype)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    losses = [step(model, optimizer, *batch(device, dtype)) for _ in range(4)]
    return [*losses, *model.state_dict().values(), model.eval()(batch(device, dtype)[0])]


@pytest.mark.parametrize(
    ("optimizer", "dtype", "tolerance"),
    [
        *((name, microdl.float64, 1e-9) for name in OPTIMIZERS),
        ("nesterov", microdl.float32, 1e-5),
        ("nesterov", microdl.float16, 2e-2),
        ("nesterov", microdl.bfloat16, 1e-1),
    ],
    ids=str,
)
def test_cuda_training_matches_the_cpu(device, optimizer, dtype, tolerance):
    for ours, expected in zip(trained(device, optimizer, dtype), trained("cpu", optimizer, dtype), strict=True):
        assert ours.is_cuda
        assert ours.dtype is expected.dtype
        assert_close(values(ours), values(expected), tolerance)


@pytest.mark.parametrize("optimizer", ["nesterov", "amsgrad", "rmsprop"])
def test_cuda_training_step_leaves_the_host_alone(shim, optimizer):
    model = Network().cuda()
    optimizer, data = OPTIMIZERS[optimizer](model.parameters()), batch("cuda")
    step(model, optimizer, *data)
    assert shim.traffic["round trips"] == 0
    shim.traffic.clear()  # the first step uploads the tables of the pools
    loss = step(model, optimizer, *data)
    assert not shim.traffic
    assert loss.item() > 0
    assert shim.traffic["round trips"] > 0


def test_cuda_binary_cross_entropy_checks_its_range_without_waiting(shim):
    scores = microdl.tensor([0.5, 2, -1], device="cuda", requires_grad=True)
    loss = nn.functional.binary_cross_entropy(scores, microdl.ones_like(scores))
    loss.backward()
    assert shim.traffic["round trips"] == 0
    with pytest.raises(RuntimeError, match="input between 0 and 1, got 2 outside"):
        loss.item()


@pytest.mark.parametrize(("source", "destination"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_cuda_checkpoints_move_between_devices(device, tmp_path, source, destination):
    models = Network().to(source).double(), Network().to(destination).double()
    optimizers = [OPTIMIZERS["amsgrad"](model.parameters()) for model in models]
    step(models[0], optimizers[0], *batch(source, microdl.float64))
    microdl.save([models[0].state_dict(), optimizers[0].state_dict()], tmp_path / "run.pt")
    weights, moments = microdl.load(tmp_path / "run.pt")
    assert weights["stem.0.weight"].device.type == source
    models[1].load_state_dict(weights)
    optimizers[1].load_state_dict(moments)
    for model, optimizer, where in zip(models, optimizers, (source, destination), strict=True):
        microdl.manual_seed(2)
        step(model, optimizer, *batch(where, microdl.float64))
    for first, second in zip(*(model.parameters() for model in models), strict=True):
        assert_close(values(first), values(second), 1e-9)


def test_cuda_tensors_copy_and_print(device):
    x = microdl.tensor([1.5, 2], device=device)
    for same in (x, copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.cpu().cuda()):
        assert repr(same) == "tensor([1.5000, 2.0000], device='cuda:0')"
