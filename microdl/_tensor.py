"""The Tensor: its attributes, and the ops bound as its methods."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from typing import Any, Self, TypeGuard, overload

from microdl import _dtype
from microdl._device import DeviceLike, device_of
from microdl._device import device as Device
from microdl._engine import Node, Supplied, Variable, storage
from microdl._ops import (
    activation,
    arithmetic,
    arranging,
    compare,
    copying,
    creation,
    exchange,
    factors,
    gather,
    history,
    join,
    layout,
    legacy,
    linalg,
    matmul,
    order,
    printing,
    publishing,
    reduce,
    sampling,
    scattering,
    searching,
    selection,
    shared,
    slicing,
    softmax,
    sparse,
    special,
    statistics,
    subscript,
    transcendental,
    views,
)
from microdl._ops.conventions import fixing, of_numbers, reflected, with_in_place
from microdl._size import Size, axis_of


class Tensor(Variable):
    """An array of numbers that can record how it was computed.

    `Tensor(2, 3)` is an empty float tensor of that shape, and `Tensor([2, 3])` holds those values.
    """

    __array_priority__ = 1000  # so that `array * tensor` comes to us
    __torch_function__: Any = classmethod(publishing.keeping_subclass)

    def __new__(cls, *args: Any, device: DeviceLike | None = None, **subclass_options: Any) -> Self:
        if len(args) == 1 and is_tensor(args[0]):
            return views.as_subclass(args[0], cls)
        return storage.alias(legacy.construct(args, _dtype.get_default_dtype(), device), cls)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        publishing.note_subclass(cls)

    @staticmethod
    def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: builtins.bool = False) -> Any:
        """A leaf of class `cls` over the memory of `data`."""
        if not is_tensor(data):
            raise TypeError(f"{cls.__name__} needs a Tensor, got {type(data).__name__}")
        return history.requires_grad_(storage.alias(history.detach(data), cls), require_grad)

    @property
    def shape(self) -> Size:
        """The size of each axis."""
        return Size(self._array.shape)

    @property
    def ndim(self) -> builtins.int:
        """The number of axes."""
        return self._array.ndim

    @property
    def dtype(self) -> _dtype.dtype:
        """The type of the elements."""
        return _dtype.from_numpy_dtype(self._array.dtype)

    @property
    def device(self) -> Device:
        """Where the elements are."""
        return device_of(self._backend)

    @property
    def grad_fn(self) -> Node | None:
        """The recorded step that made this tensor; None for a leaf."""
        self._refresh()
        return self._node

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether backward computes a gradient for this tensor."""
        if self._base is not None:
            self._refresh()
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: builtins.bool) -> None:
        history.requires_grad_(self, requires_grad)

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that backward has computed for this leaf."""
        return self._grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        history.set_grad(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self._grad = None

    @property
    def data(self) -> Tensor:
        """Like `detach()`, but backward does not notice writes made through it."""
        return history.unwatched(self)

    @data.setter
    def data(self, data: Tensor) -> None:
        history.set_data(self, data)

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return self.transpose(-2, -1)

    @property
    def is_leaf(self) -> builtins.bool:
        """Whether no recorded step made this tensor."""
        return self.grad_fn is None

    @property
    def retains_grad(self) -> builtins.bool:
        """See `retain_grad`."""
        return self._node is not None and self._output in (self._node.retainers or ())

    @property
    def is_cpu(self) -> builtins.bool:
        """Whether the device is the CPU."""
        return self._backend.name == "cpu"

    @property
    def is_cuda(self) -> builtins.bool:
        """Whether the device is a GPU."""
        return self._backend.name == "cuda"

    @property
    def is_meta(self) -> builtins.bool:
        """Whether this is a shape with no data."""
        return self._backend.name == "meta"

    @property
    def itemsize(self) -> builtins.int:
        """The bytes in one element."""
        return self._array.itemsize

    @property
    def nbytes(self) -> builtins.int:
        """The bytes in all the elements."""
        return self._array.nbytes

    @property
    def _version(self) -> builtins.int:
        """How many writes backward has been told of."""
        return self._counter.count

    mH = mT  # there are no complex types
    is_sparse = is_mps = is_xpu = is_quantized = is_nested = is_mkldnn = False

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Size | builtins.int:
        """The shape, or the size of one axis."""
        shape = self._array.shape
        if dim is not None and not shape:
            raise IndexError(f"a 0-d tensor has no axes, so no size or position along dim {dim}")
        return Size(shape) if dim is None else shape[axis_of("size", dim, len(shape))]

    def dim(self) -> builtins.int:
        """The number of axes."""
        return self._array.ndim

    def numel(self) -> builtins.int:
        """The number of elements."""
        return self._array.size

    def element_size(self) -> builtins.int:
        """The bytes in one element."""
        return self._array.itemsize

    def is_floating_point(self) -> builtins.bool:
        """Whether the elements are floats."""
        return self.dtype.is_floating_point

    def is_complex(self) -> builtins.bool:
        """False: there are no complex types."""
        return self.dtype.is_complex

    def cpu(self, memory_format: copying.memory_format | None = None) -> Tensor:
        """This tensor on the CPU."""
        return self.to("cpu", memory_format=memory_format)

    def cuda(self, device: DeviceLike | None = None, non_blocking: builtins.bool = False, **options: Any) -> Tensor:
        """This tensor on the GPU."""
        return self.to("cuda" if device is None else device, **options)

    def get_device(self) -> builtins.int:
        """The number of the GPU, or -1."""
        return -1 if self._backend.index is None else self._backend.index

    def pin_memory(self) -> Tensor:
        """This tensor, unchanged."""
        return self

    def is_pinned(self) -> builtins.bool:
        """False: memory is never pinned."""
        return False

    def is_inference(self) -> builtins.bool:
        """False: what `inference_mode` makes is an ordinary tensor."""
        return False

    def _is_view(self) -> builtins.bool:
        return self._base is not None

    def type_as(self, other: Tensor) -> Tensor:
        """This tensor with the dtype and device of `other`."""
        return self.to(other)

    def new(self, *args: Any, device: DeviceLike | None = None) -> Tensor:
        """`Tensor(*args)`, with this tensor's dtype and device."""
        return legacy.construct(args, self.dtype, device or self.device)

    def __len__(self) -> builtins.int:
        if not self._array.ndim:
            raise TypeError("a 0-d tensor has no length and cannot be iterated over")
        return self._array.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __reversed__(self) -> Tensor:
        return self.flip(0)

    def __contains__(self, value: Tensor | builtins.float) -> builtins.bool:
        return builtins.bool(reduce.any(compare.eq(self, value)))

    def __bool__(self) -> builtins.bool:
        return builtins.bool(exchange.item(self))

    def __int__(self) -> builtins.int:
        return builtins.int(exchange.item(self))

    def __float__(self) -> builtins.float:
        return builtins.float(exchange.item(self))

    def __format__(self, spec: str) -> str:
        return format(exchange.item(self), spec) if not self.ndim and not self.is_meta else super().__format__(spec)

    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]:
        return self._array.__dlpack_device__()

    def __pos__(self) -> Tensor:
        return self

    # Operators
    __add__, __iadd__ = with_in_place(arithmetic.plus)
    __sub__, __isub__ = with_in_place(arithmetic.minus)
    __mul__, __imul__ = with_in_place(arithmetic.mul)
    __truediv__, __itruediv__ = with_in_place(arithmetic.true_divide)
    __floordiv__, __ifloordiv__ = with_in_place(arithmetic.floor_divide)
    __mod__, __imod__ = with_in_place(arithmetic.remainder)
    __pow__, __ipow__ = with_in_place(arithmetic.pow)
    __and__, __iand__ = with_in_place(compare.bitwise_and)
    __or__, __ior__ = with_in_place(compare.bitwise_or)
    __xor__, __ixor__ = with_in_place(compare.bitwise_xor)
    __lshift__, __ilshift__ = with_in_place(compare.shift_left)
    __rshift__, __irshift__ = with_in_place(compare.shift_right)
    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, of_numbers(__mul__), __and__, __or__, __xor__
    __rsub__, __rtruediv__, __rpow__ = reflected(__sub__), reflected(__truediv__), reflected(__pow__)
    __rfloordiv__, __rmod__ = reflected(__floordiv__), reflected(__mod__)
    __neg__, __abs__, __invert__ = arithmetic.neg, arithmetic.abs, compare.bitwise_not
    __matmul__ = matmul.matmul
    __lt__, __le__, __gt__, __ge__ = compare.lt, compare.le, compare.gt, compare.ge
    __eq__, __ne__ = of_numbers(compare.eq), of_numbers(compare.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __getitem__, __setitem__ = subscript.getitem, subscript.setitem

    # Python, NumPy and other libraries
    item, tolist, numpy = exchange.item, exchange.tolist, exchange.numpy
    __index__, __repr__ = exchange.index, printing.describe
    __array__, __array_wrap__, __dlpack__ = exchange.as_array, exchange.wrap_array, exchange.dlpack
    __reduce_ex__, __deepcopy__ = exchange.reduce_for_pickle, exchange.deepcopy
    ndimension, nelement = dim, numel

    # The graph
    backward = history.backward
    debug = history.debug
    detach = history.detach
    detach_ = history.detach_
    register_hook = history.register_hook
    requires_grad_ = history.requires_grad_
    retain_grad = history.retain_grad
    tape = history.tape
    with_grad = history.with_grad
    zero_grad = history.zero_grad

    # Copies, types and fills
    assign = copying.assign
    clone = copying.clone
    copy_ = copying.copy_
    fill_ = copying.fill_
    to = copying.to
    zero_ = copying.zero_
    _packed_copy = copying.packed_copy
    type, resize_, resize_as_ = legacy.type, legacy.resize_, legacy.resize_as_
    bool = fixing(copying.cast_to, _dtype.bool, "bool", "This tensor as bool.")
    byte = fixing(copying.cast_to, _dtype.uint8, "byte", "This tensor as uint8.")
    char = fixing(copying.cast_to, _dtype.int8, "char", "This tensor as int8.")
    short = fixing(copying.cast_to, _dtype.int16, "short", "This tensor as int16.")
    int = fixing(copying.cast_to, _dtype.int32, "int", "This tensor as int32.")
    long = fixing(copying.cast_to, _dtype.int64, "long", "This tensor as int64.")
    half = fixing(copying.cast_to, _dtype.float16, "half", "This tensor as float16.")
    bfloat16 = fixing(copying.cast_to, _dtype.bfloat16, "bfloat16", "This tensor as bfloat16.")
    float = fixing(copying.cast_to, _dtype.float32, "float", "This tensor as float32.")
    double = fixing(copying.cast_to, _dtype.float64, "double", "This tensor as float64.")
    new_empty = creation.new(creation.empty)
    new_full = creation.new(creation.full)
    new_ones = creation.new(creation.ones)
    new_tensor = creation.new(creation.tensor)
    new_zeros = creation.new(creation.zeros)
    bernoulli = sampling.bernoulli
    bernoulli_ = sampling.bernoulli_
    exponential_ = sampling.exponential_
    multinomial = sampling.multinomial
    normal_ = sampling.normal_
    random_ = sampling.random_
    uniform_ = sampling.uniform_

    # Elementwise
    abs, abs_ = with_in_place(arithmetic.abs)
    add, add_ = with_in_place(arithmetic.add)
    addcdiv, addcdiv_ = with_in_place(arithmetic.addcdiv)
    addcmul, addcmul_ = with_in_place(arithmetic.addcmul)
    ceil, ceil_ = with_in_place(arithmetic.ceil)
    div, div_ = with_in_place(arithmetic.div)
    floor, floor_ = with_in_place(arithmetic.floor)
    floor_divide, floor_divide_ = with_in_place(arithmetic.floor_divide)
    fmod, fmod_ = with_in_place(arithmetic.fmod)
    frac, frac_ = with_in_place(arithmetic.frac)
    lerp, lerp_ = with_in_place(arithmetic.lerp)
    mul, mul_ = with_in_place(arithmetic.mul)
    neg, neg_ = with_in_place(arithmetic.neg)
    pow, pow_ = with_in_place(arithmetic.pow)
    reciprocal, reciprocal_ = with_in_place(arithmetic.reciprocal)
    remainder, remainder_ = with_in_place(arithmetic.remainder)
    round, round_ = with_in_place(arithmetic.round)
    rsqrt, rsqrt_ = with_in_place(arithmetic.rsqrt)
    sign, sign_ = with_in_place(arithmetic.sign)
    sqrt, sqrt_ = with_in_place(arithmetic.sqrt)
    square, square_ = with_in_place(arithmetic.square)
    sub, sub_ = with_in_place(arithmetic.sub)
    true_divide, true_divide_ = with_in_place(arithmetic.true_divide)
    trunc, trunc_ = with_in_place(arithmetic.trunc)
    acos, acos_ = with_in_place(transcendental.acos)
    acosh, acosh_ = with_in_place(transcendental.acosh)
    asin, asin_ = with_in_place(transcendental.asin)
    asinh, asinh_ = with_in_place(transcendental.asinh)
    atan, atan_ = with_in_place(transcendental.atan)
    atan2, atan2_ = with_in_place(transcendental.atan2)
    atanh, atanh_ = with_in_place(transcendental.atanh)
    cos, cos_ = with_in_place(transcendental.cos)
    cosh, cosh_ = with_in_place(transcendental.cosh)
    erf, erf_ = with_in_place(transcendental.erf)
    erfc, erfc_ = with_in_place(transcendental.erfc)
    erfinv, erfinv_ = with_in_place(transcendental.erfinv)
    exp, exp_ = with_in_place(transcendental.exp)
    exp2, exp2_ = with_in_place(transcendental.exp2)
    expm1, expm1_ = with_in_place(transcendental.expm1)
    log, log_ = with_in_place(transcendental.log)
    log1p, log1p_ = with_in_place(transcendental.log1p)
    log2, log2_ = with_in_place(transcendental.log2)
    log10, log10_ = with_in_place(transcendental.log10)
    sigmoid, sigmoid_ = with_in_place(transcendental.sigmoid)
    sin, sin_ = with_in_place(transcendental.sin)
    sinh, sinh_ = with_in_place(transcendental.sinh)
    tan, tan_ = with_in_place(transcendental.tan)
    tanh, tanh_ = with_in_place(transcendental.tanh)
    xlogy, xlogy_ = with_in_place(transcendental.xlogy)
    bitwise_left_shift, bitwise_left_shift_ = with_in_place(special.bitwise_left_shift)
    bitwise_right_shift, bitwise_right_shift_ = with_in_place(special.bitwise_right_shift)
    deg2rad, deg2rad_ = with_in_place(special.deg2rad)
    hypot, hypot_ = with_in_place(special.hypot)
    lgamma, lgamma_ = with_in_place(special.lgamma)
    logit, logit_ = with_in_place(special.logit)
    rad2deg, rad2deg_ = with_in_place(special.rad2deg)
    fmax, fmin, isneginf, isposinf = special.fmax, special.fmin, special.isneginf, special.isposinf
    logaddexp = transcendental.logaddexp
    relu, relu_ = with_in_place(activation.relu)
    bitwise_and, bitwise_and_ = with_in_place(compare.bitwise_and)
    bitwise_not, bitwise_not_ = with_in_place(compare.bitwise_not)
    bitwise_or, bitwise_or_ = with_in_place(compare.bitwise_or)
    bitwise_xor, bitwise_xor_ = with_in_place(compare.bitwise_xor)
    clamp, clamp_ = with_in_place(compare.clamp)
    clamp_max, clamp_max_ = with_in_place(compare.clamp_max)
    clamp_min, clamp_min_ = with_in_place(compare.clamp_min)
    eq, eq_ = with_in_place(compare.eq)
    ge, ge_ = with_in_place(compare.ge)
    gt, gt_ = with_in_place(compare.gt)
    le, le_ = with_in_place(compare.le)
    logical_and, logical_and_ = with_in_place(compare.logical_and)
    logical_not, logical_not_ = with_in_place(compare.logical_not)
    logical_or, logical_or_ = with_in_place(compare.logical_or)
    logical_xor, logical_xor_ = with_in_place(compare.logical_xor)
    lt, lt_ = with_in_place(compare.lt)
    masked_fill, masked_fill_ = with_in_place(compare.masked_fill)
    nan_to_num, nan_to_num_ = with_in_place(compare.nan_to_num)
    ne, ne_ = with_in_place(compare.ne)
    clip, clip_ = clamp, clamp_
    allclose = compare.allclose
    equal = compare.equal
    isclose = compare.isclose
    isfinite = compare.isfinite
    isinf = compare.isinf
    isnan = compare.isnan
    maximum = compare.maximum
    minimum = compare.minimum
    where = compare.where_else

    # Shapes
    as_subclass = views.as_subclass
    broadcast_to = views.broadcast_to
    expand = views.expand
    expand_as = views.expand_as
    flatten = views.flatten
    flatten_last = views.flatten_last
    movedim = views.movedim
    permute = views.permute
    ravel = views.ravel
    reshape = views.reshape
    reshape_as = views.reshape_as
    squeeze, squeeze_ = views.squeeze, views.reshaping_in_place(views.squeeze)
    t, t_ = views.t, views.reshaping_in_place(views.t)
    transpose, transpose_ = views.transpose, views.reshaping_in_place(views.transpose)
    unsqueeze, unsqueeze_ = views.unsqueeze, views.reshaping_in_place(views.unsqueeze)
    unflatten = views.unflatten
    view = views.view
    view_as = views.view_as
    moveaxis, swapaxes = movedim, transpose
    flip = join.flip
    fliplr = join.fliplr
    flipud = join.flipud
    repeat = join.repeat
    roll = join.roll
    rot90 = join.rot90
    tile = join.tile

    # Memory
    as_strided = layout.as_strided
    contiguous = copying.contiguous
    data_ptr = layout.data_ptr
    is_contiguous = copying.is_contiguous
    storage_offset = layout.storage_offset
    stride = layout.stride
    storage, untyped_storage = layout.typed_storage, layout.untyped_storage
    share_memory_, is_shared = shared.share_memory_, shared.is_shared
    to_sparse = sparse.to_sparse

    # Indexing
    chunk = slicing.chunk
    narrow = slicing.narrow
    select = slicing.select
    slice = slicing.slice
    split = slicing.split_method
    tensor_split = slicing.tensor_split
    unbind = slicing.unbind
    index_put, index_put_ = with_in_place(subscript.index_put)
    index_add, index_add_ = with_in_place(gather.index_add)
    index_copy, index_copy_ = with_in_place(gather.index_copy)
    index_fill, index_fill_ = with_in_place(gather.index_fill)
    scatter, scatter_ = with_in_place(gather.scatter)
    scatter_add, scatter_add_ = with_in_place(gather.scatter_add)
    masked_scatter, masked_scatter_ = with_in_place(scattering.masked_scatter)
    scatter_reduce, scatter_reduce_ = with_in_place(scattering.scatter_reduce)
    split_with_sizes, unique_consecutive = arranging.split_with_sizes, searching.unique_consecutive
    index_select = gather.index_select
    scatter_sum = gather.scatter_sum
    segment_sum = gather.segment_sum
    take = gather.take
    take_along_dim = gather.take_along_dim
    tril, tril_ = with_in_place(selection.tril)
    triu, triu_ = with_in_place(selection.triu)
    argwhere = selection.argwhere
    bincount = selection.bincount
    diag = selection.diag
    diag_embed = selection.diag_embed
    diagonal = selection.diagonal
    fill_diagonal_ = selection.fill_diagonal_
    histc = selection.histc
    masked_select = selection.masked_select
    nonzero = selection.nonzero
    repeat_interleave = selection.repeat_interleave
    trace = selection.trace
    unfold = selection.unfold
    unique = selection.unique

    # Reductions
    all = reduce.all
    amax = reduce.amax
    amin = reduce.amin
    any = reduce.any
    col_sum = reduce.col_sum
    count_nonzero = reduce.count_nonzero
    cumprod = reduce.cumprod
    cumsum = reduce.cumsum
    diff = reduce.diff
    dist = reduce.dist
    euclidean_distance = reduce.euclidean_distance
    logsumexp = reduce.logsumexp
    mean = reduce.mean
    norm = reduce.norm
    prod = reduce.prod
    renorm, renorm_ = with_in_place(reduce.renorm)
    row_sum = reduce.row_sum
    squared_frobenius = reduce.squared_frobenius
    standardize = reduce.standardize
    std = reduce.std
    sum = reduce.sum
    sum_to_size = reduce.sum_to_size
    var = reduce.var
    argmax = order.argmax
    argmin = order.argmin
    argsort = order.argsort
    kthvalue = order.kthvalue
    max = order.max
    median = order.median
    min = order.min
    quantile = order.quantile
    sort = order.sort
    topk = order.topk
    aminmax, cov, cummax = statistics.aminmax, statistics.cov, statistics.cummax
    nanmean, nansum = statistics.nanmean, statistics.nansum
    soft_nll = reduce.soft_nll

    # Matrices
    addmm, addmm_ = with_in_place(matmul.addmm)
    baddbmm = matmul.baddbmm
    bmm = matmul.bmm
    cross = matmul.cross
    dot = matmul.dot
    mm = matmul.mm
    mv = matmul.mv
    outer = matmul.outer
    cholesky = linalg.cholesky
    cholesky_solve = linalg.cholesky_solve
    det = linalg.det
    inverse = linalg.inverse
    logdet = linalg.logdet
    pinverse = linalg.pinverse
    svd = factors.svd

    # Last, as they hide the modules of the same names from the lines above
    gather, layout, matmul = gather.gather, creation.strided, matmul.matmul
    log_softmax, softmax = softmax.log_softmax, softmax.softmax


for _name, _method in publishing.published(vars(Tensor), "microdl", "Tensor.").items():
    setattr(Tensor, _name, _method)


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether `obj` is a Tensor."""
    return isinstance(obj, Tensor)  # the engine's own is compiled, and public functions are Python's


Supplied.tensor_class, Supplied.read_window, Supplied.write_window = Tensor, layout.window, layout.overlay
