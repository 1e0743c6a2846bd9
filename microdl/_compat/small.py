"""The functions and types of a few lines each that `names.py` hands out."""

import contextlib
import functools
import os
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Dict, Final, List, NamedTuple, Optional, Self, Tuple, Union  # noqa: F401, UP035

import numpy as np

import microdl
from microdl import Tensor, amp, nn
from microdl._compat.version import VERSIONS, TorchVersion
from microdl._device import DeviceLike
from microdl._ops.copying import parse_destination
from microdl._ops.publishing import has_torch_function
from microdl._tree import leaves_of, matching_leaves

torch_version, torchvision_version = TorchVersion(VERSIONS["torch"]), VERSIONS["torchvision"]

# For annotations
size_t, ratio_t = int | tuple[int, ...], float | tuple[float, ...]
Device, Number, Shape = DeviceLike | None, int | float | bool, Sequence[int]
BroadcastingList1 = BroadcastingList2 = BroadcastingList3 = list

# Older spellings, each for one type of device
is_autocast_cpu_enabled = functools.partial(amp.is_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(amp.get_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(amp.get_autocast_dtype, "cuda")


def cpu_autocast(enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> amp.autocast:
    """`autocast` for the CPU."""
    return amp.autocast("cpu", dtype, enabled, cache_enabled)


class ScriptModule(nn.Module):
    """A plain Module, as nothing is compiled."""


class TracerWarning(Warning):
    """Never given."""


@dataclass(frozen=True)
class Shard:
    """Says that a tensor is to be split along `dim`. Libraries make these on import; nothing here takes one."""

    dim: int


@dataclass(frozen=True)
class Replicate:
    """Says that each rank is to have a whole tensor. See `Shard`."""


@dataclass(frozen=True)
class Partial:
    """Says that the ranks' tensors are yet to be reduced. See `Shard`."""

    reduce_op: str = "sum"


class _Dual(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


def unpack_dual(tensor: Tensor) -> _Dual:
    """The tensor and no tangent, which is how libraries learn that forward mode is off. If it is on, this raises."""
    if tensor._tangents:
        raise NotImplementedError("microdl cannot take a tangent off its tensor; func.jvp returns the tangents")
    return _Dual(tensor, None)


def annotate(the_type: Any, the_value: Any) -> Any:
    """The value."""
    return the_value


def Attribute(value: Any, type: Any) -> Any:
    """The value."""
    return value


def is_instance(obj: Any, target_type: Any) -> bool:
    """`isinstance` that also takes such types as `list[Tensor]`."""
    origin, parts = typing.get_origin(target_type), typing.get_args(target_type)
    if origin is None or not parts:
        return isinstance(obj, target_type)
    if origin not in (list, tuple, dict):  # a union
        return any(is_instance(obj, part) for part in parts)
    if not isinstance(obj, origin):
        return False
    if origin is tuple and ... not in parts:
        return len(obj) == len(parts) and all(map(is_instance, obj, parts))
    values = obj.values() if origin is dict else ()
    return all(is_instance(each, parts[0]) for each in obj) and all(is_instance(each, parts[1]) for each in values)


def has_torch_function_variadic(*args: Any) -> bool:
    """Whether some of these would take over a call."""
    return has_torch_function(args)


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _check(cond: Any, message: Callable[[], str] | None = None) -> None:
    if not cond:
        raise RuntimeError(message() if message else "torch._check was given a false condition")


def _assert_async(input: Tensor, assert_msg: str = "torch._assert_async was given a false condition") -> None:
    _check(input, lambda: assert_msg)


def get_default_device() -> microdl.device:
    """The CPU, unless a `with device` block says otherwise."""
    return microdl.empty(0).device


def set_default_device(device: DeviceLike | None) -> None:
    """Accept the CPU, which is the default already."""
    if device is not None and microdl.device(device).type != "cpu":
        raise NotImplementedError(f"microdl's default device is always the CPU: pass device={device!r}, or call .to()")


def set_default_tensor_type(t: Any) -> None:
    """`set_default_dtype`, from a type such as `FloatTensor` or its name."""
    example = microdl.empty(0).type(t)
    set_default_device(example.device)
    microdl.set_default_dtype(example.dtype)


def scalar_tensor(s: float, *, dtype: microdl.dtype | None = None, device: DeviceLike | None = None) -> Tensor:
    """A 0-d tensor, of the default dtype even for an integer."""
    return microdl.tensor(s, dtype=dtype or microdl.get_default_dtype(), device=device)


def frombuffer(buffer: Any, *, dtype: microdl.dtype, count: int = -1, offset: int = 0) -> Tensor:
    """A vector over the memory of a buffer, or over a copy if that cannot be written."""
    return microdl.from_numpy(np.require(np.frombuffer(buffer, dtype.numpy, count, offset), requirements=["A", "W"]))


def asarray(obj: Any, *, dtype: Any = None, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """`as_tensor` that also reads buffers."""
    if isinstance(obj, (bytes, bytearray, memoryview)):
        obj = frombuffer(obj, dtype=dtype or microdl.get_default_dtype())
    tensor = microdl.as_tensor(obj, dtype=dtype, device=device)
    return tensor.clone() if copy else tensor


class UntypedStorage:
    """A file's bytes, mapped into memory: only what the safetensors package calls."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    @classmethod
    def from_file(cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0) -> Self:
        """Unless `shared`, writes do not reach the file."""
        return cls(np.memmap(filename, np.uint8, "r+" if shared else "c", shape=(nbytes,)).data)

    def untyped(self) -> Self:
        """Itself."""
        return self

    def __getitem__(self, part: slice) -> memoryview:
        return self._data[part]


def _parse_to(*args: Any, non_blocking: bool = False, memory_format: Any = None, **named: Any) -> tuple[Any, ...]:
    device, dtype = parse_destination(*args, device=named.get("device"), dtype=named.get("dtype"))
    return device and microdl.device(device), dtype, non_blocking, memory_format


def _sample_dirichlet(concentration: Tensor) -> Tensor:
    generator, rows = microdl.default_generator._numpy, concentration.reshape(-1, concentration.size(-1)).tolist()
    return concentration.new_tensor(np.array([generator.dirichlet(row) for row in rows])).view(concentration.shape)


def inv_ex(A: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """The inverses, and a status for each. The status is always 0, as a singular matrix raises."""
    return microdl.linalg.inv(A), A.new_zeros(A.shape[:-2], dtype=microdl.int32)


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Take a prefix such as "module." off the keys, in place."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)
    metadata = getattr(state_dict, "_metadata", {})
    for path in [path for path in metadata if f"{path}.".startswith(prefix)]:
        metadata[path[len(prefix) :]] = metadata.pop(path)


def data_parallel(
    module: nn.Module, inputs: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:  # fmt: skip
    """Call the module, on its one device."""
    return module(*inputs if isinstance(inputs, tuple) else (inputs,), **module_kwargs or {})


@contextlib.contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, device_type: str = "cuda") -> Iterator[None]:
    """Put the random stream back after the block. One stream serves every device."""
    state = microdl.get_rng_state()
    try:
        yield
    finally:
        if enabled:
            microdl.set_rng_state(state)


_TOLERANCES = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None, equal_nan: bool = False,
    check_device: bool = True, check_dtype: bool = True, msg: str | Callable[[str], str] | None = None,
) -> None:  # fmt: skip
    """Raise an AssertionError unless two tensors, or containers of them, have the same shapes and close values."""
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close needs both rtol and atol, or neither")
    try:
        try:
            pairs = zip(leaves_of(actual), matching_leaves("expected", actual, expected), strict=True)
        except RuntimeError as error:
            raise AssertionError(error) from None
        for pair in pairs:
            if pair[0] is None and pair[1] is None:
                continue
            found, wanted = (
                each.detach() if microdl.is_tensor(each) else microdl.tensor(np.array(each)) for each in pair
            )
            for attribute, checked in {"shape": True, "dtype": check_dtype, "device": check_device}.items():
                one, other = getattr(found, attribute), getattr(wanted, attribute)
                _assert(not checked or one == other, f"the {attribute} is {one}, not {other}")
            usual = max(_TOLERANCES.get(each.dtype.name, (0, 0)) for each in (found, wanted))
            common = microdl.promote_types(found.dtype, wanted.dtype)
            arrays: Any = [
                (each.double() if common.is_floating_point else each).cpu().numpy() for each in (found, wanted)
            ]
            limits: Any = usual if rtol is None else (rtol, atol)
            np.testing.assert_allclose(arrays[0], arrays[1], limits[0], limits[1], equal_nan)
    except AssertionError as error:
        raise AssertionError(msg(str(error)) if callable(msg) else msg or str(error)) from None
