#include "windows.h"

#include "floats.h"

namespace ISA {
namespace {

// Each of these folds one vector of channels over a window: `take` for each source, then `finish`.

struct WeightedSum {
    Floats sum{};

    template <class Lanes>
    INLINE void take(const Line& line, Lanes lanes, Index at, float weight, int) {
        sum += weight * lanes.get(line.source + at);
    }
    template <class Lanes>
    INLINE void finish(const Line& line, Lanes lanes, Index at) const { lanes.put(line.result + at, sum); }
};

// Short stretches of a sum in float32, and their total in float64.
template <class Sum>
struct Long : Sum {
    using Doubles = Vector<double, 2 * VECTOR_BYTES>;
    Doubles total{};
    unsigned terms = 0;

    template <class Lanes>
    INLINE void take(const Line& line, Lanes lanes, Index at, float weight, int tap) {
        Sum::take(line, lanes, at, weight, tap);
        if (++terms % LONGEST_SUM == 0) total += __builtin_convertvector(this->sum, Doubles), this->sum = Floats{};
    }
    template <class Lanes>
    INLINE void finish(const Line& line, Lanes lanes, Index at) const {
        lanes.put(line.result + at, __builtin_convertvector(total, Floats) + this->sum);
    }
};

template <class Tap>
struct Maximum {
    Floats best = broadcast(-INF);
    Ints winner{};

    template <class Lanes>
    INLINE void take(const Line& line, Lanes lanes, Index at, float, int tap) {
        const Floats value = lanes.get(line.source + at);
        const Ints wins = ~(value <= best) & (best == best);  // the first of equals, or the first NaN
        best = wins ? value : best;
        winner = max(winner, wins & tap);  // taps ascend
    }
    template <class Lanes>
    INLINE void finish(const Line& line, Lanes lanes, Index at) const {
        lanes.put(line.result + at, best);
        store_integers(static_cast<Tap*>(line.taps) + at, winner, lanes);
    }
};

template <class Tap>
struct Spread : WeightedSum {
    template <class Lanes>
    INLINE void take(const Line& line, Lanes lanes, Index at, float, int tap) {
        const Ints won = load_integers(static_cast<const Tap*>(line.taps) + at, lanes) == tap;
        sum += Floats(won & Ints(lanes.get(line.source + at)));
    }
};

// The processor does not foresee a walk that hops from pixel to pixel and from row to row.
template <int Vectors>
INLINE void fetch_ahead(const float* values) {
    constexpr int LEAD = 768, LINE = 16;
    UNROLL for (int done = 0; done < Vectors * WIDTH; done += LINE) __builtin_prefetch(values + LEAD + done, 0, 2);
}

template <class Fold, int Vectors, class Lanes>
INLINE void fold_window(const Line& line, Index pixel, Index channel, Lanes lanes) {
    Fold folds[Vectors];
    fetch_ahead<Vectors>(line.result + pixel * line.channels + channel);
    const AxisTable& across = line.across;
    for (const SourceRow* row = line.rows; row < line.rows + line.row_count; row++)
        for (Index entry = across.starts[pixel]; entry < across.starts[pixel + 1]; entry++) {
            const Index at = row->offset + across.sources[entry] * line.channels + channel;
            const float weight = row->weight * float(across.weights[entry]);
            const int tap = row->tap + across.taps[entry];
            fetch_ahead<Vectors>(line.source + at);
            UNROLL for (int k = 0; k < Vectors; k++) folds[k].take(line, lanes, at + k * WIDTH, weight, tap);
        }
    UNROLL for (int k = 0; k < Vectors; k++) folds[k].finish(line, lanes, pixel * line.channels + channel + k * WIDTH);
}

template <class Fold>
void fold_line(const Line* shared) {
    const Line line = *shared;
    for (Index pixel = line.first; pixel < line.stop; pixel++) {
        Index done = 0;
        for (; done + 4 * WIDTH <= line.channels; done += 4 * WIDTH) fold_window<Fold, 4>(line, pixel, done, Whole{});
        for (; done + 2 * WIDTH <= line.channels; done += 2 * WIDTH) fold_window<Fold, 2>(line, pixel, done, Whole{});
        each_vector(line.channels - done, [&](Index channel, auto lanes) LAMBDA {
            fold_window<Fold, 1>(line, pixel, done + channel, lanes);
        });
    }
}

template <class Sum>
void sum_line(const Line* line) { (line->is_long ? fold_line<Long<Sum>> : fold_line<Sum>)(line); }

template <LineFunction Narrow, LineFunction Wide>
void with_taps(const Line* line) { (line->wide ? Wide : Narrow)(line); }

}  // namespace

const WindowKernels window_kernels = {
    sum_line<WeightedSum>, with_taps<fold_line<Maximum<unsigned char>>, fold_line<Maximum<int>>>,
    with_taps<sum_line<Spread<unsigned char>>, sum_line<Spread<int>>>,
};

}  // namespace ISA
