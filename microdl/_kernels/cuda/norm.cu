// Batch and group norm of x (samples, rows, channels), with a task for each sample. A batch norm has one sample.
// Each `width` adjacent channels of a sample share a mean and a variance. Sums are in double, as on the CPU.
#include "common.cuh"

__device__ inline Index offset_of(const Share& share, unsigned row, Partition partition) {
    return (Index(share.task) * partition.rows + row) * partition.channels + share.channel;
}

// The number of a thread's channel among those of all samples.
__device__ inline Index slot_of(const Share& share, Partition partition) {
    return Index(share.task) * partition.channels + share.channel;
}

// The mean and biased variance (samples, channels). They are summed about the first row, which is near enough to the
// mean for the variance to survive its subtraction.
KERNEL moments(const Stored* x, double* mean, double* variance, Meeting* meeting, Partition partition) {
    const Share share(partition);
    const double origin = share.stop ? Real(x[offset_of(share, 0, partition)]) : 0;
    double sums[2] = {};
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const double deviation = Real(x[offset_of(share, row, partition)]) - origin;
        sums[0] += deviation, sums[1] += deviation * deviation;
    }
    if (!finish_sums(sums, share, partition, meeting)) return;
    const double offset = sums[0] / partition.rows, spread = sums[1] / partition.rows - offset * offset;
    mean[slot_of(share, partition)] = origin + offset;
    variance[slot_of(share, partition)] = spread < 0 ? 0 : spread;
}

// From the moments of channels (groups, width) to those of groups.
KERNEL pool_moments(const double* means, const double* variances, double* mean, double* variance, Index groups,
                    int width) {
    const Index group = thread_number();
    if (group >= groups) return;
    double centre = 0, spread = 0;
    for (Index at = group * width; at < (group + 1) * width; ++at) centre += means[at];
    centre /= width;
    for (Index at = group * width; at < (group + 1) * width; ++at)
        spread += variances[at] + (means[at] - centre) * (means[at] - centre);
    mean[group] = centre, variance[group] = spread / width;
}

// What a norm does to one channel of one sample.
struct Affine {
    Centre centre;
    double inverse;
    Real gain, scale, shift;

    __device__ Affine(const Stored* weight, const Stored* bias, const double* mean, const double* variance, double eps,
                      unsigned channel, Index group)
        : centre(mean[group]), inverse(1 / sqrt(variance[group] + eps)), gain(weight ? Real(weight[channel]) : 1),
          scale(Real(gain * inverse)), shift(bias ? Real(bias[channel]) : 0) {}

    // Spelt as one operation, so that backward recomputes the very bits that an activation saw.
    __device__ Real operator()(Stored x) const { return fma(centre.deviation(x), scale, shift); }

    // g, through an activation that is flat outside (low, high). Nothing is beyond a limit that is NaN.
    __device__ Real gated(Stored g, Stored x, Real low, Real high) const {
        const Real y = (*this)(x);
        return y <= low || y >= high ? 0 : Real(g);
    }
};

KERNEL normalize(const Stored* x, OPTIONAL const Stored* weight, OPTIONAL const Stored* bias, const double* mean,
                 const double* variance, double eps, int width, Stored* y, Partition partition) {
    const Share share(partition);
    if (!share.stop) return;
    const Affine affine(weight, bias, mean, variance, eps, share.channel, slot_of(share, partition) / width);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = offset_of(share, row, partition);
        y[at] = Stored(affine(x[at]));
    }
}

// The sums of g and of g times the standardized x: totals (samples, channels, 2).
KERNEL gradient_sums(const Stored* g, Real low, Real high, const Stored* x, OPTIONAL const Stored* weight,
                     OPTIONAL const Stored* bias, const double* mean, const double* variance, double eps, int width,
                     double* totals, Meeting* meeting, Partition partition) {
    const Share share(partition);
    const Index slot = share.stop ? slot_of(share, partition) : 0;
    const Affine affine(weight, bias, mean, variance, eps, share.stop ? share.channel : 0, slot / width);
    const double origin = mean[slot / width];
    double sums[2] = {};
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = offset_of(share, row, partition);
        const double slope = affine.gated(g[at], x[at], low, high);
        sums[0] += slope, sums[1] += slope * (Real(x[at]) - origin);
    }
    if (finish_sums(sums, share, partition, meeting))
        totals[2 * slot] = sums[0], totals[2 * slot + 1] = sums[1] * affine.inverse;
}

// Those totals (groups, width, 2), weighted and added: pooled (groups, 2).
KERNEL pool_sums(const double* totals, OPTIONAL const Stored* weight, double* pooled, Index groups, int width,
                 int channels) {
    const Index group = thread_number() / 2, which = thread_number() % 2;
    if (group >= groups) return;
    double sum = 0;
    for (Index at = group * width; at < (group + 1) * width; ++at)
        sum += (weight ? Real(weight[at % channels]) : 1) * totals[2 * at + which];
    pooled[2 * group + which] = sum;
}

// The gradients of `normalize`. If the statistics are the input's `own`, its gradient flows through them too.
// Groups of one channel need no `pooled` sums.
KERNEL normalize_backward(const Stored* g, Real low, Real high, const Stored* x, OPTIONAL const Stored* weight,
                          OPTIONAL const Stored* bias, const double* mean, const double* variance, double eps,
                          int width, const double* totals, OPTIONAL const double* pooled, OPTIONAL Stored* x_grad,
                          Stored* weight_grad, Stored* bias_grad, bool own, int samples, Partition partition) {
    const Share share(partition);
    if (!share.stop) return;
    if (share.task == 0 && share.first == 0) {
        double plain = 0, weighted = 0;
        for (Index at = share.channel; at < Index(samples) * partition.channels; at += partition.channels)
            plain += totals[2 * at], weighted += totals[2 * at + 1];
        weight_grad[share.channel] = Stored(Real(weighted)), bias_grad[share.channel] = Stored(Real(plain));
    }
    if (!x_grad) return;
    const Index group = slot_of(share, partition) / width;
    const Affine affine(weight, bias, mean, variance, eps, share.channel, group);
    const double* sums = (pooled ? pooled : totals) + 2 * group;
    const double share_of_each = (pooled ? 1 : affine.gain) * affine.inverse / (double(partition.rows) * width);
    const Real level = Real(sums[0] * share_of_each), tilt = Real(sums[1] * share_of_each * affine.inverse);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = offset_of(share, row, partition);
        const Real direct = affine.scale * affine.gated(g[at], x[at], low, high);
        x_grad[at] = Stored(own ? direct - level - tilt * affine.centre.deviation(x[at]) : direct);
    }
}
