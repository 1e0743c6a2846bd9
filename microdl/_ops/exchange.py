"""Handing values to Python, NumPy, DLPack and pickle."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._device import CPU, backend_of
from microdl._engine import relaid, spec_of, state, storage, values_of, wrap
from microdl._engine.strides import Strides, preserving
from microdl._engine.variable import strides_of
from microdl._errors import ShapeError
from microdl._kernels.backend import META
from microdl._ops.layout import window

if TYPE_CHECKING:
    from microdl._tensor import Tensor


def item(input: Tensor) -> Any:
    """The only element, as a Python number."""
    if input._array.size != 1:
        raise ShapeError(f"only a tensor with one element is a number or a truth value, got shape {input._array.shape}")
    return values_of(input).item()


def tolist(input: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return values_of(input).tolist()


def index(input: Tensor) -> int:
    """The only element of an integer tensor."""
    if input.is_floating_point() or input._array.size != 1:
        raise TypeError(f"only one integer can be an index, got {input.dtype} of shape {input._array.shape}")
    return int(item(input))


def _check_convertible(input: Tensor) -> None:
    if input.requires_grad and state.grad_enabled:
        raise RuntimeError("a tensor that requires grad cannot become an array; use tensor.detach().numpy()")
    if input._backend is not CPU:
        raise TypeError(f"a tensor on {input.device} cannot become an array; use tensor.cpu().numpy()")


def numpy(input: Tensor, *, force: bool = False) -> np.ndarray:
    """An array over the same memory. With `force`, the tensor is detached and brought to the CPU first."""
    input = input.detach().cpu() if force else input
    _check_convertible(input)
    return storage.expose(input).view()  # a view, so that the caller cannot reshape it under us


def as_array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """`np.asarray(tensor)`."""
    return np.array(numpy(input), dtype, copy=copy)


def wrap_array(input: Tensor, array: Any, context: Any = None, return_scalar: bool = False) -> Tensor:
    """What a NumPy ufunc returns for a tensor."""
    _dtype.from_numpy_dtype((array := np.asarray(array)).dtype)
    return storage.foreign(array, CPU)


def dlpack(input: Tensor, **options: Any) -> Any:
    """A DLPack capsule over the same memory."""
    if input.requires_grad:
        raise BufferError("a tensor that requires grad cannot be exported; use tensor.detach()")
    return (values_of(input) if input._backend is META else storage.expose(input)).__dlpack__(**options)


def _rebuild(
    kind: type[Tensor], values: np.ndarray, device: str, requires_grad: bool, strides: Strides | None = None
) -> Tensor:
    backend = backend_of(device)
    return storage.alias(wrap(backend.upload(values), backend, strides), kind).requires_grad_(requires_grad)


def reduce_for_pickle(input: Tensor, protocol: Any) -> tuple[Any, ...]:
    """The values, class, device, order of axes and user's attributes; not the gradient, hooks or history."""
    values = input._array if input._backend is META else values_of(input)
    order = () if input._strides is None else (preserving(values.shape, spec_of(input)),)
    return _rebuild, (type(input), values, str(input.device), input.requires_grad, *order), dict(vars(input))


def deepcopy(input: Tensor, memo: dict[Any, Any]) -> Tensor:
    """A leaf's copy, with its gradient. Copies of tensors that share memory do so too."""
    if not input.is_leaf:
        raise RuntimeError("only leaves can be deep-copied; use tensor.detach().clone() on a computed tensor")
    with storage.lock:
        whole = storage.opened(input)
        if whole not in memo:
            # A storage that lies in another order is copied as it lies, which spares settling it.
            array, strides = (whole.array, whole.strides) if whole.followers else (storage.memory_of(input), (1,))
            memo[whole] = relaid(wrap(array if input.is_meta else array.copy("K"), input._backend), strides)
    root = memo[whole]
    geometry = input._array.shape, strides_of(input), input._offset
    part = root if geometry == (root._array.shape, strides_of(root), 0) else window(root, strides_of(root), *geometry)
    duplicate = memo[id(input)] = storage.alias(part, type(input))
    duplicate._grad = None if input._grad is None else input._grad.detach().clone()
    duplicate.requires_grad_(input.requires_grad)  # first, as a subclass's override may set attributes
    vars(duplicate).update(copy.deepcopy(vars(input), memo))
    return duplicate
