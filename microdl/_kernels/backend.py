"""What a device offers to the ops."""

import contextlib
import importlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from microdl._kernels import cuda

Array = Any  # a NumPy or CuPy array


@dataclass(frozen=True, eq=False, repr=False)
class Backend:
    """A device's array module and its native kernels.

    `kernels` maps an op's name to a function of the op's arguments, with arrays for tensors. A kernel returns
    NotImplemented for arguments it does not take, and the op's generic form runs instead.
    """

    name: str
    xp: ModuleType
    kernels: Mapping[str, Callable[..., Any]]
    upload: Callable[[np.ndarray], Array]
    download: Callable[[Array], np.ndarray]
    address: Callable[[Array], int] = lambda array: array.ctypes.data
    synchronize: Callable[[], None] = lambda: None  # waits for the kernels launched so far
    index: int | None = None
    elementwise: Callable[..., Array] = operator.call  # how a generic elementwise `kernel(xp, *args)` is called


def scipy_for(xp: ModuleType, package: str) -> ModuleType:
    """The SciPy package, such as "special", that works on the arrays of `xp`."""
    return importlib.import_module(f"scipy.{package}" if xp is np else f"cupyx.scipy.{package}")


def raising_linalg(xp: ModuleType) -> contextlib.AbstractContextManager[Any]:
    """A context in which a factorization that fails raises LinAlgError. CuPy's are otherwise silent."""
    return contextlib.nullcontext() if xp is np else importlib.import_module("cupyx").errstate(linalg="raise")


def check_range(
    xp: ModuleType, index: Array, low: int, high: int, complaint: str, error: type[Exception] = IndexError
) -> None:
    """Raise error(complaint.format(culprit)) unless low <= index < high: on a GPU, when values are next read."""
    if xp is not np:
        cuda.gpu().checks.start(index, low, high, complaint, error)
    elif index.size:
        for extreme in (int(index.min()), int(index.max())):
            if not low <= extreme < high:
                raise error(complaint.format(extreme))


def hollow(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An array with a shape and a type but only one element of memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _no_data(array: Array) -> np.ndarray:
    raise RuntimeError(f"a meta tensor has a shape, {array.shape}, but no values to read")


META = Backend("meta", np, {}, lambda array: hollow(array.shape, array.dtype), _no_data)
