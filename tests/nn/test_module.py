import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import pytest

import microdl
from microdl import nn
from microdl._engine import Observer, observing
from microdl._errors import ShapeError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 3, 3, bias=False))
        self.scale = nn.Parameter(microdl.ones(()))
        self.register_buffer("offset", microdl.zeros(1))
        self.scratch = nn.Buffer(microdl.zeros(1), persistent=False)

    def forward(self, x):
        return self.features(x) * self.scale + self.offset


def values(model):
    return {key: tensor.tolist() for key, tensor in model.state_dict().items()}


def names(pairs):
    return [name for name, _ in pairs]


def test_members_are_listed_own_first_then_by_child():
    net = Net()
    convolution, norm = ["features.0.weight", "features.0.bias"], ["features.1.weight", "features.1.bias"]
    statistics = [f"features.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")]
    assert names(net.named_parameters()) == ["scale", *convolution, *norm, "features.3.weight"]
    assert names(net.named_parameters("net", recurse=False)) == ["net.scale"]
    assert names(net.named_buffers()) == ["offset", "scratch", *statistics]
    assert list(net.state_dict()) == ["scale", "offset", *convolution, *norm, *statistics, "features.3.weight"]
    assert names(net.named_modules()) == ["", "features", *(f"features.{place}" for place in range(4))]
    assert net.get_parameter("features.3.weight") is net.features[3].weight
    assert net.get_buffer("offset") is net.offset
    with pytest.raises(AttributeError, match="Sequential has no child module '7'"):
        net.get_submodule("features.7")


def test_members_can_be_replaced_and_removed():
    net = Net()
    net.offset = net.scratch = net.offset + 1
    net.scale = None
    net.set_submodule("features.1", nn.Identity())
    net.features._modules["0"] = nn.Tanh()
    assert isinstance(getattr(net.features, "0"), nn.Tanh)
    assert values(net).keys() == {"offset", "features.3.weight"} and values(net)["offset"] == [1]
    del net.features
    assert not list(net.children()) and not hasattr(net, "features")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda net: setattr(net, "scale", net.scale * 2), TypeError, "cannot assign Tensor as parameter 'scale'"),
        (lambda net: setattr(net, "features", len), TypeError, "as child module 'features'"),
        (lambda net: setattr(net, "offset", 3), TypeError, "cannot assign int as buffer"),
        (lambda net: net.add_module("a.b", nn.ReLU()), KeyError, "contain '.'"),
        (lambda net: net.register_buffer("forward", None), KeyError, "already exists"),
        (lambda net: nn.Sequential(nn.ReLU), TypeError, "cannot assign type"),
        (lambda net: nn.Parameter([1.0]), TypeError, "needs a Tensor"),
        (lambda net: net.to(microdl.int64), TypeError, "floating-point"),
        (lambda net: net.train("yes"), ValueError, "True or False"),
        (lambda net: nn.ModuleList()(1), NotImplementedError, "ModuleList.*forward"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(Net())


def test_a_forgotten_super_init_is_named():
    class Forgetful(nn.Module):
        def __init__(self, layer):
            self.width = 3
            self.layer = layer

    for use in (lambda: Forgetful(nn.ReLU()), lambda: Forgetful(None)(1), lambda: list(Forgetful(None).parameters())):
        with pytest.raises(AttributeError, match=r"call super\(\).__init__\(\) at the start of Forgetful.__init__"):
            use()


def test_an_error_names_its_layer_and_keeps_its_type():
    net = Net()
    net.features[3] = nn.Conv2d(5, 3, 3)
    with pytest.raises(ShapeError, match=r"^features\.3: conv2d .*\(1, 2, 4, 4\)") as caught:
        net(microdl.randn(1, 1, 6, 6))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(ShapeError, match=r"^0\.body\.features\.3: conv2d"):
        holder = nn.ModuleDict({"body": net})
        holder.forward = lambda x: net(x)
        nn.Sequential(holder)(microdl.randn(1, 1, 6, 6))
    with pytest.raises(ShapeError, match=r"^conv2d"):
        net.features[3](microdl.randn(1, 1, 6, 6))


def test_an_error_whose_arguments_matter_gets_a_note():
    lookup = nn.Module()
    lookup.forward = {}.__getitem__
    with pytest.raises(KeyError) as caught:
        nn.Sequential(nn.Identity(), nn.Sequential(lookup))("key")
    assert caught.value.args == ("key",) and caught.value.__notes__ == ["in layer 1.0"]


def test_the_observer_sees_each_call():
    class Watcher(Observer):
        def module(self, module, args, proceed):
            seen.append((type(module), args[0].shape, (output := proceed()).shape))
            return output

    seen = []
    with observing(Watcher()):
        nn.Sequential(nn.Linear(2, 3))(microdl.ones(2))
    assert seen == [(nn.Linear, (2,), (3,)), (nn.Sequential, (2,), (3,))]


def test_train_apply_freeze_and_zero_grad_reach_every_layer():
    net, visited = Net(), []
    assert not any(module.training for module in net.eval().modules())
    assert net.apply(visited.append) is net and visited == [*net.features, net.features, net]
    net.features[0].requires_grad_(False)
    net(microdl.randn(1, 1, 6, 6)).sum().backward()
    assert net.features[0].weight.grad is None and net.scale.grad != 0
    net.zero_grad(set_to_none=False)
    assert net.scale.grad == 0
    net.zero_grad()
    assert net.scale.grad is None


def test_conversion_keeps_the_parameters_identity_and_layout():
    net = Net()
    net(microdl.randn(2, 1, 6, 6)).sum().backward()
    weight = net.features[3].weight
    net.to("cpu", microdl.float64, memory_format=microdl.channels_last)
    assert net.features[3].weight is weight and weight._array.flags.c_contiguous  # as the kernels like it
    assert all(each.is_contiguous(memory_format=microdl.channels_last) for each in (weight, weight.grad))
    assert weight.dtype is weight.grad.dtype is net.scratch.dtype is microdl.float64
    assert net.features[1].num_batches_tracked.dtype is microdl.int64
    assert net.half()(microdl.randn(2, 1, 6, 6).half()).dtype is microdl.float16


def test_a_meta_model_gives_shapes_and_can_be_filled():
    net, trained = Net().to("meta"), Net()
    assert net(microdl.empty(2, 1, 6, 6, device="meta")).shape == (2, 3, 2, 2)
    with pytest.raises(RuntimeError, match="assign=True"):
        net.load_state_dict(trained.state_dict())
    net.to_empty(device="cpu").load_state_dict(trained.state_dict())
    assert values(net) == values(trained)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_independent(duplicate):
    net = Net()
    net.tied = net.features[0]
    twin = duplicate(net)
    assert values(twin) == values(net) and twin.tied is twin.features[0] and isinstance(twin.scale, nn.Parameter)
    twin(microdl.randn(2, 1, 6, 6))
    twin.extra = nn.Linear(1, 1)
    assert net.features[1].num_batches_tracked == 0 and "extra" not in net._modules


def test_a_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        net = Net()
        net(microdl.randn(2, 1, 6, 6)).sum().backward()
        weight = weakref.ref(net.features[0].weight)
        del net
        assert weight() is None
    finally:
        gc.enable()


def test_printing():
    inner = nn.Sequential(OrderedDict(conv=nn.Conv1d(2, 4, 3, padding=1, bias=False), act=nn.ReLU(True)))
    assert repr(nn.Sequential(inner, nn.Tanh())).splitlines() == [
        "Sequential(",
        "  (0): Sequential(",
        "    (conv): Conv1d(2, 4, kernel_size=(3,), stride=(1,), padding=(1,), bias=False)",
        "    (act): ReLU(inplace=True)",
        "  )",
        "  (1): Tanh()",
        ")",
    ]


# State


def test_state_dict_shares_memory_with_the_model():
    net = Net()
    state = net.state_dict()
    state["scale"].mul_(3)
    net(microdl.randn(2, 1, 6, 6))
    assert net.scale == 3 and state["features.1.num_batches_tracked"] == 1 and not state["scale"].requires_grad
    assert net.state_dict(keep_vars=True)["scale"] is net.scale


def test_loading_copies_and_converts():
    net, source = Net(), Net().double()
    weight = net.features[0].weight
    assert repr(net.load_state_dict(source.state_dict())) == "<All keys matched successfully>"
    source.scale.data.zero_()
    assert net.features[0].weight is weight and microdl.equal(weight, source.features[0].weight.float())
    assert net.scale == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("features.3.weight"), 'Missing key.*"features.3.weight"'),
        (lambda state: state.update({"features.9.bias": microdl.ones(1)}), 'Unexpected key.*"features.9.bias"'),
        (lambda state: state.update({"features.3.weight": microdl.ones(2)}), r"features.3.weight.*\(2,\).*\(3, 2, 3"),
        (lambda state: state.update({"features.3.weight": [1.0]}), "features.3.weight must be a Tensor"),
        (lambda state: state.update({"features.3.weight": microdl.empty(3, 2, 3, 3, device="meta")}), "meta"),
    ],
)
def test_a_failed_load_changes_nothing(change, message):
    net, state = Net(), Net().state_dict()
    pending = net(microdl.randn(2, 1, 6, 6)).sum()
    before = values(net)
    change(state)
    with pytest.raises(RuntimeError, match=message):
        net.load_state_dict(state)
    assert values(net) == before
    pending.backward()  # no write was even counted


def test_a_lenient_load_reports_keys_but_still_checks_sizes():
    net = Net()
    result = net.load_state_dict({"scale": microdl.tensor([4.0]), "other": 1}, strict=False)
    assert net.scale == 4 and result.unexpected_keys == ["other"] and "offset" in result.missing_keys
    assert len(result.missing_keys) == len(values(net)) - 2  # as in PyTorch, a dict with no version needs no counter
    with pytest.raises(RuntimeError, match="size mismatch for offset"):
        net.load_state_dict({"offset": microdl.ones(2)}, strict=False)


def test_weights_from_before_the_batch_counter_load():
    state = Net().state_dict()
    del state["features.1.num_batches_tracked"]
    assert not any(Net().load_state_dict(state)) and "features.1.num_batches_tracked" not in state


def test_extra_state():
    class Counting(nn.Module):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    model = nn.Sequential(Counting())
    model.load_state_dict({"0._extra_state": 5})
    assert model.state_dict() == {"0._extra_state": 5}


@pytest.mark.parametrize("assign", [False, True])
def test_a_shared_layer_is_listed_once_updated_once_and_stays_shared(assign):
    layer, borrower = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    borrower.weight = layer.weight
    model = nn.Sequential(layer, layer, borrower)
    model.load_state_dict({f"{place}.weight": microdl.full((1, 1), 2.0) for place in range(3)}, assign=assign)
    assert names(model.named_parameters()) == ["0.weight"] and borrower.weight is layer.weight
    model(microdl.ones(1)).backward()
    assert layer.weight.grad.item() == 12  # the slope of w ** 3
    microdl.optim.SGD(model.parameters(), lr=0.125).step()
    assert layer.weight.item() == 0.5


# Containers


@pytest.mark.parametrize("make", [lambda layers: nn.Sequential(*layers), nn.ModuleList])
def test_lists_of_modules_behave_as_lists(make):
    a, b, c, d = (nn.Linear(1, 1) for _ in range(4))
    layers = make([a, b])
    layers += [c]
    layers.insert(0, d)
    assert list(layers) == [d, a, b, c] and layers[-1] is c and list(reversed(layers)) == [c, b, a, d]
    assert type(layers[1:]) is type(layers) and list(layers[::2] + layers[:1]) == [d, b, d]
    assert layers.pop(1) is a and names(layers.named_children()) == ["0", "1", "2"]
    layers[0] = a
    with pytest.raises(TypeError):
        layers.insert(1, "not a module")
    with pytest.raises(IndexError, match="index 3 is out of range"):
        layers[3]
    assert list(layers) == [a, b, c] and b in layers and len(list(layers.parameters())) == 6


def test_a_slice_of_a_sequential_keeps_its_keys():
    assert list(Net().features[2:].state_dict()) == ["3.weight"]


def test_a_dict_of_modules_is_one_layer_of_a_sequential():
    layers = nn.ModuleDict({"a": nn.ReLU()})
    assert list(nn.Sequential(layers)) == [layers]


def test_dicts_of_modules_behave_as_dicts():
    first, second = nn.ReLU(), nn.Linear(1, 1)
    layers = nn.ModuleDict({"z": first})
    layers.update([("a", second)])
    assert list(layers.items()) == [("z", first), ("a", second)] and "a" in layers and layers.a is second
    assert layers.pop("z") is first and list(layers.state_dict()) == ["a.weight", "a.bias"]
    assert layers != nn.ModuleDict(layers) and len({layers, layers}) == 1


def test_containers_of_parameters():
    listed = nn.ParameterList([microdl.ones(2)]).append(nn.Parameter(microdl.ones(3)))
    keyed = nn.ParameterDict({"b": microdl.ones(1), "a": listed[1]})
    assert list(listed.state_dict()) == ["0", "1"] and listed[0].requires_grad
    assert list(keyed) == ["a", "b"] and keyed["a"] is listed[-1]
