"""A tensor as text."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from microdl import _dtype
from microdl._device import CPU
from microdl._errors import ShapeError
from microdl._kernels.backend import META

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = ["set_printoptions"]

_print_options: dict[str, Any] = {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80, "sci_mode": None}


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
    values, options = input._backend.download(input._array), _print_options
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
