// Batch norm of x (rows, channels). Sums and statistics are in double, as on the CPU.
#include "common.cuh"

// Partial sums of g and of g * (x - centre) for each channel, into partials (splits, 2, channels).
// With no `g` it stands for x - centre. With no `centre` that is the first row, which is near enough to the mean for
// the variance to survive its subtraction.
KERNEL moments(const Stored* x, OPTIONAL const Stored* g, OPTIONAL const double* centre, double* partials,
               Partition partition) {
    const Share share(partition);
    double plain = 0, weighted = 0;
    const double origin = !share.stop ? 0 : centre ? centre[share.channel] : Real(x[share.channel]);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = Index(row) * partition.channels + share.channel;
        const double deviation = Real(x[at]) - origin, factor = g ? Real(g[at]) : deviation;
        plain += factor;
        weighted += factor * deviation;
    }
    plain = channel_total(plain, partition), weighted = channel_total(weighted, partition);
    if (!share.leads) return;
    partials[Index(2 * share.split) * partition.channels + share.channel] = plain;
    partials[Index(2 * share.split + 1) * partition.channels + share.channel] = weighted;
}

__device__ inline double total_of(const double* partials, int which, Index channel, Partition partition) {
    double total = 0;
    for (Index split = 0; split < partition.splits; ++split)
        total += partials[(2 * split + which) * partition.channels + channel];
    return total;
}

// The mean and biased variance, from the moments about the first row.
KERNEL statistics(const Stored* x, const double* partials, double* mean, double* variance, Partition partition) {
    const Index channel = thread_number();
    if (channel >= partition.channels) return;
    const double offset = total_of(partials, 0, channel, partition) / partition.rows;
    const double spread = total_of(partials, 1, channel, partition) / partition.rows - offset * offset;
    mean[channel] = Real(x[channel]) + offset;
    variance[channel] = spread < 0 ? 0 : spread;
}

// The sums of the moments of a gradient: totals (2, channels).
KERNEL add_moments(const double* partials, double* totals, Partition partition) {
    const Index at = thread_number();
    if (at < 2 * Index(partition.channels))
        totals[at] = total_of(partials, at / partition.channels, at % partition.channels, partition);
}

// A mean as the sum of two Reals, so that subtracting it loses nothing even far from zero.
struct Centre {
    Real high, low;

    __device__ explicit Centre(double mean) : high(Real(mean)), low(Real(mean - high)) {}
    __device__ Real deviation(Stored value) const { return Real(value) - high - low; }
};

KERNEL normalize(const Stored* x, OPTIONAL const Stored* weight, OPTIONAL const Stored* bias, const double* mean,
                 const double* variance, Stored* y, double eps, Partition partition) {
    const Share share(partition);
    if (!share.stop) return;
    const unsigned channel = share.channel;
    const Centre centre(mean[channel]);
    const Real scale = Real((weight ? Real(weight[channel]) : 1) / sqrt(variance[channel] + eps));
    const Real shift = bias ? Real(bias[channel]) : 0;
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = Index(row) * partition.channels + channel;
        y[at] = Stored(centre.deviation(x[at]) * scale + shift);
    }
}

// The gradients of `normalize`. If the statistics are the batch's `own`, the input's flows through them too.
KERNEL normalize_backward(const Stored* g, const Stored* x, OPTIONAL const Stored* weight, const double* mean,
                          const double* variance, const double* totals, OPTIONAL Stored* x_grad, Stored* weight_grad,
                          Stored* bias_grad, double eps, bool own, Partition partition) {
    const Share share(partition);
    if (!share.stop) return;
    const unsigned channel = share.channel;
    const double inverse = 1 / sqrt(variance[channel] + eps);
    const double plain = totals[channel], weighted = totals[partition.channels + channel] * inverse;
    if (share.first == 0) weight_grad[channel] = Stored(Real(weighted)), bias_grad[channel] = Stored(Real(plain));
    if (!x_grad) return;
    const Centre centre(mean[channel]);
    const Real scale = Real((weight ? Real(weight[channel]) : 1) * inverse);
    const Real average = Real(plain / partition.rows), slope = Real(weighted * inverse / partition.rows);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = Index(row) * partition.channels + channel;
        x_grad[at] = Stored(scale * (Real(g[at]) - (own ? average + slope * centre.deviation(x[at]) : 0)));
    }
}
