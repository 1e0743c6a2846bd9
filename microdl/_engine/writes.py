"""Writing in place: the ordinary op, given an output buffer.

Views share memory, so values need no more than that. History does. A write to a view is told to its base as a
`write_window`, and each view that is then read takes its history afresh from the base as a `read_window`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from microdl._dtype import can_cast, dtype, from_numpy_dtype
from microdl._engine import storage
from microdl._engine.state import state
from microdl._engine.strides import overlaps
from microdl._engine.variable import Supplied, is_tensor, window_in
from microdl._errors import DTypeError, ShapeError
from microdl._kernels.backend import META
from microdl._size import Shape

if TYPE_CHECKING:
    from microdl._engine.call import Call
    from microdl._engine.op import Op
    from microdl._tensor import Tensor


def write(target: Tensor, op: Op, args: tuple[Any, ...], saves: bool = True) -> Tensor:
    """Make `target` the result of `op(*args)`. Unless it `saves`, the caller must replace what the node has saved."""
    call, args, arrays, tracked = op.prepare(args)
    same_type = is_tensor(target) and call.dtype is from_numpy_dtype(target._array.dtype)
    if not same_type or call.shape != target._array.shape:
        _make_room(op.name, target, call.shape, call.dtype, args)
    if not same_type or call.backend is not target._backend:
        return write_result(op.name, target, op, args, {})
    return _overwrite(target, call, args, arrays, tracked, saves)


def _overwrite(
    target: Tensor, call: Call, args: tuple[Any, ...], arrays: list[Any], tracked: bool, saves: bool
) -> Tensor:
    op = call.op
    grad_enabled, levels, base = state.grad_enabled, state.levels, target._base
    if base is not None:
        target._refresh()
    _check_writable(op.name, target, tracked)

    # Copy the arguments that alias the target, and the target itself if a rule reads it.
    read: tuple[int, ...] = ()
    if levels or (saves and tracked and grad_enabled):
        read = call.keeping(None if levels else args).kept
    for place in call.specs:
        if args[place]._storage is target._storage and (args[place] is not target or place in read):
            args = (*args[:place], args[place].clone(), *args[place + 1 :])
            arrays[place] = args[place]._array

    count_write(target)  # before the op, which may save its result
    if not (levels or (grad_enabled and (tracked or target._requires_grad))):
        op.run(call, args, arrays, False, target)
        return target
    if target._seen is not None:
        target._seen = target._counter.count  # the op is to see its former history
    result = op.run(call, args, arrays, tracked, storage.alias(target))[0]
    if base is None:
        target._take_history(result, grad_enabled)
    else:
        within, _, strides, shift = window_in(base, target)
        Supplied.write_window.retell(base, (base, result, within, strides, shift, False), grad_enabled)
        target._seen = -1
        target._refresh()  # its own later uses, too, go through the base
    return target


def write_result(name: str, out: Any, function: Callable[..., Any], args: tuple[Any, ...], options: Any) -> Any:
    """Copy the result of a formula into `out`, or each of its results into a tuple of tensors."""

    def safe(arg: Any) -> Any:  # backward may need an argument that the write would spoil
        return arg.clone() if is_tensor(arg) and is_tensor(out) and arg._storage is out._storage else arg

    def store(result: Any, target: Any) -> Any:
        if isinstance(result, tuple):
            return getattr(result, "_make", tuple)(store(*pair) for pair in zip(result, target, strict=True))
        _make_room(name, target, result._array.shape, result.dtype, args)
        return target.copy_(result)

    if state.grad_enabled and any(is_tensor(arg) and arg.requires_grad for arg in (*args, *options.values())):
        return store(function(*map(safe, args), **{key: safe(value) for key, value in options.items()}), out)
    return store(function(*args, **options), out)


def _make_room(name: str, target: Tensor, shape: Shape | None, dtype: dtype, args: tuple[Any, ...]) -> None:
    if not is_tensor(target):
        raise TypeError(f"{name} needs a Tensor to write into, got {type(target).__name__}")
    if not can_cast(dtype, target.dtype):
        raise DTypeError(f"{name} gives {dtype}, which cannot be written into a tensor of {target.dtype}")
    if shape != target._array.shape:
        if target._array.size or any(arg is target for arg in args):
            raise ShapeError(f"{name} gives shape {shape}, which cannot be written into {target._array.shape}")
        target.resize_(shape)  # an empty `out=` takes any shape


def _check_writable(name: str, target: Tensor, tracked: bool) -> None:
    if target._strides is not None and overlaps(target._array.shape, target._strides):
        raise RuntimeError(f"in-place {name} on a tensor whose elements repeat, as after expand; clone() it first")
    if not getattr(target._array.flags, "writeable", True) and target._backend is not META:
        raise RuntimeError(f"in-place {name} on a tensor whose memory is read-only; clone() it first")
    if not state.grad_enabled:
        return
    base = target if target._base is None else target._base
    if (target._requires_grad and target._node is None) or (base._requires_grad and base._node is None):
        raise RuntimeError(
            f"a leaf Variable that requires grad, or a view of one, is being used in an in-place operation ({name}); "
            "do it under no_grad(), or on a clone()"
        )
    if base is not target and target._seen is None and (tracked or base._requires_grad):
        raise RuntimeError(f"in-place {name} needs gradients, but writes to a view that was made under no_grad()")


def count_write(tensor: Tensor) -> None:
    """Call this before changing the tensor's values."""
    if tensor._storage.borrower is not None:
        storage.warn_borrower(tensor._storage)
    tensor._storage.writes += 1
    tensor._counter.count += 1


def rearrange(tensor: Tensor, view: Tensor) -> Tensor:
    """Give `tensor` the shape and strides of one of its views, as `unsqueeze_` does."""
    if state.grad_enabled and tensor.requires_grad and tensor._node is None:
        raise RuntimeError("a leaf Variable that requires grad cannot change shape in place; do it under no_grad()")
    with storage.lock:
        storage.share(tensor, view)
    tensor._take_history(view, state.grad_enabled)
    count_write(tensor)  # nodes that saved it were checked for the old shape
    return tensor


def replace_data(tensor: Tensor, source: Tensor) -> None:
    """Make `tensor` show the memory of `source`, keeping its place in the graph: `tensor.data = source`."""
    old, new = tensor._array, source._array
    if (old.shape, old.dtype, tensor._backend) != (new.shape, new.dtype, source._backend):
        count_write(tensor)  # nodes that saved it were checked for the old array
    source._storage.writes = max(source._storage.writes, tensor._storage.writes) + 1  # to them, it has been written to
    with storage.lock:
        storage.share(tensor, source)
