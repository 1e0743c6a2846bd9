"""The one way to launch a kernel.

CuPy passes arguments unchecked: a Python int goes as 64 bits whatever the kernel takes, and an array as a bare pointer
whatever its strides. So each kernel's parameters are read from its source, and every launch is held to them.
"""

import functools
import operator
import re
from collections.abc import Callable
from importlib import resources
from typing import Any

import cupy
import numpy as np

from microdl._errors import ShapeError

THREADS = 256  # in every block, as in common.cuh
MAX_COUNT = 2**31 - 1  # of blocks in a grid, and of anything else that a kernel counts in an int
FLOAT32 = np.dtype(np.float32)  # the type to ask for with a kernel that has no floats of its own

_TYPES = {"bool": "bool", "Byte": "uint8", "int": "int32", "unsigned": "uint32", "Index": "int64", "double": "float64"}
_TYPES |= {"Meeting": "float64", "Entry": "int64"}  # structs in memory, by the type of the array that holds them
_RECORDS = {"Conv": "22i4", "Maps": "12i4", "Partition": "4i4", "Rows": "3i8", "Strided": "25i8"}  # passed by value


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether the kernels can be compiled for this type."""
    return dtype.kind in "fV"  # NumPy files bfloat16 under "void"


def real_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which kernels do arithmetic on `dtype`."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` cover `count`."""
    return -(-count // size)


def source_of(file: str, dtype: np.dtype[Any], **macros: Any) -> str:
    """A whole translation unit. Headers are pasted in, because CuPy's cache would not notice a change to one."""
    text = re.sub(r'#include "(.+)"', lambda header: read(header[1]), read(file))
    return "".join(f"#define {name} {value}\n" for name, value in {f"TYPE_{dtype.name}": 1, **macros}.items()) + text


def read(file: str) -> str:
    """The text of a source file, by its path from this folder."""
    return resources.files(__package__).joinpath(file).read_text("utf-8")


@functools.cache
def _module(source: str) -> tuple[Any, dict[str, str]]:
    return cupy.RawModule(code=source), dict(re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source, re.MULTILINE))


def _converter(kernel: str, parameter: str, dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """The function that checks an argument for a declaration such as "const Stored* x", and gives it its width."""
    *qualifiers, kind, _ = parameter.replace("*", "").split()
    if kind in _RECORDS:
        record = np.dtype([("fields", _RECORDS[kind])])
        return lambda fields: np.array([(fields,)], record)
    element = (
        np.dtype(_TYPES[kind]) if kind in _TYPES else {"Stored": dtype, "Quad": dtype, "Real": real_of(dtype)}[kind]
    )
    if "*" not in parameter:
        return (lambda number: element.type(operator.index(number))) if element.kind in "iu" else element.type
    alignment = min(4 * element.itemsize, 16) if kind == "Quad" else element.itemsize

    def pointer(array: Any) -> Any:
        if array is None and "OPTIONAL" in qualifiers:
            return None
        if not isinstance(array, cupy.ndarray) or array.dtype != element:
            found = f"{type(array).__module__}.{type(array).__name__} of {getattr(array, 'dtype', None)}"
            raise TypeError(f"{kernel} needs a CuPy array of {element} for `{parameter}`, got {found}")
        if not (array.flags.c_contiguous or "STRIDED" in qualifiers) or array.data.ptr % alignment:
            raise ValueError(
                f"{kernel} needs a contiguous, aligned array for `{parameter}`, got strides {array.strides}"
            )
        return array

    return pointer


@functools.cache
def kernel(file: str, name: str, dtype: np.dtype[Any], **macros: Any) -> Callable[..., None]:
    """The function `launch(blocks, *arguments)` for a kernel, which is compiled now unless CuPy has it on disk."""
    module, signatures = _module(source_of(file, dtype, **macros))
    function, title = module.get_function(name), f"the CUDA kernel {name}"
    converters = [_converter(title, parameter.strip(), dtype) for parameter in signatures[name].split(",")]

    def launch(blocks: int, *arguments: Any) -> None:
        if len(arguments) != len(converters):
            raise TypeError(f"{title} takes {len(converters)} arguments, got {len(arguments)}")
        if not 0 <= blocks <= MAX_COUNT:
            raise ShapeError(f"{title} can run at most {MAX_COUNT} blocks, got {blocks}; use smaller tensors")
        try:
            checked = tuple([convert(argument) for convert, argument in zip(converters, arguments, strict=True)])
        except OverflowError as error:
            raise ShapeError(f"{title} needs sizes of at most {MAX_COUNT}: {error}; use smaller tensors") from None
        if blocks:  # CuPy would turn an empty grid into one block
            function((blocks,), (THREADS,), checked)

    return launch
