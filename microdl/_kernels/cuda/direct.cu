// Depthwise convolution, and groups too narrow to fill a tile: threads lie along the channels of all groups.
#include "common.cuh"
#include "walk.cuh"

constexpr int RUN = 4;  // adjacent pixels, or taps, that a thread sums at once

// The forward pass, or with `backward` the input gradient. A partition's rows are runs of pixels, its tasks phases.
//   x (pixels, groups, inputs)   weight (taps, inputs, groups, outputs)   y (pixels, groups, outputs)
KERNEL correlate(const Stored* x, const Stored* weight, OPTIONAL const Stored* bias, Stored* y, Conv conv,
                 bool backward, Partition partition) {
    __shared__ Walk walks[3];
    const Share share(partition);
    plan_walks(walks, conv, backward, share.task);
    const Walk along = walks[2];
    const unsigned runs = ceil_div<unsigned>(along.count, RUN), inputs = conv.inputs, width = conv.groups * inputs;
    const unsigned stop = min(share.stop, conv.batch * walks[0].count * walks[1].count * runs);

    for (unsigned row = share.first; row < stop; row += share.step) {
        Point output = unravel(row, walks[0].count, walks[1].count, runs), tap = {};
        output.at[2] *= RUN;
        Real sums[RUN] = {};
        for (tap.at[0] = 0; tap.at[0] < walks[0].taps; ++tap.at[0])
            for (tap.at[1] = 0; tap.at[1] < walks[1].taps; ++tap.at[1]) {
                const Index line = source_of(walks, output, tap, 2);
                if (line < 0) continue;
                const Stored* sources = x + line * along.size * width + share.channel / conv.outputs * inputs;
                for (tap.at[2] = 0; tap.at[2] < along.taps; ++tap.at[2])
                    for (unsigned input = 0; input < inputs; ++input) {
                        const Index filter = Index(weight_of(walks, tap)) * inputs + input;
                        const Real factor = Real(weight[filter * partition.channels + share.channel]);
#pragma unroll
                        for (int i = 0; i < RUN; ++i) {
                            const unsigned source = along.source(output.at[2] + i, tap.at[2]);
                            if (source < along.size) sums[i] += factor * Real(sources[Index(source) * width + input]);
                        }
                    }
            }
        const Real shift = bias ? Real(bias[share.channel]) : Real(0);
#pragma unroll
        for (int i = 0; i < RUN; ++i, ++output.at[2])
            if (output.at[2] < along.count)
                y[destination_of(walks, output) * partition.channels + share.channel] = Stored(sums[i] + shift);
    }
}

// Partial sums of the weight gradient. The partition's rows are output pixels; its tasks are (input, run of taps).
//   x (pixels, groups, inputs)   grad (pixels, groups, outputs)   partials (splits, taps, inputs, groups, outputs)
KERNEL weight_partials(const Stored* x, const Stored* grad, Real* partials, Conv conv, Partition partition) {
    const Walk walks[3] = {forward_walk(conv.axes[0]), forward_walk(conv.axes[1]), forward_walk(conv.axes[2])};
    const Walk along = walks[2];
    const Share share(partition);
    Point tap = unravel(share.task, walks[0].taps, walks[1].taps, ceil_div<unsigned>(along.taps, RUN));
    tap.at[2] *= RUN;
    const unsigned input = tap.outer, width = conv.groups * conv.inputs;
    const unsigned channel = share.channel / conv.outputs * conv.inputs + input;

    Real sums[RUN] = {};
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Point output = unravel(row, walks[0].count, walks[1].count, along.count);
        const Index line = source_of(walks, output, tap, 2);
        if (line < 0) continue;
        const Real factor = Real(grad[Index(row) * partition.channels + share.channel]);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
            const unsigned source = along.source(output.at[2], tap.at[2] + i);
            if (tap.at[2] + i < along.taps && source < along.size)
                sums[i] += factor * Real(x[(line * along.size + source) * width + channel]);
        }
    }
    const Index first_tap = Index(share.split) * walks[0].taps * walks[1].taps * along.taps + weight_of(walks, tap);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        const Real total = channel_total(sums[i], partition);
        if (share.leads && tap.at[2] + i < along.taps)
            partials[((first_tap + i) * conv.inputs + input) * partition.channels + share.channel] = total;
    }
}

// The weight gradient of either algorithm: its partial sums, added in order.
//   partials (splits, taps, padded_inputs, filters)   result (filters, inputs, taps)
KERNEL add_partials(const Real* partials, Stored* result, int splits, int taps, int padded_inputs, int filters,
                    int inputs) {
    const Index at = thread_number(), size = Index(taps) * padded_inputs * filters;
    const Index filter = at % filters, input = at / filters % padded_inputs, tap = at / filters / padded_inputs;
    if (at >= size || input >= inputs) return;
    Real total = 0;
    for (int split = 0; split < splits; ++split) total += partials[split * size + at];
    result[(filter * inputs + input) * taps + tap] = Stored(total);
}
