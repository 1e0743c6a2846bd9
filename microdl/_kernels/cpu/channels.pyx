"""Batch norm, group norm and sums: passes over float32 data that lies in memory as (samples, pixels, channels).

A task sums a bounded stretch in float32, and the tasks' sums are added in float64. How the work is cut depends on the
shape alone, so the thread count never changes a result.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt
from libc.string cimport memcpy, memset

from microdl._kernels.cpu.pool cimport Block, take
from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, round_up, threads_for
from microdl._kernels.cpu.walk cimport (
    ITEM, PIXELS, ROWS, Index, by_name, dense, empty_floats, floats, is_floats, is_writable, orders_of, shape_of,
)

from microdl._kernels.cpu.pointwise import KERNELS as POINTWISE
from microdl._kernels.cpu.product import matmul
from microdl._kernels.cpu.rows import sum_rows

cnp.import_array()


cdef extern from "simd/channels.h" nogil:
    enum: MEAN, SCALE, SHIFT, SLOPE, OFFSET, COEFFICIENTS

    struct Sweep:
        const float* x
        const float* g
        float* out
        const float* coefficients
        float* sums
        Index count, period
        bint gated
        float low, high

    ctypedef void (*SweepFunction)(const Sweep*) noexcept nogil

    struct ChannelKernels:
        SweepFunction total, moments, normalize, gradient_sums, gradient

    const ChannelKernels* channel_kernels(int isa)


cdef enum:
    PERIOD = 128  # the fewest elements in a row
    TASK_ROWS = 256
    PROBES = 4  # pixels averaged for a first guess at the mean


cdef class Passes(Job):
    """Sweeps over x (samples, pixels, channels), with coefficients and sums for each channel of each sample."""

    cdef const ChannelKernels* kernels
    cdef Sweep sweep
    cdef SweepFunction function
    cdef Index samples, pixels, channels, stretch, stretches
    cdef Block memory
    cdef double* partial  # (samples, stretches, 2, channels)
    cdef float* coefficients  # (samples, COEFFICIENTS, channels)
    cdef bint summing

    cdef int prepare(self, cnp.ndarray x, Index samples, Index channels) except -1:
        cdef Index size = cnp.PyArray_SIZE(x), period = channels
        self.kernels = channel_kernels(isa())
        self.samples, self.pixels, self.channels = samples, size // (samples * channels), channels
        while period < size // samples and (period < PERIOD or (period % 16 and period < 4 * PERIOD)):
            period += channels
        self.sweep.x, self.sweep.period = <float*>x.data, period
        self.stretch = period * min(TASK_ROWS, round_up(ceil_div(size, 8 * period), 16))
        self.stretches = ceil_div(size // samples, self.stretch)
        cdef Index sums = samples * self.stretches * 2 * channels
        self.memory = take(sums * sizeof(double) + samples * COEFFICIENTS * channels * ITEM)
        self.partial = <double*>self.memory.data
        self.coefficients = <float*>(self.partial + sums)
        memset(self.coefficients, 0, samples * COEFFICIENTS * channels * ITEM)
        return 0

    cdef inline float* row(self, Index sample, int coefficient) noexcept nogil:
        return self.coefficients + (sample * COEFFICIENTS + coefficient) * self.channels

    cdef inline double* sums(self, Index sample, int which) noexcept nogil:
        return self.partial + (sample * self.stretches * 2 + which) * self.channels

    cdef int run(self, SweepFunction function, cnp.ndarray out) except -1:
        """Writes `out`, or if that is None leaves the sums."""
        cdef Index sample, stretch, channel, size = self.samples * self.pixels * self.channels
        cdef double* total
        self.function, self.summing = function, out is None
        self.sweep.out = floats(out)
        self.launch(self.samples * self.stretches, threads_for(size), (COEFFICIENTS + 2) * self.sweep.period * ITEM)
        for sample in range(self.samples if self.summing else 0):
            total = self.sums(sample, 0)
            for stretch in range(1, self.stretches):
                for channel in range(2 * self.channels):
                    total[channel] += total[stretch * 2 * self.channels + channel]
        return 0

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        if self.summing:  # start at the end, which the last op left in the cache; the next pass starts where this ends
            index = self.samples * self.stretches - 1 - index
        cdef Sweep sweep = self.sweep
        cdef Index channels = self.channels, size = self.pixels * channels, which, copy, channel
        cdef Index sample = index // self.stretches, start = index % self.stretches * self.stretch
        cdef Index copies = sweep.period // channels
        cdef float* tiled = <float*>scratch
        cdef double* partial = self.partial + index * 2 * channels
        for which in range(COEFFICIENTS):
            for copy in range(copies):
                memcpy(tiled + which * sweep.period + copy * channels, self.row(sample, which), channels * ITEM)
        sweep.coefficients, sweep.sums = tiled, tiled + COEFFICIENTS * sweep.period
        sweep.count, start = min(self.stretch, size - start), start + sample * size
        sweep.x, sweep.g, sweep.out = sweep.x + start, sweep.g + start, sweep.out + start
        memset(sweep.sums, 0, 2 * sweep.period * ITEM)
        self.function(&sweep)
        if self.summing:
            memset(partial, 0, 2 * channels * sizeof(double))
            for which in range(2):
                for copy in range(copies):
                    for channel in range(channels):
                        partial[which * channels + channel] += sweep.sums[(which * copies + copy) * channels + channel]


@cython.final
cdef class Norm(Passes):
    """Normalises each group of channels of each sample. For batch norm, the whole batch is one sample."""

    cdef cnp.ndarray x, weight, bias, mean, variance  # the statistics are (samples * groups,) float64
    cdef Index groups, width
    cdef double eps

    def __cinit__(self, cnp.ndarray x, weight, bias, Index samples, Index groups, double eps):
        self.x, self.groups, self.width, self.eps = dense(x, PIXELS), groups, x.shape[1] // groups, eps
        self.weight = None if weight is None else dense(weight, ROWS)
        self.bias = None if bias is None else dense(bias, ROWS)
        self.prepare(self.x, samples, x.shape[1])

    cdef inline double gain(self, Index channel) noexcept:
        return 1 if self.weight is None else (<float*>self.weight.data)[channel]

    cdef bint take_moments(self) except -1:
        """Turns sums about a guess into each channel's mean and variance. Tells whether the guess was close."""
        cdef Index sample, channel
        cdef double error, variance
        cdef bint close = True
        self.run(self.kernels.moments, None)
        for sample in range(self.samples):
            for channel in range(self.channels):
                error = self.sums(sample, 0)[channel] / self.pixels
                variance = self.sums(sample, 1)[channel] / self.pixels - error * error
                close = close and not error * error > 16 * variance
                self.sums(sample, 0)[channel] = self.row(sample, MEAN)[channel] + error
                self.sums(sample, 1)[channel] = 0 if variance < 0 else variance
                self.row(sample, MEAN)[channel] = self.sums(sample, 0)[channel]
        return close

    cdef int measure(self) except -1:
        """One pass gives both moments, and loses no precision so long as it is taken about a value near the mean."""
        cdef Index sample, group, channel, probe, gap = self.pixels // PROBES * self.channels
        cdef cnp.npy_intp count = self.samples * self.groups
        cdef const float* x
        cdef double mean, variance
        for sample in range(self.samples):
            x = self.sweep.x + (sample * self.pixels + self.pixels // (2 * PROBES + 1)) * self.channels
            for channel in range(self.channels):
                mean = 0
                for probe in range(PROBES):
                    mean += x[probe * gap + channel]
                self.row(sample, MEAN)[channel] = mean / PROBES
        if not self.take_moments():
            self.take_moments()

        self.mean = cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT64, False)
        self.variance = cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT64, False)
        for sample in range(self.samples):
            for group in range(self.groups):
                mean = variance = 0
                for channel in range(group * self.width, (group + 1) * self.width):
                    mean += self.sums(sample, 0)[channel]
                mean /= self.width
                for channel in range(group * self.width, (group + 1) * self.width):
                    variance += self.sums(sample, 1)[channel] + (self.sums(sample, 0)[channel] - mean) ** 2
                (<double*>self.mean.data)[sample * self.groups + group] = mean
                (<double*>self.variance.data)[sample * self.groups + group] = variance / self.width
        return 0

    cdef int use(self, mean, variance) except -1:
        """Sets the coefficients of the result from these statistics."""
        cdef Index sample, group, channel
        cdef double centre, inverse, scale, bias
        self.mean = cnp.PyArray_FROM_OTF(mean, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
        self.variance = cnp.PyArray_FROM_OTF(variance, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
        for sample in range(self.samples):
            for group in range(self.groups):
                centre = (<double*>self.mean.data)[sample * self.groups + group]
                inverse = 1 / sqrt((<double*>self.variance.data)[sample * self.groups + group] + self.eps)
                for channel in range(group * self.width, (group + 1) * self.width):
                    scale, bias = inverse * self.gain(channel), 0 if self.bias is None else floats(self.bias)[channel]
                    self.row(sample, MEAN)[channel], self.row(sample, SCALE)[channel] = centre, scale
                    self.row(sample, SHIFT)[channel] = bias - (centre - <float>centre) * scale  # what float32 left out
        return 0

    cdef cnp.ndarray result(self):
        result = empty_floats(shape_of(self.x), PIXELS)
        self.run(self.kernels.normalize, result)
        return result

    cdef tuple forward(self):
        self.measure()
        self.use(self.mean, self.variance)
        return self.result(), self.mean, self.variance

    cdef tuple backward(self, cnp.ndarray upstream, mean, variance, bint measured, needs, bint overwrite, gate):
        """The gradients of x, weight and bias. If the statistics were `measured`, they too depend on x."""
        cdef cnp.ndarray g = dense(upstream, PIXELS), x_grad = None, weight_grad = None, bias_grad = None
        self.use(mean, variance)
        self.sweep.g, self.sweep.gated = <float*>g.data, gate is not None
        if gate is not None:
            self.sweep.low, self.sweep.high = gate
        if measured or needs != (0,):
            self.run(self.kernels.gradient_sums, None)
            self.settle(measured)
            weight_grad, bias_grad = self.over_samples(1), self.over_samples(0)
        if needs[0] == 0:
            x_grad = g if g is not upstream or (overwrite and is_writable(g)) else empty_floats(shape_of(g), PIXELS)
            self.run(self.kernels.gradient, x_grad)
        return x_grad, weight_grad, bias_grad

    cdef void settle(self, bint measured) noexcept:
        """From the sums of g and g * (x - MEAN): the sum of g * standardized x, and the gradient's coefficients."""
        cdef Index sample, group, channel
        cdef double rest, inverse, level, tilt, share = measured / <double>(self.pixels * self.width)
        cdef double* plain
        cdef double* weighted
        for sample in range(self.samples):
            plain, weighted = self.sums(sample, 0), self.sums(sample, 1)
            for group in range(self.groups):
                rest = (<double*>self.mean.data)[sample * self.groups + group]
                rest -= <float>rest
                inverse = 1 / sqrt((<double*>self.variance.data)[sample * self.groups + group] + self.eps)
                level = tilt = 0
                for channel in range(group * self.width, (group + 1) * self.width):
                    weighted[channel] = (weighted[channel] - rest * plain[channel]) * inverse
                    level += self.gain(channel) * plain[channel] * share * inverse
                    tilt += self.gain(channel) * weighted[channel] * share * inverse * inverse
                for channel in range(group * self.width, (group + 1) * self.width if measured else 0):
                    self.row(sample, SLOPE)[channel], self.row(sample, OFFSET)[channel] = -tilt, rest * tilt - level

    cdef cnp.ndarray over_samples(self, int which):
        cdef cnp.ndarray result = empty_floats((self.channels,), ROWS)
        cdef Index sample, channel
        cdef double* total = self.sums(0, which)
        for sample in range(1, self.samples):
            for channel in range(self.channels):
                total[channel] += self.sums(sample, which)[channel]
        for channel in range(self.channels):
            (<float*>result.data)[channel] = total[channel]
        return result


cdef bint suits(x, weight, bias) noexcept:
    return is_floats(x) and (weight is None or is_floats(weight)) and (bias is None or is_floats(bias))


def batch_norm(x, weight, bias, eps):
    return Norm(x, weight, bias, 1, x.shape[1], eps).forward() if suits(x, weight, bias) else NotImplemented


def group_norm(x, weight, bias, groups, eps):
    return Norm(x, weight, bias, len(x), groups, eps).forward() if suits(x, weight, bias) else NotImplemented


def batch_norm_inference(x, weight, bias, mean, variance, eps):
    if not suits(x, weight, bias):
        return NotImplemented
    cdef Norm norm = Norm(x, weight, bias, 1, x.shape[1], eps)
    norm.use(mean, variance)
    return norm.result()


def batch_norm_backward(g, x, weight, bias, eps, result, mean, variance, *, needs, overwrite, gate=None):
    """Runs only where the forward kernel did. With `gate=(low, high)`, g is of the result clamped to that range."""
    return Norm(x, weight, bias, 1, x.shape[1], eps).backward(g, mean, variance, True, needs, overwrite, gate)


def group_norm_backward(g, x, weight, bias, groups, eps, result, mean, variance, *, needs, overwrite, gate=None):
    return Norm(x, weight, bias, len(x), groups, eps).backward(g, mean, variance, True, needs, overwrite, gate)


def batch_norm_inference_backward(g, x, weight, bias, mean, variance, eps, result, *, needs, overwrite, gate=None):
    return Norm(x, weight, bias, 1, x.shape[1], eps).backward(g, mean, variance, False, needs, overwrite, gate)


cdef bint is_vector(array, int kind, Index size) noexcept:
    if not isinstance(array, cnp.ndarray) or cnp.PyArray_TYPE(array) != kind or not cnp.PyArray_ISCARRAY(array):
        return False
    return cnp.PyArray_NDIM(array) == 1 and cnp.PyArray_SIZE(array) == size


def track_statistics(
    cnp.ndarray running_mean, cnp.ndarray running_var, cnp.ndarray mean, cnp.ndarray variance, double momentum, count
):
    cdef Index channel, size = cnp.PyArray_SIZE(mean)
    cdef double unbiased = momentum * count / (count - 1)
    if not (is_vector(running_mean, cnp.NPY_FLOAT32, size) and is_vector(running_var, cnp.NPY_FLOAT32, size)):
        return NotImplemented
    if not (is_vector(mean, cnp.NPY_FLOAT64, size) and is_vector(variance, cnp.NPY_FLOAT64, size)):
        return NotImplemented
    cdef float* means = <float*>running_mean.data
    cdef float* variances = <float*>running_var.data
    for channel in range(size):
        means[channel] = means[channel] * (1 - momentum) + (<double*>mean.data)[channel] * momentum
        variances[channel] = variances[channel] * (1 - momentum) + (<double*>variance.data)[channel] * unbiased


def sum(x, tuple axes, bint keepdim, factor=None):
    """The sum of x, or of x times a `factor` of its shape, over axes that are neighbours in memory."""
    if not is_floats(x) or not orders_of(x):
        return NotImplemented
    cdef cnp.ndarray array = x
    cdef int axis, order = ROWS if orders_of(x) & ROWS else PIXELS
    cdef Index sample, channel, samples = 1, pixels = 1, channels = 1
    for axis in range(array.ndim) if order == ROWS else (0, *range(2, array.ndim), 1):
        if array.shape[axis] == 1:
            continue
        if array.strides[axis] == 0 or (axis in axes and channels > 1):
            return NotImplemented
        if axis in axes:
            pixels *= array.shape[axis]
        elif pixels > 1:
            channels *= array.shape[axis]
        else:
            samples *= array.shape[axis]
    cdef bint brief = samples > 1 and pixels * channels < 8 * PERIOD  # too little for a task
    if pixels < 8 or (brief and channels > 1):
        return NotImplemented

    shape = [1 if axis in axes else array.shape[axis] for axis in range(array.ndim)]
    cdef cnp.ndarray result = empty_floats(shape, order), other = None if factor is None else dense(factor, order)
    cdef Passes passes = Passes.__new__(Passes)
    array = dense(array, order)
    if brief:
        sum_rows(array, other, result)
    else:
        passes.prepare(array, samples, channels)
        passes.sweep.g = floats(other)
        passes.run(passes.kernels.total if factor is None else passes.kernels.gradient_sums, None)
        for sample in range(samples):
            for channel in range(channels):
                floats(result)[sample * channels + channel] = passes.sums(sample, factor is not None)[channel]
    return result if keepdim else result.squeeze(axes)


def mul_backward(g, x, y, result, *, needs, overwrite):
    """Where one factor is broadcast, as a channel's gate is, its gradient is summed without being stored."""
    if needs != (0, 1) or not (is_floats(g) and is_floats(x) and is_floats(y)):
        return NotImplemented
    whole, small = (x, y) if x.size > y.size else (y, x)
    if whole.shape != g.shape or small.size == g.size:
        return NotImplemented
    sizes = (1,) * (g.ndim - small.ndim) + small.shape
    summed = sum(whole, tuple([axis for axis in range(g.ndim) if sizes[axis] == 1]), True, g)
    if summed is NotImplemented:
        return NotImplemented
    spread = POINTWISE["mul"](g, small, out=g if overwrite and is_writable(g) else None)
    if spread is NotImplemented:
        return NotImplemented
    return (spread, summed.reshape(small.shape))[::1 if whole is x else -1]


def conv_bias_grad(g, geometry):
    return sum(g, (0, *range(2, g.ndim)), False)


def linear_backward(g, x, weight, bias, result, *, needs, overwrite):
    """All three gradients in one call, which is most of a small layer's time."""
    x_grad = matmul(g, weight) if 0 in needs else None
    weight_grad = matmul(g.T, x) if 1 in needs else None
    bias_grad = sum(g, (0,), False) if 2 in needs else None
    if x_grad is NotImplemented or weight_grad is NotImplemented or not is_floats(g):
        return NotImplemented
    return x_grad, weight_grad, g.sum(0, "float64").astype("float32") if bias_grad is NotImplemented else bias_grad


KERNELS = by_name((
    batch_norm, batch_norm_backward, batch_norm_inference, batch_norm_inference_backward, group_norm,
    group_norm_backward, track_statistics, sum, mul_backward, conv_bias_grad, linear_backward,
))
KERNELS |= {
    f"{name}_gated_backward": KERNELS[f"{name}_backward"]
    for name in ("batch_norm", "batch_norm_inference", "group_norm")
}
