"""Handing values to Python, NumPy, DLPack, pickle and the screen."""

from __future__ import annotations

import copy
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._device import CPU, backend_of
from microdl._engine import array_of, state, values_of, wrap
from microdl._errors import ShapeError
from microdl._kernels.backend import META

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["set_printoptions"]

_print_options: dict[str, Any] = {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80, "sci_mode": None}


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


def numpy(input: Tensor, *, force: bool = False) -> np.ndarray:
    """An array over the same memory. With `force`, the tensor is detached and brought to the CPU first."""
    if not force and input.requires_grad and state.grad_enabled:
        raise RuntimeError("a tensor that requires grad cannot become an array; use tensor.detach().numpy()")
    if not force and input._backend is not CPU:
        raise TypeError(f"a tensor on {input.device} cannot become an array; use tensor.cpu().numpy()")
    return values_of(input).view()  # a view, so that the caller cannot reshape it under us


def as_array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """`np.asarray(tensor)`."""
    return np.array(numpy(input), dtype, copy=copy)


def wrap_array(input: Tensor, array: Any, context: Any = None, return_scalar: bool = False) -> Tensor:
    """What a NumPy ufunc returns for a tensor."""
    _dtype.from_numpy_dtype((array := np.asarray(array)).dtype)
    return wrap(array, CPU)


def dlpack(input: Tensor, **options: Any) -> Any:
    """A DLPack capsule over the same memory."""
    if input.requires_grad:
        raise BufferError("a tensor that requires grad cannot be exported; use tensor.detach()")
    if state.observer is not None:
        state.observer.read(input)
    return (values_of(input) if input._backend is META else array_of(input)).__dlpack__(**options)


def _attributes(input: Tensor) -> dict[str, Any]:
    """What users have set on the tensor."""
    engine = {name for kind in type(input).__mro__ for name in vars(kind).get("__annotations__", ())}
    return {name: value for name, value in vars(input).items() if name not in engine}


def _rebuild(kind: type[Tensor], values: np.ndarray, device: str, requires_grad: bool) -> Tensor:
    backend, tensor = backend_of(device), object.__new__(kind)
    tensor._adopt(wrap(backend.upload(values), backend))
    return tensor.requires_grad_(requires_grad)


def reduce_for_pickle(input: Tensor, protocol: Any) -> tuple[Any, ...]:
    """The values, class, device and user's attributes; not the gradient, hooks or history."""
    values = input._array if input._backend is META else values_of(input)
    return _rebuild, (type(input), values, str(input.device), input.requires_grad), _attributes(input)


def deepcopy(input: Tensor, memo: dict[int, Any]) -> Tensor:
    """A leaf's copy, with its gradient."""
    if not input.is_leaf:
        raise RuntimeError("only leaves can be deep-copied; use tensor.detach().clone() on a computed tensor")
    duplicate = memo[id(input)] = object.__new__(type(input))
    duplicate._adopt(input.detach().clone())
    duplicate._grad = None if input._grad is None else input._grad.detach().clone()
    vars(duplicate).update(copy.deepcopy(_attributes(input), memo))
    return duplicate.requires_grad_(input.requires_grad)


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. A `profile` of "default", "short" or "full" sets the other options first."""
    profiles = {"default": (4, 1000, 3, 80), "short": (2, 1000, 2, 80), "full": (4, sys.maxsize, 3, 80), None: ()}
    if profile not in profiles:
        raise ShapeError(f"set_printoptions needs a profile of 'default', 'short' or 'full', got {profile!r}")
    for values in (profiles[profile], (precision, threshold, edgeitems, linewidth)):
        _print_options.update(
            (name, each) for name, each in zip(_print_options, values, strict=False) if each is not None
        )
    _print_options["sci_mode"] = sci_mode


def _float_format(values: np.ndarray) -> Any:
    """One notation and width for all the elements."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    scientific, digits = _print_options["sci_mode"], _print_options["precision"]
    if scientific is None:
        scientific = sizes.size and (sizes.max() > 1e8 or sizes.min() < 1e-4 or sizes.max() > 1000 * sizes.min())
    style = f".{digits}e" if scientific else f".{digits}f" if (sizes % 1).any() else "#.0f"
    width = max((len(format(each, style)) for each in (values.min(initial=0), values.max(initial=0))), default=0)
    return lambda value: format(value, style).rjust(width if values.size > 1 else 0)


def describe(input: Tensor) -> str:
    """The text of `repr`."""
    notes = [] if input._backend is CPU else [f"device='{input.device}'"]
    if input._backend is META or (not input._array.size and input.ndim != 1):
        notes.append(f"size={tuple(input.shape)}")
    if input.dtype not in (_dtype.get_default_dtype(), _dtype.int64, _dtype.bool):
        notes.append(f"dtype={input.dtype}")
    if input.requires_grad:
        notes.append("requires_grad=True" if input.grad_fn is None else f"grad_fn={input.grad_fn}")
    if input._backend is META:
        return f"tensor({', '.join(['...', *notes])})"
    values, options = input._backend.download(array_of(input)), _print_options
    if input.is_floating_point():
        values = values.astype(np.float64)
    body = np.array2string(
        values,
        options["linewidth"],
        separator=", ",
        prefix="tensor(",
        formatter={"float": _float_format(values)} if input.is_floating_point() else None,
        threshold=options["threshold"],
        edgeitems=options["edgeitems"],
    )
    return f"tensor({', '.join([body, *notes])})"
