// Batch norm of x (rows, channels). Sums and statistics are in double, as on the CPU.
#include "common.cuh"

// Partial sums of g and of g * (x - centre) for each channel, into partials (splits, 2, channels).
// With no `g` it stands for x - centre. With no `centre` that is the first row, which is near enough to the mean for
// the variance to survive its subtraction.
KERNEL moments(const Stored* x, OPTIONAL const Stored* g, OPTIONAL const double* centre, double* partials,
               Sweep sweep) {
    const Share share(sweep);
    double plain = 0, weighted = 0;
    const double origin = !share.stop ? 0 : centre ? centre[share.channel] : Real(x[share.channel]);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = Index(row) * sweep.channels + share.channel;
        const double deviation = Real(x[at]) - origin, factor = g ? Real(g[at]) : deviation;
        plain += factor;
        weighted += factor * deviation;
    }
    plain = channel_total(plain, sweep), weighted = channel_total(weighted, sweep);
    if (!share.leads) return;
    partials[Index(2 * share.split) * sweep.channels + share.channel] = plain;
    partials[Index(2 * share.split + 1) * sweep.channels + share.channel] = weighted;
}

__device__ inline double total_of(const double* partials, int which, Index channel, Sweep sweep) {
    double total = 0;
    for (Index split = 0; split < sweep.splits; ++split)
        total += partials[(2 * split + which) * sweep.channels + channel];
    return total;
}

// The mean and biased variance, from the moments about the first row.
KERNEL statistics(const Stored* x, const double* partials, double* mean, double* variance, Sweep sweep) {
    const Index channel = thread_number();
    if (channel >= sweep.channels) return;
    const double offset = total_of(partials, 0, channel, sweep) / sweep.rows;
    const double spread = total_of(partials, 1, channel, sweep) / sweep.rows - offset * offset;
    mean[channel] = Real(x[channel]) + offset;
    variance[channel] = spread < 0 ? 0 : spread;
}

// The sums of the moments of a gradient: totals (2, channels).
KERNEL add_moments(const double* partials, double* totals, Sweep sweep) {
    const Index at = thread_number();
    if (at < 2 * Index(sweep.channels))
        totals[at] = total_of(partials, at / sweep.channels, at % sweep.channels, sweep);
}

// A mean as the sum of two Reals, so that subtracting it loses nothing even far from zero.
struct Centre {
    Real high, low;

    __device__ explicit Centre(double mean) : high(Real(mean)), low(Real(mean - high)) {}
    __device__ Real deviation(Stored value) const { return Real(value) - high - low; }
};

KERNEL normalize(const Stored* x, OPTIONAL const Stored* weight, OPTIONAL const Stored* bias, const double* mean,
                 const double* variance, Stored* y, double eps, Sweep sweep) {
    const Share share(sweep);
    if (!share.stop) return;
    const unsigned channel = share.channel;
    const Centre centre(mean[channel]);
    const Real scale = Real((weight ? Real(weight[channel]) : 1) / sqrt(variance[channel] + eps));
    const Real shift = bias ? Real(bias[channel]) : 0;
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = Index(row) * sweep.channels + channel;
        y[at] = Stored(centre.deviation(x[at]) * scale + shift);
    }
}

// The gradients of `normalize`. If the statistics are the batch's `own`, the input's flows through them too.
KERNEL normalize_backward(const Stored* g, const Stored* x, OPTIONAL const Stored* weight, const double* mean,
                          const double* variance, const double* totals, OPTIONAL Stored* x_grad, Stored* weight_grad,
                          Stored* bias_grad, double eps, bool own, Sweep sweep) {
    const Share share(sweep);
    if (!share.stop) return;
    const unsigned channel = share.channel;
    const double inverse = 1 / sqrt(variance[channel] + eps);
    const double plain = totals[channel], weighted = totals[sweep.channels + channel] * inverse;
    if (share.first == 0) weight_grad[channel] = Stored(Real(weighted)), bias_grad[channel] = Stored(Real(plain));
    if (!x_grad) return;
    const Centre centre(mean[channel]);
    const Real scale = Real((weight ? Real(weight[channel]) : 1) * inverse);
    const Real average = Real(plain / sweep.rows), slope = Real(weighted * inverse / sweep.rows);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = Index(row) * sweep.channels + channel;
        x_grad[at] = Stored(scale * (Real(g[at]) - (own ? average + slope * centre.deviation(x[at]) : 0)));
    }
}
