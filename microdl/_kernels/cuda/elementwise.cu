// Several passes of CuPy fused into one, with a thread for each element. The definitions are in microdl/_ops.
#include "common.cuh"

__device__ inline Real descent_gradient(Real parameter, Stored grad, Real weight_decay, bool maximize) {
    const Real slope = maximize ? -Real(grad) : Real(grad);
    return weight_decay != 0 ? slope + weight_decay * parameter : slope;
}

KERNEL sgd_update(Stored* parameter, const Stored* grad, OPTIONAL Stored* velocity, Index size, Real lr, Real momentum,
                  Real share, Real weight_decay, bool nesterov, bool maximize) {
    const Index at = thread_number();
    if (at >= size) return;
    const Real value = Real(parameter[at]);
    Real slope = descent_gradient(value, grad[at], weight_decay, maximize);
    if (velocity) {
        const Real speed = momentum * Real(velocity[at]) + share * slope;
        velocity[at] = Stored(speed);
        slope = nesterov ? slope + momentum * speed : speed;
    }
    parameter[at] = Stored(value - lr * slope);
}

// `share1` and `share2` are 1 - beta, and `rate` and `correction` undo the bias of the two averages.
KERNEL adam_update(Stored* parameter, const Stored* grad, Stored* mean, Stored* square, OPTIONAL Stored* peak,
                   Index size, Real rate, Real share1, Real beta2, Real share2, Real correction, Real eps,
                   Real weight_decay, Real shrink, bool maximize) {
    const Index at = thread_number();
    if (at >= size) return;
    const Real value = Real(parameter[at]), slope = descent_gradient(value, grad[at], weight_decay, maximize);
    const Real first = Real(mean[at]) + share1 * (slope - Real(mean[at]));
    Real second = beta2 * Real(square[at]) + share2 * slope * slope;
    mean[at] = Stored(first), square[at] = Stored(second);
    if (peak) {
        const Real highest = Real(peak[at]);
        if (highest > second || highest != highest) second = highest;
        peak[at] = Stored(second);
    }
    parameter[at] = Stored(value * shrink - rate * first / (sqrt(second) / correction + eps));
}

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

// Unless a fault is on record already, record one for an index outside [low, high): (number of the check, index).
KERNEL check_range(const Index* indices, Index* fault, Index size, Index low, Index high, Index check) {
    const Index at = thread_number();
    if (at >= size || (low <= indices[at] && indices[at] < high)) return;
    if (atomicCAS(reinterpret_cast<unsigned long long*>(fault), 0ull, (unsigned long long)check) == 0)
        fault[1] = indices[at];
}
