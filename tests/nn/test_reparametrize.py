"""Weight and spectral normalisation."""

import copy
import pickle

import numpy as np
import pytest

import microdl
from microdl import nn
from microdl.nn.utils import parametrizations, parametrize
from tests.parity import agree

LAYERS = [
    lambda nn: nn.utils.weight_norm(nn.Conv2d(3, 4, 2)),
    lambda nn: nn.utils.weight_norm(nn.ConvTranspose2d(3, 4, 2), dim=1),
    lambda nn: nn.utils.weight_norm(nn.Linear(5, 2), dim=None),
    lambda nn: nn.utils.weight_norm(nn.Linear(5, 2), "bias"),
    lambda nn: nn.utils.spectral_norm(nn.Conv2d(3, 4, 2)),
    lambda nn: nn.utils.spectral_norm(nn.ConvTranspose2d(3, 4, 2)),
    lambda nn: nn.utils.spectral_norm(nn.Linear(5, 2), n_power_iterations=3),
    lambda nn: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 2)),
    lambda nn: nn.utils.parametrizations.weight_norm(nn.Linear(5, 2), dim=None),
    lambda nn: nn.utils.parametrizations.spectral_norm(nn.ConvTranspose2d(3, 4, 2), n_power_iterations=2),
    lambda nn: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 2), "bias"),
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


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("make", LAYERS)
def test_a_copy_of_a_layer_that_has_run_is_its_own(make, duplicate):
    layer, x = make(nn).eval(), microdl.randn(1, 3, 5, 5)
    before = layer(x)
    twin = duplicate(layer)
    assert microdl.equal(twin(x), before)
    for parameter in twin.parameters():
        parameter.data.add_(1)
    assert microdl.equal(layer(x), before) and not microdl.equal(twin(x), before)


def test_removing_a_spectral_norm_keeps_the_weight():
    layer, x = nn.utils.spectral_norm(nn.Linear(5, 2)), microdl.randn(3, 5)
    before = layer(x)
    assert microdl.equal(nn.utils.remove_spectral_norm(layer)(x), before)
    assert list(layer.state_dict()) == ["bias", "weight"]


def scaling(nn, invertible=True):
    class Scaling(nn.Module):
        calls = 0

        def forward(self, original):
            self.calls += 1
            return original * 3

    return type("Invertible", (Scaling,), {"right_inverse": lambda self, value: value / 3} if invertible else {})()


@pytest.mark.parametrize("leave", [True, False])
def test_parametrizations_agree_with_pytorch(leave):
    def program(run):
        tools, layer = run.nn.utils.parametrize, run.filled(run.nn.BatchNorm1d(2)).eval()
        weight = layer.weight
        for name, invertible in (("weight", True), ("weight", False), ("running_var", True)):
            tools.register_parametrization(layer, name, scaling(run.nn, invertible))
        layer.running_var = run.fw.tensor([2.0, 5.0]).double()
        seen = [layer(run.normal(3, 2)).detach(), copy.deepcopy(layer.state_dict()), type(layer).__name__]
        seen += [layer.parametrizations.weight.original is weight, tools.type_before_parametrizations(layer).__name__]
        for name in ("weight", "running_var"):
            tools.remove_parametrizations(layer, name, leave)
            seen += [tools.is_parametrized(layer), type(layer).__name__]
        return seen, layer.weight is weight, layer.state_dict(), layer(run.normal(3, 2))

    agree(program)


def test_removing_from_a_copy_leaves_the_original_parametrized():
    layer = parametrizations.weight_norm(nn.Linear(3, 2))
    twin = parametrize.remove_parametrizations(copy.deepcopy(layer), "weight")
    assert (
        type(twin) is nn.Linear and isinstance(twin.weight, nn.Parameter) and microdl.equal(layer.weight, twin.weight)
    )


def test_the_older_weight_norms_state_loads():
    old, new = (nn.Sequential(tools.weight_norm(nn.Linear(3, 2))) for tools in (nn.utils, parametrizations))
    new.load_state_dict(old.state_dict())
    assert microdl.equal(new[0].weight, old[0].weight)


def test_cached_computes_once():
    step = scaling(nn)
    layer = parametrize.register_parametrization(nn.Linear(2, 2), "weight", step, unsafe=True)
    with parametrize.cached():
        with parametrize.cached():
            first = layer.weight
        assert layer.weight is first
    assert layer.weight is not first and step.calls == 2


def test_a_refused_parametrization_changes_nothing():
    class Flattening(nn.Flatten):
        def right_inverse(self, value):
            return value * 0

    layer = nn.Conv1d(2, 2, 2)
    with pytest.raises(ValueError, match=r"must give microdl.float32 \(2, 2, 2\) as before"):
        parametrize.register_parametrization(layer, "weight", Flattening())
    assert type(layer) is nn.Conv1d and layer.weight.all()
    with pytest.raises(RuntimeError, match="Tanh has no right_inverse"):
        parametrize.register_parametrization(layer, "bias", nn.Tanh()).bias = microdl.zeros(2)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("affine", [True, False])
def test_a_fused_convolution_computes_the_norm_too(kind, affine):
    model = nn.Sequential(kind(4, 6, 2, groups=2, bias=affine), nn.BatchNorm2d(6, affine=affine)).eval()
    for tensor in model[1].state_dict().values():
        tensor.copy_(microdl.rand(tensor.shape) + 0.5)
    x, fused = microdl.randn(2, 4, 3, 3), nn.utils.fuse_conv_bn_eval(*model, transpose=kind is nn.ConvTranspose2d)
    assert microdl.allclose(fused(x), model(x), atol=1e-5)
