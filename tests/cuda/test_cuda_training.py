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
    "centred": functools.partial(optim.RMSprop, lr=0.01, centered=True, momentum=0.5, weight_decay=0.1, maximize=True),
    "adamax": functools.partial(optim.Adamax, weight_decay=0.1),
    "nadam": functools.partial(optim.NAdam, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": functools.partial(optim.RAdam, betas=(0.9, 0.9), weight_decay=0.1),
    "adagrad": functools.partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5),
    "adadelta": functools.partial(optim.Adadelta, weight_decay=0.1),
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
        *((name, microdl.float64, 1e-9) for name in ("nesterov", "amsgrad")),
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


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, microdl.float64) for name in OPTIMIZERS), ("amsgrad", microdl.bfloat16)], ids=str
)
def test_cuda_optimizers_match_the_cpu_on_parameters_of_any_size_and_order(device, name, dtype):
    found = []
    for where in (device, "cpu"):
        microdl.manual_seed(0)
        arrays = [microdl.randn(shape).to(where, dtype) for shape in [(), (0,), (1024,), (3, 700), (5, 4), (9,)]]
        parameters = [each.requires_grad_() for each in (*arrays[:4], arrays[4].T.detach(), arrays[5][::2].detach())]
        optimizer = OPTIMIZERS[name]([{"params": parameters[:3], "lr": 0.02}, {"params": parameters[3:]}])
        for number in range(7):
            for parameter in parameters:  # one falls a step behind
                is_late = number == 1 and parameter is parameters[3]
                parameter.grad = None if is_late else microdl.randn(parameter.shape).to(parameter)
            optimizer.step()
        found.append([*arrays, *(value for state in optimizer.state.values() for value in state.values())])
    for ours, expected in zip(*found, strict=True):
        assert ours.dtype is expected.dtype
        assert_close(values(ours), values(expected), 1e-12 if dtype is microdl.float64 else 2**-8)


def test_cuda_optimizer_step_spoils_what_backward_saved(device):
    weight = microdl.ones(3, device=device, requires_grad=True)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    optim.SGD([weight]).step()
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()


@pytest.mark.parametrize("optimizer", ["nesterov", "amsgrad"])
def test_cuda_training_step_leaves_the_host_alone(shim, optimizer):
    model = Network().cuda()
    optimizer, data = OPTIMIZERS[optimizer](model.parameters()), batch("cuda")
    step(model, optimizer, *data)
    assert shim.traffic["round trips"] == 0
    shim.traffic.clear()  # the first step uploads the tables of the pools
    loss = step(model, optimizer, *data)
    assert shim.traffic == {"uploads": 1}  # the optimizer's table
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
