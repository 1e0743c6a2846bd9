// Small kernels with a thread for each element.
#include "common.cuh"
#include "strided.cuh"

KERNEL track_statistics(Stored* running_mean, Stored* running_var, const double* mean, const double* variance,
                        Index size, double momentum, double unbias) {
    const Index at = thread_number();
    if (at >= size) return;
    running_mean[at] = Stored(Real(Real(running_mean[at]) * (1 - momentum) + mean[at] * momentum));
    running_var[at] = Stored(Real(Real(running_var[at]) * (1 - momentum) + variance[at] * momentum * unbias));
}

// x lies in memory as (samples, pixels, channels), and the mask is a hash of the index in (samples, channels, pixels).
// Each draw serves `repeats` elements in a row of that order.
KERNEL dropout(const Stored* x, Stored* y, Index size, Index pixels, Index channels, Index repeats, unsigned low_seed,
               unsigned high_seed, unsigned threshold, Real scale) {
    const Index at = thread_number();
    if (at >= size) return;
    const Index row = at / channels, index = (row / pixels * channels + at % channels) * pixels + row % pixels;
    unsigned bits = unsigned(index / repeats) * 0x9E3779B1u + low_seed;
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu + high_seed;
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
    y[at] = Stored(Real(x[at]) * ((bits ^ (bits >> 16)) >> 8 >= threshold ? scale : 0));
}

// Copy x, whose elements come in runs of `width`, to a dense y in which zeros pad each run to `padded`.
KERNEL pad_runs(STRIDED const Stored* x, Stored* y, Index size, Index width, Index padded, Strided strided) {
    const Index at = thread_number(), place = at % padded;
    if (at < size) y[at] = place < width ? x[strided.locate(at / padded * width + place).at[0]] : Stored(0.f);
}

// Record a fault for an index outside [low, high).
KERNEL check_range(const Index* indices, Index size, Index low, Index high, Index* fault, Index check) {
    const Index at = thread_number();
    if (at < size && !(low <= indices[at] && indices[at] < high)) report(fault, check, indices[at]);
}

// value * weight in double, but 0 for a weight of 0. With no `weight`, `number` stands for it.
KERNEL weighted(const Stored* value, OPTIONAL const double* weight, double number, double* result) {
    const double factor = weight ? *weight : number;
    if (thread_number() == 0) *result = factor == 0 ? 0 : Real(*value) * factor;
}
