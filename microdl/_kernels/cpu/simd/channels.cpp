#include "channels.h"

#include "floats.h"

namespace ISA {
namespace {

// One vector of channels, with its coefficients and the sums over a few rows.
template <class Lanes>
struct Column {
    const Sweep& sweep;
    Lanes lanes;
    Floats mean, scale, shift, slope, offset, first{}, second{};

    INLINE Floats deviation(Index at) const { return lanes.get(sweep.x + at) - mean; }
    INLINE Floats result(Index at) const { return deviation(at) * scale + shift; }

    template <bool Gated>
    INLINE Floats upstream(Index at) const {
        const Floats g = lanes.get(sweep.g + at);
        if (!Gated) return g;
        return ((result(at) <= sweep.low) | (result(at) >= sweep.high)) ? Floats{} : g;
    }
};

// Calls body(column, offset) for each vector. Taking several rows at once keeps the column in registers.
template <int Rows, int Sums, class Body>
INLINE void sweep_rows(const Sweep& sweep, Index start, Index gap, Index width, Body body) {
    each_vector(width, [&](Index channel, auto lanes) LAMBDA {
        const float* coefficients = sweep.coefficients + channel;
        const auto get = [&](int which) LAMBDA { return lanes.get(coefficients + which * sweep.period); };
        Column<decltype(lanes)> column{sweep, lanes, get(MEAN), get(SCALE), get(SHIFT), get(SLOPE), get(OFFSET)};
        UNROLL for (int row = 0; row < Rows; row++) body(column, start + row * gap + channel);
        float* sums = sweep.sums + channel;
        if (Sums > 0) lanes.put(sums, lanes.get(sums) + column.first);
        if (Sums > 1) lanes.put(sums + sweep.period, lanes.get(sums + sweep.period) + column.second);
    });
}

template <int Sums, class Body>
INLINE void each_column(const Sweep* shared, Body body) {
    constexpr int ROWS = 4;
    const Sweep sweep = *shared;
    Index start = 0;
    const Index gap = sweep.count / (ROWS * sweep.period) * sweep.period;
    for (; start < gap; start += sweep.period) sweep_rows<ROWS, Sums>(sweep, start, gap, sweep.period, body);
    for (start = ROWS * gap; start < sweep.count; start += sweep.period)
        sweep_rows<1, Sums>(sweep, start, 0, min(sweep.period, sweep.count - start), body);
}

void total(const Sweep* sweep) {
    each_column<1>(sweep, [](auto& c, Index at) LAMBDA { c.first += c.lanes.get(c.sweep.x + at); });
}

void moments(const Sweep* sweep) {
    each_column<2>(sweep, [](auto& c, Index at) LAMBDA {
        c.first += c.deviation(at);
        c.second += c.deviation(at) * c.deviation(at);
    });
}

void normalize(const Sweep* sweep) {
    each_column<0>(sweep, [](auto& c, Index at) LAMBDA { c.lanes.put(c.sweep.out + at, c.result(at)); });
}

template <bool Gated>
void gradient_sums(const Sweep* sweep) {
    each_column<2>(sweep, [](auto& c, Index at) LAMBDA {
        const Floats g = c.template upstream<Gated>(at);
        c.first += g;
        c.second += g * c.deviation(at);
    });
}

template <bool Gated>
void gradient(const Sweep* sweep) {
    each_column<0>(sweep, [](auto& c, Index at) LAMBDA {
        const Floats g = c.template upstream<Gated>(at);
        c.lanes.put(c.sweep.out + at, g * c.scale + (c.deviation(at) * c.slope + c.offset));
    });
}

template <SweepFunction Plain, SweepFunction Gated>
void either(const Sweep* sweep) { (sweep->gated ? Gated : Plain)(sweep); }

}  // namespace

const ChannelKernels channel_kernels = {
    total, moments, normalize, either<gradient_sums<false>, gradient_sums<true>>,
    either<gradient<false>, gradient<true>>,
};

}  // namespace ISA
