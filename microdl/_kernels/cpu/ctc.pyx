"""The loss of connectionist temporal classification, and its gradient. Each task is one sample.

A path goes through the states blank, label 0, blank, label 1, ..., blank. The forward sweep adds up the paths to each
state. For the gradient it runs again, noting what share of each sum came from where, and those shares take each state's
probability back through time.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, NAN, exp2f, log
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from microdl._kernels.cpu.runtime cimport Job, threads_for
from microdl._kernels.cpu.walk cimport ROWS, Index, by_name, dense, floats, is_floats

import numpy as np

cnp.import_array()

cdef double LOG_2 = log(2)


cdef struct Total:  # fraction * 2 ** exponent, as the sums for two states may differ by more than a double's range
    double fraction  # 0, or from 1 to about 2 ** 64
    int64_t exponent


cdef Total ZERO = Total(0, -(<int64_t>1 << 60)), ONE = Total(1, 0)


cdef inline Total from_logarithm(float logarithm) noexcept nogil:
    if not -1e12 < logarithm < 1e12:
        return ZERO if logarithm < 0 else Total(NAN, 0)
    cdef double bits = logarithm / LOG_2
    cdef int64_t whole = <int64_t>bits - 1
    return Total(exp2f(<float>(bits - whole)), whole)


cdef inline double scaled(Total total, int64_t exponent) noexcept nogil:
    """The fraction that `total` has beside a larger exponent."""
    cdef uint64_t bits = <uint64_t>max(total.exponent - exponent + 1023, 0) << 52
    cdef double power
    memcpy(&power, &bits, sizeof(double))
    return total.fraction * power


cdef inline Total advance(Total stay, Total step, Total skip, Total factor, float* shares) noexcept nogil:
    """(stay + step + skip) * factor. `shares` gets each one's part of the sum."""
    cdef int64_t exponent = max(stay.exponent, step.exponent, skip.exponent)
    cdef double first = scaled(stay, exponent), second = scaled(step, exponent), third = scaled(skip, exponent)
    cdef double fraction = first + second + third, scale = 0 if fraction == 0 else 1 / fraction
    shares[0], shares[1], shares[2] = first * scale, second * scale, third * scale
    fraction, exponent = fraction * factor.fraction, max(exponent + factor.exponent, ZERO.exponent)
    return Total(fraction / 2.0 ** 64, exponent + 64) if fraction > 2.0 ** 64 else Total(fraction, exponent)


@cython.final
cdef class Alignment(Job):
    cdef const float* log_probs  # (steps, batch, classes)
    cdef const int64_t* states  # (batch, width): the class that each state emits
    cdef const int64_t* input_lengths
    cdef const int64_t* target_lengths
    cdef float* losses  # (batch,)
    cdef float* gradient  # NULL, or like log_probs and filled with their exponentials
    cdef const float* upstream  # (batch,)
    cdef Index steps, batch, classes, width
    cdef bint zero_infinity

    cdef void task(self, Py_ssize_t sample, char* scratch) noexcept nogil:
        # The scratch holds a row of totals, after two for the states before the first, and then the shares.
        cdef Total* totals = <Total*>scratch + 2
        cdef float* shares = <float*>(totals + self.width)
        cdef Index count = 2 * self.target_lengths[sample] + 1
        cdef float last[3]
        self.sweep(sample, totals, shares)
        cdef Total likelihood = advance(totals[count - 1], totals[count - 2], ZERO, ONE, last)
        cdef double loss = -log(likelihood.fraction) - likelihood.exponent * LOG_2
        self.losses[sample] = 0 if loss == INFINITY and self.zero_infinity else loss
        if self.gradient != NULL:
            self.trace_back(sample, <double*>totals, shares, last, loss)

    cdef void sweep(self, Index sample, Total* totals, float* shares) noexcept nogil:
        cdef Index step, state, length = self.input_lengths[sample], count = 2 * self.target_lengths[sample] + 1
        cdef const int64_t* states = self.states + sample * self.width
        cdef const float* logs
        cdef Total blank, emitted, skip
        for state in range(-2, count):
            totals[state] = ONE if state == 0 else ZERO
        for step in range(length):
            logs = self.log_probs + (step * self.batch + sample) * self.classes
            blank = from_logarithm(logs[states[0]])
            # Only the states that can be reached by now, and from which the end still can be. Downwards, in place.
            for state in range(min(count, 2 * step + 2) - 1, max(0, count - 2 * (length - step)) - 1, -1):
                emitted = from_logarithm(logs[states[state]]) if state & 1 else blank
                skip = totals[state - 2] if state >= 2 and states[state] != states[state - 2] else ZERO
                totals[state] = advance(totals[state], totals[state - 1], skip, emitted, shares + 3 * state)
            if self.gradient != NULL:
                shares += 3 * count

    cdef void trace_back(self, Index sample, double* chances, float* shares, float* last, double loss) noexcept nogil:
        cdef Index step, state, column, length = self.input_lengths[sample], count = 2 * self.target_lengths[sample] + 1
        cdef const int64_t* states = self.states + sample * self.width
        cdef float scale = NAN if loss == INFINITY else self.upstream[sample]
        cdef float* gradient
        cdef float* share
        cdef double chance
        for state in range(-2, count):  # that the path is in each state
            chances[state] = last[0] if state == count - 1 else last[1] if state == count - 2 else 0
        if loss == INFINITY and self.zero_infinity:
            length = 0
        for step in range(self.steps - 1, -1, -1):
            gradient = self.gradient + (step * self.batch + sample) * self.classes
            if step < length:
                for state in range(max(0, count - 2 * (length - step)), min(count, 2 * step + 2)):
                    chance, share = chances[state], shares + 3 * (step * count + state)
                    gradient[states[state]] -= chance
                    chances[state] = chance * share[0]
                    chances[state - 1] += chance * share[1]
                    chances[state - 2] += chance * share[2]
            for column in range(self.classes):
                gradient[column] = gradient[column] * scale if step < length else 0


cdef align(log_probs, targets, input_lengths, target_lengths, Index blank, bint zero_infinity, upstream):
    """The losses (N,), or with their `upstream` gradient that of log_probs (T, N, C)."""
    if not is_floats(log_probs):
        return NotImplemented
    (steps, batch, classes), longest = log_probs.shape, targets.shape[1]
    cdef cnp.ndarray lengths = np.array([input_lengths, target_lengths], np.int64)
    cdef cnp.ndarray states = np.full((batch, 2 * longest + 1), blank, np.int64)
    states[:, 1::2] = np.where(np.arange(longest) < lengths[1, :, None], targets, blank)
    if min(lengths.min(), states.min()) < 0 or states.max() >= classes or any(lengths.max(1) > (steps, longest)):
        return NotImplemented  # the formula says what is out of range
    cdef cnp.ndarray source = dense(log_probs, ROWS), losses = np.empty(batch, np.float32), gradient = None, scales
    cdef Alignment job = Alignment.__new__(Alignment)
    job.steps, job.batch, job.classes, job.width = steps, batch, classes, states.shape[1]
    job.log_probs, job.states, job.losses = floats(source), <int64_t*>states.data, floats(losses)
    job.input_lengths, job.target_lengths = <int64_t*>lengths.data, <int64_t*>lengths.data + job.batch
    job.zero_infinity = zero_infinity
    if upstream is not None:
        with np.errstate(all="ignore"):
            gradient, scales = np.exp(source, order="C"), np.ascontiguousarray(upstream, np.float32)
        job.gradient, job.upstream = floats(gradient), floats(scales)
    scratch = (job.width + 2) * sizeof(Total) + (1 if upstream is None else steps) * 3 * job.width * sizeof(float)
    job.launch(batch, threads_for(20.0 * steps * states.size), scratch)
    return losses if upstream is None else gradient


def ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity):
    return align(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity, None)


def ctc_loss_backward(
    g, log_probs, targets, input_lengths, target_lengths, blank, zero_infinity, result, *, needs, overwrite
):
    gradient = align(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity, g)
    return gradient if gradient is NotImplemented else (gradient,)


KERNELS = by_name((ctc_loss, ctc_loss_backward))
