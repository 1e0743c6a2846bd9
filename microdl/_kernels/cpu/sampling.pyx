"""`grid_sample` and its gradients. Each point of the grid reads a few taps along each axis, as in _ops/warping.py."""

cimport cython
cimport numpy as cnp
from libc.math cimport NAN, fabsf, fmodf, rintf
from libc.string cimport memset

from microdl._kernels.cpu.runtime cimport Job, ceil_div, threads_for
from microdl._kernels.cpu.walk cimport PIXELS, ROWS, Index, by_name, dense, empty_floats, floats, is_floats, shape_of

cnp.import_array()

cdef enum:
    NEAREST = 1  # the modes, by their taps along an axis
    BILINEAR = 2
    BICUBIC = 4
    POINTS = 2048  # in a task

cdef enum:
    ZEROS, BORDER, REFLECTION


cdef struct Sloped:  # a number, and its derivative by the grid's coordinate
    float value, slope


cdef struct Taps:  # of one point along one axis
    Index[4] offsets  # in elements; far below zero outside the image
    Sloped[4] weights


cdef Index OUTSIDE = -(<Index>1 << 60)


cdef inline float floor(float x) noexcept nogil:
    """The C library's is a call, on the oldest processors that we compile for."""
    if not fabsf(x) < 1e9:
        return x
    return <int>x - (<int>x > x)


cdef inline Sloped cubic(float fraction, int step) noexcept nogil:
    """Keys' weight of the pixel `step` places after the one that a point has just passed."""
    cdef float sign = -1 if step > 0 else 1, distance = sign * (fraction - step)
    if 0 <= step <= 1:
        return Sloped((1.25 * distance - 2.25) * distance * distance + 1, sign * (3.75 * distance - 4.5) * distance)
    cdef float slope = (3 * distance - 10) * distance + 8
    return Sloped(-0.75 * (((distance - 5) * distance + 8) * distance - 4), -0.75 * sign * slope)


cdef class Sampling(Job):
    """image (batch, *space, channels) and grid (batch, points, rank), both dense."""

    cdef cnp.ndarray image, grid
    cdef Index batch, channels, points, image_size
    cdef Index[3] sizes, steps  # of the axes in the grid's order: x, y, z
    cdef int rank, taps, padding
    cdef bint aligned

    def __init__(self, cnp.ndarray image, cnp.ndarray grid, mode, padding_mode, bint align_corners):
        self.image, self.grid = dense(image, PIXELS), dense(grid, ROWS)
        self.rank, self.aligned = image.ndim - 2, align_corners
        self.taps = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}[mode]
        self.padding = ("zeros", "border", "reflection").index(padding_mode)
        self.batch, self.channels, self.image_size = image.shape[0], image.shape[1], image.shape[1]
        self.points = cnp.PyArray_SIZE(grid) // (self.batch * self.rank)
        cdef int axis
        for axis in range(self.rank):
            self.sizes[axis], self.steps[axis] = image.shape[image.ndim - 1 - axis], self.image_size
            self.image_size *= self.sizes[axis]

    cdef int threads(self) noexcept:
        return threads_for(<double>self.batch * self.points * (30 + self.taps ** 2 * self.channels))

    cdef inline Sloped padded(self, Sloped offset, Index size, float low, float span) noexcept nogil:
        """From the distance to the image's edge, a position in pixels."""
        cdef float rest
        if self.padding == REFLECTION and span:
            rest = fmodf(offset.value, 2 * span)
            rest = (rest + 2 * span if rest < 0 else rest) - span
            offset = Sloped(span - fabsf(rest), offset.slope * ((rest < 0) - (rest > 0)))
        offset.value += low
        if self.padding != ZEROS and (offset.value <= 0 or offset.value >= size - 1):
            return Sloped(0 if offset.value <= 0 else size - 1, 0)
        return offset

    cdef inline void find_taps(self, float place, int axis, Taps* taps) noexcept nogil:
        cdef Index size = self.sizes[axis]
        cdef float low = 0 if self.aligned else -0.5, span = size - 1 if self.aligned else size
        cdef Sloped position = Sloped((place + 1) * (span / 2), span / 2)
        cdef int tap
        if self.taps == BICUBIC:  # here the padding moves each tap, not the point
            position.value += low
        else:
            position = self.padded(position, size, low, span)
        cdef float at, first = floor(position.value)
        for tap in range(self.taps):
            if self.taps == NEAREST:
                at, taps.weights[0] = rintf(position.value), Sloped(1, 0)
            elif self.taps == BILINEAR:
                at = first + tap
                taps.weights[tap] = Sloped(position.value - first if tap else first + 1 - position.value, 2 * tap - 1)
            else:
                at = self.padded(Sloped(first + (tap - 1) - low, 0), size, low, span).value
                taps.weights[tap] = cubic(position.value - first, tap - 1)
            taps.weights[tap].slope *= position.slope
            taps.offsets[tap] = <Index>at * self.steps[axis] if 0 <= at < size else OUTSIDE

    cdef inline Index find_corners(self, Index point, Index* offsets, float* weights, float* slopes) noexcept nogil:
        """Lists the image's pixels that a point reads, with their weights and, if wanted, three slopes for each.

        Returns how many there are, or -1 if the point is not finite.
        """
        cdef Taps[3] taps
        cdef Sloped x, y, z = Sloped(1, 0)
        cdef Index i, j, k, offset, count = 0
        taps[2].offsets[0], taps[2].weights[0] = 0, z
        for i in range(self.rank):
            self.find_taps((<float*>self.grid.data)[point * self.rank + i], i, &taps[i])
        for k in range(self.taps if self.rank == 3 else 1):
            for j in range(self.taps):
                for i in range(self.taps):
                    offset = taps[0].offsets[i] + taps[1].offsets[j] + taps[2].offsets[k]
                    x, y, z = taps[0].weights[i], taps[1].weights[j], taps[2].weights[k]
                    offsets[count], weights[count] = offset, x.value * y.value * z.value
                    if slopes:
                        slopes[3 * count] = x.slope * y.value * z.value
                        slopes[3 * count + 1] = x.value * y.slope * z.value
                        slopes[3 * count + 2] = x.value * y.value * z.slope
                    if weights[count] != weights[count]:
                        return -1
                    count += offset >= 0
        return count


@cython.final
cdef class Forward(Sampling):
    cdef cnp.ndarray result

    cdef cnp.ndarray run(self):
        self.result = empty_floats((self.batch, self.channels, *shape_of(self.grid)[1:self.rank + 1]), PIXELS)
        self.launch(ceil_div(self.batch * self.points, POINTS), self.threads())
        return self.result

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index[64] offsets
        cdef float[64] weights
        cdef Index point, corner, count, channel, channels = self.channels
        cdef const float* image
        cdef float total
        for point in range(index * POINTS, min((index + 1) * POINTS, self.batch * self.points)):
            count = self.find_corners(point, offsets, weights, NULL)
            image = <float*>self.image.data + point // self.points * self.image_size
            for channel in range(channels):
                total = NAN if count < 0 else 0
                for corner in range(count):
                    total += weights[corner] * image[offsets[corner] + channel]
                (<float*>self.result.data)[point * channels + channel] = total


@cython.final
cdef class Backward(Sampling):
    """A task takes one image, whose gradient it sums in float64, as any number of points may read a pixel."""

    cdef cnp.ndarray upstream
    cdef float* image_grad
    cdef float* grid_grad

    cdef tuple run(self, upstream, tuple needs):
        image_grad = empty_floats(shape_of(self.image), PIXELS) if 0 in needs else None
        grid_grad = empty_floats(shape_of(self.grid), ROWS) if 1 in needs else None
        self.upstream, self.image_grad, self.grid_grad = dense(upstream, PIXELS), floats(image_grad), floats(grid_grad)
        self.launch(self.batch, self.threads(), self.image_size * sizeof(double) if 0 in needs else 0)
        return image_grad, grid_grad

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index[64] offsets
        cdef float[64] weights
        cdef float[192] slopes
        cdef Index point, corner, count, axis, at
        cdef const float* image = <float*>self.image.data + index * self.image_size
        cdef const float* upstream
        cdef double* sums = <double*>scratch
        cdef float overlap
        if self.image_grad:
            memset(sums, 0, self.image_size * sizeof(double))
        for point in range(index * self.points, (index + 1) * self.points):
            count = self.find_corners(point, offsets, weights, slopes)
            upstream = <float*>self.upstream.data + point * self.channels
            for axis in range(self.rank if self.grid_grad else 0):
                self.grid_grad[point * self.rank + axis] = NAN if count < 0 else 0
            for corner in range(count):
                if self.image_grad:
                    add_scaled(sums + offsets[corner], upstream, weights[corner], self.channels)
                if self.grid_grad:
                    overlap = inner_product(image + offsets[corner], upstream, self.channels)
                    for axis in range(self.rank):
                        self.grid_grad[point * self.rank + axis] += overlap * slopes[3 * corner + axis]
        for at in range(self.image_size if self.image_grad else 0):
            self.image_grad[index * self.image_size + at] = sums[at]


cdef inline void add_scaled(double* sums, const float* values, float factor, Index count) noexcept nogil:
    cdef Index at
    for at in range(count):
        sums[at] += factor * values[at]


cdef inline float inner_product(const float* left, const float* right, Index count) noexcept nogil:
    cdef double even = 0, odd = left[count - 1] * right[count - 1] if count % 2 else 0  # two chains of additions
    cdef Index at
    for at in range(0, count - 1, 2):
        even, odd = even + left[at] * right[at], odd + left[at + 1] * right[at + 1]
    return even + odd


def grid_sample(image, grid, *options):
    return Forward(image, grid, *options).run() if is_floats(image) and is_floats(grid) else NotImplemented


def grid_sample_backward(g, image, grid, mode, padding_mode, align_corners, result, *, needs, overwrite):
    return Backward(image, grid, mode, padding_mode, align_corners).run(g, needs)


KERNELS = by_name((grid_sample, grid_sample_backward))
