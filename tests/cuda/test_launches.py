"""The host pays for every launch, however little work it is. So they are counted, CuPy's own included."""

import collections
import runpy
from pathlib import Path

import pytest

import microdl
import microdl.nn.functional as F
from microdl import nn, optim
from microdl.training import accuracy
from microdl.vision import models
from tests.cuda.test_cuda_training import OPTIMIZERS
from tests.training.runs import AtStep

EXAMPLES = Path(__file__).parents[2] / "examples"


def names_of(launches):
    return collections.Counter(name for name, _ in launches)


def trainer_step(shim, model, optimizer, loss_fn, shape):
    """The launches of a step that is not the first, and its copies from and to the host."""
    marks = []
    trainer = microdl.Trainer(
        model, optimizer, loss_fn, scheduler=optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, 4), metrics=[accuracy],
        callbacks=[AtStep(None, lambda: marks.append((len(shim.launches), shim.traffic.copy())))], progress=False,
    )  # fmt: skip
    trainer.fit([(microdl.randn(shape), microdl.randint(10, shape[:1]))] * 2, epochs=1)
    (start, before), (stop, after) = marks
    return shim.launches[start:stop], after - before


def test_cuda_step_of_the_mnist_example(shim):
    model = runpy.run_path(EXAMPLES / "mnist.py")["build_model"]().cuda()
    launches, copies = trainer_step(shim, model, optim.AdamW(model.parameters()), nn.CrossEntropyLoss(), (2, 1, 28, 28))
    assert len(launches) <= 75, names_of(launches)
    assert copies == {"uploads": 5}  # the images, the labels, and the tables of the optimizer and the guard


def test_cuda_step_of_resnet9(shim):
    model = models.resnet9(num_classes=10, width=8).cuda()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    launches, copies = trainer_step(shim, model, optimizer, nn.CrossEntropyLoss(label_smoothing=0.1), (2, 3, 32, 32))
    assert len(launches) <= 150, names_of(launches)
    assert copies == {"uploads": 5}


def convolved(dtype=microdl.float32):
    """A leaf whose array is channels-last, as a convolution's result is."""
    x = F.conv2d(microdl.randn(2, 3, 6, 6, device="cuda"), microdl.randn(4, 3, 3, 3, device="cuda"))
    return x.to(dtype).requires_grad_()


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (F.gelu, 1, 1),
        (F.hardswish, 1, 1),
        (lambda x: F.softplus(x, 2), 1, 1),
        (lambda x: x.softmax(1), 1, 1),
        (lambda x: x.log_softmax(1), 1, 1),
        (lambda x: F.group_norm(x, 2).relu(), 4, 3),
        (lambda x: F.layer_norm(x.movedim(1, -1), 4), 1, 1),
        (lambda x: x.sum((0, 2, 3)), 1, 0),
        (lambda x: x.mean(), 2, 1),
    ],
)
def test_cuda_launches_of_one_op(shim, function, forward, backward):
    x = convolved()
    function(x)  # the first sum makes the memory that all share
    shim.launches.clear()
    result = function(x)
    assert len(shim.launches) == forward, names_of(shim.launches)
    seed = result.detach().clone()
    shim.launches.clear()
    microdl.autograd.grad(result, x, seed)
    assert len(shim.launches) <= backward + 1, names_of(shim.launches)  # and a copy of a gradient that is expanded


@pytest.mark.parametrize("dtype", [microdl.float32, microdl.float64, microdl.bfloat16], ids=str)
def test_cuda_leaves_cupy_no_array_to_walk_across(shim, dtype):
    x = convolved(dtype).detach()
    shim.launches.clear()
    x.mean(), F.mse_loss(x, x * 2), x.amax(), x.norm(), (x > 0).sum(), x.double(), x.half(), x.clone().copy_(x)
    assert [name for name, in_order in shim.launches if not in_order] == []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_cuda_optimizer_takes_one_launch_and_one_table(shim, name):
    parameters = [microdl.ones(size, device="cuda", requires_grad=True) for size in range(200)]
    optimizer = OPTIMIZERS[name]([{"params": parameters[:50], "lr": 0.5}, {"params": parameters[50:]}])
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    shim.launches.clear(), shim.traffic.clear()
    optimizer.step()
    assert (names_of(shim.launches), shim.traffic) == ({"update_each": 1}, {"uploads": 1})
