// Splits a product's operands into `Count` pieces, laid out as forms.h says.
#pragma once
#include <utility>

#include "floats.h"
#include "forms.h"

namespace ISA {
namespace {

using Words = Vector<unsigned>;
constexpr int ITEM = sizeof(float);

INLINE Index round_up(Index size, Index step) { return (size + step - 1) / step * step; }

// Where the rounded operands' words are.
template <int Count>
struct Layout {
    const Index whole, half;  // of a run: the terms of its second half, and of its first
    const Index run, piece, words;  // in a row or column: the pairs that a run and a piece take up, and all
    const Index b_pitch;  // in bytes

    INLINE explicit Layout(const Product& p)
        : whole(p.run_length / 2), half(p.run_length - whole), run(p.a_step == ITEM ? round_up(half, WIDTH) : half),
          piece(round_up(p.run_count * run, TILE)), words(Count * piece), b_pitch(round_up(p.columns, TILE) * ITEM) {}

    INLINE int* row(char* a, size_t index) const { return (int*)a + index / TILE * TILE * words + index % TILE * TILE; }
    static INLINE Index in_row(size_t word) { return word / TILE * TILE * TILE + word % TILE; }
    INLINE int* unfit_rows(char* a, Index rows) const { return row(a, round_up(rows, TILE)); }
    INLINE int* unfit_columns(char* b) const { return (int*)(b + words * b_pitch); }
};

// Splits the terms that `walk(visit)` shows to `visit(low, high, pair)`, and tells which lanes held an unfit one.
// `Step` is the pairs in a vector: all its lanes along a row, and one if each lane is a row or column of its own.
template <int Step, int Count, class Walk, class Put>
INLINE Ints split_terms(const Product& p, const Layout<Count>& layout, Walk walk, Put put) {
    // Products of tiny numbers' last pieces would count as zero, and a huge number's first may be infinite.
    const auto is_fit = [](Floats x) LAMBDA { return ((abs(x) > 0x1p-50f) & (abs(x) < 0x1p50f)) | (x == 0); };
    const auto nearest = [](Floats x) LAMBDA { return (Words(x) + 0x8000) & 0xffff0000; };
    Ints fit = ~Ints{};
    const auto split = [&](Floats low, Floats high, Index pair) LAMBDA {
        fit &= is_fit(low) & is_fit(high);
        UNROLL for (int i = 0; i < Count; i++) {
            put(i * layout.piece + pair, nearest(low) >> 16 | nearest(high));
            low -= Floats(nearest(low)), high -= Floats(nearest(high));
        }
    };
    walk(split);
    for (Index pair = p.run_count * layout.run; pair < layout.piece; pair += Step) split(Floats{}, Floats{}, pair);
    return ~fit;
}

// A vector of columns, whose terms lie `step` apart in runs that start at `run->*start`.
template <int Count, class Lanes>
INLINE Ints split_columns(const Product& p, const Layout<Count> layout, const char* source, Index Offsets::*start,
                          Index step, Lanes columns, char* target, Index pitch) {
    const Offsets *const first = p.runs, *const stop = first + p.run_count;
    const auto walk = [&](auto visit) LAMBDA {
        Index pair = 0;
        for (const Offsets* run = first; run < stop; run++) {
            const auto term = [&, terms = source + run->*start](Index index) LAMBDA {
                return columns.get((const float*)(terms + index * step));
            };
            for (Index i = 0; i < layout.whole; i++) visit(term(i), term(layout.half + i), pair++);
            for (Index i = layout.whole; i < layout.run; i++)
                visit(i < layout.half ? term(i) : Floats{}, Floats{}, pair++);
        }
    };
    const auto put = [=](Index word, Words value) LAMBDA { store(target + word * pitch, value); };
    return split_terms<1>(p, layout, walk, put);
}

template <int Count>
void round_b(const Product* p, const Rounded* rounded) {
    const Layout<Count> layout(*p);
    each_vector(p->columns, [&](Index column, auto lanes) LAMBDA {
        const Ints unfit = split_columns(*p, layout, p->b + column * ITEM, &Offsets::other, p->b_step, lanes,
                                         rounded->b + column * ITEM, layout.b_pitch);
        store(layout.unfit_columns(rounded->b) + column, unfit);
    });
}

// A row whose terms are adjacent. Tells whether it is unfit.
template <int Count>
INLINE int split_row(const Product& p, const Layout<Count>& layout, const char* source, int* target) {
    const Offsets *const first = p.runs, *const stop = first + p.run_count;
    const auto walk = [&](auto visit) LAMBDA {
        Index pair = 0;
        for (const Offsets* run = first; run < stop; run++, pair += layout.run) {
            const float *const low = (const float*)(source + run->a), *const high = low + layout.half;
            Index at = 0;
            for (; at + WIDTH <= layout.whole; at += WIDTH) visit(load(low + at), load(high + at), pair + at);
            if (at < layout.half)
                visit(load_first(low + at, layout.half - at), load_first(high + at, layout.whole - at), pair + at);
        }
    };
    const auto put = [=](Index word, Words value) LAMBDA { store(target + Layout<Count>::in_row(word), value); };
    return sum_lanes<int>(split_terms<WIDTH>(p, layout, walk, put));
}

// Transposes a square of vectors, by swapping the corners of ever smaller squares.
template <int Side = WIDTH / 2, int... Lane>
INLINE void transpose(Ints* square, std::integer_sequence<int, Lane...> lanes) {
    UNROLL for (int i = 0; i < WIDTH; i++) {
        if (i & Side) continue;
        const Ints top = square[i], bottom = square[i + Side];
        square[i] = SHUFFLE(top, bottom, (Lane & Side ? WIDTH + Lane - Side : Lane)...);
        square[i + Side] = SHUFFLE(top, bottom, (Lane & Side ? WIDTH + Lane : Lane + Side)...);
    }
    if constexpr (Side > 1) transpose<Side / 2>(square, lanes);
}

// Up to a vector of neighbouring rows are split as columns would be, and then turned.
template <int Count>
INLINE void split_rows(const Product& p, const Layout<Count>& layout, const Rounded& rounded, Index row, Part rows) {
    const char* const source = p.a + p.rows[row].a;
    const Ints unfit = split_columns(p, layout, source, &Offsets::a, p.a_step, rows, rounded.spare, VECTOR_BYTES);
    store_first(layout.unfit_rows(rounded.a, p.row_count) + row, unfit, rows.count);
    for (Index word = 0; word < layout.words; word += WIDTH) {
        Ints square[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; i++) square[i] = load((const int*)rounded.spare + (word + i) * WIDTH);
        transpose(square, std::make_integer_sequence<int, WIDTH>());
        UNROLL for (int i = 0; i < WIDTH; i++)
            if (i < rows.count) store(layout.row(rounded.a, row + i) + layout.in_row(word), square[i]);
    }
}

template <int Count>
void round_a(const Product* product, const Rounded* shared) {
    const Product p = *product;
    const Rounded rounded = *shared;
    const Layout<Count> layout(p);
    int* const unfit = layout.unfit_rows(rounded.a, p.row_count);
    for (Index row = 0; row < p.row_count;) {
        if (p.a_step == ITEM) {
            unfit[row] = split_row(p, layout, p.a + p.rows[row].a, layout.row(rounded.a, row)), row++;
            continue;
        }
        int count = 1;
        while (count < min<Index>(WIDTH, p.row_count - row) && p.rows[row + count].a == p.rows[row].a + count * ITEM)
            count++;
        split_rows(p, layout, rounded, row, Part{count}), row += count;
    }
}

}  // namespace
}  // namespace ISA
