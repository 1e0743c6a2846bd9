// Sums over the rows of x (tasks, rows, channels), in double.
#include "common.cuh"

// The sum, or the Euclidean norm: y (tasks, channels).
KERNEL add_rows(const Stored* x, Stored* y, bool euclidean, Meeting* meeting, Partition partition) {
    const Share share(partition);
    x += Index(share.task) * partition.rows * partition.channels;
    double sums[1] = {};
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const double value = Real(x[Index(row) * partition.channels + share.channel]);
        sums[0] += euclidean ? value * value : value;
    }
    if (finish_sums(sums, share, partition, meeting))
        y[Index(share.task) * partition.channels + share.channel] = Stored(Real(euclidean ? sqrt(sums[0]) : sums[0]));
}
