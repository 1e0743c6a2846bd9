"""A stand-in for CuPy, on NumPy's arithmetic but with CuPy's restrictions.

It has only the functions and parameters listed here, which test_cuda_stand_in.py compares with the real CuPy's. Its
arrays refuse to mix with NumPy's, computed results are in C order, indices wrap, fresh memory holds NaNs, failed
factorizations are silent, and `//` and `%` of floats start from the rounded quotient. `traffic` counts the copies to
and from the host, and `launches` lists every call that would give the GPU work.
"""

import collections
import contextlib
import functools
import inspect
import operator
import time
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.special

from tests.cuda import shim

UFUNCS = """abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor
ceil cos cosh equal exp exp2 expm1 floor floor_divide fmod greater greater_equal hypot invert isfinite isinf isnan
left_shift less less_equal log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
multiply negative not_equal power reciprocal remainder right_shift sign sin sinh sqrt square subtract tan tanh
true_divide trunc""".split()  # noqa: SIM905
SPECIAL = ["erf", "erfc", "erfinv", "gammaln", "ndtr"]
# Each of these needs an array of the device as its first argument.
FUNCTIONS = {
    "all": "a", "argsort": "a, axis, kind", "ascontiguousarray": "a, dtype=None", "clip": "a, a_min, a_max",
    "concatenate": "tup, axis", "copyto": "dst, src, *, where", "round": "a, decimals",
    "take_along_axis": "a, indices, axis", "where": "condition, x, y", "may_share_memory": "a, b",
    "linalg.cholesky": "a", "linalg.det": "a", "linalg.eigh": "a",
    "linalg.inv": "a", "linalg.qr": "a, mode", "linalg.slogdet": "a", "linalg.solve": "a, b",
    "linalg.svd": "a, full_matrices",
}  # fmt: skip
VIEWS = {
    "broadcast_to": "array, shape", "flip": "a, axis", "moveaxis": "a, source, destination", "ix_": "*args",
    "lib.stride_tricks.as_strided": "x, shape, strides", "zeros_like": "a, dtype=None, *, shape=None",
}  # fmt: skip
CONSTRUCTORS = {
    "arange": "start, *, dtype=None", "full": "shape, fill_value, dtype", "ones": "shape, dtype",
    "zeros": "shape, dtype",
}  # fmt: skip
METHODS = {
    "all": "", "any": "", "argmax": "axis, *, keepdims", "argmin": "axis, *, keepdims",
    "max": "axis, *, keepdims", "min": "axis, *, keepdims", "sum": "axis, dtype, *, keepdims=False",
    "cumsum": "axis, dtype", "take": "indices, axis", "fill": "value",
}  # fmt: skip
VIEW_METHODS = {
    "astype": "dtype", "copy": "order='C'", "diagonal": "offset, axis1, axis2", "reshape": "*shape", "squeeze": "axis",
    "swapaxes": "axis1, axis2", "transpose": "*axes",
}  # fmt: skip

traffic = collections.Counter()
launches = []  # the name of each, and whether all its arrays were in C order, as CuPy walks them


def launched(name, *operands):
    arrays = [each for each in operands if isinstance(each, np.ndarray) and 0 not in each.strides]
    launches.append((name, all(each.flags.c_contiguous for each in arrays)))


class RawModule(shim.RawModule):
    def get_function(self, name):
        launch = super().get_function(name)
        return lambda *arguments: launched(name) or launch(*arguments)


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class Allocation:
    """Only the memory of `empty` is accounted for."""

    used = 0

    def __init__(self, size):
        self.size = 0
        if size > 2**36:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")
        self.size = size
        Allocation.used += size

    def __del__(self):
        Allocation.used -= self.size


settings = SimpleNamespace(linalg="ignore", devices=2, current=0, allocator=Allocation)


class ndarray:
    __array_ufunc__ = __hash__ = None

    def __init__(self, host):
        self._host = host

    def __array__(self, *args, **kwargs):
        raise TypeError("a CuPy array does not become a NumPy array implicitly")

    shape, dtype, ndim, size, strides, itemsize, nbytes = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes")
    )
    T = property(lambda self: ndarray(self._host.T))
    data = property(lambda self: SimpleNamespace(ptr=self._host.ctypes.data))
    flags = property(lambda self: SimpleNamespace(c_contiguous=self._host.flags.c_contiguous))

    def get(self):
        traffic["round trips"] += 1
        return self._host.copy("C")

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[place] for place in range(len(self)))

    def _key(self, key):
        key = list(to_host(key if isinstance(key, tuple) else (key,)))
        for axis, part in enumerate(key):
            if isinstance(part, np.ndarray):
                assert part.dtype.kind in "iu", "a mask would need its count on the host"
                key[axis] = part % max(self.shape[axis], 1)
        return (*key, ...) if not any(part is ... for part in key) else tuple(key)

    def __getitem__(self, key):
        found = self._host[self._key(key)]
        if np.may_share_memory(found, self._host) or not found.size:
            return ndarray(found)
        launched("take", self._host)
        return ndarray(np.asarray(found, order="C"))

    def __setitem__(self, key, value):
        launched("assign", self._host, to_host(value))
        self._host[self._key(key)] = to_host(value)


def to_host(value):
    if isinstance(value, np.ndarray):
        raise TypeError("CuPy does not take NumPy arrays")
    if isinstance(value, (tuple, list)):
        return type(value)(map(to_host, value))
    return value._host if isinstance(value, ndarray) else value


def to_device(value, order):
    if isinstance(value, tuple):
        return tuple(to_device(each, order) for each in value)
    return ndarray(np.asarray(value, order=order)) if isinstance(value, (np.ndarray, np.generic)) else value


def signature_of(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def offer(function, parameters, order="C", on_array=True):
    """`function`, held to `parameters`, on arrays of the device."""
    signature = signature_of(parameters)

    def offered(*args, **kwargs):
        signature.bind(*args, **kwargs)
        if on_array and not isinstance(args[0][0] if isinstance(args[0], (list, tuple)) else args[0], ndarray):
            raise TypeError(f"{function.__name__} needs a CuPy array, got {type(args[0])}")
        first, *rest = to_host(args)
        result = function(first, *rest, **{name: to_host(each) for name, each in kwargs.items()})
        for part in first if function is np.concatenate else [first]:  # CuPy copies them one by one
            if not (isinstance(result, np.ndarray) and np.may_share_memory(result, part)):
                launched(function.__name__, part, *rest)
        return to_device(result, order)

    return offered


def floor_divide(x, y, out=None):
    return (
        np.floor(np.true_divide(x, y), out=out) if np.result_type(x, y).kind == "f" else np.floor_divide(x, y, out=out)
    )


def remainder(x, y, out=None):
    return (
        np.subtract(x, floor_divide(x, y) * y, out=out)
        if np.result_type(x, y).kind == "f"
        else np.remainder(x, y, out=out)
    )


ROUGH = {"floor_divide": floor_divide, "floordiv": floor_divide, "remainder": remainder, "mod": remainder}


def ufunc(function):
    def offered(*args, out=None):
        assert not any(getattr(each, "dtype", None) == "bfloat16" for each in args), "few of CuPy's ufuncs take it"
        launched(function.__name__, *to_host((*args, out)))
        if out is None:
            return to_device(function(*to_host(args)), "C")
        function(*to_host(args), out=to_host(out))
        return out

    return offered


def atomic(function, *more_types):
    """A ufunc's `at`."""

    def at(a, indices, b):
        if a.dtype.name not in ("int32", "int64", "float32", "float64", *more_types):
            raise TypeError(f"cupy.{function.__name__}.at does not take {a.dtype}")
        launched(f"{function.__name__}.at")
        function.at(a._host, a._key(indices), to_host(b))

    return at


def silent(function):
    def factorize(*arrays):
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            if settings.linalg == "raise":
                raise
            return np.zeros_like(arrays[-1])

    return factorize


@contextlib.contextmanager
def errstate(*, linalg):
    former, settings.linalg = settings.linalg, linalg
    try:
        yield
    finally:
        settings.linalg = former


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        host = np.asarray(a._host, dtype, order)
        if host is a._host:
            return a
        launched("asarray", a._host)
        return ndarray(host)
    traffic["uploads"] += 1
    return ndarray(np.array(a, dtype, order="C"))


def array(obj, dtype=None):
    return asarray(obj, dtype).copy("K")


def poisoned(host):
    host[...] = np.nan if host.dtype.kind in "fV" else 113
    return ndarray(host)


def empty(shape, dtype):
    memory = settings.allocator(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    array = poisoned(np.empty(shape, dtype))
    array._memory = memory
    return array


def empty_like(prototype, dtype=None, *, shape=None):
    return poisoned(np.empty_like(prototype._host, dtype, shape=shape))


def result_type(*arrays_and_dtypes):
    return np.result_type(*to_host(arrays_and_dtypes))


class Device:
    def __init__(self, device):
        self.id = device

    def use(self):
        settings.current = self.id

    def synchronize(self):
        traffic["round trips"] += 1


class MemoryPool:
    def used_bytes(self):
        return Allocation.used

    total_bytes = used_bytes

    def free_all_blocks(self):
        pass


class Event:
    def __init__(self, *, disable_timing):
        self._timed = not disable_timing

    def record(self):
        self._time = time.perf_counter() if self._timed else None

    synchronize = Device.synchronize


def device_count():
    if not settings.devices:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return settings.devices


def _give_methods():
    for table, order in ((METHODS, "C"), (VIEW_METHODS, None)):
        for name, parameters in table.items():
            setattr(ndarray, name, offer(getattr(np.ndarray, name), f"self, {parameters}", order))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "rshift"):
        forward = ufunc(ROUGH.get(name, getattr(operator, f"__{name}__")))
        setattr(ndarray, f"__{name}__", forward)
        setattr(ndarray, f"__r{name}__", lambda self, other, forward=forward: forward(other, self))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"):
        setattr(ndarray, f"__{name}__", ufunc(getattr(operator, name)))
    ndarray.__iadd__ = lambda self, other: ufunc(np.add)(self, other, out=self)


def _offered():
    """Everything, by its full name."""
    names = {f"cupy.{name}": ufunc(ROUGH.get(name, getattr(np, name))) for name in UFUNCS}
    names["cupy.add"].at = atomic(np.add, "float16")
    names["cupy.maximum"].at, names["cupy.minimum"].at = atomic(np.fmax), atomic(np.fmin)  # they skip NaN
    names |= {f"cupyx.scipy.special.{name}": ufunc(getattr(scipy.special, name)) for name in SPECIAL}
    for table, *options in ((FUNCTIONS, "C"), (VIEWS, None), (CONSTRUCTORS, "C", False)):
        for name, parameters in table.items():
            function = operator.attrgetter(name)(np)
            function = silent(function) if name in ("linalg.inv", "linalg.cholesky", "linalg.solve") else function
            names[f"cupy.{name}"] = offer(function, parameters, *options)
    own = ndarray, RawModule, array, asarray, empty, empty_like, result_type
    return names | {f"cupy.{each.__name__}": each for each in own} | {
        "cupy.uint32": np.uint32,
        "cupy.nan": np.nan,
        "cupy.cuda.Device": Device,
        "cupy.get_default_memory_pool": MemoryPool,
        "cupy.cuda.Event": Event,
        "cupy.cuda.get_elapsed_time": lambda start_event, end_event: 1e3 * (end_event._time - start_event._time),
        "cupy.cuda.get_allocator": functools.partial(getattr, settings, "allocator"),
        "cupy.cuda.set_allocator": functools.partial(setattr, settings, "allocator"),
        "cupy.cuda.memory.OutOfMemoryError": OutOfMemoryError,
        "cupy.cuda.runtime.CUDARuntimeError": CUDARuntimeError,
        "cupy.cuda.runtime.getDeviceCount": device_count,
        "cupy.cuda.runtime.getDeviceProperties": lambda device: {"name": b"Shim %d" % device, "major": 8, "minor": 0},
        "cupyx.errstate": errstate,
        "cupyx.scipy.special.polygamma": offer(scipy.special.polygamma, "n, x"),
        "cupyx.scipy.linalg.solve_triangular": offer(scipy.linalg.solve_triangular, "a, b, *, lower, check_finite"),
    }  # fmt: skip


def _as_modules(names):
    modules = {}

    def place(name, value):
        parent, _, last = name.rpartition(".")
        if parent and parent not in modules:
            place(parent, modules.setdefault(parent, ModuleType(parent)))
        if parent:
            setattr(modules[parent], last, value)

    for name, value in names.items():
        place(name, value)
    return modules


_give_methods()
OFFERED = _offered()
MODULES = _as_modules(OFFERED)  # for sys.modules
