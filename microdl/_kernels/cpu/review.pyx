"""Finds the results that Winograd's rounding may have spoilt.

That rounding is relative to the largest product of a tile, not to each result. So the last transform reports a vector
of results in which most are *faint* beside that product, or one is *lost* in its rounding. A review hears these doubts.
Most of them are chance, a sum that happens to be near zero, and a few of its terms show that.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy, memset

from microdl._kernels.cpu.runtime cimport Job, ceil_div, threads_for
from microdl._kernels.cpu.transform cimport is_blank

import numpy as np

cnp.import_array()


cdef extern from "simd/machine.h" nogil:
    void raise_to(float* largest, float value)


cdef double TOLERANCE = 1e-4  # a result is faint if the tile's typical rounding error is more than this share of it
cdef double MARGIN = 32  # and lost if it is within this many such errors of zero
cdef double COARSE_FAINT = 0.01  # of the largest product. Above it, too many results would be faint by chance.
cdef float LONE = 16  # how much less a faint sum counts when it is alone in its vector
cdef Index PROBES = 32  # terms tried, to tell a sum that is zero by chance from one that is empty
cdef Index GATHERED = 16  # windows in a task
cdef uint64_t GOLDEN = 0x9E3779B97F4A7C15  # its multiples spread evenly, and in step with no image

cdef enum:  # what is known of a pixel
    UNKNOWN, BLANK, SPOILT


@cython.final
cdef class Stencil:
    """Which source pixels each target pixel reads, in one phase of a correlation.

    `noise` is the typical rounding error of a result, as a share of its tile's largest product. `coarse_noise` is
    what multiplying in two bfloat16 pieces adds to it.
    """

    def __init__(self, correlation, float noise, float coarse_noise):
        self.correlation, self.pixels = correlation, correlation.batch
        self.noise, self.coarse_noise = noise, coarse_noise
        self.inputs, self.outputs, self.kernel_size = correlation.inputs, correlation.outputs, correlation.taps
        self.source_channels, self.target_channels = correlation.groups * self.inputs, correlation.groups * self.outputs
        self.input_step = self.kernel_size * (self.outputs if correlation.is_backward else 1)  # in the weight
        self.output_step = self.kernel_size * (1 if correlation.is_backward else self.inputs)
        taps = [(0,)]
        for i, axis in enumerate(correlation.axes):
            ((origin, positions, first, count, shift),) = axis.phases
            self.axes[i] = Axis(
                axis.source_size, axis.target_size, axis.source_stride, axis.target_stride, origin, positions
            )
            self.pixels *= positions
            taps = [
                (index * axis.kernel + first + j * axis.tap_step, *shifts, shift + j * axis.shift_step)
                for index, *shifts in taps for j in range(count)
            ]
        self.tap_table, self.tap_count = np.array(taps, np.intp), len(taps)
        self.taps = <Tap*>self.tap_table.data

        self.probe_table = np.zeros((self.kernel_size, PROBES, 2), np.intp)
        cdef Pair* probes = <Pair*>self.probe_table.data
        cdef Index tap, number
        for tap in range(self.tap_count):
            for number in range(PROBES):
                probes[self.taps[tap].index * PROBES + number] = self.sample(number, &self.taps[tap])
        self.probes = probes

    cdef Place locate(self, Index pixel) noexcept nogil:
        """From a pixel's number in the whole target."""
        cdef Place place
        cdef const Axis* axis
        cdef int i
        for i in reversed(range(3)):
            axis = &self.axes[i]
            place.position[i] = (pixel % axis.target_size - axis.origin) // axis.target_stride
            pixel //= axis.target_size
        place.image = pixel
        return place

    cdef Index reach(self, const Place* place, const Tap* tap) noexcept nogil:
        """The offset of the source pixel that a tap reads, in elements, or -1 for padding."""
        cdef Index i, position, pixel = place.image
        for i in range(3):
            position = place.position[i] * self.axes[i].source_stride + tap.shift[i]
            if not 0 <= position < self.axes[i].source_size:
                return -1
            pixel = pixel * self.axes[i].source_size + position
        return pixel * self.source_channels

    cdef Pair sample(self, Index number, const Tap* tap) noexcept nogil:
        """One of the pairs of pixels that a tap joins. The first few, however many, are a fair sample."""
        cdef Index i, pixel, rest = <Index>(<double>(<uint64_t>(number + 1) * GOLDEN >> 12) / 2.0 ** 52 * self.pixels)
        cdef Place place
        for i in reversed(range(3)):
            rest, place.position[i] = rest // self.axes[i].positions, rest % self.axes[i].positions
        place.image = pixel = rest
        for i in range(3):
            pixel *= self.axes[i].target_size
            pixel += self.axes[i].origin + place.position[i] * self.axes[i].target_stride
        return Pair(self.reach(&place, tap), pixel * self.target_channels)


cdef class Review:
    """The doubts of one call. They come from any thread, and their order changes nothing."""

    def __init__(self, Stencil stencil not None, cnp.ndarray source not None, cnp.ndarray target not None):
        self.stencil, self.source, self.target = stencil, <float*>source.data, <float*>target.data
        self.judge.faint = max(stencil.noise / TOLERANCE, min(stencil.coarse_noise / TOLERANCE, COARSE_FAINT))
        self.judge.lost = (stencil.noise + stencil.coarse_noise) * MARGIN


@cython.final
cdef class PixelReview(Review):
    """Of the target. A pixel that reads only zeros is put right at once, and other spoilt ones are listed."""

    cdef const float* weight
    cdef const float* bias
    cdef cnp.ndarray verdicts  # for each pixel
    cdef bint any_spoilt

    def __init__(self, stencil, source, cnp.ndarray weight not None, cnp.ndarray bias, cnp.ndarray target):
        Review.__init__(self, stencil, source, target)
        self.weight, self.bias = <float*>weight.data, <float*>NULL if bias is None else <float*>bias.data
        self.verdicts = np.zeros(cnp.PyArray_SIZE(target) // self.stencil.target_channels, np.uint8)
        self.judge.hear, self.judge.hearer = hear_of_pixel, <void*>self
        if self.is_masked(cnp.PyArray_SIZE(weight)):
            self.judge.lost = self.judge.faint  # the channels of a pixel cannot speak for one another

    cdef bint is_masked(self, uint64_t size) noexcept:
        cdef uint64_t number
        for number in range(1, 65):
            if self.weight[(number * GOLDEN >> 12) % size] == 0:
                return True
        return False

    cdef void hear(self, const Doubt* doubt) noexcept nogil:
        cdef Index offset = doubt.results - self.target
        cdef Index pixel = offset // self.stencil.target_channels, output = offset % self.stencil.target_channels
        cdef uint8_t* verdict = <uint8_t*>self.verdicts.data + pixel
        cdef Place place
        if verdict[0] == UNKNOWN:
            place = self.stencil.locate(pixel)
            if self.reads_only_zeros(&place):
                verdict[0] = BLANK
            elif doubt.is_faint or self.loses_any(&place, doubt, output):
                verdict[0], self.any_spoilt = SPOILT, True
        if verdict[0] == BLANK and self.bias:
            memcpy(doubt.results, self.bias + output, doubt.lanes * sizeof(float))
        elif verdict[0] == BLANK:
            memset(doubt.results, 0, doubt.lanes * sizeof(float))

    cdef bint loses_any(self, const Place* place, const Doubt* doubt, Index output) noexcept nogil:
        cdef Index lane
        for lane in range(doubt.lanes):
            if doubt.lost >> lane & 1 and not self.reaches(place, output + lane, doubt.limits[lane]):
                return True
        return False

    cdef bint reads_only_zeros(self, const Place* place) noexcept nogil:
        cdef Index tap, offset
        for tap in range(self.stencil.tap_count):
            offset = self.stencil.reach(place, &self.stencil.taps[tap])
            if offset >= 0 and not is_blank(self.source + offset, self.stencil.source_channels):
                return False
        return True

    cdef bint reaches(self, const Place* place, Index output, double size) noexcept nogil:
        """Whether the terms of a result have at least this norm, so that a direct sum would round nearly as much."""
        cdef Index tap, input, offset, group = output // self.stencil.outputs, inputs = self.stencil.inputs
        cdef const float* filter = self.weight + group * inputs * self.stencil.outputs * self.stencil.kernel_size
        cdef double term, missing = size * size
        filter += output % self.stencil.outputs * self.stencil.output_step
        for tap in range(self.stencil.tap_count):
            offset = self.stencil.reach(place, &self.stencil.taps[tap])
            for input in range(inputs if offset >= 0 else 0):
                term = self.source[offset + group * inputs + input]
                term *= filter[input * self.stencil.input_step + self.stencil.taps[tap].index]
                missing -= term * term
                if missing <= 0:
                    return True
        return False

    def spoilt_pixels(self):
        """Their numbers in the target."""
        return np.flatnonzero(self.verdicts == <int>SPOILT) if self.any_spoilt else ()

    def gather(self, cnp.ndarray pixels not None, cnp.ndarray windows not None):
        """Copies what each of these pixels reads to `windows` (pixel, tap, channel), and zeros to its other rows."""
        cdef Gathering job = Gathering()
        job.stencil, job.source, job.pixels, job.windows = self.stencil, self.source, <Index*>pixels.data, windows
        job.count = pixels.shape[0]
        job.launch(ceil_div(windows.shape[0], GATHERED), threads_for(cnp.PyArray_SIZE(windows) / 2.0))


@cython.final
cdef class Gathering(Job):
    cdef Stencil stencil
    cdef const float* source
    cdef const Index* pixels
    cdef Index count
    cdef cnp.ndarray windows

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        cdef Index row, tap, offset, channels = self.stencil.source_channels
        cdef float* window = <float*>self.windows.data + index * GATHERED * self.windows.shape[1]
        cdef Place place
        for row in range(index * GATHERED, min((index + 1) * GATHERED, self.windows.shape[0])):
            place = self.stencil.locate(self.pixels[min(row, self.count - 1)])
            for tap in range(self.stencil.tap_count):
                offset = self.stencil.reach(&place, &self.stencil.taps[tap]) if row < self.count else -1
                if offset < 0:
                    memset(window, 0, channels * sizeof(float))
                else:
                    memcpy(window, self.source + offset, channels * sizeof(float))
                window += channels


cdef void hear_of_pixel(void* review, const Doubt* doubt) noexcept nogil:
    (<PixelReview>review).hear(doubt)


@cython.final
cdef class TapReview(Review):
    """Of the weight's gradient, where doing one sum again would mean reading the whole batch.

    A lost sum in which no term is to be found becomes zero: it is that, or within the rounding of it. This will do
    unless the rounding is large beside the tap's ordinary terms, as it is when they lie next to outliers.
    """

    def __init__(self, stencil, source, target):
        Review.__init__(self, stencil, source, target)
        self.judge.suspects = True

    cdef void hear(self, const Doubt* doubt, Index tap, Index input, Index output) noexcept nogil:
        """`output` counts over all groups, and `input` within its group."""
        cdef const Pair* probes = self.stencil.probes + tap * PROBES
        cdef const float* source = self.source + output // self.stencil.outputs * self.stencil.inputs + input
        cdef const float* target = self.target + output
        cdef Index lane
        cdef Pair pair
        for lane in range(doubt.lanes):
            if doubt.is_faint and doubt.faint >> lane & 1:
                self.suspect(doubt.limits[lane], False)
            if doubt.lost >> lane & 1:
                for pair in probes[:PROBES]:
                    if pair.source >= 0 and (source[pair.source] != 0) & (target[pair.target + lane] != 0):
                        break
                else:
                    doubt.results[lane] = 0

    cdef void suspect(self, float limit, bint is_alone) noexcept nogil:
        """Notes that a sum is faint by this limit. One alone may well be chance."""
        raise_to(&self.limit, limit / LONE if is_alone else limit)

    def approves(self):
        """Whether the gradient can stand."""
        cdef Index tap
        for tap in range(self.stencil.tap_count if self.limit else 0):
            if not self.reaches(&self.stencil.taps[tap], self.limit):
                return False
        return True

    cdef bint reaches(self, const Tap* tap, double size) noexcept:
        """Whether a tap's terms have at least this norm, for an average pair of channels and judging by a sample."""
        cdef Index number, most = max(self.stencil.pixels // 16, min(self.stencil.pixels // 2, 64))
        cdef double square, total = 0, largest = 0
        cdef Pair pair
        for number in range(most):
            pair = self.stencil.sample(number, tap)
            if pair.source >= 0:
                square = mean_square(self.source + pair.source, self.stencil.source_channels)
                square *= mean_square(self.target + pair.target, self.stencil.target_channels)
                total, largest = total + min(square, largest), max(square, largest)  # which may be an outlier's
                if total * self.stencil.pixels >= size * size * (number + 1):
                    return True
        return False


cdef inline double mean_square(const float* values, Index count) noexcept:
    cdef double total = 0
    cdef float value
    for value in values[:count]:
        total += <double>value * value
    return total / count
