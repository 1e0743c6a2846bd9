"""Elementwise float32 kernels: arithmetic, activations and their gradients, dropout, and the optimizers' updates."""

cimport cython
cimport numpy as cnp
from libc.math cimport pow, sqrt

from microdl._kernels.cpu.runtime cimport isa
from microdl._kernels.cpu.walk cimport (
    MAX_AXES, PIXELS, ROWS, Index, TileFunction, Walk, by_name, empty_floats, empty_in_order, is_floats, is_writable,
    orders_of,
)

import numpy as np

cnp.import_array()


cdef extern from "simd/pointwise.h" nogil:
    struct Map:
        const char* name
        int inputs
        float cycles
        bint keeps_denormals
        TileFunction function

    struct PointwiseKernels:
        const Map* maps
        TileFunction where, dropout, sgd, adam

    const PointwiseKernels* pointwise_kernels(int isa)


cdef cnp.ndarray result_for(tuple inputs, out):
    """Where the result goes: `out`, or a new array in the largest inputs' order of memory. None if they do not suit."""
    cdef Index[MAX_AXES] sizes  # from the last axis back
    cdef int depth, rank = 0, orders = ROWS | PIXELS
    cdef Index most = 0
    cdef cnp.ndarray array
    odd = None  # one that lies in neither order, as attention's heads do
    for operand in inputs:
        if isinstance(operand, cnp.ndarray):
            if not is_floats(operand):
                return None
            array = operand
            for depth in range(array.ndim):
                sizes[depth] = max(sizes[depth] if depth < rank else 1, array.shape[array.ndim - 1 - depth])
            rank = max(rank, array.ndim)
            most = max(most, cnp.PyArray_SIZE(array))
    if out is not None:
        return out if is_writable(out) else None
    for operand in inputs:
        if isinstance(operand, cnp.ndarray) and cnp.PyArray_SIZE(operand) == most:
            odd = operand if odd is None and not orders_of(operand) else odd
            orders &= orders_of(operand) if cnp.PyArray_NDIM(operand) > 2 else orders
    shape = [sizes[rank - 1 - depth] for depth in range(rank)]
    if odd is not None and odd.shape == tuple(shape):
        return empty_in_order(shape, odd.strides)
    return empty_floats(shape, ROWS if orders & ROWS else PIXELS)


cdef Walk walk_over(result, tuple inputs):
    cdef Walk walk = Walk.__new__(Walk)
    walk.add(result)
    for operand in inputs:
        walk.add(operand)
    return walk


cdef apply(int number, tuple inputs, tuple options, out):
    cdef const Map* entry = &pointwise_kernels(isa()).maps[number]
    cdef int place
    result = result_for(inputs, out)
    if result is None:
        return NotImplemented
    cdef Walk walk = walk_over(result, inputs + (0.0,) * (2 - len(inputs)))  # a formula reads at least two
    for place in range(len(options)):
        if isinstance(options[place], cnp.ndarray):
            return NotImplemented
        walk.tile.options[place] = options[place]
    walk.keep_denormals = entry.keeps_denormals
    walk.run(entry.function, entry.cycles)
    return result


cdef spare(g, saved, bint overwrite):
    """`g`, if its memory can take a gradient in the order of `saved`."""
    return g if overwrite and is_writable(g) and orders_of(g) & orders_of(saved) else None


cdef class Forward:
    """kernel(*inputs, *options, out=None), where an input may be a number."""

    cdef int number, inputs

    def __call__(self, *args, out=None):
        return apply(self.number, args[:self.inputs], args[self.inputs:], out)


@cython.final
cdef class Add(Forward):
    """It also adds one to a count in place, as every batch norm does at every step."""

    def __call__(self, x, y, *, out=None):
        if out is not x or type(y) is not int or y != 1 or not is_count(x):
            return apply(self.number, (x, y), (), out)
        (<cnp.uint64_t*>cnp.PyArray_DATA(x))[0] += 1
        return x


cdef bint is_count(cnp.ndarray array) noexcept:
    return array.ndim == 0 and cnp.PyArray_TYPE(array) == cnp.NPY_INT64 and cnp.PyArray_ISCARRAY(array)


@cython.final
cdef class Backward:
    """kernel(g, input, *options, result, ...) for a function of one input that saved either that or its result."""

    cdef int number

    def __call__(self, g, x, *rest, needs, overwrite):
        saved = rest[len(rest) - 1] if x is None else x
        gradient = apply(self.number, (g, saved), rest[:len(rest) - 1], spare(g, saved, overwrite))
        return gradient if gradient is NotImplemented else (gradient,)


def formulas():
    """The kernel for each formula in simd/pointwise.cpp, by name."""
    cdef const Map* maps = pointwise_kernels(0).maps
    cdef Forward forward
    cdef Backward backward
    cdef int number = 0
    kernels = {}
    while maps[number].name:
        name = maps[number].name.decode()
        if name.endswith("_backward"):
            kernels[name] = backward = Backward()
            backward.number = number
        else:
            kernels[name] = forward = Add() if name == "add" else Forward()
            forward.number, forward.inputs = number, maps[number].inputs
        number += 1
    for name in ("hardtanh", "leaky_relu"):  # the sign of the result tells as much as the input's
        kernels[f"{name}_inplace"], kernels[f"{name}_inplace_backward"] = kernels[name], kernels[f"{name}_backward"]
    kernels["elu_inplace"] = kernels["elu"]
    kernels["clamp_min"], kernels["clamp_max"] = kernels["maximum"], kernels["minimum"]
    return kernels


def add_each(list pairs):
    """`total += gradient` for each pair of one shape and type. Neighbours, as the pieces from `cat` are, go as one."""
    cdef Index place = 0
    cdef Walk walk
    while place < len(pairs):
        total, gradient = pairs[place]
        place += 1
        if not (is_writable(total) and is_floats(gradient)):
            with np.errstate(all="ignore"):
                total += gradient
            continue
        walk = walk_over(total, (total, gradient))
        while place < len(pairs) and takes_in(walk, pairs[place][0], pairs[place][1]):
            place += 1
        walk.keep_denormals = True
        walk.run(pointwise_kernels(isa()).maps[ADD].function, 1)


cdef bint takes_in(Walk walk, cnp.ndarray total, cnp.ndarray gradient) noexcept:
    """Lengthens a walk over (total, total, gradient), if these two go on along one axis from where it ends."""
    cdef int axis, along = -1
    if not (is_writable(total) and is_floats(gradient) and total.ndim == walk.rank):
        return False
    for axis in range(walk.rank):
        if walk.steps[axis][0] != total.strides[axis] * (total.shape[axis] > 1):
            return False
        if walk.steps[axis][2] != gradient.strides[axis] * (total.shape[axis] > 1):
            return False
        if (along < 0 and total.shape[axis] > 1
                and total.data == walk.tile.data[0] + walk.sizes[axis] * walk.steps[axis][0]
                and gradient.data == walk.tile.data[2] + walk.sizes[axis] * walk.steps[axis][2]):
            along = axis
        elif total.shape[axis] != walk.sizes[axis]:
            return False
    if along >= 0:
        walk.sizes[along] += total.shape[along]
    return along >= 0


def where(condition, x, y, *, out=None):
    if getattr(condition, "itemsize", 0) != 1 or not (is_floats(x) or is_floats(y)):
        return NotImplemented
    result = result_for((x, y), out)
    if result is None or not covers(result, condition):
        return NotImplemented
    cdef Walk walk = walk_over(result, (x, y, condition))
    walk.arrays = 3  # the mask's bytes are read as they lie
    walk.run(pointwise_kernels(isa()).where, 1)
    return result


cdef bint covers(cnp.ndarray array, cnp.ndarray other) noexcept:
    """Whether `other` broadcasts to the shape of `array`."""
    cdef int axis, skipped = array.ndim - other.ndim
    for axis in range(other.ndim):
        if skipped < 0 or other.shape[axis] not in (1, array.shape[skipped + axis]):
            return False
    return True


def dropout(x, double p, seed, int rank, *, out=None):
    result = result_for((x,), out)
    if result is None or rank > x.ndim:
        return NotImplemented
    cdef Walk walk = walk_over(result, (x, None))
    cdef Index step = 1
    cdef int axis
    walk.arrays = 2  # the third operand counts the elements, in their logical order
    for axis in reversed(range(rank)):
        walk.steps[axis][2], step = step, step * walk.sizes[axis]
    walk.tile.options[:2] = [<int>(p * (1 << 24)), 1 / (1 - p) if p < 1 else 0]
    walk.tile.keys[:] = [seed & 0xFFFFFFFF, seed >> 32]
    walk.run(pointwise_kernels(isa()).dropout, 2)
    return result


def dropout_backward(g, x, p, seed, rank, result, *, needs, overwrite):
    gradient = dropout(g, p, seed, rank, out=spare(g, g, overwrite))
    return gradient if gradient is NotImplemented else (gradient,)


cdef Walk walk_of_update(parameter, grad, tuple states):
    """None unless the states lie in memory as the parameter does, since only inputs can be transposed on the way."""
    if not is_writable(parameter) or not is_floats(grad) or not cnp.PyArray_SAMESHAPE(parameter, grad):
        return None
    cdef cnp.ndarray model = parameter, array
    cdef int axis
    for state in states:
        if state is not None:
            if not is_writable(state) or not cnp.PyArray_SAMESHAPE(model, state):
                return None
            array = state
            for axis in range(model.ndim):
                if model.shape[axis] > 1 and array.strides[axis] != model.strides[axis]:
                    return None
    return walk_over(parameter, (grad, *states))


def sgd_update(
    parameter, grad, velocity, double lr, double momentum, double dampening, double decay, bint nesterov, bint maximize
):
    cdef Walk walk = walk_of_update(parameter, grad, (velocity,))
    if walk is None:
        return NotImplemented
    walk.tile.options[:6] = [-1 if maximize else 1, decay, lr, momentum, 1 - dampening, nesterov]
    walk.run(pointwise_kernels(isa()).sgd, 2)


def adam_update(
    parameter, grad, mean, square, peak, double step, double lr, double beta1, double beta2, double eps, double decay,
    bint decoupled, bint maximize,
):
    cdef Walk walk = walk_of_update(parameter, grad, (mean, square, peak))
    if walk is None:
        return NotImplemented
    walk.tile.options[:] = [
        -1 if maximize else 1, 0 if decoupled else decay, lr / (1 - pow(beta1, step)), 1 - lr * decay * decoupled,
        1 - beta1, 1 - beta2, 1 / sqrt(1 - pow(beta2, step)), eps,
    ]
    walk.run(pointwise_kernels(isa()).adam, 4)


KERNELS = formulas() | by_name((where, dropout, dropout_backward, sgd_update, adam_update))
cdef int ADD = (<Forward>KERNELS["add"]).number
