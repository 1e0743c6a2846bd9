"""Making tensors: from data, filled with a value, or as a range."""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypedDict, Unpack

import numpy as np

from microdl import _dtype
from microdl._device import CPU, DeviceLike, backend_of, entered
from microdl._engine import is_tensor, relaid, spec_of, storage, values_of, wrap
from microdl._engine.strides import extent, preserving
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import META, hollow
from microdl._ops.copying import contiguous_format, memory_format, preserve_format, strides_in
from microdl._size import Shape, integers

if TYPE_CHECKING:
    from microdl._tensor import Tensor

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "empty_strided", "eye", "from_dlpack", "from_numpy", "full",
    "full_like", "layout", "linspace", "logspace", "ones", "ones_like", "sparse_coo", "strided", "tensor", "zeros",
    "zeros_like",
]  # fmt: skip

Parameters = ParamSpec("Parameters")


class layout(enum.Enum):
    """Whether a tensor stores every element or only the non-zero ones."""

    strided = "strided"
    sparse_coo = "sparse_coo"

    def __repr__(self) -> str:
        return f"microdl.{self.name}"


strided, sparse_coo = layout


class Options(TypedDict, total=False):
    """The keywords that every constructor takes."""

    dtype: _dtype.dtype | None
    device: DeviceLike | None
    requires_grad: bool
    layout: layout | None
    pin_memory: bool | None


def build(
    name: str,
    shape: Shape,
    make: Callable[[Any, np.dtype[Any]], Any],
    usual_dtype: _dtype.dtype | None = None,
    *,
    dtype: _dtype.dtype | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    layout: layout | None = None,
    pin_memory: bool | None = False,
    **unknown: Any,
) -> Tensor:
    """A new tensor over `make(xp, numpy_dtype)`, which may be an array of the device or of the host."""
    if unknown:
        raise TypeError(f"{name} got an unexpected keyword argument {next(iter(unknown))!r}")
    if min(shape, default=0) < 0:
        raise ShapeError(f"{name} needs sizes of at least 0, got {shape}")
    if layout not in (None, strided):
        raise ShapeError(f"{name} makes only strided tensors, got layout={layout!r}")
    backend = backend_of(blocks[-1] if device is None and (blocks := entered.get()) else device)
    numpy_dtype = (usual_dtype or _dtype.get_default_dtype() if dtype is None else _dtype.as_dtype(dtype)).numpy
    array = hollow(shape, numpy_dtype) if backend is META else backend.xp.asarray(make(backend.xp, numpy_dtype))
    result = wrap(array, backend)
    return result.requires_grad_() if requires_grad else result


class LikeOptions(Options, total=False):
    """The keywords of the constructors that follow another tensor."""

    memory_format: memory_format


def sizes_of(name: str, sizes: Sequence[Any], size: Sequence[int] | None) -> Shape:
    """A shape given as separate sizes, as one sequence, or by the keyword `size`."""
    return integers(name, sizes if size is None else size)


def like(input: Tensor, options: Any) -> Any:
    """`options`, taking the dtype and device from `input` unless they are given."""
    return {"dtype": input.dtype, "device": input.device} | {
        name: value for name, value in options.items() if value is not None
    }


def made_like(name: str, input: Tensor, make: Callable[..., Tensor], options: Any) -> Tensor:
    """`make(shape, **options)` with the shape of `input` and, unless they are given, its dtype, device and strides."""
    strides = strides_in(name, input, options.pop("memory_format", preserve_format))
    return relaid(make(input._array.shape, **like(input, options)), strides)


def _is_nested(data: Any) -> bool:
    """Whether `data` is a list or tuple of more than Python's own numbers."""
    return isinstance(data, (list, tuple)) and not {*map(type, data)} <= {bool, int, float}


def _plain(data: Any) -> Any:
    """`data` with the tensors inside it as arrays. In a list, a tensor of one element counts as a number."""
    if _is_nested(data):
        return [_plain(each.view(()) if is_tensor(each) and each.numel() == 1 else each) for each in data]
    return values_of(data) if is_tensor(data) else data


def _holds_float64(data: Any) -> bool:
    """Whether some of the data has that type of its own, as a Python float does not."""
    return any(map(_holds_float64, data)) if _is_nested(data) else getattr(data, "dtype", None) == np.float64


def _has_plain_strides(data: Any) -> bool:
    """Whether this is an array of numbers that steps by whole elements, as a field of a packed record does not."""
    return isinstance(data, np.ndarray) and data.itemsize > 0 and not any(step % data.itemsize for step in data.strides)


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A tensor with a copy of `data`: numbers, nested lists, an array or a tensor. Python floats become float32."""
    if is_tensor(data):
        options.setdefault("device", data.device)
    model = data if is_tensor(data) else storage.as_it_lies(data, CPU) if _has_plain_strides(data) else None
    values = np.asarray(data := _plain(data))
    if values.dtype.kind in "OSU":
        raise DTypeError(f"tensor needs numbers, got {values.dtype} from a {type(data).__name__}")
    usual = None
    if options.get("dtype") is None and (values.dtype != np.float64 or _holds_float64(data)):
        usual = _dtype.from_numpy_dtype(values.dtype.newbyteorder("=") if not values.dtype.isnative else values.dtype)
    result = build("tensor", values.shape, lambda xp, dtype: np.array(values, dtype, order="C"), usual, **options)
    if model is None or model._strides is None:
        return result
    return relaid(result, preserving(values.shape, spec_of(result)._replace(strides=model._strides)))


def as_tensor(data: Any, dtype: _dtype.dtype | None = None, device: DeviceLike | None = None) -> Tensor:
    """Like `tensor`, but a tensor or array is shared, not copied, where its dtype and device allow."""
    if _has_plain_strides(data):
        data = from_numpy(data)
    return data.to(device=device, dtype=dtype) if is_tensor(data) else tensor(data, dtype=dtype, device=device)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A tensor that shares the array's memory. Autograd does not see writes made through the array."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy needs a NumPy array, got {type(ndarray).__name__}")
    _dtype.from_numpy_dtype(ndarray.dtype)
    return storage.foreign(ndarray.view(np.ndarray), CPU)  # a view, so that the caller cannot reshape it under us


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of another library's array."""
    on_host, backend = ext_tensor.__dlpack_device__()[0] == 1, CPU
    if not on_host:
        backend = backend_of("cuda")
    array = backend.xp.from_dlpack(ext_tensor)
    _dtype.from_numpy_dtype(array.dtype)
    return storage.foreign(array, backend)


def empty(
    *sizes: Any,
    size: Sequence[int] | None = None,
    memory_format: memory_format | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor whose values are not yet set."""
    shape = sizes_of("empty", sizes, size)
    result = build("empty", shape, lambda xp, dtype: xp.empty(shape, dtype), **options)
    return result if memory_format is None else relaid(result, strides_in("empty", result, memory_format))


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """`empty` with these strides."""
    shape, strides = integers("empty_strided", (size,)), integers("empty_strided", (stride,))
    memory = empty(max(extent(shape, strides).stop, 0) if len(shape) == len(strides) else 0, **options)
    return memory.detach().as_strided(shape, strides).detach().requires_grad_(memory.requires_grad)


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros."""
    shape = sizes_of("zeros", sizes, size)
    return build("zeros", shape, lambda xp, dtype: xp.zeros(shape, dtype), **options)


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones."""
    return full(sizes_of("ones", sizes, size), 1.0, **options)


def full(size: Sequence[int], fill_value: Any, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value, whose Python type chooses the dtype."""
    shape, value = integers("full", (size,)), _number(fill_value)
    return build("full", shape, lambda xp, dtype: xp.full(shape, value, dtype), _dtype.of_number(value), **options)


def _number(value: Any) -> Any:
    value = value.item() if is_tensor(value) or isinstance(value, np.generic) else value
    if not isinstance(value, (int, float)):
        raise TypeError(f"expected a number, got {type(value).__name__}")
    return value


def empty_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """`empty` with the shape, dtype, device and memory order of `input`."""
    source, keeps_order = input._array, options.get("memory_format") is not contiguous_format

    def make(shape: Shape, **chosen: Any) -> Tensor:
        if not keeps_order or backend_of(chosen["device"]) is not input._backend or 0 in source.strides:
            return empty(shape, **chosen)
        return build("empty_like", shape, lambda xp, dtype: xp.empty_like(source, dtype), **chosen)

    return made_like("empty_like", input, make, options)


def full_like(input: Tensor, fill_value: Any, **options: Unpack[LikeOptions]) -> Tensor:
    """`full` with the shape, dtype, device and memory order of `input`."""
    result = empty_like(input, **options)
    if result._backend is not META:
        result._array[...] = _number(fill_value)
    return result


def zeros_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """`zeros` with the shape, dtype, device and memory order of `input`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """`ones` with the shape, dtype, device and memory order of `input`."""
    return full_like(input, 1, **options)


def new(constructor: Callable[Parameters, Tensor]) -> Callable[Concatenate[Tensor, Parameters], Tensor]:
    """The `new_` method for a constructor."""

    def method(input: Tensor, /, *args: Any, **options: Any) -> Tensor:
        return constructor(*args, **like(input, options))

    signature = inspect.signature(constructor)
    own = inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY, annotation="Tensor")
    vars(method)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])
    method.__doc__ = f"`{constructor.__name__}`, with this tensor's dtype and device."
    return method


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """The identity matrix, or its n by m corner."""
    shape = integers("eye", (n, n if m is None else m))
    return build("eye", shape, lambda xp, dtype: np.eye(shape[0], shape[1]).astype(dtype), **options)


def _as_given_type(options: Options, *values: Any) -> tuple[Any, ...]:
    """The numbers that define a range, truncated if it is to be of integers."""
    dtype = options.get("dtype")
    is_whole = dtype is not None and not _dtype.as_dtype(dtype).is_floating_point
    return tuple(int(value) if is_whole and math.isfinite(value) else value for value in map(_number, values))


def arange(start: Any = None, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    """start, start + step, ... short of `end`. One number alone is the end."""
    start, end, step = map(_number, (0, start, step) if end is None else (0 if start is None else start, end, step))
    if options.get("dtype") is _dtype.int64:  # as in PyTorch, narrower types count their steps before truncating
        start, end, step = _as_given_type(options, start, end, step)
    if not step or not math.isfinite(end - start) or (end - start) * step < 0:
        raise ShapeError(f"arange needs a step that leads from {start} to {end}, got {step}")
    count, usual = math.ceil((end - start) / step), _dtype.of_number(start + end + step)
    start, step = _as_given_type(options, start, step)
    return build(
        "arange", (count,), lambda xp, dtype: (start + step * xp.arange(count)).astype(dtype), usual, **options
    )


def linspace(start: Any, end: Any, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, inclusive."""
    ends = _as_given_type(options, start, end)
    return build("linspace", (steps,), lambda xp, dtype: np.linspace(ends[0], ends[1], steps).astype(dtype), **options)


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Unpack[Options]) -> Tensor:
    """`base` to the powers of `linspace(start, end, steps)`."""
    ends = _as_given_type(options, start, end)
    powers = np.logspace(ends[0], ends[1], max(steps, 0), base=base)
    return build("logspace", (steps,), lambda xp, dtype: powers.astype(dtype), **options)
