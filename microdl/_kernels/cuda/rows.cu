// Kernels that work along each row of x (rows, columns): softmax, cross-entropy, accuracy and layer norm.
#include "common.cuh"

// A team of `lanes` adjacent threads takes each row.
struct Rows {
    Index count, columns, lanes;
};

// One thread's part of a row. Past the last row it has no columns, but still takes part in what its block combines.
struct Row {
    Index number, start, lane, columns, lanes;

    __device__ bool leads() const { return lane == 0 && columns; }

    // Call body(offset, column) for each of this thread's elements.
    template <class Body>
    __device__ void each(Body body) const {
        for (Index column = lane; column < columns; column += lanes) body(start + column, column);
    }

    // The sum of term(offset, column) over the whole row.
    template <class Term>
    __device__ auto sum(Term term) const {
        decltype(term(0, 0)) total = 0;
        each([&](Index at, Index column) { total += term(at, column); });
        return sum_across(total, 1, lanes);
    }
};

template <class Body>
__device__ inline void each_row(Rows rows, Body body) {
    const unsigned lanes = unsigned(rows.lanes), abreast = THREADS / lanes;
    for (Index first = Index(blockIdx.x) * abreast; first < rows.count; first += Index(gridDim.x) * abreast) {
        const Index number = first + threadIdx.x / lanes;
        body(Row{number, number * rows.columns, threadIdx.x % lanes, number < rows.count ? rows.columns : 0, lanes});
    }
}

// Add up each of `sums` over the whole grid, of at most MOST_SHARING_BLOCKS. True for the thread that is to write them.
template <int COUNT>
__device__ inline bool finish_grid(double (&sums)[COUNT], Meeting* meeting) {
    const Partition whole = {1, 1, 1, int(gridDim.x)};
    return finish_sums(sums, Share(whole), whole, meeting);
}

// The softmax of a row, about its largest value so that exp cannot overflow.
struct Softmax {
    Real peak, total;

    __device__ Softmax(const Stored* x, const Row& row) {
        Real top = row.columns ? Real(x[row.start]) : 0;
        row.each([&](Index at, Index) { top = fmax(top, Real(x[at])); });
        peak = top = across(top, 1, row.lanes, [](Real mine, Real other) { return fmax(mine, other); });
        total = row.sum([&](Index at, Index) { return exp(Real(x[at]) - top); });
    }
    __device__ Real operator()(Stored value) const { return exp(Real(value) - peak) / total; }
    __device__ Real logarithm(Stored value) const { return Real(value) - peak - log(total); }
};

KERNEL softmax(const Stored* x, Stored* y, bool logarithm, Rows rows) {
    each_row(rows, [&](Row row) {
        const Softmax shares(x, row);
        row.each([&](Index at, Index) { y[at] = Stored(logarithm ? shares.logarithm(x[at]) : shares(x[at])); });
    });
}

KERNEL softmax_backward(const Stored* g, const Stored* y, Stored* x_grad, bool logarithm, Rows rows) {
    each_row(rows, [&](Row row) {
        const Real total = row.sum([&](Index at, Index) { return Real(g[at]) * (logarithm ? 1 : Real(y[at])); });
        row.each([&](Index at, Index) {
            const Real slope = Real(g[at]), value = Real(y[at]);
            x_grad[at] = Stored(logarithm ? slope - exp(value) * total : value * (slope - total));
        });
    });
}

// The class of each row, and the weight of each class.
struct Labels {
    const Index* labels;
    const Stored* weight;
    Index ignored, classes;

    __device__ Real weight_of(Index column) const { return weight ? Real(weight[column]) : 1; }
    __device__ bool counts(Index label) const { return label != ignored && 0 <= label && label < classes; }

    // The weights of the rows first, first + step, ... short of `stop`.
    __device__ double total(Index first, Index step, Index stop) const {
        double sum = 0;
        for (Index row = first; row < stop; row += step) sum += counts(labels[row]) ? weight_of(labels[row]) : 0;
        return sum;
    }
};

// What the mean of a cross-entropy divides by.
KERNEL count_targets(const Index* target, OPTIONAL const Stored* weight, Index ignored, Index classes, Index count,
                     double* total, Meeting* meeting) {
    double sums[1] = {Labels{target, weight, ignored, classes}.total(thread_number(), gridDim.x * THREADS, count)};
    if (finish_grid(sums, meeting)) *total = sums[0];
}

// Either `losses` (rows,), or their sum or `mean` in `loss`. A label that is out of range is reported.
KERNEL cross_entropy(const Stored* x, const Index* target, OPTIONAL const Stored* weight, Index ignored, Real smoothing,
                     OPTIONAL Stored* losses, OPTIONAL Stored* loss, bool mean, Index* fault, Index check,
                     Meeting* meeting, Rows rows) {
    const Labels labels = {target, weight, ignored, rows.columns};
    double sums[2] = {};  // of the losses, and of their weights
    each_row(rows, [&](Row row) {
        const Softmax shares(x, row);
        const auto term = [&](Index at, Index column) { return labels.weight_of(column) * shares.logarithm(x[at]); };
        const Real everywhere = smoothing != 0 ? smoothing / rows.columns * row.sum(term) : 0;
        if (!row.leads()) return;
        const Index label = target[row.number];
        Real own = 0;
        if (labels.counts(label)) {
            own = -(1 - smoothing) * term(row.start + label, label) - everywhere;
            sums[0] += own, sums[1] += labels.weight_of(label);
        } else if (label != ignored) {
            report(fault, check, label);
        }
        if (losses) losses[row.number] = Stored(own);
    });
    if (loss && finish_grid(sums, meeting)) *loss = Stored(Real(mean ? sums[0] / sums[1] : sums[0]));
}

// g has a value for `each` row, or one for all. A `mean` divides by `count`; without it, each block counts for itself.
KERNEL cross_entropy_backward(const Stored* g, const Stored* x, const Index* target, OPTIONAL const Stored* weight,
                              Index ignored, Real smoothing, bool each, bool mean, OPTIONAL const double* count,
                              Stored* x_grad, Rows rows) {
    const Labels labels = {target, weight, ignored, rows.columns};
    const double divisor =
        !mean ? 1 : count ? *count : sum_across(labels.total(threadIdx.x, THREADS, rows.count), 1, THREADS);
    const Real spread = smoothing / rows.columns;
    each_row(rows, [&](Row row) {
        const Softmax shares(x, row);
        const Real all = smoothing != 0 ? row.sum([&](Index, Index column) { return labels.weight_of(column); }) : 0;
        if (!row.columns) return;
        const Index label = target[row.number];
        const bool counts = labels.counts(label);
        const Real own = counts ? (1 - smoothing) * labels.weight_of(label) : 0;
        const Real upstream = Real(Real(g[each ? row.number : 0]) / divisor);
        row.each([&](Index at, Index column) {
            const Real pull = (column == label ? own : 0) + spread * labels.weight_of(column);
            x_grad[at] = Stored(counts ? upstream * ((own + spread * all) * shares(x[at]) - pull) : Real(0));
        });
    });
}

// counts (2,): the rows whose label has the first highest score, and the rows that count at all. NaN is highest.
KERNEL count_right(const Stored* x, const Index* target, Index ignored, Index also_ignored, Index* counts,
                   Meeting* meeting, Rows rows) {
    double sums[2] = {};
    each_row(rows, [&](Row row) {
        const Index label = row.columns ? target[row.number] : -1;
        const bool exists = 0 <= label && label < rows.columns;
        const Real own = exists ? Real(x[row.start + label]) : 0;
        const int ahead = row.sum([&](Index at, Index column) {
            const Real other = Real(x[at]);
            if (own != own) return int(other != other && column < label);
            return int(column < label ? !(other < own) : !(other <= own));
        });
        if (row.leads() && label >= 0 && label != ignored && label != also_ignored)
            sums[0] += exists && !ahead, sums[1] += 1;
    });
    if (finish_grid(sums, meeting)) counts[0] = Index(sums[0]), counts[1] = Index(sums[1]);
}

// The moments are summed in double about the row's first value, as in norm.cu.
KERNEL layer_norm(const Stored* x, OPTIONAL const Stored* weight, OPTIONAL const Stored* bias, double eps, Stored* y,
                  double* mean, double* variance, Rows rows) {
    each_row(rows, [&](Row row) {
        const double origin = row.columns ? Real(x[row.start]) : 0;
        const auto deviation = [&](Index at, Index) { return Real(x[at]) - origin; };
        const auto square = [&](Index at, Index) { return deviation(at, 0) * deviation(at, 0); };
        const double offset = row.sum(deviation) / rows.columns;
        double spread = row.sum(square) / rows.columns - offset * offset;
        if (spread < 0) spread = 0;
        if (row.leads()) mean[row.number] = origin + offset, variance[row.number] = spread;
        const Centre centre(origin + offset);
        const Real inverse = Real(1 / sqrt(spread + eps));
        row.each([&](Index at, Index column) {
            const Real scale = inverse * (weight ? Real(weight[column]) : 1);
            y[at] = Stored(centre.deviation(x[at]) * scale + (bias ? Real(bias[column]) : 0));
        });
    });
}

// The input's gradient, and for the next kernel the inverse of each row's standard deviation.
KERNEL layer_norm_backward(const Stored* g, const Stored* x, OPTIONAL const Stored* weight, const double* mean,
                           const double* variance, double eps, Stored* x_grad, Real* inverses, Rows rows) {
    each_row(rows, [&](Row row) {
        const Centre centre(row.columns ? mean[row.number] : 0);
        const Real inverse = row.columns ? Real(1 / sqrt(variance[row.number] + eps)) : 0;
        const auto slope = [&](Index at, Index column) { return Real(g[at]) * (weight ? Real(weight[column]) : 1); };
        const auto standard = [&](Index at) { return centre.deviation(x[at]) * inverse; };
        const Real level = row.sum(slope) / rows.columns;
        const Real tilt = row.sum([&](Index at, Index column) { return slope(at, column) * standard(at); }) / rows.columns;
        if (row.leads()) inverses[row.number] = inverse;
        row.each([&](Index at, Index column) {
            x_grad[at] = Stored(inverse * (slope(at, column) - level - tilt * standard(at)));
        });
    });
}

// The gradients of the weight and bias, which are sums down the columns.
KERNEL layer_norm_sums(const Stored* g, const Stored* x, const double* mean, const Real* inverses, Stored* weight_grad,
                       Stored* bias_grad, Meeting* meeting, Partition partition) {
    const Share share(partition);
    double sums[2] = {};
    for (unsigned row = share.first; row < share.stop; row += share.step) {
        const Index at = Index(row) * partition.channels + share.channel;
        sums[0] += Real(g[at]) * (Real(x[at]) - mean[row]) * inverses[row], sums[1] += Real(g[at]);
    }
    if (finish_sums(sums, share, partition, meeting))
        weight_grad[share.channel] = Stored(Real(sums[0])), bias_grad[share.channel] = Stored(Real(sums[1]));
}
