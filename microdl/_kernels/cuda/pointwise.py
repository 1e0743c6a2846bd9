"""A kernel for each of the formulas that the CPU has for float32. Like the CPU's, they leave float64 to the ops."""

import functools
import re
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from microdl._kernels.backend import Array
from microdl._kernels.cuda.launcher import THREADS, ceil_div, is_float, kernel, read
from microdl._kernels.cuda.layout import empty_packed, memory_order, runs_along_channels, strided_over, to_second

_BATCH = 4  # as in pointwise.cu


def _formulas() -> dict[str, int]:
    """The number of inputs of each, by its name in C++."""
    inputs: dict[str, int] = {}
    for kind, name, rest in re.findall(r"^(FORMULA|FUNCTION)\((\w+), (.*)", read("../cpu/simd/formulas.h"), re.M):
        if kind == "FUNCTION":
            inputs |= {f"{name}_forward": 1, f"{name}_backward": 2}
        else:
            inputs[name] = 1 if rest.split(", ")[1] == "unused" else 2
    return inputs


_INPUTS = _formulas()
CASES = " ".join(f"CASE({number}, {name})" for number, name in enumerate(_INPUTS))
_broadcast = functools.lru_cache(1024)(np.broadcast_shapes)


def _result_for(arrays: list[Array]) -> Array:
    shape, dtype = _broadcast(*(array.shape for array in arrays)), arrays[0].dtype
    if any(array.ndim == len(shape) and runs_along_channels(array) for array in arrays):
        return to_second(empty_packed(shape, dtype))
    return cupy.empty(shape, dtype)


def _apply(number: int, inputs: tuple[Any, ...], options: tuple[Any, ...], out: Array | None) -> Any:
    arrays = [each for each in inputs if isinstance(each, cupy.ndarray)]
    dtype = arrays[0].dtype
    if not is_float(dtype) or dtype.itemsize > 4 or any(isinstance(each, cupy.ndarray) for each in options):
        return NotImplemented
    result, inputs = _result_for(arrays) if out is None else out, (*inputs, 0)[:2]
    operands = [each if isinstance(each, cupy.ndarray) else None for each in inputs]
    strided = strided_over(result.shape, result, *operands, order=memory_order(result))
    if strided is None:
        return NotImplemented
    numbers = [0 if isinstance(each, cupy.ndarray) else each for each in (*inputs, *options, 0, 0)[:4]]
    launch = kernel("pointwise.cu", "map", dtype, CASES=CASES)
    launch(ceil_div(result.size, _BATCH * THREADS), number, result, *operands, *numbers, result.size, strided)
    return result


def _forward(number: int, inputs: int, *args: Any, out: Array | None = None) -> Any:
    """kernel(*inputs, *options), where an input may be a number."""
    return _apply(number, args[:inputs], args[inputs:], out)


def _backward(number: int, g: Array, input: Array | None, *rest: Any, **_: Any) -> Any:
    """kernel(g, input, *options, result), for a function of one input that saved either that or its result."""
    gradient = _apply(number, (g, rest[-1] if input is None else input), rest[:-1], None)
    return gradient if gradient is NotImplemented else (gradient,)


KERNELS: dict[str, Callable[..., Any]] = {
    name.removesuffix("_forward"): functools.partial(_backward, number)
    if name.endswith("_backward")
    else functools.partial(_forward, number, inputs)
    for number, (name, inputs) in enumerate(_INPUTS.items())
}
KERNELS |= {
    f"{name}_inplace{end}": KERNELS[f"{name}{end}"] for name in ("hardtanh", "leaky_relu") for end in ("", "_backward")
}
KERNELS |= {"elu_inplace": KERNELS["elu"], "clamp_min": KERNELS["maximum"], "clamp_max": KERNELS["minimum"]}
