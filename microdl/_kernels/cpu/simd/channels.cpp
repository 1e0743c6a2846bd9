#if !defined(__clang__)  // on x86, GCC interleaves the rows of `cross_rows` only if asked
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif
#include "channels.h"

#include "floats.h"

namespace ISA {
namespace {

constexpr Floats ZERO{};
#define FORMULA(name, first, second, value) /* templates, so that those which are not used need not compile */ \
    struct name {                                                                                              \
        template <class Floats>                                                                                \
        static INLINE Floats of(Floats first, Floats second, float a, float b) { return value; }               \
    };
namespace formulas {
#include "formulas.h"
FORMULA(none_backward, g, x, g)
}  // namespace formulas

// One vector of channels, with its coefficients and the sums over a few rows.
template <class Lanes>
struct Column {
    const Stretch& stretch;
    Lanes lanes;
    Floats mean, scale, shift, slope, offset, first{}, second{};

    INLINE Floats deviation(Index at) const { return lanes.get(stretch.x + at) - mean; }
    INLINE Floats result(Index at) const { return deviation(at) * scale + shift; }

    template <class Slope>
    INLINE Floats upstream(Index at) const {
        return Slope::of(lanes.get(stretch.g + at), result(at), stretch.options[0], stretch.options[1]);
    }
};

// Calls body(column, offset) for each vector, and writes what it returns if it `Writes`. Taking several rows at once
// keeps the column in registers, and lets the long chains of their exponentials overlap.
template <int Rows, int Sums, bool Writes, class Body>
INLINE void cross_rows(const Stretch& stretch, Index start, Index gap, Index width, Body body) {
    each_vector(width, [&](Index channel, auto lanes) LAMBDA {
        const auto get = [&](int which) LAMBDA {  // a plain total has no coefficients
            return Sums == 1 ? ZERO : lanes.get(stretch.coefficients + which * stretch.period + channel);
        };
        Column<decltype(lanes)> column{stretch, lanes, get(MEAN), get(SCALE), get(SHIFT), get(SLOPE), get(OFFSET)};
        Floats results[Rows];
        UNROLL for (int row = 0; row < Rows; row++) results[row] = body(column, start + row * gap + channel);
        UNROLL for (int row = 0; row < Rows * Writes; row++)
            lanes.put(stretch.out + start + row * gap + channel, results[row]);
        float* sums = stretch.sums + channel;
        if (Sums > 0) lanes.put(sums, lanes.get(sums) + column.first);
        if (Sums > 1) lanes.put(sums + stretch.period, lanes.get(sums + stretch.period) + column.second);
    });
}

template <int Sums, bool Writes, class Body>
INLINE void each_column(const Stretch* shared, Body body) {
    constexpr int ROWS = 4;
    const Stretch stretch = *shared;
    const Index period = stretch.period, rows = stretch.count / (ROWS * period);
    // Rows a multiple of 2 KiB apart would crowd into the same sets of the cache.
    const Index gap = (rows - (rows > 8 && rows * period % 512 == 0)) * period;
    for (Index start = 0; start < gap; start += period)
        cross_rows<ROWS, Sums, Writes>(stretch, start, gap, period, body);
    for (Index start = ROWS * gap; start < stretch.count; start += period)
        cross_rows<1, Sums, Writes>(stretch, start, 0, min(period, stretch.count - start), body);
}

void total(const Stretch* stretch) {
    each_column<1, false>(stretch, [](auto& c, Index at) LAMBDA { return c.first += c.lanes.get(c.stretch.x + at); });
}

void moments(const Stretch* stretch) {
    each_column<2, false>(stretch, [](auto& c, Index at) LAMBDA {
        c.first += c.deviation(at);
        return c.second += c.deviation(at) * c.deviation(at);
    });
}

void normalize(const Stretch* stretch) {
    each_column<0, true>(stretch, [](auto& c, Index at) LAMBDA { return c.result(at); });
}

template <class Slope, bool Writes>
void gradient_sums(const Stretch* stretch) {
    each_column<2, Writes>(stretch, [](auto& c, Index at) LAMBDA {
        const Floats g = c.template upstream<Slope>(at);
        c.first += g;
        c.second += g * c.deviation(at);
        return g;
    });
}

template <class Slope>
void gradient(const Stretch* stretch) {
    each_column<0, true>(stretch, [](auto& c, Index at) LAMBDA {
        return c.template upstream<Slope>(at) * c.scale + (c.deviation(at) * c.slope + c.offset);
    });
}

#define GATE(name, costly) \
    {#name, gradient_sums<formulas::name##_backward, costly>, gradient<formulas::name##_backward>, costly}
constexpr Gate GATES[] = {
    GATE(none, false), GATE(relu, false), GATE(hardtanh, false), GATE(leaky_relu, false), GATE(hardswish, false),
    GATE(silu, true), GATE(gelu, true), GATE(gelu_tanh, true), GATE(elu, true), {},
};

}  // namespace

const ChannelKernels channel_kernels = {total, moments, normalize, GATES};

}  // namespace ISA
