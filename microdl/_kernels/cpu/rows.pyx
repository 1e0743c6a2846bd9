"""float32 kernels that work along one axis: softmax, the losses of classes, and layer norm."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from microdl._kernels.cpu.product cimport Matrix, kernels_for
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, threads_for
from microdl._kernels.cpu.walk cimport (
    ITEM, PIXELS, ROWS, Index, by_name, dense, empty_floats, floats, is_floats, is_writable, orders_of, shape_of,
)

import numpy as np

from microdl._kernels.cpu.walk import assign

cnp.import_array()


cdef extern from "simd/rows.h" nogil:
    enum: ABREAST

    struct Rows:
        const float* x
        const float* g
        float* out
        Index rows, columns
        bint abreast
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
    SHORT = 32  # columns: rows up to this long go abreast
    SHORT_APART = 64  # and up to this, if they would have to be transposed otherwise


cdef class RowJob(Job):
    """Applies a function to the rows of x, and of g if there is one. `out` is g where that may be overwritten.

    Short rows, such as a pixel's classes, go abreast: a block of them is copied so that each has a lane of its own.
    """

    cdef Rows rows
    cdef RowsFunction function
    cdef cnp.ndarray x, g, out
    cdef Index out_columns, rows_in_task, tasks
    cdef bint is_apart  # whether the arrays lie as (planes, columns, plane_rows), rather than as (rows, columns)
    cdef Index plane_rows

    cdef int hold(self, cnp.ndarray x, int order, Index columns, cnp.ndarray g, bint overwrite) except -1:
        self.x = dense(x, order)
        if g is not None:
            self.g = dense(g, order)
            overwrite = self.g is not g or (overwrite and is_writable(g))
        self.out = self.g if overwrite else empty_floats(shape_of(x), order)
        self.divide(columns)
        return 0

    cdef bint hold_along(self, cnp.ndarray x, int axis, cnp.ndarray g, bint overwrite) except -1:
        """False if no way suits that axis. Axis 1 can always be made the innermost."""
        cdef Index later, after = 1, columns = x.shape[axis]
        for later in range(axis + 1, x.ndim):
            after *= x.shape[later]
        cdef int order = PIXELS if axis == 1 and orders_of(x) == PIXELS else ROWS
        self.is_apart = after > 1 and order == ROWS
        self.plane_rows = after if self.is_apart else cnp.PyArray_SIZE(x) // columns
        self.rows.abreast = self.plane_rows >= ABREAST // 2 and columns <= (SHORT_APART if self.is_apart else SHORT)
        if self.is_apart and not self.rows.abreast:
            if axis != 1:
                return False
            order, self.is_apart = PIXELS, False
        self.hold(x, order, columns, g, overwrite)
        return True

    cdef void divide(self, Index columns) noexcept:
        self.rows.x, self.rows.g, self.rows.out = floats(self.x), floats(self.g), floats(self.out)
        self.rows.rows, self.rows.columns = cnp.PyArray_SIZE(self.x) // columns, columns
        self.out_columns = cnp.PyArray_SIZE(self.out) // self.rows.rows
        self.rows_in_task = max(TASK // (columns + 32), 1 if self.g is None else SUMMED_ROWS)
        if self.rows.abreast:
            self.rows_in_task = ceil_div(TASK, columns * ABREAST) * ABREAST
        self.tasks = ceil_div(self.rows.rows, self.rows_in_task)

    cdef cnp.ndarray run(self, RowsFunction function):
        self.function = function
        cdef double cycles = 3.0 * self.rows.rows * (self.rows.columns + (2 if self.rows.abreast else 32))
        self.launch(self.tasks, threads_for(cycles), self.rows.abreast * 2 * self.rows.columns * ABREAST * ITEM)
        return self.out

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Rows rows = self.rows
        cdef Index first = index * self.rows_in_task, start = first * rows.columns
        cdef Index stop = min(first + self.rows_in_task, rows.rows)
        if rows.abreast:
            while first < stop:
                first += self.take_block(first, stop, <float*>scratch)
            return
        rows.x, rows.out = rows.x + start, rows.out + first * self.out_columns
        if rows.g:
            rows.g += start
        rows.mean, rows.variance = rows.mean + first, rows.variance + first
        rows.rows, rows.sums = stop - first, rows.sums + index * 2 * rows.columns
        self.function(&rows)
        self.finish(first, &rows)

    cdef Index take_block(self, Index first, Index stop, float* scratch) noexcept nogil:
        """Does some rows abreast, and tells how many."""
        cdef Rows rows = self.rows
        rows.x, rows.g, rows.out = scratch, scratch + rows.columns * ABREAST, scratch
        rows.rows = min(<Index>ABREAST, stop - first, self.plane_rows - first % self.plane_rows)
        self.move(self.rows.x, rows.x, first, rows.rows, True)
        if self.rows.g:
            self.move(self.rows.g, rows.g, first, rows.rows, True)
        self.function(&rows)
        if self.finish(first, &rows):
            self.move(self.rows.out, rows.out, first, rows.rows, False)
        return rows.rows

    cdef void move(self, const float* array, const float* block, Index first, Index count, bint inward) noexcept nogil:
        cdef Index columns = self.rows.columns, within = first % self.plane_rows
        cdef Matrix near = Matrix(<char*>block, ITEM, ABREAST * ITEM)
        cdef Matrix far = Matrix(<char*>(array + first * columns), columns * ITEM, ITEM)
        if self.is_apart:
            far = Matrix(<char*>(array + (first - within) * columns + within), ITEM, self.plane_rows * ITEM)
        kernels_for(ITEM).copy(&far if inward else &near, &near if inward else &far, count, columns, False)

    cdef bint finish(self, Index first, const Rows* rows) noexcept nogil:
        """More work on some rows, while they are in the cache. Tells whether they are still wanted."""
        return True


def sum_rows(cnp.ndarray x, cnp.ndarray factor, cnp.ndarray result):
    """Sums each row of x, or of x times `factor`, into an element of `result`. All are dense float32 in one order."""
    cdef RowJob job = RowJob.__new__(RowJob)
    job.x, job.g, job.out = x, factor, result
    job.divide(cnp.PyArray_SIZE(x) // cnp.PyArray_SIZE(result))
    job.run(row_kernels(isa()).total)


cdef along(RowsFunction function, x, int axis, g=None, bint overwrite=False):
    cdef RowJob job = RowJob.__new__(RowJob)
    if not (is_floats(x) and (g is None or is_floats(g)) and 0 <= axis < x.ndim):
        return NotImplemented
    if not job.hold_along(x, axis, g, overwrite):
        return NotImplemented
    return job.run(function) if g is None else (job.run(function),)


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
    """Turns each row's log-softmax into its loss, or its softmax into its gradient. `nll_loss` only picks."""

    cdef cnp.ndarray target, weight, losses
    cdef const int64_t* labels
    cdef float* each  # the data of `losses`: each row's loss or, in backward, its gradient
    cdef int64_t ignored
    cdef double smoothing, class_weight, label_weight  # the sums of `weights` over the classes and over the labels
    cdef bint backward

    cdef bint take_labels(self, target, weight, int64_t ignored, double smoothing) except -1:
        """False if one is out of range."""
        cdef Index row, column, classes = self.rows.columns, counted = 0, strays = 0
        self.target = cnp.PyArray_FROM_OTF(target, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
        self.weight = None if weight is None else dense(weight, ROWS)
        self.labels, self.rows.weight = <int64_t*>self.target.data, floats(self.weight)
        self.ignored, self.smoothing = ignored, smoothing
        for column in range(classes):
            self.class_weight += self.weight_of(column)
        for row in range(self.rows.rows):
            counted += self.labels[row] != ignored
            strays += (self.labels[row] != ignored) & (<uint64_t>self.labels[row] >= <uint64_t>classes)
        if weight is None:
            self.label_weight = counted
        elif not strays:
            for row in range(self.rows.rows):
                self.label_weight += 0 if self.labels[row] == ignored else self.weight_of(self.labels[row])
        return not strays

    cdef inline float weight_of(self, Index column) noexcept nogil:
        return self.rows.weight[column] if self.rows.weight else 1

    cdef bint finish(self, Index first, const Rows* rows) noexcept nogil:
        if rows.abreast:
            self.finish_rows(first, rows, 1, ABREAST)
        else:
            self.finish_rows(first, rows, rows.columns, 1)
        return self.backward

    cdef inline void finish_rows(self, Index first, const Rows* rows, Index row_step, Index step) noexcept nogil:
        cdef Index row, column, label, classes = rows.columns
        cdef float own, scale, upstream, everywhere = self.smoothing / classes
        cdef double loss
        cdef float* values = rows.out
        for row in range(first, first + rows.rows):
            label = self.labels[row]
            own = 0 if label == self.ignored else (1 - self.smoothing) * self.weight_of(label)
            if label == self.ignored:
                self.each[row] = 0
                for column in range(classes):
                    values[column * step] = 0
            elif self.backward:
                upstream = self.each[row]
                scale = (own + everywhere * self.class_weight) * upstream
                for column in range(classes):
                    values[column * step] *= scale
                values[label * step] -= own * upstream
                for column in range(classes if self.smoothing else 0):
                    values[column * step] -= everywhere * self.weight_of(column) * upstream
            else:
                loss = -own * values[label * step]
                for column in range(classes if self.smoothing else 0):
                    loss -= everywhere * self.weight_of(column) * values[column * step]
                self.each[row] = loss
            values += row_step

    cdef void pick(self, cnp.ndarray array) noexcept:
        """For `nll_loss`: reads each label's element of the input, or writes that of its gradient, wherever it lies."""
        cdef Index row, rest, label, offset
        cdef int axis
        for row in range(self.rows.rows):
            label = self.labels[row]
            if label == self.ignored:
                self.each[row] = 0
                continue
            rest, offset = row, label * array.strides[1]
            for axis in reversed(range(2, array.ndim)):
                rest, offset = rest // array.shape[axis], offset + rest % array.shape[axis] * array.strides[axis]
            offset += rest * array.strides[0]
            if self.backward:
                (<float*>(array.data + offset))[0] = -self.weight_of(label) * self.each[row]
            else:
                self.each[row] = -self.weight_of(label) * (<float*>(array.data + offset))[0]

    cdef cnp.ndarray reduced(self, str reduction):
        if reduction == "none":
            return self.losses
        cdef double total = sum_of(self.each, self.rows.rows)
        cdef cnp.ndarray result = empty_floats((), ROWS)
        (<float*>result.data)[0] = total / self.label_weight if reduction == "mean" else total
        return result

    cdef int take_gradient(self, g, str reduction) except -1:
        self.losses[...] = <double>g.item() / self.label_weight if reduction == "mean" else g
        self.backward = True
        return 0


cdef CrossEntropy labelled(x, target, weight, ignored, smoothing):
    if not is_floats(x) or x.ndim < 2 or not cnp.PyArray_Check(target) or not (weight is None or is_floats(weight)):
        return None
    cdef CrossEntropy job = CrossEntropy.__new__(CrossEntropy)
    job.losses = empty_floats(shape_of(target), ROWS)
    job.rows.rows, job.rows.columns = cnp.PyArray_SIZE(target), x.shape[1]
    job.each = floats(job.losses)
    return job if job.take_labels(target, weight, ignored, smoothing) else None  # the definition names a bad label


def cross_entropy(x, target, weight, ignored, str reduction, smoothing):
    cdef CrossEntropy job = labelled(x, target, weight, ignored, smoothing)
    if job is None:
        return NotImplemented
    job.hold_along(x, 1, None, False)
    job.run(row_kernels(isa()).log_softmax)
    return job.reduced(reduction)


def nll_loss(x, target, weight, ignored, str reduction):
    cdef CrossEntropy job = labelled(x, target, weight, ignored, 0)
    if job is None:
        return NotImplemented
    job.pick(x)
    return job.reduced(reduction)


cdef double sum_of(const float* values, Index count) noexcept:
    """In several float64 totals, so that no addition waits for the last."""
    cdef double[4] totals = [0, 0, 0, 0]
    cdef Index place
    for place in range(count):
        totals[place % 4] += values[place]
    return totals[0] + totals[1] + totals[2] + totals[3]


def cross_entropy_backward(g, x, target, weight, ignored, str reduction, smoothing, result, *, needs, overwrite):
    cdef CrossEntropy job = labelled(x, target, weight, ignored, smoothing)
    if job is None:
        return NotImplemented
    job.take_gradient(g, reduction)
    job.hold_along(x, 1, None, False)
    return (job.run(row_kernels(isa()).softmax),)


def nll_loss_backward(g, x, target, weight, ignored, str reduction, result, *, needs, overwrite):
    cdef CrossEntropy job = labelled(x, target, weight, ignored, 0)
    if job is None:
        return NotImplemented
    job.take_gradient(g, reduction)
    gradient = empty_floats(shape_of(x), PIXELS if orders_of(x) == PIXELS else ROWS)
    assign(gradient, np.zeros((), np.float32))
    job.pick(gradient)
    return (gradient,)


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
    cdef RowJob job = RowJob.__new__(RowJob)
    job.hold(x, ROWS, columns, g, overwrite)
    return job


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
    softmax, softmax_backward, log_softmax, log_softmax_backward, cross_entropy, cross_entropy_backward, nll_loss,
    nll_loss_backward, layer_norm, layer_norm_backward,
))
