// What the forms share: the walks that round their operands, and the way back to float32.
//
// A form has `PIECES`, `BAND`, `CHUNK` and two functions. `unit` says what 1 stands for in a row or column: NaN if the
// form cannot hold it, or if it is a scaled form and fewer terms than it is told are not zero.
// `split` rounds two vectors of terms, given the inverse of that unit.
#pragma once
#include <utility>

#include "floats.h"
#include "forms.h"

namespace ISA {
namespace {

using Words = Vector<unsigned>;
constexpr int ITEM = sizeof(float);
constexpr float UNFIT = __builtin_nanf("");

// Of the terms that each lane has seen. A form pays only for those that it reads.
struct Sizes {
    Floats squares{}, largest{};
    Ints nonzero{}, logarithms{};  // how many, and the sum of their bits, in which 1 << 8 is a factor of two
    Words below_tiniest = ~Words{};  // the bits of the least that is not zero, less one

    INLINE void add(Floats low, Floats high) {
        const Ints first = Ints(abs(low)), second = Ints(abs(high));
        squares += low * low + high * high, largest = larger(largest, Floats(max(first, second)));
        nonzero -= (first > 0) + (second > 0), logarithms += Ints((Words(first) + Words(second)) >> 15);
        below_tiniest = min(below_tiniest, min(Words(first) - 1, Words(second) - 1));
    }
    INLINE void join_lanes() {
        squares = broadcast(sum_lanes<float>(squares)), largest = Floats(broadcast(largest_lane<int>(Ints(largest))));
        nonzero = broadcast(sum_lanes<int>(nonzero)), logarithms = broadcast(sum_lanes<int>(logarithms));
        below_tiniest = ~broadcast(largest_lane<unsigned>(~below_tiniest));
    }
    // Whether the geometric mean of those that are not zero is at least this.
    INLINE Ints are_typically(Floats size) const { return logarithms >= nonzero * (Ints(size) >> 15); }
};

INLINE Index round_up(Index size, Index step) { return (size + step - 1) / step * step; }

// Where the rounded operands' words are.
template <class Form>
struct Layout {
    const Index whole, half;  // of a run: the terms of its second half, and of its first
    const Index run, piece, words;  // in a row or column: the pairs that a run and a piece take up, and all
    const Index b_pitch;  // in bytes

    INLINE explicit Layout(const Product& p)
        : whole(p.run_length / 2), half(p.run_length - whole), run(p.a_step == ITEM ? round_up(half, WIDTH) : half),
          piece(round_up(p.run_count * run, Form::CHUNK)), words(Form::PIECES * piece),
          b_pitch(round_up(p.columns, Form::CHUNK) * ITEM) {}

    INLINE float* row(char* a, size_t number) const {
        return (float*)a + number / Form::BAND * Form::BAND * words + number % Form::BAND * Form::CHUNK;
    }
    static INLINE Index in_row(size_t word) {
        return word / Form::CHUNK * Form::CHUNK * Form::BAND + word % Form::CHUNK;
    }
    INLINE float* row_units(char* a, Index rows) const { return row(a, round_up(rows, Form::BAND)); }
    INLINE const float* column_units(const char* b) const { return (const float*)(b + words * b_pitch); }
};

// Rounds the terms that `walk(visit, measuring)` shows to `visit(low, high, pair)`, and returns their unit.
// `Along` says that the lanes are pairs of one row. Otherwise each lane is a row or column of its own.
template <class Form, bool Along, class Walk, class Put>
INLINE Floats round_terms(const Product& p, const Layout<Form>& layout, bool may_be_masked, Walk walk, Put put) {
    Sizes sizes;
    walk([&](Floats low, Floats high, Index) LAMBDA { sizes.add(low, high); }, true);
    if (Along) sizes.join_lanes();
    const Floats unit = Form::unit(sizes, may_be_masked ? 2 * layout.half * p.run_count : 0);
    const Floats factor = unit > 0 ? 1 / unit : Floats{};
    const auto write = [&](Floats low, Floats high, Index pair) LAMBDA {
        Words words[Form::PIECES];
        Form::split(low, high, factor, words);
        UNROLL for (int i = 0; i < Form::PIECES; i++) put(i * layout.piece + pair, words[i]);
    };
    walk(write, false);
    for (Index pair = p.run_count * layout.run; pair < layout.piece; pair += Along ? WIDTH : 1)
        write(Floats{}, Floats{}, pair);
    return unit;
}

// A vector of columns, whose terms lie `step` apart in runs that start at `run->*start`.
template <class Form, class Lanes>
INLINE Floats round_columns(const Product& p, const Layout<Form> layout, const char* source, Index Offsets::*start,
                            Index step, Lanes columns, bool may_be_masked, char* target, Index pitch) {
    const Offsets *const first = p.runs, *const stop = first + p.run_count;
    const auto walk = [&](auto visit, bool measuring) LAMBDA {
        const Index gap = layout.half * step;
        Index pair = 0;
        for (const Offsets* run = first; run < stop; run++) {
            const char* term = source + run->*start;
            const auto get = [&](Index offset) LAMBDA { return columns.get((const float*)(term + offset)); };
            _Pragma("GCC unroll 2") for (Index left = layout.whole; left > 0; left--, term += step)
                visit(get(0), get(gap), pair++);
            if (layout.half > layout.whole) visit(get(0), measuring ? get(0) : Floats{}, pair++);  // padding is no mask
            for (Index left = measuring ? 0 : layout.run - layout.half; left > 0; left--)
                visit(Floats{}, Floats{}, pair++);
        }
    };
    const auto put = [=](Index word, Words value) LAMBDA { store(target + word * pitch, value); };
    return round_terms<Form, false>(p, layout, may_be_masked, walk, put);
}

template <class Form>
void round_b(const Product* p, const Rounded* rounded) {
    const Layout<Form> layout(*p);
    each_vector(p->columns, [&](Index column, auto lanes) LAMBDA {
        char* const target = rounded->b + column * ITEM;
        const Floats units = round_columns(*p, layout, p->b + column * ITEM, &Offsets::other, p->b_step, lanes,
                                           rounded->may_be_masked, target, layout.b_pitch);
        store(target + layout.words * layout.b_pitch, lanes.filled(units, 0));
    });
}

// A row whose terms are adjacent.
template <class Form>
INLINE float round_row(const Product& p, const Layout<Form>& layout, const char* source, float* target) {
    const Offsets *const first = p.runs, *const stop = first + p.run_count;
    const auto walk = [&](auto visit, bool) LAMBDA {
        Index pair = 0;
        for (const Offsets* run = first; run < stop; run++, pair += layout.run) {
            const float *const low = (const float*)(source + run->a), *const high = low + layout.half;
            Index at = 0;
            for (; at + WIDTH <= layout.whole; at += WIDTH) visit(load(low + at), load(high + at), pair + at);
            if (at < layout.half)
                visit(load_first(low + at, layout.half - at), load_first(high + at, layout.whole - at), pair + at);
        }
    };
    const auto put = [=](Index word, Words value) LAMBDA { store(target + Layout<Form>::in_row(word), value); };
    return round_terms<Form, true>(p, layout, false, walk, put)[0];
}

// Transposes a square of vectors, by swapping the corners of ever smaller squares.
template <int Side = WIDTH / 2, int... Lane>
INLINE void transpose(Floats* square, std::integer_sequence<int, Lane...> lanes) {
    UNROLL for (int i = 0; i < WIDTH; i++) {
        if (i & Side) continue;
        const Floats top = square[i], bottom = square[i + Side];
        square[i] = SHUFFLE(top, bottom, (Lane & Side ? WIDTH + Lane - Side : Lane)...);
        square[i + Side] = SHUFFLE(top, bottom, (Lane & Side ? WIDTH + Lane : Lane + Side)...);
    }
    if constexpr (Side > 1) transpose<Side / 2>(square, lanes);
}

// Up to a vector of neighbouring rows are rounded as columns would be, and then turned.
template <class Form, class Lanes>
INLINE void round_neighbours(const Product& p, const Layout<Form>& layout, const Rounded& rounded, Index row,
                             Lanes rows) {
    const float* const spare = (const float*)rounded.spare;
    const Floats units = round_columns(p, layout, p.a + p.rows[row].a, &Offsets::a, p.a_step, rows, false,
                                       rounded.spare, VECTOR_BYTES);
    rows.put(layout.row_units(rounded.a, p.row_count) + row, units);
    float* targets[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) targets[i] = layout.row(rounded.a, row + min(i, rows.count - 1));
    for (Index word = 0; word < layout.words; word += WIDTH) {
        Floats square[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; i++) square[i] = load(spare + (word + i) * WIDTH);
        transpose(square, std::make_integer_sequence<int, WIDTH>());
        UNROLL for (int i = WIDTH - 1; i >= 0; i--)  // the lanes past the last row go first, and it covers them
            store(targets[i] + layout.in_row(word), square[i]);
    }
}

template <class Form>
void round_a(const Product* product, const Rounded* shared) {
    const Product p = *product;
    const Rounded rounded = *shared;
    const Layout<Form> layout(p);
    float* const units = layout.row_units(rounded.a, p.row_count);
    if (p.a_step == ITEM) {
        for (Index row = 0; row < p.row_count; row++)
            units[row] = round_row(p, layout, p.a + p.rows[row].a, layout.row(rounded.a, row));
        return;
    }
    for (Index row = 0, count; row < p.row_count; row += count) {
        const Index most = min<Index>(WIDTH, p.row_count - row);
        for (count = 1; count < most && p.rows[row + count].a == p.rows[row].a + count * ITEM;) count++;
        each_vector(count, [&](Index, auto rows) LAMBDA { round_neighbours(p, layout, rounded, row, rows); });
    }
}

// Does some rows in float32: those after `first` whose bits are set.
__attribute__((noinline)) void redo(Product p, const Rounded& rounded, Index first, unsigned bits) {
    Offsets rows[32];
    for (p.row_count = 0; bits; bits &= bits - 1) rows[p.row_count++] = p.rows[first + __builtin_ctz(bits)];
    p.rows = rows, p.ahead_count = 0;
    rounded.plain->multiply(&p);
}

// Does it all in float32 if the form cannot hold some column, and tells whether it did.
INLINE bool declines(const Product& p, const Rounded& rounded, const float* units) {
    bool unfit = false;
    each_vector(p.columns, [&](Index at, auto lanes) LAMBDA {
        unfit |= lanes_below(lanes.get(units + at), broadcast(INF)) != (1u << WIDTH) - 1;
    });
    if (unfit) rounded.plain->multiply(&p);
    return unfit;
}

}  // namespace
}  // namespace ISA
