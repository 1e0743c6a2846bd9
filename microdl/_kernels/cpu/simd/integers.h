// The form of scaled 16-bit integers. Each row and column is scaled to a Euclidean norm under the root of 2^31, so by
// Cauchy and Schwarz no sum can overflow.
//
// A row or column whose outliers would leave its typical term few digits stays in float32. Otherwise every sum has
// about the same error, NOISE, and a row whose sums are small beside that, is done again.
#pragma once
#include "rounding.h"
#include "trickle.h"
#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace ISA {
namespace {

struct Integers {
    static constexpr int PIECES = 1, BAND = 6, CHUNK = WIDTH;
    static constexpr float NORM = 46000, MOST = 32767, TYPICAL = 128, NOISE = NORM * 0.41f, TOLERANCE = 3e-3f;

    static INLINE Floats unit(const Sizes& sizes, int least_nonzero) {
        const Floats unit = max(sqrt(sizes.squares) * (1 / NORM), sizes.largest * (1 / MOST));
        const Ints in_range = (sizes.largest > 0x1p-50f) & (sizes.largest < 0x1p50f);  // or its square would not be
        const Ints fits = in_range & sizes.are_typically(unit * TYPICAL) & (sizes.nonzero >= least_nonzero);
        return sizes.largest == 0 ? Floats{} : fits ? unit : broadcast(UNFIT);
    }
    static INLINE void split(Floats low, Floats high, Floats factor, Words* words) {
        constexpr float ROUND = 12582912;  // adding it leaves the nearest integer in the lowest bits
        words[0] = (Words(low * factor + ROUND) & 0xffff) | Words(high * factor + ROUND) << 16;
    }
};

// sum += the products of a's and b's low halves and of their high halves.
template <bool Vnni>
INLINE void add_products(Ints& sum, Ints a, Ints b) {
#if defined(__AVX512F__)
    if constexpr (Vnni) asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else sum += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
    asm("" : "+v"(sum));  // or the compiler would gather products first, and run out of registers
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    [[maybe_unused]] Ints products;
    if constexpr (Vnni) asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    else asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
#elif defined(__SSE2__) && VECTOR_BYTES == 16
    sum += Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
    asm("" : "+x"(sum));
#elif defined(__aarch64__)
    sum = vmlal_s16(vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
#else
    sum += (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

template <bool Vnni, int Vectors>
INLINE void add_products(Ints* sums, Ints a, const Ints* b) {
#if defined(__AVX2__) && VECTOR_BYTES == 32
    if constexpr (!Vnni && Vectors == 2) {  // the usual tile, which runs best with both products first
        Ints products;
        asm("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
            : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(a) : "x"(b[0]), "x"(b[1]));
        return;
    }
#endif
    UNROLL for (int j = 0; j < Vectors; j++) add_products<Vnni>(sums[j], a, b[j]);
}

// A panel's columns, and what a row of their sums must reach to be trusted.
template <int Vectors>
struct Columns {
    Floats units[Vectors], weights[Vectors];  // the second are relative to the first's root mean square
    Floats ample[Vectors];  // so large a sum is sound beside its own column's noise, and beside the panel's
    float level;
    int live = 0, most_faint;  // a column of zeros is exact, and has no say

    INLINE Columns(const float* stored, float gain) : level(gain * Integers::NOISE / Integers::TOLERANCE) {
        Floats squares{};
        UNROLL for (int j = 0; j < Vectors; j++) {
            units[j] = load(stored + j * WIDTH), weights[j] = units[j] * 0x1p15f, squares += weights[j] * weights[j];
            live += __builtin_popcount(lanes_below(Floats{}, units[j]));
        }
        const float scale = live ? __builtin_sqrtf(live / sum_lanes<float>(squares)) : 0;
        most_faint = 3 * live / 8;  // that share of normal numbers is within half their standard deviation of zero
        UNROLL for (int j = 0; j < Vectors; j++) {
            weights[j] *= scale;
            ample[j] = units[j] > 0 ? level / 2 / min(weights[j], broadcast(1.f)) : Floats{};
        }
    }
    template <class Limit>
    INLINE bool reach(const Floats* sums, Limit limit) const {
        int faint = 0;
        UNROLL for (int j = 0; j < Vectors; j++) faint += __builtin_popcount(lanes_below(abs(sums[j]), limit(j)));
        return faint <= most_faint;
    }
    // Most tiles have fewer faint sums than one row may. A row that could not be rounded has nothing else.
    template <int Rows>
    INLINE bool trust_all(const Floats (&sums)[Rows][Vectors]) const {
        Ints faint{};
        UNROLL for (int i = 0; i < Rows; i++)
            UNROLL for (int j = 0; j < Vectors; j++) faint -= abs(sums[i][j]) < ample[j];
        return live && sum_lanes<int>(faint) <= most_faint;
    }
    INLINE bool trust(const Floats* sums) const {
        if (__builtin_expect(reach(sums, [&](int j) LAMBDA { return ample[j]; }), 1)) return true;
        Floats squares{};
        UNROLL for (int j = 0; j < Vectors; j++) squares += sums[j] * weights[j] * (sums[j] * weights[j]);
        return sum_lanes<float>(squares) >= live * level * level &&
               reach(sums, [&](int j) LAMBDA { return min(ample[j], broadcast(level / 2)); });
    }
};

// Rows x Vectors sums stay in registers from the first term to the last.
template <bool Vnni, int Rows, int Vectors>
INLINE void sum_integers(const int* a, const int* b, Index pairs, Trickle& trickle, Floats (*out)[Vectors]) {
    Ints sums[Rows][Vectors];
    UNROLL for (int i = 0; i < Rows; i++)
        UNROLL for (int j = 0; j < Vectors; j++) sums[i][j] = Ints{};
    for (; pairs > 0; pairs -= WIDTH) {
        UNROLL for (int pair = 0; pair < WIDTH; pair++, b += Vectors * WIDTH) {
            if (VECTOR_BYTES == 64 || pair % 3 == 0) trickle.fetch();
            Ints right[Vectors];
            UNROLL for (int j = 0; j < Vectors; j++) right[j] = load(b + j * WIDTH);
            UNROLL for (int i = 0; i < Rows; i++)
                add_products<Vnni, Vectors>(sums[i], broadcast(a[i * WIDTH + pair]), right);
        }
        a += Integers::BAND * WIDTH;
        trickle.end_turn();
    }
    UNROLL for (int i = 0; i < Rows; i++)
        UNROLL for (int j = 0; j < Vectors; j++) out[i][j] = __builtin_convertvector(sums[i][j], Floats);
}

template <bool Vnni, int Vectors = REGISTERS / 8 + 1>
__attribute__((noinline)) void multiply_integers(const Product* product, const Rounded* rounded) {
    if constexpr (Vectors > 1)
        if (product->columns <= (Vectors - 1) * WIDTH) return multiply_integers<Vnni, Vectors - 1>(product, rounded);
    constexpr int BAND = Integers::BAND, ROWS = Vectors <= REGISTERS / 8 ? BAND : BAND / 2;
    const Product p = *product;
    const Layout<Integers> layout(p);
    if (declines(*product, *rounded, layout.column_units(rounded->b))) return;
    const Columns<Vectors> columns(layout.column_units(rounded->b), rounded->gain);
    const float *const units = layout.row_units(rounded->a, p.row_count), zeros[Vectors * WIDTH] = {};
    const float* const bias = p.bias ? (const float*)p.bias : zeros;
    const Part last{int(p.columns) - (Vectors - 1) * WIDTH};
    Trickle trickle(*rounded->prefetch, (VECTOR_BYTES == 64 ? 2 : 6) * ROWS * Vectors);
    for (Index row = 0; row < p.row_count; row += ROWS) {
        const int *const a = (const int*)layout.row(rounded->a, row), rows = min<Index>(ROWS, p.row_count - row);
        Floats sums[ROWS][Vectors];
        if (rows > BAND / 2) sum_integers<Vnni, ROWS, Vectors>(a, (const int*)rounded->b, layout.piece, trickle, sums);
        else sum_integers<Vnni, BAND / 2, Vectors>(a, (const int*)rounded->b, layout.piece, trickle, sums);
        unsigned doubted = 0;
        const auto deliver = [&](int rows, auto end, bool is_trusted) LAMBDA {
            UNROLL for (int i = 0; i < rows; i++) {
                const float unit = units[row + i];
                if (!is_trusted && __builtin_expect(!(unit > 0 ? columns.trust(sums[i]) : unit == 0), 0)) {
                    doubted |= 1 << i;
                    continue;
                }
                float* const target = (float*)(p.c + p.rows[row + i].other);
                const float* const start = p.accumulate ? target : bias;
                const auto put = [&](int j, auto lanes) LAMBDA {
                    lanes.put(target + j * WIDTH, sums[i][j] * columns.units[j] * unit + lanes.get(start + j * WIDTH));
                };
                UNROLL for (int j = 0; j < Vectors - 1; j++) put(j, Whole{});
                put(Vectors - 1, end);
            }
        };
        if (rows < ROWS || last.count < WIDTH) deliver(rows, last, false);
        else if (columns.trust_all(sums)) deliver(ROWS, Whole{}, true);
        else deliver(ROWS, Whole{}, false);
        if (doubted) redo(*product, *rounded, row, doubted);
    }
}

template <bool Vnni>
constexpr FormKernels INTEGERS = {
    1, Integers::BAND, WIDTH, round_a<Integers>, round_b<Integers>, multiply_integers<Vnni>, nullptr,
};

}  // namespace
}  // namespace ISA
