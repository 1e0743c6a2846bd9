#if !defined(__clang__)
#pragma GCC optimize("no-ivopts", "no-tree-slsr")  // or each row gets an index of its own
#if VECTOR_BYTES == 32
#pragma GCC optimize("ira-algorithm=priority")  // or some of the sums are kept in memory
#endif
#endif
#include "matrices.h"

#include "floats.h"
#include "trickle.h"

namespace ISA {
namespace {

constexpr int ITEM = sizeof(float);
constexpr int GROUP = 4;  // terms in one turn of the loop
constexpr int FETCHES = VECTOR_BYTES == 64 ? 4 : 2;  // prefetches in a turn: as many as memory can serve meanwhile

// A store that neither reads its cache line first nor keeps it.
INLINE void store_past_cache(float* target, Floats vector) {
#if defined(__AVX512F__)
    _mm512_stream_ps(target, vector);
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    _mm256_stream_ps(target, vector);
#else
    store(target, vector);
#endif
}

void fence() {
#if defined(__AVX2__)
    _mm_sfence();
#endif
}

// Rows x Vectors sums stay in registers from the first term to the store. `Along` says that a's terms are adjacent.
template <bool Along, int Rows, int Vectors>
INLINE void multiply_tile(const Panel& p, Index row, Trickle& trickle) {
    constexpr int SHARED = Along ? 3 : Rows, POINTERS = (Rows + SHARED - 1) / SHARED;  // rows that one pointer reaches
    const Index row_step = Along ? p.a.row_step : ITEM, a_step = Along ? ITEM : p.a.column_step, b_step = p.b.row_step;
    const char *a[POINTERS], *b = p.b.data;
    UNROLL for (int i = 0; i < POINTERS; i++) a[i] = p.a.data + (row + i * SHARED) * row_step;
    Floats sums[Rows][Vectors];
    UNROLL for (int i = 0; i < Rows; i++)
        UNROLL for (int j = 0; j < Vectors; j++) sums[i][j] = Floats{};

    const auto add_term = [&]() LAMBDA {
        Floats right[Vectors];
        UNROLL for (int j = 0; j < Vectors; j++) right[j] = load((const float*)b + j * WIDTH);
        UNROLL for (int i = 0; i < Rows; i++) {
            const Floats left = broadcast(*(const float*)(a[i / SHARED] + i % SHARED * row_step));
            UNROLL for (int j = 0; j < Vectors; j++) sums[i][j] += left * right[j];
        }
        UNROLL for (int i = 0; i < POINTERS; i++) a[i] += a_step;
        b += b_step;
    };
    for (Index turns = p.depth / GROUP; turns > 0; turns--) {
        UNROLL for (int i = 0; i < POINTERS; i++) asm("" : "+r"(a[i]));  // or each row would get a pointer of its own
        UNROLL for (int term = 0; term < GROUP; term++) {
            if (term % (GROUP / FETCHES) == 0) trickle.fetch();
            add_term();
        }
        trickle.end_turn();
    }
    _Pragma("GCC unroll 1") for (Index terms = p.depth % GROUP; terms > 0; terms--) add_term();

    const int tail = p.columns - (Vectors - 1) * WIDTH;
    const Index c_step = p.c.row_step;
    char* const c = p.c.data + row * c_step;
    const auto each_sum = [&](auto act) LAMBDA {
        char* target = c;
        UNROLL for (int i = 0; i < Rows; i++, target += c_step) {
            asm("" : "+r"(target));
            UNROLL for (int j = 0; j < Vectors; j++) act(sums[i][j], (float*)target + j * WIDTH, j);
        }
    };
    const auto read = [&](const float* source, int j) LAMBDA {
        return j < Vectors - 1 ? load(source) : load_first(source, tail);
    };
    if (const float* bias = (const float*)p.bias)
        each_sum([&](Floats& sum, float*, int j) LAMBDA { sum += read(bias + j * WIDTH, j); });
    if (p.accumulate) each_sum([&](Floats& sum, float* target, int j) LAMBDA { sum += read(target, j); });
    if (p.bypass) {
        each_sum([](Floats& sum, float* target, int) LAMBDA { store_past_cache(target, sum); });
    } else if (tail == WIDTH) {
        each_sum([](Floats& sum, float* target, int) LAMBDA { store(target, sum); });
    } else {
        each_sum([&](Floats& sum, float* target, int j) LAMBDA {
            j < Vectors - 1 ? store(target, sum) : store_first(target, sum, tail);
        });
    }
}

// Covers the rows with the tallest tiles that fit, but ends on two of middling height rather than on a sliver.
template <bool Along, int Rows, int Vectors>
__attribute__((noinline)) void multiply_rows(Panel& p, Index row) {
    const Index stop = Rows == 6 && p.rows % 6 == 2 ? p.rows - 8 : p.rows;
    for (Trickle trickle(p.prefetch, Rows * Vectors * GROUP / FETCHES); row + Rows <= stop; row += Rows)
        multiply_tile<Along, Rows, Vectors>(p, row, trickle);
    if constexpr (Rows > 1)
        if (row < p.rows) multiply_rows<Along, (Rows > 4 ? 4 : Rows / 2), Vectors>(p, row);
}

template <int Vectors = REGISTERS / 8 + 1>
void multiply(Panel* p) {
    if constexpr (Vectors > 1)
        if (p->columns <= (Vectors - 1) * WIDTH) return multiply<Vectors - 1>(p);
    constexpr int ROWS = Vectors < REGISTERS / 8 ? 8 : Vectors == REGISTERS / 8 ? 6 : 4;
    p->a.column_step == ITEM ? multiply_rows<true, ROWS, Vectors>(*p, 0) : multiply_rows<false, ROWS, Vectors>(*p, 0);
}

}  // namespace

const MatmulKernels matmul_kernels = {multiply<>, fence};

}  // namespace ISA
