#include "skipping.h"

#include "floats.h"
#include "trickle.h"

namespace ISA {
namespace {

constexpr int ITEM = sizeof(float), LINE = 64 / ITEM;
constexpr int MOST_VECTORS = WIDTH == 16 ? 8 : 12;
constexpr int LEAD = 3;  // how many rows ahead `a` is prefetched
constexpr int FETCHES = 6;  // other prefetches with each row

INLINE Terms nonzero_terms(const float* row, int depth) {
    Terms terms = 0;
    const auto add = [&](Index term, auto lanes) LAMBDA { terms |= Terms(nonzero_lanes(lanes.get(row + term))) << term; };
    if (__builtin_expect(depth < PIECE, false)) each_vector(depth, add);
    else UNROLL for (int term = 0; term < PIECE; term += WIDTH) add(term, Whole{});
    return terms;
}

template <int Vectors>
INLINE bool is_finite(const float* b, int depth, int tail) {
    Floats largest[2] = {};
    for (int term = 0; term < depth; term++, b += Vectors * WIDTH)
        UNROLL for (int j = 0; j < Vectors; j++) {
            const Floats size = abs(load(b + j * WIDTH));
            largest[j % 2] = larger(largest[j % 2], j < Vectors - 1 ? size : Part{tail}.filled(size, 0));
        }
    return lanes_below(larger(largest[0], largest[1]), broadcast(INF)) == (1u << WIDTH) - 1;
}

// After each row's last term the processor has guessed wrong, and waits. So as little as possible stands between rows.
template <int Vectors, bool Marks>
void multiply_rows(Piece& piece) {
    constexpr int PITCH = Vectors * WIDTH;
    static constexpr float ZEROS[PITCH] = {};
    const Panel p = piece.panel;
    const int tail = p.columns - (Vectors - 1) * WIDTH;
    const float *const b = (const float*)p.b.data, *const bias = (const float*)p.bias;
    const bool is_plain = !piece.is_last || (tail == WIDTH && !bias && !p.accumulate);
    const Index from_step = piece.is_first ? 0 : PITCH, to_step = piece.is_last ? p.c.row_step / ITEM : PITCH;
    const Index a_step = p.a.row_step / ITEM;
    const float *a = (const float*)p.a.data, *from = piece.is_first ? ZEROS : piece.sums;
    float* to = piece.is_last ? (float*)p.c.data : piece.sums;
    // Zero times infinity is not zero, so then no term is skipped.
    const Terms kept = is_finite<Vectors>(b, p.depth, tail) ? 0 : ~Terms(0) >> (PIECE - p.depth);

    Terms *marks = piece.terms, *const last = marks + p.rows - 1;
    if (Marks) marks[0] = nonzero_terms(a, p.depth);
    for (Trickle trickle(piece.panel.prefetch, 64); marks <= last; marks++, a += a_step, from += from_step, to += to_step) {
        Floats sums[Vectors];
        UNROLL for (int j = 0; j < Vectors; j++) sums[j] = load(from + j * WIDTH);
        Terms terms = marks[0] | kept;
        if (Marks && marks < last) marks[1] = nonzero_terms(a + a_step, p.depth);
        UNROLL for (int term = 0; term < PIECE; term += LINE) __builtin_prefetch(a + LEAD * a_step + term);
        if (piece.is_last) UNROLL for (int j = 0; j < PITCH; j += LINE) __builtin_prefetch(to + j);
        if (trickle.pace) {
            UNROLL for (int line = 0; line < FETCHES; line++) trickle.fetch();
            trickle.end_turn();
        }
        for (; terms; terms &= terms - 1) {
            const Index term = unsigned(__builtin_ctzll(terms));
            const Floats left = broadcast(a[term]);
            const float* right = b + term * PITCH;
            asm("" : "+r"(right));  // Intel splits a multiply-add that has an index in its address
            UNROLL for (int j = 0; j < Vectors; j++) sums[j] += left * load(right + j * WIDTH);
        }
        if (__builtin_expect_with_probability(is_plain, true, 0.7)) {
            UNROLL for (int j = 0; j < Vectors; j++) store(to + j * WIDTH, sums[j]);
            continue;
        }
        const auto add = [&](const float* row) LAMBDA {
            UNROLL for (int j = 0; j < Vectors; j++)
                sums[j] += j < Vectors - 1 ? load(row + j * WIDTH) : load_first(row + j * WIDTH, tail);
        };
        if (bias) add(bias);
        if (p.accumulate) add(to);
        UNROLL for (int j = 0; j < Vectors; j++)
            j < Vectors - 1 || tail == WIDTH ? store(to + j * WIDTH, sums[j]) : store_first(to + j * WIDTH, sums[j], tail);
    }
}

template <int Vectors = MOST_VECTORS>
void multiply(Piece* piece) {
    if constexpr (Vectors > 1)
        if (piece->panel.columns <= (Vectors - 1) * WIDTH) return multiply<Vectors - 1>(piece);
    piece->is_marked ? multiply_rows<Vectors, false>(*piece) : multiply_rows<Vectors, true>(*piece);
}

}  // namespace

// Each multiply-add needs a load. That has not been timed on 16-byte vectors, so they wait for a wide margin.
const SkippingKernels skipping_kernels = {MOST_VECTORS * WIDTH, VECTOR_BYTES >= 32 ? 0.8 : 0.4, multiply<>};

}  // namespace ISA
