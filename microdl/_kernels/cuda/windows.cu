// Pooling and resampling: a sparse matrix along each axis of space. The partition's rows are the result's pixels.
#include "common.cuh"

// A matrix by rows, as in axis_maps.py. Its row i has the entries from starts[first_row + i] up to the next start.
struct Map {
    int size, length, first_row, width;
};

struct Maps {
    Map axes[3];
};

// Call visit(at, entries) for each element of the window of pixel number `row`, in the order of their taps.
template <class Visitor>
__device__ inline void each_source(const Index* starts, const Index* sources, const Maps& maps, unsigned row,
                                   const Share& share, Partition partition, Visitor visit) {
    const Map* axes = maps.axes;
    const Point pixel = unravel(row, axes[0].length, axes[1].length, axes[2].length);
    const Index* planes = starts + axes[0].first_row + pixel.at[0];
    const Index* lines = starts + axes[1].first_row + pixel.at[1];
    const Index* cells = starts + axes[2].first_row + pixel.at[2];
    for (Index d = planes[0]; d < planes[1]; ++d)
        for (Index h = lines[0]; h < lines[1]; ++h) {
            const Index line = (Index(pixel.outer) * axes[0].size + sources[d]) * axes[1].size + sources[h];
#pragma unroll 1  // windows are short
            for (Index w = cells[0]; w < cells[1]; ++w)
                visit((line * axes[2].size + sources[w]) * partition.channels + share.channel, d, h, w);
        }
}

__device__ inline Byte tap_of(const Index* taps, const Maps& maps, Index d, Index h, Index w) {
    return Byte((taps[d] * maps.axes[1].width + taps[h]) * maps.axes[2].width + taps[w]);
}

KERNEL resample(const Stored* x, Stored* y, const Index* starts, const Index* sources, const Real* weights, Maps maps,
                Partition partition) {
    const Share share(partition);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        Real total = 0;
        each_source(starts, sources, maps, row, share, partition, [&](Index at, Index d, Index h, Index w) {
            total += weights[d] * weights[h] * weights[w] * Real(x[at]);
        });
        y[Index(row) * partition.channels + share.channel] = Stored(total);
    }
}

// The first largest value of each window, or its first NaN, and the tap that won.
KERNEL max_pool(const Stored* x, Stored* y, Byte* winners, const Index* starts, const Index* sources, const Index* taps,
                Maps maps, Partition partition) {
    const Share share(partition);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        Real best = 0;
        int winner = -1;
        each_source(starts, sources, maps, row, share, partition, [&](Index at, Index d, Index h, Index w) {
            const Real value = Real(x[at]);
            if (winner < 0 || (best == best && !(value <= best))) best = value, winner = tap_of(taps, maps, d, h, w);
        });
        const Index out = Index(row) * partition.channels + share.channel;
        y[out] = Stored(best), winners[out] = Byte(winner);
    }
}

// Given the transposed matrices, each input gathers from the windows that it won, so nothing needs atomics.
KERNEL max_pool_backward(const Stored* g, Stored* x_grad, const Byte* winners, const Index* starts,
                         const Index* sources, const Index* taps, Maps maps, Partition partition) {
    const Share share(partition);
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        Real total = 0;
        each_source(starts, sources, maps, row, share, partition, [&](Index at, Index d, Index h, Index w) {
            if (winners[at] == tap_of(taps, maps, d, h, w)) total += Real(g[at]);
        });
        x_grad[Index(row) * partition.channels + share.channel] = Stored(total);
    }
}
