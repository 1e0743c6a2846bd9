"""`grid_sample` and its gradients."""

cimport cython
cimport numpy as cnp
from libc.string cimport memset

from microdl._kernels.cpu.runtime cimport Job, ceil_div, isa, threads_for
from microdl._kernels.cpu.walk cimport PIXELS, ROWS, Index, by_name, dense, empty_floats, floats, is_floats, shape_of

cnp.import_array()


cdef extern from "simd/sampling.h" nogil:
    enum: NEAREST, BILINEAR, BICUBIC

    struct Samples:
        const float* image
        const float* grid
        float* values
        double* image_grad
        float* grid_grad
        Index points, channels
        int[3] sizes, steps
        int rank, taps, padding
        bint aligned

    struct SamplingKernels:
        void (*forward)(const Samples*) noexcept nogil
        void (*backward)(const Samples*) noexcept nogil

    const SamplingKernels* sampling_kernels(int isa)


cdef enum:
    POINTS = 2048  # in a task


cdef class Sampling(Job):
    """image (batch, *space, channels), grid (batch, points, rank) and values (batch, points, channels), all dense."""

    cdef cnp.ndarray image, grid, values
    cdef Samples first  # all the points of the first image
    cdef Index batch, image_size

    def __init__(self, cnp.ndarray image, cnp.ndarray grid, cnp.ndarray values, mode, padding_mode, bint align_corners):
        cdef Samples* first = &self.first
        self.image, self.grid, self.values = dense(image, PIXELS), dense(grid, ROWS), dense(values, PIXELS)
        first.image, first.grid, first.values = floats(self.image), floats(self.grid), floats(self.values)
        first.rank, first.aligned = image.ndim - 2, align_corners
        first.taps = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}[mode]
        first.padding = ("zeros", "border", "reflection").index(padding_mode)
        self.batch, first.channels, self.image_size = image.shape[0], image.shape[1], image.shape[1]
        first.points = cnp.PyArray_SIZE(grid) // (self.batch * first.rank)
        cdef int axis
        for axis in range(first.rank):
            first.sizes[axis], first.steps[axis] = image.shape[image.ndim - 1 - axis], self.image_size
            self.image_size *= first.sizes[axis]

    cdef int threads(self) noexcept:
        cdef double points = self.batch * self.first.points
        return threads_for(points * self.first.taps ** 2 * (16 + self.first.channels) / 4)

    cdef Samples samples(self, Index image, Index point, Index most) noexcept nogil:
        cdef Samples some = self.first
        cdef Index start = image * some.points + point
        some.image, some.points = some.image + image * self.image_size, min(most, some.points - point)
        some.grid, some.values = some.grid + start * some.rank, some.values + start * some.channels
        if some.grid_grad:
            some.grid_grad += start * some.rank
        return some


@cython.final
cdef class Forward(Sampling):
    cdef cnp.ndarray run(self):
        self.launch(self.batch * ceil_div(self.first.points, POINTS), self.threads())
        return self.values

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index each = ceil_div(self.first.points, POINTS)
        cdef Samples some = self.samples(index // each, index % each * POINTS, POINTS)
        sampling_kernels(isa()).forward(&some)


@cython.final
cdef class Backward(Sampling):
    """A task takes one image, whose gradient it sums in float64, as any number of points may read a pixel."""

    cdef float* image_grad

    cdef tuple run(self, tuple needs):
        image_grad = empty_floats(shape_of(self.image), PIXELS) if 0 in needs else None
        grid_grad = empty_floats(shape_of(self.grid), ROWS) if 1 in needs else None
        self.image_grad, self.first.grid_grad = floats(image_grad), floats(grid_grad)
        self.launch(self.batch, self.threads(), self.image_size * sizeof(double) if 0 in needs else 0)
        return image_grad, grid_grad

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Samples some = self.samples(index, 0, self.first.points)
        cdef Index at
        if self.image_grad:
            some.image_grad = <double*>memset(scratch, 0, self.image_size * sizeof(double))
        sampling_kernels(isa()).backward(&some)
        for at in range(self.image_size if self.image_grad else 0):
            self.image_grad[index * self.image_size + at] = some.image_grad[at]


def grid_sample(image, grid, *options):
    """The kernel numbers an image's elements in 32 bits, and the pixels along an axis in a float."""
    if not (is_floats(image) and is_floats(grid)) or image.size >= len(image) << 31 or max(image.shape[2:]) > 1 << 24:
        return NotImplemented
    result = empty_floats((*image.shape[:2], *grid.shape[1:image.ndim - 1]), PIXELS)
    return Forward(image, grid, result, *options).run()


def grid_sample_backward(g, image, grid, mode, padding_mode, align_corners, result, *, needs, overwrite):
    return Backward(image, grid, g, mode, padding_mode, align_corners).run(needs)


KERNELS = by_name((grid_sample, grid_sample_backward))
