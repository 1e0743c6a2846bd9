// A correlation y[i] = sum g[k] d[i + k] is the transpose of a product of polynomials, and a product is known from
// its values at n points. So y = E' ((E g) * (L d)), where E evaluates a polynomial at the points and the rows of L
// are Lagrange's polynomials for them. Both matrices are worked out by the compiler from the table below.
#include "transform.h"

#include "floats.h"

namespace ISA {
namespace {

constexpr int L = LANES<float>;

// With n points, these come first, each as +p and -p; then zero, if n is even; then infinity. They are the
// multiples of 1/8 that amplify rounding errors least: for F(4x4, 3x3), half as much as the usual 1 and 2.
constexpr double POINTS[MAX_POINTS + 1][3] = {
    {}, {}, {}, {1}, {1}, {0.375, 1.25}, {0.625, 1.5}, {0.375, 0.875, 1.75}, {0.5, 1, 2},
};

constexpr int paired(int n) { return (n - 1) / 2 * 2; }
constexpr double point(int n, int i) { return i >= paired(n) ? 0 : POINTS[n][i / 2] * (i % 2 ? -1 : 1); }

// Points by values. In each pair of rows the second is the first with its odd columns negated.
struct Table {
    float at[MAX_POINTS][MAX_POINTS];
};

constexpr Table evaluation(int n, int k) {
    Table table{};
    for (int i = 0; i < n - 1; i++) {
        double power = 1;
        for (int j = 0; j < k; j++, power *= point(n, i)) table.at[i][j] = power;
    }
    table.at[n - 1][k - 1] = 1;  // a polynomial's value at infinity is its leading coefficient
    return table;
}

constexpr Table lagrange(int n) {
    Table table{};
    for (int i = 0; i < n; i++) {
        double polynomial[MAX_POINTS] = {1};
        for (int root = 0; root < n - 1; root++) {
            if (root == i) continue;
            const double scale = i < n - 1 ? point(n, i) - point(n, root) : 1;
            for (int j = n - 1; j >= 0; j--)
                polynomial[j] = ((j ? polynomial[j - 1] : 0) - point(n, root) * polynomial[j]) / scale;
        }
        for (int j = 0; j < n; j++) table.at[i][j] = polynomial[j] * polynomial[j] < 1e-20 ? 0 : polynomial[j];
    }
    return table;
}

// K == N stands for Lagrange's matrix, as no evaluation is square (but for the identity).
template <int N, int K>
constexpr Table TABLE = K == N ? lagrange(N) : evaluation(N, K);

// A weighted sum whose weights are known when it is compiled, so that zeros and ones cost nothing.
struct Sum {
    Floats value{};
    bool empty = true;
    INLINE void add(float weight, Floats term) {
        if (weight != 0) value = empty ? weight * term : value + weight * term, empty = false;
    }
};

INLINE float* element(char* line, Index offset) { return (float*)(line + offset); }

// Calls `transform(values, points, outer, inner, channel, lanes, whole)` for each vector of each line.
template <int K, class Transform>
INLINE void for_each_vector(const Sweep& s, Transform transform) {
    const auto lines = [&](bool whole, Index start, Index stop, int lanes) LAMBDA {
        for (Index i = 0; i < s.outer; i++) {
            char* values = s.values.data + i * s.values.outer_step;
            char* points = s.points.data + i * s.points.outer_step;
            for (Index j = 0; j < s.inner; j++, values += s.values.inner_step, points += s.points.inner_step)
                for (Index channel = start; channel < stop; channel += L)
                    transform(values + channel * 4, points + channel * 4, i, j, channel, lanes, whole);
        }
    };
    const Index full = s.channels / L * L;
    if (s.first <= 0 && s.last >= K)
        lines(true, 0, full, L);
    else
        lines(false, 0, full, L);
    if (full < s.channels) lines(false, full, s.channels, s.channels - full);
}

INLINE unsigned existing(const Sweep& s) {
    return s.first < s.last ? (1u << min<Index>(s.last, MAX_POINTS)) - (1u << s.first) : 0;
}

template <int N, int K>
void expand(const Sweep* sweep) {
    constexpr int PAIRED = paired(N);
    const Sweep s = *sweep;
    const unsigned exists = existing(s);
    for_each_vector<K>(s, [&](char* values, char* points, Index, Index, Index, int lanes, bool whole) LAMBDA {
        Floats x[K];
        UNROLL for (int j = 0; j < K; j++) {
            const float* value = element(values, j * s.values.step);
            x[j] = !whole && !(exists >> j & 1) ? Floats{} : lanes == L ? load(value) : load_first(value, lanes);
        }
        UNROLL for (int i = 0; i < PAIRED; i += 2) {
            Sum halves[2];
            UNROLL for (int j = 0; j < K; j++) halves[j % 2].add(TABLE<N, K>.at[i][j], x[j]);
            store(element(points, i * s.points.step), halves[0].value + halves[1].value);
            store(element(points, (i + 1) * s.points.step), halves[0].value - halves[1].value);
        }
        UNROLL for (int i = PAIRED; i < N; i++) {
            Sum sum;
            UNROLL for (int j = 0; j < K; j++) sum.add(TABLE<N, K>.at[i][j], x[j]);
            store(element(points, i * s.points.step), sum.value);
        }
    });
}

// So few channels cannot speak for one another, so there a faint result counts as lost.
INLINE float lost_share(const Judge& judge, int lanes) { return lanes < 4 ? judge.faint : judge.lost; }

// Goes through a line that may have doubtful results, one by one.
__attribute__((noinline)) void report(const Sweep& s, char* values, const Floats* sizes, int count, int lanes) {
    const Floats peak = sizes[count], limits = peak * s.judge->faint;
    const int live = __builtin_popcount(lanes_below(Floats{}, peak));
    for (int j = 0; j < count; j++) {
        const unsigned faint = lanes_below(sizes[j], limits);
        const unsigned lost = lanes_below(sizes[j], peak * lost_share(*s.judge, lanes));
        const bool most = __builtin_popcount(faint) > max(live / 2, 2);
        const Doubt doubt{element(values, j * s.values.step), (const float*)&limits, lanes, faint, lost, most};
        if (most || lost) s.judge->hear(s.judge->hearer, &doubt);
    }
}

template <int N, int K, bool IsLast, bool Suspects = false>
INLINE float contract_lines(const Sweep* sweep) {
    constexpr int PAIRED = paired(N);
    const Sweep s = *sweep;
    const Judge judge = IsLast ? *s.judge : Judge{};
    const unsigned exists = existing(s);
    const Index pitch = (s.channels + L - 1) / L * L, share = IsLast ? (1 << 16) / s.tile_lines + 1 : 0;
    Floats highest{}, suspect{};
    for_each_vector<K>(s, [&](char* values, char* points, Index outer, Index inner, Index channel, int lanes,
                              bool whole) LAMBDA {
        Floats x[N], sizes[K], least = broadcast(INF);
        UNROLL for (int i = 0; i < N; i++) x[i] = load(element(points, i * s.points.step));
        if (!IsLast && s.sampled >> outer & 1) {
            float* peaks = s.peaks + inner * pitch + channel;
            Floats peak = abs(x[N - 1]);
            UNROLL for (int i = 0; i < N - 1; i += 2) peak = larger(peak, abs(x[i]));
            store(peaks, larger(peak, load(peaks)));
        }
        UNROLL for (int i = 0; i < PAIRED; i += 2) {
            const Floats sum = x[i] + x[i + 1];
            x[i + 1] = x[i] - x[i + 1], x[i] = sum;
        }
        UNROLL for (int j = 0; j < K; j++) {
            sizes[j] = broadcast(INF);
            if (!whole && !(exists >> j & 1)) continue;
            Sum sum;
            UNROLL for (int i = N - 1; i >= PAIRED; i--) sum.add(TABLE<N, K>.at[i][j], x[i]);
            UNROLL for (int i = 0; i < PAIRED; i += 2) sum.add(TABLE<N, K>.at[i][j], x[i + j % 2]);
            sizes[j] = abs(sum.value), least = whole && j == 0 ? sizes[0] : smaller(least, sizes[j]);
            if (IsLast && s.bias)
                sum.value += lanes == L ? load(s.bias + channel) : load_first(s.bias + channel, lanes);
            float* value = element(values, j * s.values.step);
            lanes == L ? store(value, sum.value) : store_first(value, sum.value, lanes);
        }
        if (!IsLast) return;
        const float* peaks = s.peaks + (inner * share >> 16) * pitch + channel;  // a division would cost too much
        const Floats peak = lanes == L ? load(peaks) : load_first(peaks, lanes);
        highest = larger(highest, peak);
        if (Suspects) suspect = least < peak * judge.faint ? larger(suspect, peak) : suspect;
        const int faint = __builtin_popcount(lanes_below(least, peak * judge.faint));
        if (__builtin_expect(faint > 2 || lanes_below(least, peak * lost_share(judge, lanes)), 0)) {
            Floats spilled[K + 1];
            UNROLL for (int j = 0; j < K; j++) spilled[j] = sizes[j];
            spilled[K] = peak;
            report(*sweep, values, spilled, K, lanes);
        }
    });
    if (!IsLast) return 0;
    return lanes_below(highest, broadcast(1e33f)) == (1u << L) - 1 ? largest_lane<float>(suspect) : INF;
}

template <int N, int K>
float contract(const Sweep* sweep) {
    if (!sweep->judge) return contract_lines<N, K, false>(sweep);
    return sweep->judge->suspects ? contract_lines<N, K, true, true>(sweep) : contract_lines<N, K, true>(sweep);
}

bool is_blank(const float* values, Index count) {
    Floats peak{};
    each_vector(count, [&](Index at, auto lanes) LAMBDA { peak = larger(peak, abs(lanes.get(values + at))); });
    return lanes_below(peak, broadcast(0x1p-126f)) == (1u << L) - 1;
}

template <int N, int K>
constexpr void add_side(Transforms& table) {
    table.interpolate[N] = expand<N, N>, table.evaluate[N][K] = expand<N, K>, table.contract[N][K] = contract<N, K>;
}

// Compiles F(m, R) for each m in M.
template <int R, int... M>
constexpr void add(Transforms& table) {
    ((add_side<M + R - 1, M>(table), add_side<M + R - 1, R>(table)), ...);
}

constexpr Transforms list_transforms() {
    Transforms table{};
    table.is_blank = is_blank;
    add<1, 1>(table);  // the identity
    add<2, 2, 3, 4, 5>(table);
    add<3, 2, 3, 4, 5, 6>(table);
    add<4, 2, 3, 4, 5>(table);
    add<5, 2, 3, 4>(table);
    return table;
}

}  // namespace

constexpr Transforms transforms = list_transforms();

}  // namespace ISA
