#include "depthwise.h"

#include "floats.h"

namespace ISA {
namespace {

constexpr int TILE_PIXELS = 8, TILE_BYTES = TILE_PIXELS * VECTOR_BYTES;

template <int Bytes>
INLINE void fetch(Ahead& ahead) {
    if (ahead.next >= ahead.end) return;
    UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(ahead.next + line, 0, 2);
    ahead.next += Bytes;
}

// Loads each column of the source once, and calls meet(value, pixel, tap) for every product that it is part of.
template <int Stride, int Taps, class Meet>
INLINE void each_product(const char* source, Index step, unsigned existing, Meet meet) {
    _Pragma("GCC unroll 32") for (int column = 0; column < (TILE_PIXELS - 1) * Stride + Taps; column++) {
        if (__builtin_expect(existing >> column & 1, 1)) {
            Floats value = load((const float*)source);
            UNROLL for (int tap = 0; tap < Taps; tap++)
                if (column >= tap && (column - tap) % Stride == 0 && (column - tap) / Stride < TILE_PIXELS)
                    meet(value, (column - tap) / Stride, tap);
        }
        source += step;
        asm("" : "+r"(source));  // one pointer, rather than a spilled offset for each column
    }
}

// A tile is a few pixels by one vector of channels. Its sums and one line of taps stay in registers.
template <int Stride, int Taps>
INLINE void convolve(const Strand& s, const char* source, char* target, Index channel, int pixels, unsigned existing) {
    Floats sums[TILE_PIXELS], taps[Taps];
    const Floats bias = s.bias ? load(s.bias + channel) : Floats{};
    UNROLL for (Floats& sum : sums) sum = bias;
    for (const Offsets* line = s.lines; line < s.lines + s.line_count; line++) {
        UNROLL for (int tap = 0; tap < Taps; tap++)
            taps[tap] = load((const float*)(s.filters + line->other + tap * s.tap_step) + channel);
        const auto meet = [&](Floats value, int pixel, int tap) LAMBDA { sums[pixel] += value * taps[tap]; };
        each_product<Stride, Taps>(source + line->a, s.source_step, existing, meet);
    }
    UNROLL for (int pixel = 0; pixel < TILE_PIXELS; pixel++)
        if (pixel < pixels) store(target + pixel * s.target_step, sums[pixel]);
}

// The transpose. The first `done` lanes belong to the tile before.
template <int Stride, int Taps, bool Full>
INLINE void differentiate(
    const Strand& s, const char* source, char* target, Index channel, int pixels, unsigned existing, int done
) {
    Floats upstream[TILE_PIXELS];
    UNROLL for (int pixel = 0; pixel < TILE_PIXELS; pixel++)
        upstream[pixel] = Full || pixel < pixels ? load((const float*)(target + pixel * s.target_step)) : Floats{};
    for (const Offsets* line = s.lines; line < s.lines + s.line_count; line++) {
        Floats sums[Taps] = {};
        const auto meet = [&](Floats value, int pixel, int tap) LAMBDA {
            if (Full || pixel < pixels) sums[tap] += value * upstream[pixel];  // as infinity times zero is not zero
        };
        each_product<Stride, Taps>(source + line->a, s.source_step, existing, meet);
        UNROLL for (int tap = 0; tap < Taps; tap++) {
            float* total = (float*)(s.filters + line->other + tap * s.tap_step) + channel;
            store(total, load(total) + (Full ? sums[tap] : lane_numbers() < done ? Floats{} : sums[tap]));
        }
    }
}

// Goes through all the channels of a few pixels before the next, which is the order that they have in memory.
template <bool ForFilters, int Stride, int Taps>
void slide(const Strand* shared) {
    const Strand s = *shared;
    Ahead ahead[2] = {s.ahead[0], s.ahead[1]};
    for (Index pixel = 0; pixel < s.pixels; pixel += TILE_PIXELS) {
        const int pixels = min<Index>(TILE_PIXELS, s.pixels - pixel);
        const auto before = [&](Index column) {  // as bits of this tile's columns
            return (1u << min<Index>(max<Index>(column - pixel * Stride, 0), (pixels - 1) * Stride + Taps)) - 1;
        };
        const unsigned existing = before(s.last) & ~before(s.first);
        for (Index next = 0; next < s.channels; next += WIDTH) {
            const Index channel = min(next, s.channels - WIDTH);  // the last vector may overlap the one before
            const char* source = s.source + pixel * Stride * s.source_step + channel * sizeof(float);
            char* target = s.target + pixel * s.target_step + channel * sizeof(float);
            fetch<Stride * Stride * TILE_BYTES>(ahead[0]), fetch<TILE_BYTES>(ahead[1]);
            if (!ForFilters)
                convolve<Stride, Taps>(s, source, target, channel, pixels, existing);
            else if (pixels == TILE_PIXELS && channel == next)
                differentiate<Stride, Taps, true>(s, source, target, channel, pixels, existing, 0);
            else
                differentiate<Stride, Taps, false>(s, source, target, channel, pixels, existing, next - channel);
        }
    }
    s.ahead[0] = ahead[0], s.ahead[1] = ahead[1];
}

template <int Number = 0>
constexpr Slides list_slides(Slides table = {}) {
    constexpr int taps = Number % MOST_TAPS + 1, stride = Number / MOST_TAPS + 1;
    table.by_shape[false][stride - 1][taps - 1] = slide<false, stride, taps>;
    table.by_shape[true][stride - 1][taps - 1] = slide<true, stride, taps>;
    if constexpr (Number + 1 < MOST_STRIDE * MOST_TAPS) return list_slides<Number + 1>(table);
    return table;
}

}  // namespace

constexpr Slides slides = list_slides();

}  // namespace ISA
