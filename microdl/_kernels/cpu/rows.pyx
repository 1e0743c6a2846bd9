"""float32 kernels that work along the innermost axis of memory: softmax, cross-entropy and layer norm."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, threads_for
from microdl._kernels.cpu.walk cimport (
    PIXELS, ROWS, Index, by_name, dense, empty_floats, floats, is_floats, is_writable, shape_of,
)

import numpy as np

cnp.import_array()


cdef extern from "simd/rows.h" nogil:
    struct Rows:
        const float* x
        const float* g
        float* out
        Index rows, columns
        const float* weight
        const float* bias
        double* mean
        double* variance
        float* sums
        double eps

    ctypedef void (*RowsFunction)(const Rows*) noexcept nogil

    struct RowKernels:
        RowsFunction total
        RowsFunction softmax, softmax_backward, log_softmax, log_softmax_backward, layer_norm, layer_norm_backward

    const RowKernels* row_kernels(int isa)


cdef enum:
    TASK = 1 << 14  # elements
    SUMMED_ROWS = 16  # the fewest in a task that has sums of its own


cdef class RowJob(Job):
    """Applies a function to the rows of x, and of g if there is one. `out` is g where that may be overwritten."""

    cdef Rows rows
    cdef RowsFunction function
    cdef cnp.ndarray x, g, out
    cdef Index out_columns, rows_in_task, tasks

    def __init__(self, cnp.ndarray x, int order, Index columns, cnp.ndarray g=None, bint overwrite=False):
        self.x = dense(x, order)
        if g is not None:
            self.g = dense(g, order)
            overwrite = self.g is not g or (overwrite and is_writable(g))
        self.out = self.g if overwrite else empty_floats(shape_of(x), order)
        self.divide(columns)

    cdef void divide(self, Index columns) noexcept:
        self.rows.x, self.rows.g, self.rows.out = floats(self.x), floats(self.g), floats(self.out)
        self.rows.rows, self.rows.columns = cnp.PyArray_SIZE(self.x) // columns, columns
        self.out_columns = cnp.PyArray_SIZE(self.out) // self.rows.rows
        self.rows_in_task = max(TASK // (columns + 32), 1 if self.g is None else SUMMED_ROWS)
        self.tasks = ceil_div(self.rows.rows, self.rows_in_task)

    cdef cnp.ndarray run(self, RowsFunction function):
        self.function = function
        self.launch(self.tasks, threads_for(3.0 * self.rows.rows * (self.rows.columns + 32)))
        return self.out

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Rows rows = self.rows
        cdef Index first = index * self.rows_in_task, start = first * rows.columns
        rows.x, rows.out = rows.x + start, rows.out + first * self.out_columns
        if rows.g:
            rows.g += start
        rows.mean, rows.variance = rows.mean + first, rows.variance + first
        rows.rows, rows.sums = min(self.rows_in_task, rows.rows - first), rows.sums + index * 2 * rows.columns
        self.function(&rows)
        self.finish(first, &rows)

    cdef void finish(self, Index first, const Rows* rows) noexcept nogil:
        """More work on a task's rows, while they are in the cache."""


def sum_rows(cnp.ndarray x, cnp.ndarray factor, cnp.ndarray result):
    """Sums each row of x, or of x times `factor`, into an element of `result`. All are dense float32 in one order."""
    cdef RowJob job = RowJob.__new__(RowJob)
    job.x, job.g, job.out = x, factor, result
    job.divide(cnp.PyArray_SIZE(x) // cnp.PyArray_SIZE(result))
    job.run(row_kernels(isa()).total)


cdef along(RowsFunction function, x, int axis, g=None, bint overwrite=False):
    if not is_floats(x) or not (g is None or is_floats(g)) or axis not in (1, x.ndim - 1):
        return NotImplemented
    result = RowJob(x, ROWS if axis == x.ndim - 1 else PIXELS, x.shape[axis], g, overwrite).run(function)
    return result if g is None else (result,)


def softmax(x, axis):
    return along(row_kernels(isa()).softmax, x, axis)


def log_softmax(x, axis):
    return along(row_kernels(isa()).log_softmax, x, axis)


def softmax_backward(g, x, axis, result, *, needs, overwrite):
    return along(row_kernels(isa()).softmax_backward, result, axis, g, overwrite)


def log_softmax_backward(g, x, axis, result, *, needs, overwrite):
    return along(row_kernels(isa()).log_softmax_backward, result, axis, g, overwrite)


@cython.final
cdef class CrossEntropy(RowJob):
    """Turns each row's log-softmax into its loss, or its softmax into its gradient."""

    cdef cnp.ndarray target, weight
    cdef const int64_t* labels
    cdef float* each  # each row's loss; in backward, its gradient
    cdef int64_t ignored
    cdef double smoothing, class_weight, label_weight  # the sums of `weights` over the classes and over the labels
    cdef bint backward

    cdef bint take_labels(self, target, weight, int64_t ignored, double smoothing) except -1:
        """False if one is out of range."""
        cdef Index row, column, classes = self.rows.columns
        self.target = cnp.PyArray_FROM_OTF(target, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
        self.weight = None if weight is None else dense(weight, ROWS)
        self.labels, self.rows.weight = <int64_t*>self.target.data, floats(self.weight)
        self.ignored, self.smoothing = ignored, smoothing
        for column in range(classes):
            self.class_weight += self.weight_of(column)
        for row in range(self.rows.rows):
            if self.labels[row] != ignored:
                if not 0 <= self.labels[row] < classes:
                    return False
                self.label_weight += self.weight_of(self.labels[row])
        return True

    cdef inline float weight_of(self, Index column) noexcept nogil:
        return self.rows.weight[column] if self.rows.weight else 1

    cdef void finish(self, Index first, const Rows* rows) noexcept nogil:
        cdef Index row, column, label, classes = rows.columns
        cdef float own, scale, upstream, everywhere = self.smoothing / classes
        cdef double loss
        cdef float* values = rows.out
        for row in range(first, first + rows.rows):
            label = self.labels[row]
            own = 0 if label == self.ignored else (1 - self.smoothing) * self.weight_of(label)
            if label == self.ignored:
                self.each[row] = 0
                memset(values, 0, classes * sizeof(float))
            elif self.backward:
                upstream = self.each[row]
                scale = (own + everywhere * self.class_weight) * upstream
                for column in range(classes):
                    values[column] *= scale
                values[label] -= own * upstream
                for column in range(classes if self.smoothing else 0):
                    values[column] -= everywhere * self.weight_of(column) * upstream
            else:
                loss = -own * values[label]
                for column in range(classes if self.smoothing else 0):
                    loss -= everywhere * self.weight_of(column) * values[column]
                self.each[row] = loss
            values += classes


cdef CrossEntropy labelled(x, target, weight, ignored, smoothing):
    if not is_floats(x) or not cnp.PyArray_Check(target) or not (weight is None or is_floats(weight)):
        return None
    cdef CrossEntropy job = CrossEntropy(x, PIXELS, x.shape[1])
    return job if job.take_labels(target, weight, ignored, smoothing) else None  # the definition names a bad label


def cross_entropy(x, target, weight, ignored, str reduction, smoothing):
    cdef CrossEntropy job = labelled(x, target, weight, ignored, smoothing)
    cdef double total = 0
    cdef Index row
    if job is None:
        return NotImplemented
    losses = empty_floats(shape_of(target), ROWS)
    job.each = floats(losses)
    job.run(row_kernels(isa()).log_softmax)
    if reduction == "none":
        return losses
    for row in range(job.rows.rows):
        total += job.each[row]
    cdef cnp.ndarray result = empty_floats((), ROWS)
    (<float*>result.data)[0] = total / job.label_weight if reduction == "mean" else total
    return result


def cross_entropy_backward(g, x, target, weight, ignored, str reduction, smoothing, result, *, needs, overwrite):
    cdef CrossEntropy job = labelled(x, target, weight, ignored, smoothing)
    if job is None:
        return NotImplemented
    upstream = empty_floats(shape_of(target), ROWS)
    upstream[...] = <double>g.item() / job.label_weight if reduction == "mean" else g
    job.each, job.backward = floats(upstream), True
    return (job.run(row_kernels(isa()).softmax),)


cdef run_layer_norm(RowJob job, RowsFunction function, weight, bias, eps, cnp.ndarray mean, cnp.ndarray variance):
    cdef cnp.ndarray weights = None if weight is None else dense(weight, ROWS)
    cdef cnp.ndarray biases = None if bias is None else dense(bias, ROWS)
    job.rows.weight, job.rows.bias = floats(weights), floats(biases)
    job.rows.mean, job.rows.variance, job.rows.eps = <double*>mean.data, <double*>variance.data, eps
    return job.run(function)


cdef RowJob over_last(x, weight, bias, tuple shape, g, bint overwrite):
    cdef Index columns = 1
    if not is_floats(x) or not all([each is None or is_floats(each) for each in (weight, bias, g)]):
        return None
    for size in shape:
        columns *= size
    return RowJob(x, ROWS, columns, g, overwrite)


def layer_norm(x, weight, bias, shape, eps):
    cdef RowJob job = over_last(x, weight, bias, shape, None, False)
    if job is None:
        return NotImplemented
    mean, variance = np.empty(job.rows.rows), np.empty(job.rows.rows)
    return run_layer_norm(job, row_kernels(isa()).layer_norm, weight, bias, eps, mean, variance), mean, variance


def layer_norm_backward(g, x, weight, bias, shape, eps, result, mean, variance, *, needs, overwrite):
    """`mean` and `variance` are what the kernel above returned."""
    cdef RowJob job = over_last(x, weight, bias, shape, g, overwrite)
    if job is None:
        return NotImplemented
    sums = np.zeros((job.tasks, 2, *shape), np.float32)
    job.rows.sums = <float*>cnp.PyArray_DATA(sums)
    x_grad = run_layer_norm(job, row_kernels(isa()).layer_norm_backward, weight, bias, eps, mean, variance)
    return x_grad, *[sums[:, which].sum(0, np.float64).astype(np.float32) for which in range(2)]


KERNELS = by_name((
    softmax, softmax_backward, log_softmax, log_softmax_backward, cross_entropy, cross_entropy_backward, layer_norm,
    layer_norm_backward,
))
