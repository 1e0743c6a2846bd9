#include "product.h"

#include "vector.h"

namespace ISA {
namespace {

constexpr int PANEL_VECTORS = REGISTERS / 8, MOST_VECTORS = PANEL_VECTORS + 1;

template <class T>
INLINE T* at(const char* base, Index offset = 0) { return (T*)(base + offset); }

// Prefetches a product's stretches one after another, a little with each term. In bursts, the prefetches would fill
// the queue of misses and hold the arithmetic up. It never passes a stretch's end: on a page that is not mapped,
// each one would cost a walk of the page tables.
struct Trickle {
    static constexpr Index LEAST_STEPS = 8;  // for a tile: even the shortest sum writes that many cache lines
    Ahead *ahead, *const stop;
    const Index terms, steps;
    const char* next;  // with nothing left to fetch, it rests on something that is in the cache
    Index pace;

    INLINE Trickle(const Product& p, Index terms)
        : ahead(p.ahead), stop(p.ahead + p.ahead_count), terms(terms), steps(max(terms, LEAST_STEPS)) { resume(p); }
    INLINE ~Trickle() {
        if (pace) ahead->next = next;
    }
    INLINE void resume(const Product& p) {
        while (ahead < stop && ahead->end - ahead->next < steps) ahead++;
        next = ahead < stop ? ahead->next : p.b;
        pace = ahead == stop ? 0 : VECTOR_BYTES == 64 || steps <= 16 ? 64 : 32;
        if (pace && ahead->end - next < steps * pace) pace = (ahead->end - next) / steps;
    }
    INLINE void start_tile(const Product& p) {
        if (!pace) return;
        if (ahead->end - next < steps * pace) ahead->next = next, resume(p);
        for (Index extra = terms; extra < steps; extra++) step();
    }
    INLINE void step() { __builtin_prefetch(next, 0, 2), next += pace; }
};

// The terms to each prefetch. A tile that is one vector wide is bound by its loads.
template <int Vectors>
constexpr int STRIDE = Vectors == 1 ? 2 : 1;

// Rows x Vectors sums stay in registers from the first term to the store.
template <class T, bool Lanewise, int Rows, int Vectors>
INLINE void multiply_tile(const Product& p, const Offsets* rows, Trickle& trickle) {
    constexpr int L = LANES<T>;
    Vector<T> sums[Rows][Vectors];
    const char* a[Rows];
    UNROLL for (int i = 0; i < Rows; i++) {
        a[i] = p.a + rows[i].a;
        asm("" : "+r"(a[i]));  // or the compiler would add p.a again with every term
        UNROLL for (int j = 0; j < Vectors; j++) sums[i][j] = Vector<T>{};
    }
    const Index a_step = p.a_step, b_step = p.b_step;
    const Offsets* run = p.runs;
    trickle.start_tile(p);
    do {
        Index offset = run->a, left = p.run_length;
        const char* b = p.b + run->other;
        const auto add_term = [&]() LAMBDA {
            Vector<T> right[Vectors];
            UNROLL for (int j = 0; j < Vectors; j++) right[j] = load(at<T>(b) + j * L);
            UNROLL for (int i = 0; i < Rows; i++) {
                const T* term = at<T>(a[i], offset);
                UNROLL for (int j = 0; j < Vectors; j++)
                    sums[i][j] += (Lanewise ? load(term + j * L) : broadcast(*term)) * right[j];
            }
            offset += a_step, b += b_step;
            asm("" : "+r"(offset));  // keeps one index for all the rows
        };
        if constexpr (STRIDE<Vectors> == 1) {
            do trickle.step(), add_term();
            while (--left);
        } else {
            for (; left > 1; left -= 2) trickle.step(), add_term(), add_term();
            if (left) add_term();
        }
    } while (++run < p.runs + p.run_count);

    const int tail = p.columns - (Vectors - 1) * L;
    char* const c = p.c;
    const auto each_sum = [&](auto act) __attribute__((always_inline)) {
        UNROLL for (int i = 0; i < Rows; i++) {
            T* target = at<T>(c, rows[i].other);
            UNROLL for (int j = 0; j < Vectors; j++) act(sums[i][j], target + j * L, j);
        }
    };
    if (const T* bias = at<T>(p.bias)) {
        const Vector<T> last = load_first(bias + (Vectors - 1) * L, tail);
        each_sum([&](Vector<T>& sum, T*, int j) { sum += j < Vectors - 1 ? load(bias + j * L) : last; });
    }
    if (tail == L) {
        if (p.accumulate) each_sum([](Vector<T>& sum, T* target, int) { sum += load(target); });
        each_sum([](Vector<T>& sum, T* target, int) { store(target, sum); });
    } else {
        const bool accumulate = p.accumulate;
        each_sum([&](Vector<T>& sum, T* target, int j) __attribute__((always_inline)) {
            if (accumulate) sum += j < Vectors - 1 ? load(target) : load_first(target, tail);
            j < Vectors - 1 ? store(target, sum) : store_first(target, sum, tail);
        });
    }
}

// Covers the rows with the tallest tiles that fit, but ends on two of middling height rather than on a sliver.
template <class T, bool Lanewise, int Rows, int Vectors>
void multiply_rows(const Product& p, const Offsets* rows, Index count) {
    const auto fits = [&] { return count >= Rows && (Rows <= 4 || count == Rows || count > Rows + 2); };
    for (Trickle trickle(p, p.run_count * (p.run_length / STRIDE<Vectors>)); fits(); rows += Rows, count -= Rows)
        multiply_tile<T, Lanewise, Rows, Vectors>(p, rows, trickle);
    if constexpr (Rows > 1)
        if (count) multiply_rows<T, Lanewise, (Rows > 4 ? Rows - 2 : Rows - 1), Vectors>(p, rows, count);
}

template <class T, bool Lanewise, int Vectors = MOST_VECTORS>
void multiply(const Product* p) {
    if constexpr (Vectors > 1)
        if (p->columns <= (Vectors - 1) * LANES<T>) return multiply<T, Lanewise, Vectors - 1>(p);
    constexpr int ROWS = Vectors <= PANEL_VECTORS / 2 ? 8 : Vectors <= PANEL_VECTORS ? 6 : 4;
    multiply_rows<T, Lanewise, ROWS, Vectors>(*p, p->rows, p->row_count);
}

// Here the lanes run along the sum, and are added up at the end.
template <class T, int Rows, int Columns>
INLINE void dot_tile(const Product& p, const Offsets* rows, Index column, Trickle& trickle) {
    constexpr int L = LANES<T>;
    Vector<T> sums[Rows][Columns] = {};
    trickle.start_tile(p);
    for (Index term = 0; term < trickle.terms; term++) trickle.step();
    for (const Offsets* run = p.runs; run < p.runs + p.run_count; run++) {
        const auto add_terms = [&](Index term, auto read) __attribute__((always_inline)) {
            Vector<T> right[Columns];
            UNROLL for (int j = 0; j < Columns; j++)
                right[j] = read(at<T>(p.b, run->other + (column + j) * p.b_step) + term);
            UNROLL for (int i = 0; i < Rows; i++) {
                const Vector<T> left = read(at<T>(p.a, rows[i].a + run->a) + term);
                UNROLL for (int j = 0; j < Columns; j++) sums[i][j] += left * right[j];
            }
        };
        Index term = 0;
        for (; term + L <= p.run_length; term += L) add_terms(term, [](const T* from) { return load(from); });
        if (const int tail = p.run_length - term) add_terms(term, [=](const T* from) { return load_first(from, tail); });
    }
    UNROLL for (int i = 0; i < Rows; i++)
        UNROLL for (int j = 0; j < Columns; j++) {
            T& target = at<T>(p.c, rows[i].other)[column + j];
            target = sum_lanes<T>(sums[i][j]) + (p.accumulate ? target : p.bias ? at<T>(p.bias)[column + j] : 0);
        }
}

template <class T, int Columns = 3>
void dot_columns(const Product& p, Index column) {
    for (; column + Columns <= p.columns; column += Columns) {
        Trickle trickle(p, p.run_length / LANES<T>);  // one run's worth, as the others meet the same pixels
        Index row = 0;
        for (; row + 4 <= p.row_count; row += 4) dot_tile<T, 4, Columns>(p, p.rows + row, column, trickle);
        for (; row < p.row_count; row++) dot_tile<T, 1, Columns>(p, p.rows + row, column, trickle);
    }
    if constexpr (Columns > 1) dot_columns<T, Columns - 1>(p, column);
}

template <class T>
void dot(const Product* p) { dot_columns<T>(*p, 0); }

template <bool Accumulate, class T, class V>
INLINE void put(T* target, V value) {
    V old{};
    if (Accumulate) __builtin_memcpy(&old, target, sizeof old);
    store(target, Accumulate ? old + value : value);
}

// A vector of `Count` lanes, each four of which come from `step` bytes further on.
template <class T, int Count>
INLINE Vector<T, Count * sizeof(T)> load_fours(const char* source, [[maybe_unused]] Index step) {
    [[maybe_unused]] const auto four = [=](int i) { return load<T, 4 * sizeof(T)>(at<T>(source, i * step)); };
    if constexpr (Count == 4) return load<T, 4 * sizeof(T)>(at<T>(source));
#if defined(__AVX2__)
    else if constexpr (Count == 8) return _mm256_set_m128(four(1), four(0));
#endif
#if defined(__AVX512F__)
    else return _mm512_insertf32x4(
        _mm512_insertf32x4(_mm512_insertf32x4(_mm512_zextps128_ps512(four(0)), four(1), 1), four(2), 2), four(3), 3);
#else
    else {
        Vector<T, Count * sizeof(T)> vector;
        UNROLL for (int lane = 0; lane < Count; lane++) vector[lane] = four(lane / 4)[lane % 4];
        return vector;
    }
#endif
}

// Within each four lanes, interleaves two of a's with two of b's, from lane `First` on.
template <int First, class V>
INLINE V zip(V a, V b) {
    constexpr int L = sizeof(V) / sizeof(a[0]);
#define FOUR(start) start + First, start + First + L, start + First + 1, start + First + 1 + L
    if constexpr (L == 4) return SHUFFLE(a, b, FOUR(0));
    else if constexpr (L == 8) return SHUFFLE(a, b, FOUR(0), FOUR(4));
    else return SHUFFLE(a, b, FOUR(0), FOUR(4), FOUR(8), FOUR(12));
#undef FOUR
}

// Each four lanes of the four vectors are a square of their own.
template <class V>
INLINE void transpose_squares(V (&v)[4]) {
    UNROLL for (int round = 0; round < 2; round++) {
        const V a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = zip<0>(a, c), v[1] = zip<2>(a, c), v[2] = zip<0>(b, d), v[3] = zip<2>(b, d);
    }
}

// Turns `Count` columns of four adjacent elements into four rows.
template <class T, bool Accumulate, int Count>
INLINE void transpose_block(const char* source, Index column_step, char* target, Index row_step) {
    Vector<T, Count * sizeof(T)> v[4];
    UNROLL for (int j = 0; j < 4; j++) v[j] = load_fours<T, Count>(source + j * column_step, 4 * column_step);
    transpose_squares(v);
    UNROLL for (int i = 0; i < 4; i++) put<Accumulate>(at<T>(target, i * row_step), v[i]);
}

// And four columns of `Count` into as many rows.
template <class T, bool Accumulate, int Count>
INLINE void transpose_tall_block(const char* source, Index column_step, char* target, Index row_step) {
    Vector<T, Count * sizeof(T)> v[4];
    UNROLL for (int j = 0; j < 4; j++) v[j] = load<T, Count * sizeof(T)>(at<T>(source, j * column_step));
    transpose_squares(v);
    UNROLL for (int i = 0; i < Count; i++)
        put<Accumulate>(at<T>(target, i * row_step), load<T, 4 * sizeof(T)>((const T*)&v[i % 4] + i / 4 * 4));
}

// Turns a vector from each of an image's few colours into as many pixels, or `Back`. The steps are between vectors.
template <class T, bool Accumulate, bool Back, int Colours = 3>
INLINE void interleave(Index colours, const char* source, Index source_step, char* target, Index target_step) {
    if constexpr (Colours == 3)
        if (colours == 2) return interleave<T, Accumulate, Back, 2>(colours, source, source_step, target, target_step);
    constexpr int L = LANES<T>;
    UNROLL for (int out = 0; out < Colours; out++) {
        decltype(Vector<T>{} < 0) from;
        UNROLL for (int lane = 0, n = out * L; lane < L; lane++, n++)
            from[lane] = Back ? lane * Colours + out : n % Colours * L + n / Colours;
        const auto take = [&](int in) LAMBDA { return permute(load(at<T>(source, in * source_step)), from % L); };
        put<Accumulate>(at<T>(target, out * target_step), from < L ? take(0) : from < 2 * L ? take(1) : take(Colours - 1));
    }
}

// Packing copies rows of a few vectors. With no inner loop, the misses of many rows are under way at once.
template <class T, bool Accumulate, int Vectors = 2 * PANEL_VECTORS>
INLINE bool copy_narrow_rows(Matrix source, Matrix target, Index rows, Index columns) {
    if (columns != Vectors * LANES<T>) {
        if constexpr (Vectors > 1) return copy_narrow_rows<T, Accumulate, Vectors - 1>(source, target, rows, columns);
        return false;
    }
    _Pragma("GCC unroll 2") for (; rows > 0; rows--, source.data += source.row_step, target.data += target.row_step)
        UNROLL for (int j = 0; j < Vectors * LANES<T>; j += LANES<T>)
            put<Accumulate>(at<T>(target.data) + j, load(at<T>(source.data) + j));
    return true;
}

template <class T, bool Accumulate>
void copy_rows(const Matrix* from_matrix, const Matrix* to_matrix, Index rows, Index columns) {
    const Matrix source = *from_matrix, target = *to_matrix;
    constexpr Index SIZE = sizeof(T), L = LANES<T>;
    const auto from = [&](Index i, Index j) { return source.data + i * source.row_step + j * source.column_step; };
    const auto to = [&](Index i, Index j) { return target.data + i * target.row_step + j * target.column_step; };
    Index done_rows = 0, done_columns = 0;  // the corner that vectors cover
    const bool is_transpose = target.column_step == SIZE && source.row_step == SIZE;
    const auto is_few = [](Index colours) { return colours == 2 || colours == 3; };
    if (target.column_step == SIZE && source.column_step == SIZE) {
        if (copy_narrow_rows<T, Accumulate>(source, target, rows, columns)) return;
        const Index whole = columns / L * L, tail = columns - whole;
        for (Index i = 0; i < rows; i++) {
            const T* in = at<T>(from(i, 0));
            T* out = at<T>(to(i, 0));
            _Pragma("GCC unroll 4") for (Index j = 0; j < whole; j += L) put<Accumulate>(out + j, load(in + j));
            if (!tail) continue;
            const Vector<T> last = load_first(in + whole, tail);
            store_first(out + whole, Accumulate ? last + load_first(out + whole, tail) : last, tail);
        }
        return;
    }
    if (target.column_step == SIZE && (source.column_step == 0 || source.column_step == -SIZE)) {  // a fill or a flip
        decltype(Vector<T>{} < 0) backward;
        UNROLL for (int lane = 0; lane < L; lane++) backward[lane] = L - 1 - lane;
        done_rows = rows, done_columns = columns / L * L;
        for (Index i = 0; i < rows; i++)
            for (Index j = 0; j < done_columns; j += L) {
                const T* last = at<T>(from(i, j + L - 1));
                put<Accumulate>(at<T>(to(i, j)), source.column_step ? permute(load(last), backward) : broadcast(*last));
            }
    } else if (is_transpose && is_few(columns) && target.row_step == columns * SIZE) {
        for (done_columns = columns; done_rows + L <= rows; done_rows += L)
            interleave<T, Accumulate, false>(columns, from(done_rows, 0), source.column_step, to(done_rows, 0), L * SIZE);
    } else if (is_transpose && is_few(rows) && source.column_step == rows * SIZE) {
        for (done_rows = rows; done_columns + L <= columns; done_columns += L)
            interleave<T, Accumulate, true>(rows, from(0, done_columns), L * SIZE, to(0, done_columns), target.row_step);
    } else if (is_transpose) {
        constexpr int WIDE = SIZE == 4 ? L : 4;
        // A plain copy may do some elements twice, so there the last four of a side overlap the ones before.
        const auto covered = [](Index size) { return Accumulate || size < 4 ? size / 4 * 4 : size; };
        done_rows = covered(rows), done_columns = covered(columns);
        const auto block = [&](auto transpose, Index i, Index j) LAMBDA {
            i = min(i, rows - 4), j = min(j, columns - 4);
            transpose(from(i, j), source.column_step, to(i, j), target.row_step);
        };
        // In squares of 16, each of which uses up the cache lines that it touches.
        for (Index left = 0; left < done_columns; left += 16)
            for (Index top = 0; top < done_rows; top += 16) {
                const Index right = min(left + 16, done_columns), bottom = min(top + 16, done_rows);
                Index j = left;
                for (; j + WIDE <= right; j += WIDE)
                    for (Index i = top; i < bottom; i += 4) block(transpose_block<T, Accumulate, WIDE>, i, j);
                for (; j < right; j += 4) {
                    Index i = top;
                    for (; i + WIDE <= bottom; i += WIDE) block(transpose_tall_block<T, Accumulate, WIDE>, i, j);
                    for (; i < bottom; i += 4) block(transpose_block<T, Accumulate, 4>, i, j);
                }
            }
    }
    for (Index j = done_columns; j < columns; j++)
        for (Index i = 0; i < done_rows; i++) put<Accumulate>(at<T>(to(i, j)), *at<T>(from(i, j)));
    for (Index i = done_rows; i < rows; i++)
        for (Index j = 0; j < columns; j++) put<Accumulate>(at<T>(to(i, j)), *at<T>(from(i, j)));
}

template <class T>
void copy(const Matrix* source, const Matrix* target, Index rows, Index columns, bool accumulate) {
    const auto run = accumulate ? copy_rows<T, true> : copy_rows<T, false>;
    if (target->column_step == sizeof(T)) return run(source, target, rows, columns);
    const Matrix from{source->data, source->column_step, source->row_step};
    const Matrix to{target->data, target->column_step, target->row_step};
    run(&from, &to, columns, rows);
}

template <class T>
void pick(const Matrix* source, const Matrix* target, Index rows, const int* picks, Index columns) {
    constexpr int L = LANES<T>;
    for (Index i = 0; i < rows; i++) {
        const T* from = at<T>(source->data, i * source->row_step);
        T* to = at<T>(target->data, i * target->row_step);
        const Index readable = (rows - i) * source->row_step / sizeof(T);
        for (Index j = 0; j < columns; j += L) {
            const int first = picks[j];
            Vector<T> picked{};
            if (VECTOR_BYTES > 16 && picks[j + L - 1] < first + L && first + L <= readable) {  // a load and a shuffle
                const auto lanes = load<int, 4 * L>(picks + j) - first;
                picked = permute(load(from + first), __builtin_convertvector(lanes, decltype(picked < 0)));
            } else {
                UNROLL for (int lane = 0; lane < L; lane++) picked[lane] = from[picks[j + lane]];
            }
            store(to + j, picked);
        }
    }
}

template <class T>
constexpr Kernels KERNELS = {
    LANES<T>, PANEL_VECTORS * LANES<T>, MOST_VECTORS * LANES<T>,
    multiply<T, false>, multiply<T, true>, dot<T>, copy<T>, pick<T>,
};

}  // namespace

const Kernels float_kernels = KERNELS<float>, double_kernels = KERNELS<double>;

}  // namespace ISA
