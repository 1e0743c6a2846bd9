"""Kernels that are a few calls of the others, for ops whose generic NumPy form would be a cliff."""

from typing import Any

import numpy as np

from microdl._kernels.axis_maps import Padding, table_of
from microdl._kernels.cpu import channels, pointwise, scatter, walk, windows
from microdl._kernels.cpu.pool import empty
from microdl._kernels.cpu.walk import assign, empty_in_order

_POWERS = {2: "square", 3: "cube", -1: "reciprocal", 0.5: "sqrt", -0.5: "rsqrt"}


def pow(x: Any, exponent: Any, *, out: np.ndarray | None = None) -> Any:
    """The common powers, and the ones in their derivatives, have quicker formulas than the rest."""
    if isinstance(x, np.ndarray) and not isinstance(exponent, np.ndarray):
        if exponent == 1:
            return pointwise.KERNELS["mul"](x, 1, out=out)
        if exponent in _POWERS:
            return pointwise.KERNELS[_POWERS[exponent]](x, out=out)
    return pointwise.KERNELS["pow"](x, exponent, out=out)


def round(x: Any, decimals: int, *, out: np.ndarray | None = None) -> Any:
    return NotImplemented if decimals else pointwise.KERNELS["nearest"](x, out=out)


def norm(x: np.ndarray, axes: tuple[int, ...], keepdim: bool, order: float) -> Any:
    """The sum of sizes, or the Euclidean norm without storing the squares."""
    if order == 1:
        return channels.KERNELS["sum"](pointwise.KERNELS["abs"](x), axes, keepdim)
    squares = channels.KERNELS["sum"](x, axes, keepdim, x) if order == 2 else NotImplemented
    if squares is NotImplemented:
        return NotImplemented
    if not 1e-30 < (squares.max() if squares.ndim else squares.item()) < np.inf:  # past float32, or flushed to zero
        return NotImplemented
    return np.sqrt(squares, out=squares)


def embed(x: np.ndarray, shape: tuple[int, ...], bounds: tuple[Any, ...]) -> Any:
    """Zeros of `shape`, in the memory order of x, with x in the slice that `bounds` gives."""
    if x.dtype != np.float32 or x.ndim < 3:
        return NotImplemented
    if x.ndim == len(shape):
        result = empty(shape, x.dtype, abs(x.strides[1]) < abs(x.strides[-1]))
    else:  # the axes that an index dropped come outermost
        kept, dropped = iter(x.strides), [axis for axis, bound in enumerate(bounds) if isinstance(bound, int)]
        result = empty_in_order(shape, [0 if axis in dropped else next(kept) for axis in range(len(shape))])
    index = tuple(bound if isinstance(bound, int) else slice(*bound) for bound in bounds)
    assign(result, np.zeros((), x.dtype))
    assign(result[index], x)
    return result


def clone(x: np.ndarray, order: str) -> Any:
    """A channel shuffle, (N, A, B, H, W) that lies as (N, H, W, B, A), stays channels-last for the next convolution."""
    if order == "rows" and x.ndim == 5 and min(x.shape[1:]) > 1 and x.transpose(0, 3, 4, 2, 1).flags.c_contiguous:
        batch, first, second, *space = x.shape
        table = np.arange(first * second).reshape(second, first).T
        shuffled = scatter.KERNELS["take"](x.transpose(0, 3, 4, 2, 1).reshape(batch, *space, -1), 3, False, table)
        if shuffled is not NotImplemented:
            return shuffled.transpose(0, 3, 4, 1, 2)
    return walk.clone(x, order)


def resample(x: np.ndarray, axes: tuple[Any, ...], transposed: bool) -> Any:
    """Padding an image's few colours by the edges copies it whole and then fills in the margins."""
    is_image = x.dtype == np.float32 and x.shape[1] <= 4 and x.size >= 1 << 15
    if transposed or not is_image or not all(map(_adds_thin_margins, axes)):
        return windows.KERNELS["resample"](x, axes, transposed)
    result = empty_in_order((*x.shape[:2], *[each.length for each in axes]), x.strides)
    inside = slice(None), slice(None), *[slice(each.before, each.before + each.size) for each in axes]
    assign(result[inside], x)
    for axis, each in enumerate(axes, 2):
        lines, margins = result.swapaxes(0, axis), np.r_[: each.before, each.before + each.size : each.length]
        lines[margins] = lines[table_of(each).sources[margins] + each.before]
    return result


def _adds_thin_margins(axis: Any) -> bool:
    return type(axis) is Padding and 0 <= axis.before <= axis.length - axis.size <= axis.size // 8


def flip(x: np.ndarray, axes: tuple[int, ...]) -> Any:
    return walk.clone(np.flip(x, axes), "kept")


def prelu_backward(g: np.ndarray, x: np.ndarray, slopes: np.ndarray, result: None, **how: Any) -> Any:
    """The slopes' gradient is the sum of g times x, where x is negative."""
    kernels = pointwise.KERNELS
    spare = kernels["minimum"](x, 0)
    summed = channels.sum_to_size_of(slopes, spare, g)
    if summed is NotImplemented or not np.isfinite(summed).all():  # an infinite g must not count where x is positive
        return NotImplemented
    x_grad = kernels["mul"](g, kernels["prelu_slope"](x, slopes, out=spare), out=spare)
    return x_grad if x_grad is NotImplemented else (x_grad, summed)


@np.errstate(all="ignore")
def div_backward(g: np.ndarray, x: Any, y: Any, result: None, *, needs: tuple[int, ...], overwrite: bool) -> Any:
    """Where the divisor is broadcast, as a norm is, its gradient is summed first and divided after."""
    if needs != (0, 1) or x.shape != g.shape or 8 * y.size > g.size or g.size < 1 << 12:
        return NotImplemented
    summed = channels.sum_to_size_of(y, x, g) if g.dtype == np.float32 else NotImplemented
    if summed is NotImplemented or not 1e-20 < abs(summed).max() < np.inf:  # g * x left float32's range
        return NotImplemented
    if not abs(y).min() > 1e-6:  # or a few products may have, and so small a divisor would make them count
        return NotImplemented
    x_grad = pointwise.KERNELS["div"](g, y)
    return x_grad if x_grad is NotImplemented else (x_grad, np.asarray(-summed / y / y))


KERNELS = {
    each.__name__: each for each in (pow, round, norm, embed, clone, resample, flip, prelu_backward, div_backward)
}
