// The forms of bfloat16 pieces, for the matrix unit. A float32 is exactly the sum of three: round, subtract, repeat.
// With n pieces, the products of pieces i and j with i + j < n carry all the accuracy that there is.
#pragma once
#include "rounding.h"
#include "tiles.h"
#include "trickle.h"

namespace ISA {
namespace {

template <int Count>
struct Pieces {
    static constexpr int PIECES = Count, BAND = TILE, CHUNK = TILE;

    // Products of tiny numbers' last pieces would count as zero, and a huge number's first may be infinite.
    static INLINE Floats unit(const Sizes& sizes, int) {
        const Words tiny = Words(broadcast(0x1p-50f));
        return (sizes.largest < 0x1p50f) & (sizes.below_tiniest >= tiny) ? broadcast(1.f) : broadcast(UNFIT);
    }
    static INLINE void split(Floats low, Floats high, Floats, Words* words) {
        const auto nearest = [](Floats x) LAMBDA { return (Words(x) + 0x8000) & 0xffff0000; };
        UNROLL for (int i = 0; i < Count; i++) {
            words[i] = nearest(low) >> 16 | nearest(high);
            low -= Floats(nearest(low)), high -= Floats(nearest(high));
        }
    }
};

// The sums of up to two tiles of rows by two of columns. Registers 0 to 3 hold them, 4 and 5 hold a, and 6 and 7 b.
template <class Unit, int Count, bool Tall, bool Wide>
void sum_pieces(const Layout<Pieces<Count>>& layout, const float* a, const char* b, Prefetch& prefetch, float* sums) {
    constexpr int FETCHES = 8;  // for each product of pieces: as many as memory can serve meanwhile
    const Index b_pitch = layout.b_pitch, piece = layout.piece;
    Trickle trickle(prefetch, (1 + Tall) * (1 + Wide) * 2 * TILE * TILE / (FETCHES * Count * (Count + 1) / 2));
    Unit unit;
    unit.template zero<0>(), unit.template zero<1>(), unit.template zero<2>(), unit.template zero<3>();
    for (Index pair = 0; pair < piece; pair += TILE)
        UNROLL for (int i = Count - 1; i >= 0; i--) {  // the small ones first
            const float* const left = a + layout.in_row(i * piece + pair);
            unit.template load<4>(left, TILE * ITEM);
            if (Tall) unit.template load<5>(left + TILE * layout.words, TILE * ITEM);
            UNROLL for (int j = Count - 1 - i; j >= 0; j--) {
                const char* const right = b + (j * piece + pair) * b_pitch;
                unit.template load<6>(right, b_pitch), unit.template add_product<0, 4, 6>();
                if (Tall) unit.template add_product<2, 5, 6>();
                if (Wide) unit.template load<7>(right + 64, b_pitch), unit.template add_product<1, 4, 7>();
                if (Tall && Wide) unit.template add_product<3, 5, 7>();
                UNROLL for (int k = 0; k < FETCHES; k++) trickle.fetch(), trickle.end_turn();
            }
        }
    constexpr Index PITCH = 2 * TILE * ITEM;
    unit.template store<0>(sums, PITCH);
    if (Wide) unit.template store<1>(sums + TILE, PITCH);
    if (Tall) unit.template store<2>(sums + 2 * TILE * TILE, PITCH);
    if (Tall && Wide) unit.template store<3>(sums + 2 * TILE * TILE + TILE, PITCH);
}

// Rows and columns past the last hold anything, and their sums stay apart.
template <class Unit, int Count>
void multiply_pieces(const Product* product, const Rounded* rounded) {
    constexpr Index SIDE = 2 * TILE;
    constexpr decltype(&sum_pieces<Unit, Count, false, false>) SUMS[2][2] = {
        {sum_pieces<Unit, Count, false, false>, sum_pieces<Unit, Count, false, true>},
        {sum_pieces<Unit, Count, true, false>, sum_pieces<Unit, Count, true, true>},
    };
    const Product p = *product;
    const Layout<Pieces<Count>> layout(p);
    if (declines(p, *rounded, layout.column_units(rounded->b))) return;
    const float* const units = layout.row_units(rounded->a, p.row_count);
    alignas(64) float sums[SIDE * SIDE];
    for (Index row = 0; row < p.row_count; row += SIDE) {
        const Index rows = min(SIDE, p.row_count - row);
        unsigned unfit = 0;
        for (Index i = 0; i < rows; i++) unfit |= unsigned(units[row + i] != 1) << i;
        for (Index column = 0; column < p.columns; column += SIDE) {
            const Index columns = min(SIDE, p.columns - column);
            const auto sum = SUMS[rows > TILE][columns > TILE];
            sum(layout, layout.row(rounded->a, row), rounded->b + column * ITEM, *rounded->prefetch, sums);
            for (Index i = 0; i < rows; i++)
                each_vector(unfit >> i & 1 ? 0 : columns, [&](Index at, auto lanes) LAMBDA {
                    float* const target = (float*)(p.c + p.rows[row + i].other);
                    const float* const start = p.accumulate ? target : (const float*)p.bias;
                    const Floats before = start ? lanes.get(start + column + at) : Floats{};
                    lanes.put(target + column + at, load(sums + i * SIDE + at) + before);
                });
        }
        if (unfit) redo(p, *rounded, row, unfit);
    }
}

template <class Unit, int Count>
constexpr FormKernels PIECES = {
    Count, TILE, TILE, round_a<Pieces<Count>>, round_b<Pieces<Count>>, multiply_pieces<Unit, Count>, Unit::engage,
};

}  // namespace
}  // namespace ISA
