"""float32 batch and group norm: two passes over memory forward, and two backward. Between them all is float64."""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt

from microdl._kernels.cpu.channels cimport MEAN, OFFSET, SCALE, SHIFT, SLOPE, Gate, Passes, channel_kernels_in_use
from microdl._kernels.cpu.pool cimport empty
from microdl._kernels.cpu.walk cimport (
    PIXELS, ROWS, Index, by_name, dense, empty_floats, floats, is_floats, is_writable, shape_of,
)

from functools import partial

cnp.import_array()


cdef enum:
    PROBES = 4  # pixels averaged for a first guess at the mean


cdef cnp.dtype FLOAT64 = cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64)


@cython.final
cdef class Norm(Passes):
    """Normalises each group of channels of each sample. For batch norm, the whole batch is one sample."""

    cdef cnp.ndarray x, weight, bias, mean, variance  # the statistics are (samples * groups,) float64
    cdef double* means
    cdef double* variances
    cdef Index groups, width
    cdef double eps

    def __cinit__(self, cnp.ndarray x, weight, bias, Index samples, Index groups, double eps):
        self.x, self.groups, self.width, self.eps = dense(x, PIXELS), groups, x.shape[1] // groups, eps
        self.weight = None if weight is None else dense(weight, ROWS)
        self.bias = None if bias is None else dense(bias, ROWS)
        self.prepare(self.x, samples, x.shape[1])

    cdef inline double gain(self, Index channel) noexcept:
        return 1 if self.weight is None else floats(self.weight)[channel]

    cdef int hold(self, mean, variance) except -1:
        self.mean = cnp.PyArray_FROM_OTF(mean, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
        self.variance = cnp.PyArray_FROM_OTF(variance, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
        self.means, self.variances = <double*>self.mean.data, <double*>self.variance.data
        return 0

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
        cdef const float* x
        cdef double mean, variance
        for sample in range(self.samples):
            x = self.stretch.x + (sample * self.pixels + self.pixels // (2 * PROBES + 1)) * self.channels
            for channel in range(self.channels):
                mean = 0
                for probe in range(PROBES):
                    mean += x[probe * gap + channel]
                self.row(sample, MEAN)[channel] = mean / PROBES
        if not self.take_moments():
            self.take_moments()

        self.hold(empty((self.samples * self.groups,), FLOAT64), empty((self.samples * self.groups,), FLOAT64))
        for sample in range(self.samples):
            for group in range(self.groups):
                mean = variance = 0
                for channel in range(group * self.width, (group + 1) * self.width):
                    mean += self.sums(sample, 0)[channel]
                mean /= self.width
                for channel in range(group * self.width, (group + 1) * self.width):
                    variance += self.sums(sample, 1)[channel] + (self.sums(sample, 0)[channel] - mean) ** 2
                self.means[sample * self.groups + group] = mean
                self.variances[sample * self.groups + group] = variance / self.width
        return 0

    cdef int use(self, mean, variance) except -1:
        """Sets the coefficients of the result from these statistics."""
        cdef Index sample, group, channel
        cdef double centre, inverse, scale, bias
        self.hold(mean, variance)
        for sample in range(self.samples):
            for group in range(self.groups):
                centre = self.means[sample * self.groups + group]
                inverse = 1 / sqrt(self.variances[sample * self.groups + group] + self.eps)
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

    def backward(self, cnp.ndarray upstream, mean, variance, bint measured, *, needs, overwrite, int number, gate=()):
        """The gradients of x, weight and bias. If the statistics were `measured`, they too depend on x.

        `upstream` is the gradient after the activation of that `number`, whose options are `gate`.
        """
        cdef const Gate* passes = &self.kernels.gates[number]
        cdef cnp.ndarray g = dense(upstream, PIXELS), x_grad = None, weight_grad = None, bias_grad = None
        self.use(mean, variance)
        self.stretch.g, self.stretch.options = floats(g), (*gate, 0, 0)[:2]
        if needs[0] == 0 or passes.is_costly:
            x_grad = g if g is not upstream or (overwrite and is_writable(g)) else empty_floats(shape_of(g), PIXELS)
        if measured or needs != (0,):
            self.run(passes.gradient_sums, x_grad, True)
            self.settle(measured)
            weight_grad, bias_grad = self.over_samples(1), self.over_samples(0)
            if passes.is_costly:  # it has left the gradient before the activation, so now there is no gate
                passes, self.stretch.g = &self.kernels.gates[0], floats(x_grad)
        if needs[0] == 0:
            self.run(passes.gradient, x_grad)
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
                rest = self.means[sample * self.groups + group]
                rest -= <float>rest
                inverse = 1 / sqrt(self.variances[sample * self.groups + group] + self.eps)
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
            floats(result)[channel] = total[channel]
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


def batch_norm_backward(g, x, weight, bias, eps, result, mean, variance, **how):
    """Runs only where the forward kernel did."""
    return Norm(x, weight, bias, 1, x.shape[1], eps).backward(g, mean, variance, True, **how)


def group_norm_backward(g, x, weight, bias, groups, eps, result, mean, variance, **how):
    return Norm(x, weight, bias, len(x), groups, eps).backward(g, mean, variance, True, **how)


def batch_norm_inference_backward(g, x, weight, bias, mean, variance, eps, result, **how):
    return Norm(x, weight, bias, 1, x.shape[1], eps).backward(g, mean, variance, False, **how)


def with_every_gate(*backwards):
    """`<norm>_backward`, and `<norm>_<activation>_backward` for each activation in simd/channels.cpp."""
    cdef const Gate* gates = channel_kernels_in_use().gates
    cdef int number = 0
    kernels = {}
    while gates[number].name:
        ending = f"_{gates[number].name.decode()}_backward" if number else "_backward"
        kernels |= {each.__name__.replace("_backward", ending): partial(each, number=number) for each in backwards}
        number += 1
    return kernels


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


KERNELS = by_name((batch_norm, batch_norm_inference, group_norm, track_statistics))
KERNELS |= with_every_gate(batch_norm_backward, batch_norm_inference_backward, group_norm_backward)
