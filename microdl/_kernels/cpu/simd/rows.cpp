#include "rows.h"

#include "floats.h"

namespace ISA {
namespace {

// One row. A formula is a function of `get`, where get(row) loads the current vector of that row.
struct Row {
    using Number = float;  // for the row as a whole
    const float *x, *g;
    float* out;
    Index columns;

    template <class Formula>
    INLINE void write(Formula formula) const {
        each_vector(columns, [&](Index column, auto lanes) LAMBDA {
            lanes.put(out + column, formula([&](const float* row) LAMBDA { return lanes.get(row + column); }));
        });
    }

    // Short stretches in float32, and their total in float64.
    template <class Formula>
    INLINE double sum(Formula formula) const {
        constexpr Index STRETCH = 64 * WIDTH;
        double total = 0;
        for (Index start = 0; start < columns; start += STRETCH) {
            Floats sum{};
            each_vector(min(STRETCH, columns - start), [&](Index column, auto lanes) LAMBDA {
                const auto get = [&](const float* row) LAMBDA { return lanes.get(row + start + column); };
                sum += lanes.filled(formula(get), 0);
            });
            total += sum_lanes<float>(sum);
        }
        return total;
    }

    INLINE float peak() const {
        Floats peaks = broadcast(-INF);
        each_vector(columns, [&](Index column, auto lanes) LAMBDA {
            peaks = max(peaks, lanes.filled(lanes.get(x + column), -INF));
        });
        return largest_lane<float>(peaks);
    }
};

// The same for a row in each lane, which suits short ones.
struct Abreast {
    using Number = Floats;
    const float *x, *g;
    float* out;
    Index columns;

    template <class Formula, class Take>
    INLINE void each(Formula formula, Take take) const {
        for (Index at = 0; at < columns * ABREAST; at += ABREAST)
            take(at, formula([&](const float* row) LAMBDA { return load(row + at); }));
    }
    template <class Formula>
    INLINE void write(Formula formula) const {
        each(formula, [&](Index at, Floats value) LAMBDA { store(out + at, value); });
    }
    template <class Formula>
    INLINE Floats sum(Formula formula) const {
        Floats total{};
        each(formula, [&](Index, Floats value) LAMBDA { total += value; });
        return total;
    }
    INLINE Floats peak() const {
        Floats peaks = broadcast(-INF);
        for (Index column = 0; column < columns; column++) peaks = max(peaks, load(x + column * ABREAST));
        return peaks;
    }
};

INLINE float logarithm(float x) { return __builtin_logf(x); }
INLINE Floats logarithm(Floats x) { return log(x); }

#define FORMULA(value) [&](auto get) LAMBDA { return value; }

template <void (*Function)(const Rows&, const Row&, Index)>
void each_row(const Rows* shared) {
    const Rows all = *shared;
    for (Index number = 0, start = 0; number < all.rows; number++, start += all.columns)
        Function(all, Row{all.x + start, all.g + start, all.out + start, all.columns}, number);
}

INLINE void total(const Rows& all, const Row& row, Index number) {
    all.out[number] = all.g ? row.sum(FORMULA(get(row.x) * get(row.g))) : row.sum(FORMULA(get(row.x)));
}

template <class Function>
INLINE void either_way(const Rows all, Function function) {
    if (all.abreast)
        for (Index row = 0; row < all.rows; row += WIDTH)
            function(Abreast{all.x + row, all.g + row, all.out + row, all.columns});
    else
        for (Index start = 0; start < all.rows * all.columns; start += all.columns)
            function(Row{all.x + start, all.g + start, all.out + start, all.columns});
}

void softmax(const Rows* rows) {
    either_way(*rows, [](auto row) LAMBDA {
        const typename decltype(row)::Number peak = row.peak(), scale = 1 / row.sum(FORMULA(exp(get(row.x) - peak)));
        row.write(FORMULA(exp(get(row.x) - peak) * scale));
    });
}

void softmax_backward(const Rows* rows) {
    either_way(*rows, [](auto row) LAMBDA {
        const typename decltype(row)::Number total = row.sum(FORMULA(get(row.g) * get(row.x)));
        row.write(FORMULA(get(row.x) * (get(row.g) - total)));
    });
}

void log_softmax(const Rows* rows) {
    either_way(*rows, [](auto row) LAMBDA {
        const auto peak = row.peak(), level = logarithm(row.sum(FORMULA(exp(get(row.x) - peak))));
        row.write(FORMULA(get(row.x) - peak - level));
    });
}

void log_softmax_backward(const Rows* rows) {
    either_way(*rows, [](auto row) LAMBDA {
        const typename decltype(row)::Number total = row.sum(FORMULA(get(row.g)));
        row.write(FORMULA(get(row.g) - exp(get(row.x)) * total));
    });
}

// Standardizes by a float64 mean, which it takes off in two parts.
struct Standard {
    float centre, rest, inverse;

    INLINE Standard(const Rows& all, Index number)
        : centre(all.mean[number]), rest(all.mean[number] - centre),
          inverse(1 / __builtin_sqrtf(all.variance[number] + all.eps)) {}
    INLINE Floats operator()(Floats x) const { return (x - centre - rest) * inverse; }
};

INLINE void layer_norm(const Rows& all, const Row& row, Index number) {
    const double share = 1.0 / row.columns;
    const float first = row.x[0], rough = first + row.sum(FORMULA(get(row.x) - first)) * share;
    const double error = row.sum(FORMULA(get(row.x) - rough)) * share;
    const double square = row.sum(FORMULA((get(row.x) - rough) * (get(row.x) - rough))) * share;
    all.mean[number] = rough + error;
    all.variance[number] = max(0.0, square - error * error);
    const Standard standard(all, number);
    row.write([&](auto get) LAMBDA {
        const Floats scaled = all.weight ? standard(get(row.x)) * get(all.weight) : standard(get(row.x));
        return all.bias ? scaled + get(all.bias) : scaled;
    });
}

INLINE void layer_norm_backward(const Rows& all, const Row& row, Index number) {
    const Standard standard(all, number);
    const auto upstream = FORMULA(all.weight ? get(row.g) * get(all.weight) : get(row.g));
    const float level = row.sum(upstream) / row.columns;
    const float tilt = row.sum(FORMULA(upstream(get) * standard(get(row.x)))) / row.columns;
    const Row weights{nullptr, nullptr, all.sums, row.columns};
    const Row biases{nullptr, nullptr, all.sums + row.columns, row.columns};
    weights.write(FORMULA(get(weights.out) + get(row.g) * standard(get(row.x))));
    biases.write(FORMULA(get(biases.out) + get(row.g)));
    row.write(FORMULA((upstream(get) - level - standard(get(row.x)) * tilt) * standard.inverse));
}

}  // namespace

const RowKernels row_kernels = {
    each_row<total>, softmax, softmax_backward, log_softmax, log_softmax_backward,
    each_row<layer_norm>, each_row<layer_norm_backward>,
};

}  // namespace ISA
