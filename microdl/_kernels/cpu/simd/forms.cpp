// With n pieces, the products of pieces i and j with i + j < n carry all the accuracy that there is.
#include "rounding.h"
#include "tiles.h"
#include "trickle.h"

namespace ISA {
namespace {

constexpr Index SIDE = 2 * TILE;  // of a square of sums

// The sums of up to two tiles of rows by two of columns. Registers 0 to 3 hold them, 4 and 5 hold a, and 6 and 7 b.
template <class Unit, int Count, bool Tall, bool Wide>
void sum_square(const Layout<Count>& layout, const int* a, const char* b, Prefetch& prefetch, float* sums) {
    constexpr int FETCHES = 8;  // for each product of pieces: as many as memory can serve meanwhile
    const Index b_pitch = layout.b_pitch, piece = layout.piece;
    Trickle trickle(prefetch, (1 + Tall) * (1 + Wide) * 2 * TILE * TILE / (FETCHES * Count * (Count + 1) / 2));
    Unit unit;
    unit.template zero<0>(), unit.template zero<1>(), unit.template zero<2>(), unit.template zero<3>();
    for (Index pair = 0; pair < piece; pair += TILE)
        UNROLL for (int i = Count - 1; i >= 0; i--) {  // the small ones first
            const int* const left = a + layout.in_row(i * piece + pair);
            unit.template load<4>(left, TILE * ITEM);
            if (Tall) unit.template load<5>(left + TILE * layout.words, TILE * ITEM);
            UNROLL for (int j = Count - 1 - i; j >= 0; j--) {
                const char* const right = b + (j * piece + pair) * b_pitch;
                unit.template load<6>(right, b_pitch), unit.template add_product<0, 4, 6>();
                if (Tall) unit.template add_product<2, 5, 6>();
                if (Wide) unit.template load<7>(right + TILE * ITEM, b_pitch), unit.template add_product<1, 4, 7>();
                if (Tall && Wide) unit.template add_product<3, 5, 7>();
                for (int k = 0; k < FETCHES; k++) trickle.fetch(), trickle.end_turn();
            }
        }
    unit.template store<0>(sums, SIDE * ITEM);
    if (Wide) unit.template store<1>(sums + TILE, SIDE * ITEM);
    if (Tall) unit.template store<2>(sums + TILE * SIDE, SIDE * ITEM);
    if (Tall && Wide) unit.template store<3>(sums + TILE * SIDE + TILE, SIDE * ITEM);
}

// Does those of some rows that are unfit, in float32.
void multiply_unfit(Product p, const Rounded& rounded, const Offsets* rows, const int* unfit, Index count) {
    Offsets chosen[SIDE];
    p.rows = chosen, p.row_count = p.ahead_count = 0;
    for (Index i = 0; i < count; i++)
        if (unfit[i]) chosen[p.row_count++] = rows[i];
    if (p.row_count) rounded.plain->multiply(&p);
}

// Rows and columns past the last hold anything, and their sums stay apart.
template <class Unit, int Count>
void multiply(const Product* product, const Rounded* rounded) {
    constexpr decltype(&sum_square<Unit, Count, false, false>) SUMS[2][2] = {
        {sum_square<Unit, Count, false, false>, sum_square<Unit, Count, false, true>},
        {sum_square<Unit, Count, true, false>, sum_square<Unit, Count, true, true>},
    };
    const Product p = *product;
    const Layout<Count> layout(p);
    for (Index column = 0; column < p.columns; column++)
        if (layout.unfit_columns(rounded->b)[column]) return rounded->plain->multiply(product);
    const int* const unfit = layout.unfit_rows(rounded->a, p.row_count);
    alignas(64) float sums[SIDE * SIDE];
    for (Index row = 0; row < p.row_count; row += SIDE) {
        const Index rows = min(SIDE, p.row_count - row);
        for (Index column = 0; column < p.columns; column += SIDE) {
            const Index columns = min(SIDE, p.columns - column);
            const auto sum = SUMS[rows > TILE][columns > TILE];
            sum(layout, layout.row(rounded->a, row), rounded->b + column * ITEM, *rounded->prefetch, sums);
            for (Index i = 0; i < rows; i++) {
                float* const target = (float*)(p.c + p.rows[row + i].other);
                const float* const start = p.accumulate ? target : (const float*)p.bias;
                each_vector(unfit[row + i] ? 0 : columns, [&](Index at, auto lanes) LAMBDA {
                    const Floats before = start ? lanes.get(start + column + at) : Floats{};
                    lanes.put(target + column + at, load(sums + i * SIDE + at) + before);
                });
            }
        }
        multiply_unfit(p, *rounded, p.rows + row, unfit + row, rows);
    }
}

template <class Unit, int Count>
constexpr FormKernels FORM = {round_a<Count>, round_b<Count>, multiply<Unit, Count>, Unit::engage};

}  // namespace

constexpr Forms forms = {
#if HAS_TILES
    {FORM<Tiles, 1>, FORM<Tiles, 2>, FORM<Tiles, 3>},
#else
    {},
#endif
    {FORM<ModelTiles, 1>, FORM<ModelTiles, 2>, FORM<ModelTiles, 3>},
};

}  // namespace ISA
