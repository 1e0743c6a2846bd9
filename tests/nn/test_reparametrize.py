"""Weight and spectral normalisation."""

import copy

import numpy as np
import pytest

import microdl
from microdl import nn

LAYERS = [
    lambda nn: nn.utils.weight_norm(nn.Conv2d(3, 4, 2)),
    lambda nn: nn.utils.weight_norm(nn.ConvTranspose2d(3, 4, 2), dim=1),
    lambda nn: nn.utils.weight_norm(nn.Linear(5, 2), dim=None),
    lambda nn: nn.utils.weight_norm(nn.Linear(5, 2), "bias"),
    lambda nn: nn.utils.spectral_norm(nn.Conv2d(3, 4, 2)),
    lambda nn: nn.utils.spectral_norm(nn.ConvTranspose2d(3, 4, 2)),
    lambda nn: nn.utils.spectral_norm(nn.Linear(5, 2), n_power_iterations=3),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("make", LAYERS)
def test_training_agrees_with_pytorch(make):
    torch = pytest.importorskip("torch")
    theirs, ours = make(torch.nn).double(), copy.deepcopy(make(nn)).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: microdl.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
    results = []
    for library, layer in ((microdl, ours), (torch, theirs)):
        x = library.tensor(np.random.default_rng(0).normal(size=(2, 3, 5, 5)))
        optimizer = library.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (layer(x).square().mean() + layer(x.flip(1)).mean()).backward()
            optimizer.step()
        results.append([layer.eval()(x).detach(), *layer.state_dict().values()])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-12, strict=True)


def test_weight_norm_starts_from_the_same_weight_and_spectral_norm_reaches_one():
    layer = nn.Linear(3, 2)
    before = layer.weight.detach().clone()
    assert microdl.allclose(nn.utils.weight_norm(layer).weight, before, atol=1e-6)
    layer = nn.utils.spectral_norm(nn.Linear(3, 2), n_power_iterations=20)
    layer.weight.copy_(microdl.tensor([[4.0, 0, 0], [0, 0, 1]]))
    layer(microdl.ones(3))
    np.testing.assert_allclose(layer.weight.detach().numpy(), [[1, 0, 0], [0, 0, 0.25]], atol=1e-6)
    with pytest.raises(ValueError, match=r"named 'weight', but Linear has \['bias', 'weight_orig'\]"):
        nn.utils.spectral_norm(layer)


def test_removing_weight_norm_keeps_the_present_weight():
    layer, x = nn.utils.weight_norm(nn.Conv1d(2, 3, 2)), microdl.randn(1, 2, 5)
    layer.weight_g.data.mul_(2)
    expected = layer.weight * 2
    assert list(nn.utils.remove_weight_norm(layer).state_dict()) == ["bias", "weight"]
    assert microdl.allclose(layer(x), nn.functional.conv1d(x, expected, layer.bias)) and layer.weight.is_leaf
    with pytest.raises(ValueError, match="no weight_norm of 'weight'"):
        nn.utils.remove_weight_norm(layer)


def test_parameters_go_to_a_vector_and_back():
    layer = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(microdl.arange(6.0), layer.parameters())
    assert layer.weight.tolist() == [[0, 1], [2, 3]] and layer.bias.tolist() == [4, 5]
    assert nn.utils.parameters_to_vector(layer.parameters()).tolist() == list(range(6))
