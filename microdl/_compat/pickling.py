"""Pickling microdl's objects as PyTorch would have pickled its own, so that it can load them."""

import copyreg
import importlib
import pickle
from collections import OrderedDict
from types import FunctionType
from typing import IO, Any, NamedTuple

import microdl
from microdl import Tensor, nn
from microdl._compat import names
from microdl._compat.alias import aliased_packages
from microdl._compat.version import TorchVersion
from microdl.nn.modules._members import without_mirrors
from microdl.nn.modules.conv import _ConvNd
from microdl.nn.utils._reparametrize import _Recomputed, _SpectralNorm, _WeightNorm
from microdl.serialization._pytorch import STORAGES

_STORAGE_OF = {dtype: storage for storage, dtype in STORAGES.items()}
_HOME_OF = {name: path for path, each in names.HOMES.items() for name in each.split()}
_PRIVATE = {
    "_WrappedHook": "torch.nn.modules.module",
    "TorchVersion": "torch.torch_version",
    "SpectralNormStateDictHook": "torch.nn.utils.spectral_norm",
    "SpectralNormLoadStateDictPreHook": "torch.nn.utils.spectral_norm",
}


class _Global(NamedTuple):
    """A name of PyTorch's that a pickle refers to."""

    module: str
    name: str

    def __call__(self) -> None:
        """Pickle calls only what seems callable."""


class _Storage(NamedTuple):
    """The record that stands in the pickle for a tensor's bytes."""

    record: tuple[Any, ...]


class Pickler(pickle._Pickler):  # the one written in Python, as only that lets a global be renamed
    """Sets the tensors aside in `storages`, and gives microdl's classes and functions PyTorch's names."""

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        super().__init__(file, protocol)
        self.storages: list[Tensor] = []
        self.keys: dict[Any, int] = {}

    @staticmethod
    def name_of(value: Any) -> _Global:
        """Where PyTorch has a class or function of microdl's. Any other keeps its own name."""
        module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
        packages = [pair for pair in aliased_packages().items() if f"{module}.".startswith(f"{pair[1]}.")]
        if not packages or (module.startswith("microdl.vision") and packages[-1][0] == "torch"):
            return _Global(module, name)
        if name in _PRIVATE:
            return _Global(_PRIVATE[name], name)
        path = module.replace(packages[-1][1], packages[-1][0], 1)
        is_layer = path.startswith("torch.nn.modules.") or path == "torch.nn.parameter"
        parents = [".".join(path.split(".")[:count]) for count in range(1, path.count(".") + 2)]
        for each in [_HOME_OF.get(name), path if is_layer else None, "torch.nn.functional", *parents]:
            if each and "._" not in each and getattr(importlib.import_module(each), name, None) is value:
                return _Global(each, name)
        return _Global(module, name)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, (microdl.dtype, type(microdl.FloatTensor))):
            obj = _Global("torch", repr(obj).rpartition(".")[2])
        elif isinstance(obj, (type, FunctionType)) and (renamed := self.name_of(obj)).module != obj.__module__:
            obj = renamed
        if type(obj) is _Global:
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def persistent_id(self, obj: Any) -> Any:
        return obj.record if type(obj) is _Storage else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, nn.Module):
            return _reduce_module(obj)
        if isinstance(obj, _WeightNorm):
            state = {"name": obj.name, "dim": -1 if obj.dim is None else obj.dim}
            return _instance(_Global("torch.nn.utils.weight_norm", "WeightNorm"), state)
        if isinstance(obj, _SpectralNorm):
            state = {"name": obj.name, "dim": obj.dim, "n_power_iterations": obj.iterations, "eps": obj.eps}
            return _instance(_Global("torch.nn.utils.spectral_norm", "SpectralNorm"), state)
        if type(obj) in (microdl.Size, microdl.device, TorchVersion):
            return type(obj), (tuple(obj) if isinstance(obj, tuple) else str(obj),)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> tuple[_Global, tuple[Any, ...]]:
        values, shape = tensor.detach(), tuple(tensor.shape)
        hooks: Any = OrderedDict()
        attributes = dict(vars(tensor))
        if type(tensor) is nn.Parameter:
            suffix, extra = ("_with_state", (attributes,)) if attributes else ("", ())
            return _Global("torch._utils", f"_rebuild_parameter{suffix}"), (values, tensor.requires_grad, hooks, *extra)
        strides = microdl.empty(shape, device="meta").stride()
        if tensor.is_meta:
            make = _Global("torch._utils", "_rebuild_meta_tensor_no_storage")
            return make, (tensor.dtype, shape, strides, tensor.requires_grad)
        # Tied weights, which a state_dict holds as separate tensors, are written once and stay tied.
        key = self.keys.setdefault((values.data_ptr(), values.dtype, shape, values.stride()), len(self.storages))
        self.storages[key : key + 1] = self.storages[key : key + 1] or [values]
        kind = _Global("torch", _STORAGE_OF[tensor.dtype.name])
        storage = _Storage(("storage", kind, str(key), str(tensor.device), tensor.numel()))
        make, arguments = (
            _Global("torch._utils", "_rebuild_tensor_v2"),
            (storage, 0, shape, strides, tensor.requires_grad, hooks),
        )
        if type(tensor) in (nn.Buffer, _Recomputed) or (type(tensor) is Tensor and not attributes):
            return make, arguments
        return _Global("torch._tensor", "_rebuild_from_type_v2"), (make, type(tensor), arguments, attributes)


def _instance(kind: _Global, state: dict[str, Any]) -> tuple[Any, ...]:
    return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]


def _reduce_module(module: nn.Module) -> Any:
    reduced = module.__reduce_ex__(2)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    state = without_mirrors(reduced[2])  # a class's own `__getstate__` leaves them in
    # PyTorch's layers hold their constants, such as ReLU6's bounds, and what they work out once.
    for kind in type(module).__mro__:
        constants = vars(kind).items() if kind.__module__.startswith("microdl.") else ()
        state |= {name: getattr(module, name) for name, each in constants if type(each) is float}
    if isinstance(module, nn.DataParallel):
        state |= {"device_ids": []}
    if isinstance(module, _ConvNd):
        state["_reversed_padding_repeated_twice"] = _margins(module)
    if isinstance(module, nn.ParameterList):
        state["_size"] = len(module)
    if isinstance(module, nn.ParameterDict):
        state["_keys"] = dict.fromkeys(module)
    if isinstance(module, nn.RNNBase):
        state["_flat_weights_names"] = flat = [name for layer in module._all_weights for name in layer]
        state["_flat_weights"] = [getattr(module, name, None) for name in flat]
    if isinstance(module, nn.TransformerEncoderLayer):
        state.setdefault("activation_relu_or_gelu", 0)  # which keeps it off its fused path
    return (*reduced[:2], state, *reduced[3:])


def _margins(layer: _ConvNd) -> list[int]:
    """A convolution's padding as `F.pad` takes it."""
    if layer.padding == "same":
        reaches = zip(layer.kernel_size, layer._per_axis("dilation", layer.dilation), strict=True)
        totals = [gap * (taps - 1) for taps, gap in reaches]
    else:
        totals = [2 * each for each in layer._per_axis("padding", 0 if layer.padding == "valid" else layer.padding)]
    return [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)]
