"""The private protocols of PyTorch's Module that libraries rely on. Each test runs on PyTorch too, if it is there."""

import copy
import pickle
from collections import OrderedDict
from collections.abc import Mapping

import pytest

import microdl
from microdl import nn


@pytest.fixture(params=["microdl", "torch"])
def fw(request):
    return pytest.importorskip(request.param)


def test_members_are_dicts_that_can_be_edited(fw):
    layer, other = fw.nn.Linear(1, 1), fw.nn.Parameter(fw.ones(1, 1))
    assert isinstance(layer._parameters, dict) and vars(layer)["_parameters"] is layer._parameters
    layer._parameters["weight"] = other
    assert layer.weight is other
    layer._parameters.pop("bias")
    layer._buffers |= {"bias": fw.zeros(1)}
    assert layer(fw.ones(1)) == 1 and list(dict(layer.named_buffers())) == ["bias"]
    layer._modules = OrderedDict(child=fw.nn.ReLU())
    assert list(layer.children()) == [layer.child]
    layer._modules.clear()
    layer._parameters = {}
    assert not hasattr(layer, "child") and not hasattr(layer, "weight")


def test_a_wrapper_passes_on_what_it_lacks(fw):
    class Wrapper(fw.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.__dict__["_modules"]["inner"], name)

    wrapper = Wrapper(fw.nn.Linear(3, 1))
    assert wrapper.in_features == 3 and fw.nn.Module.__getattr__(wrapper, "inner") is wrapper.inner
    with pytest.raises(AttributeError, match="'Linear' object has no attribute 'nothing'"):
        _ = wrapper.nothing


def test_a_module_filled_from_another_ones_attributes_stays_consistent(fw):
    twin = fw.nn.Linear.__new__(fw.nn.Linear)
    twin.__dict__.update(fw.nn.Linear(1, 1).__dict__)
    twin._parameters["bias"] = None
    assert twin.bias is None and list(twin.state_dict()) == ["weight"]


def test_an_override_reads_the_version_and_sees_the_values_at_once(fw):
    class Versioned(fw.nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
            seen.append((list(state_dict), local_metadata.get("version"), self.weight.item()))

    seen, model = [], fw.nn.Sequential(fw.nn.Linear(1, 1), Versioned(1, 1, bias=False))
    state = model.state_dict()
    assert state._metadata == {"": {"version": 1}, "0": {"version": 1}, "1": {"version": 3}}
    state["1.weight"] = fw.full((1, 1), 5.0)
    model.load_state_dict(state)
    model.load_state_dict(dict(state))
    assert seen == [(["1.weight"], 3, 5), (["1.weight"], None, 5)]


def test_state_dict_hooks_rename_a_key_both_ways(fw):
    def rename(module, state, prefix, metadata):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight")

    def restore(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel") * 0

    calls, model = [], fw.nn.Sequential(layer := fw.nn.Linear(1, 1))
    handles = [
        layer.register_state_dict_pre_hook(lambda module, prefix, keep_vars: calls.append(prefix)),
        layer.register_state_dict_post_hook(rename),
        layer.register_load_state_dict_pre_hook(restore),
        layer._register_load_state_dict_pre_hook(lambda state, prefix, *rest: calls.append(list(state))),
        model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.remove("0.bias")),
    ]
    model.load_state_dict({"0.kernel": model.state_dict()["0.kernel"]})
    assert calls == ["0.", ["0.weight"]] and layer.weight == 0
    for handle in handles:
        handle.remove()
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_the_keys_reported_by_a_lenient_load(fw):
    model = fw.nn.Sequential(fw.nn.BatchNorm1d(1, affine=False), None)
    keys = ["0.running_var", "0.other", "0.deep.er", "1.weight", "2.weight", "0"]
    missing, unexpected = model.load_state_dict(dict.fromkeys(keys, fw.ones(1)), strict=False)
    assert missing == ["0.running_mean"] and unexpected == ["2.weight", "0", "0.other", "0.deep.er"]


def test_a_container_calls_no_override_that_pytorchs_would_not(fw):
    class Metrics(fw.nn.ModuleDict):
        update = __getitem__ = __iter__ = None

    metrics = Metrics()
    metrics["a"] = layer = fw.nn.ReLU()
    assert "a" in metrics and list(metrics.items()) == [("a", layer)] and not isinstance(metrics, Mapping)


def test_hook_tables_hold_the_functions_by_number(fw):
    layer = fw.nn.ReLU()
    handle = layer.register_forward_hook(print, with_kwargs=True)
    assert layer._forward_hooks == {handle.id: print} and handle.id in layer._forward_hooks_with_kwargs
    handle.remove()
    assert not layer._forward_hooks and not layer._forward_hooks_with_kwargs


def test_backward_refuses_weights_that_were_loaded_since_forward(fw):
    layer = fw.nn.Linear(1, 1)
    pending = layer(fw.ones(1, 1, requires_grad=True))
    layer.load_state_dict(fw.nn.Linear(1, 1).state_dict())
    with pytest.raises(RuntimeError):
        pending.backward()


# Beyond PyTorch


@pytest.mark.parametrize("assign", [False, True])
def test_a_failed_load_undoes_what_overrides_did(assign):
    class Eager(nn.Linear):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

        def _load_from_state_dict(self, *args):
            super()._load_from_state_dict(*args)
            self.bias.data = microdl.zeros(7)
            self.register_buffer("folded", self.weight * 2)
            raise KeyboardInterrupt

    layer = Eager(1, 1)
    before, tensors = copy.deepcopy(layer.state_dict()), list(layer.parameters())
    with pytest.raises(KeyboardInterrupt):
        layer.load_state_dict({"weight": microdl.ones(1, 1), "_extra_state": 4}, assign=assign)
    assert layer.state_dict() == before and not hasattr(layer, "folded")
    assert layer.weight is tensors[0] and layer.bias is tensors[1]


def test_an_error_inside_a_property_is_not_masked():
    class Broken(nn.Module):
        width = property(lambda self: self.widht)

    with pytest.raises(AttributeError, match="widht"):
        _ = Broken().width


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_members_of_a_copy_are_read_without_getattr(duplicate, monkeypatch):
    model = duplicate(nn.Sequential(nn.BatchNorm1d(1)))
    monkeypatch.delattr(nn.Module, "__getattr__")
    assert model(microdl.ones(2, 1)).tolist() == [[0], [0]]
