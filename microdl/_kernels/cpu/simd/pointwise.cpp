#if !defined(__clang__)  // on x86, GCC interleaves the vectors of `map` only if asked
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif
#include "pointwise.h"

#include "floats.h"

namespace ISA {
namespace {

// One row of a tile.
struct Row {
    const Tile& tile;
    Index number;

    INLINE float* start(int operand) const {
        return reinterpret_cast<float*>(tile.data[operand] + number * tile.row_step[operand]);
    }
    template <class Lanes>
    INLINE Floats get(int operand, Index column, Lanes lanes) const {
        return tile.column_step[operand] ? lanes.get(start(operand) + column) : broadcast(*start(operand));
    }

    // Calls body(get, put) for each vector from `first` on, where get(operand) loads and put(operand, value) stores.
    template <class Body>
    INLINE void each(Index first, Body body) const {
        each_vector(tile.columns - first, [&](Index offset, auto lanes) LAMBDA {
            body([&](int operand) LAMBDA { return get(operand, first + offset, lanes); },
                 [&](int operand, Floats value) LAMBDA { lanes.put(start(operand) + first + offset, value); });
        });
    }
};

template <class Body>
INLINE void each_element(const Tile& tile, Body body) {
    for (Index number = 0; number < tile.rows; number++) Row{tile, number}.each(0, body);
}

// result = formula(x, y). An exponential is one long chain of steps, so several vectors go side by side.
template <class Formula>
INLINE void map(const Tile tile, Formula formula) {
    constexpr int ABREAST = 4;
    for (Index number = 0; number < tile.rows; number++) {
        const Row row{tile, number};
        Index done = 0;
        for (; done + ABREAST * WIDTH <= tile.columns; done += ABREAST * WIDTH) {
            Floats x[ABREAST], y[ABREAST];
            UNROLL for (int k = 0; k < ABREAST; k++) x[k] = row.get(1, done + k * WIDTH, Whole{});
            UNROLL for (int k = 0; k < ABREAST; k++) y[k] = row.get(2, done + k * WIDTH, Whole{});
            UNROLL for (int k = 0; k < ABREAST; k++) x[k] = formula(x[k], y[k]);
            UNROLL for (int k = 0; k < ABREAST; k++) store(row.start(0) + done + k * WIDTH, x[k]);
        }
        row.each(done, [&](auto get, auto put) LAMBDA { put(0, formula(get(1), get(2))); });
    }
}

// A formula in up to two inputs and the options a and b.
#define FORMULA(name, first, second, value)                                                         \
    void name(const Tile* tile) {                                                                   \
        [[maybe_unused]] const float a = tile->options[0], b = tile->options[1];                    \
        map(*tile, [&](Floats first, [[maybe_unused]] Floats second) LAMBDA { return value; });     \
    }

constexpr Floats ZERO{};

// Some of the next work in float64 where float32 would lose digits, half a vector at a time.
using Doubles = Vector<double>;
using Longs = Vector<long long>;
using Half = Vector<float, VECTOR_BYTES / 2>;
constexpr double ROUND = 0x1.8p52;  // adding it leaves the nearest integer in the lowest bits

template <class Formula>
INLINE Floats in_doubles(Floats x, Floats y, Formula formula) {
    Half xs[2], ys[2];
    __builtin_memcpy(xs, &x, sizeof x), __builtin_memcpy(ys, &y, sizeof y);
    UNROLL for (int i = 0; i < 2; i++) {
        const Doubles wide = formula(__builtin_convertvector(xs[i], Doubles), __builtin_convertvector(ys[i], Doubles));
        xs[i] = __builtin_convertvector(wide, Half);
    }
    return load((const float*)xs);
}

// `result`, but with the C library's answer in the lanes that are not `usual`.
template <class Function>
INLINE Floats mend(Floats result, Ints usual, Floats x, Floats y, Function function) {
    if (__builtin_expect(sum_lanes<int>(usual) != -WIDTH, 0))
        for (int lane = 0; lane < WIDTH; lane++)
            if (!usual[lane]) result[lane] = function(x[lane], y[lane]);
    return result;
}

// sin(x + shift * pi), for a shift of 0 or 1/2.
INLINE Floats sine(Floats x, double shift) {
    constexpr double PI = 0x1.921fb544p1, PI_REST = 0x1.0b4611a626331p-33;  // small multiples of the first are exact
    const Floats r = in_doubles(x, x, [=](Doubles x, Doubles) LAMBDA {
        const Doubles shifted = (x * (1 / PI) + shift) + ROUND, turns = shifted - ROUND - shift;
        return Doubles(Longs(x - turns * PI - turns * PI_REST) ^ Longs(Vector<unsigned long long>(shifted) << 63));
    });
    const Floats series = r * polynomial(r * r, 1 / 6227020800.f, -1 / 39916800.f, 1 / 362880.f, -1 / 5040.f, 1 / 120.f,
                                         -1 / 6.f, 1.f);
    return mend(clamp(series, -1, 1), (abs(x) < 1e6f) & ((x != 0) | (Ints(x) == 0)), x, x,
                [=](float x, float) { return shift ? __builtin_cosf(x) : __builtin_sinf(x); });
}

INLINE Floats power(Floats x, Floats y) {
    const Floats size = in_doubles(abs(x), y, [](Doubles x, Doubles y) LAMBDA {
        constexpr long long ROOT_HALF = 0x3fe6a09e667f3bcd, FRACTION = (1LL << 52) - 1;
        using Bits = Vector<unsigned long long>;
        const Bits bits = Bits(x) + ((1023LL << 52) - ROOT_HALF);
        const Doubles fraction = Doubles((bits & FRACTION) + ROOT_HALF), s = (fraction - 1) / (fraction + 1);
        Doubles series = broadcast(1. / 13);  // log(fraction) is 2 atanh(s)
        UNROLL for (int odd = 11; odd > 0; odd -= 2) series = series * (s * s) + 1. / odd;
        const Doubles twos = Doubles((bits >> 52) + Bits(broadcast(ROUND))) - (ROUND + 1023);
        Doubles exponent = y * (twos + s * series * 2.8853900817779268);  // of two
        exponent = min(max(exponent, broadcast(-200.)), broadcast(200.));
        const Doubles shifted = exponent + (ROUND + 1023), r = (exponent - (shifted - (ROUND + 1023))) * 0.6931471805599453;
        Doubles exponential = broadcast(1. / 362880);
        double factorial = 362880;
        UNROLL for (int order = 9; order > 0; order--) exponential = exponential * r + 1 / (factorial /= order);
        return exponential * Doubles(Bits(shifted) << 52);
    });
    const Ints is_small = abs(y) < 0x1p24f, whole = __builtin_convertvector(is_small ? y : ZERO, Ints);
    const Ints is_whole = __builtin_convertvector(whole, Floats) == y, is_zero = (x == 0) & (y > 0);
    const Floats result = Floats(Ints(is_zero ? ZERO : size) | (Ints(x) & is_whole & Ints(Vector<unsigned>(whole) << 31)));
    const Ints usual = is_small & (abs(x) < INF) & ((x > 0) | is_zero | ((x < 0) & is_whole));
    return mend(result, usual, x, y, [](float x, float y) { return __builtin_powf(x, y); });
}

FORMULA(nearest, x, unused, whole(x))
FORMULA(floor, x, unused, whole_below(x))
FORMULA(ceil, x, unused, -whole_below(-x))
FORMULA(trunc, x, unused, with_sign_of(x, whole_below(abs(x))))

// With the sign of y. It is exact while the quotient is small enough for its product with y to fit a double.
INLINE Floats modulo(Floats x, Floats y) {
    const Floats rest = in_doubles(x, y, [](Doubles x, Doubles y) LAMBDA {
        const Doubles quotient = x / y, nearest = quotient + ROUND - ROUND;
        return x - (nearest > quotient ? nearest - 1 : nearest) * y;
    });
    return mend(with_sign_of(y, abs(rest)), (abs(x) < 0x1p28f * abs(y)) & (abs(y) < INF), x, y, [](float x, float y) {
        const float rest = __builtin_fmodf(x, y);
        return rest == 0 ? __builtin_copysignf(0, y) : (rest < 0) == (y < 0) ? rest : rest + y;
    });
}

INLINE Floats truncated_rest(Floats x, Floats y) { return with_sign_of(x, modulo(abs(x), abs(y))); }

// Python's x // y. Rounding x / y down would make 1 // 0.1 ten and not nine.
INLINE Floats floored_quotient(Floats x, Floats y) {
    const Floats rest = truncated_rest(x, y), toward_zero = (x - rest) / y;
    const Floats quotient = (rest != 0) & ((rest < 0) ^ (y < 0)) ? toward_zero - 1 : toward_zero;
    const Floats below = whole_below(quotient), nearest = quotient - below > 0.5f ? below + 1 : below;
    return y == 0 ? x / y : quotient == 0 ? with_sign_of(x / y, ZERO) : nearest;
}

INLINE Floats hypotenuse(Floats x, Floats y) {
    const Floats length = in_doubles(x, y, [](Doubles x, Doubles y) LAMBDA {
        Doubles square = x * x + y * y;
        UNROLL for (int lane = 0; lane < LANES<double>; lane++) square[lane] = __builtin_sqrt(square[lane]);
        return square;
    });
    return ((abs(x) == INF) | (abs(y) == INF)) ? broadcast(INF) : length;  // even beside a NaN
}

FORMULA(fmod, x, y, truncated_rest(x, y))
FORMULA(floor_divide, x, y, floored_quotient(x, y))
FORMULA(hypot, x, y, hypotenuse(x, y))
FORMULA(logaddexp, x, y, max(x, y) + log1p(full_exp(x == y ? ZERO : -abs(x - y))))

// Of the point (x, y). It is mirrored into the first eighth of the circle, whose upper half is turned back by pi / 4.
INLINE Floats angle(Floats y, Floats x) {
    constexpr float QUARTER = 1.57079633f;
    const Floats low = min(abs(x), abs(y)), high = max(abs(x), abs(y));
    const Ints is_upper = low > 0.5f * high;
    const Floats t = (is_upper ? low - high : low) / (is_upper ? low + high : high), square = t * t;
    const Floats series = polynomial(square, 1 / 21.f, -1 / 19.f, 1 / 17.f, -1 / 15.f, 1 / 13.f, -1 / 11.f, 1 / 9.f,
                                     -1 / 7.f, 1 / 5.f, -1 / 3.f);
    const Floats eighth = t + t * square * series + (is_upper ? ZERO + QUARTER / 2 : ZERO);
    const Floats quarter = abs(y) > abs(x) ? QUARTER - eighth : eighth;
    const Ints usual = (abs(x) + abs(y) < INF) & (high > 0x1p-100f);
    return mend(with_sign_of(y, x < 0 ? 2 * QUARTER - quarter : quarter), usual, y, x,
                [](float y, float x) { return __builtin_atan2f(y, x); });
}

INLINE Floats error_function(Floats x) {
    const Floats series = polynomial(x * x, -1 / 75600.f, 1 / 9360.f, -1 / 1320.f, 1 / 216.f, -1 / 42.f, 1 / 10.f,
                                     -1 / 3.f, 1.f);
    return abs(x) >= 0.7f ? with_sign_of(x, 1 - 2 * normal_cdf(-1.41421356f * abs(x))) : 1.12837917f * x * series;
}

// Winitzki's guess, good to 2e-3, then Halley's method. Near 1 the tails are compared, as they keep their digits.
INLINE Floats inverse_error_function(Floats y) {
    const Floats size = abs(y), level = log((1 - size) * (1 + size)), middle = 4.33f + 0.5f * level;
    Floats x = sqrt(max(ZERO, sqrt(middle * middle - 6.8f * level) - middle));
    UNROLL for (int step = 0; step < 2; step++) {
        const Floats excess = x < 0.7f ? error_function(x) - size : (1 - size) - 2 * normal_cdf(-1.41421356f * x);
        x -= excess / (1.12837917f * exp(-x * x) + x * excess);
    }
    return with_sign_of(y, size == 1 ? broadcast(INF) : size < 1 ? abs(x) : broadcast(__builtin_nanf("")));
}

FORMULA(erfinv, y, unused, inverse_error_function(y))

#include "formulas.h"

// A formula in up to four inputs, which `value` reads as get(1) and so on.
#define BLEND(name, value) \
    void name(const Tile* shared) { each_element(Tile(*shared), [](auto get, auto put) LAMBDA { put(0, value); }); }

BLEND(add_scaled, get(1) + get(3) * get(2))
BLEND(addcmul, get(1) + get(4) * get(2) * get(3))
BLEND(addcdiv, get(1) + get(4) * get(2) / get(3))

INLINE Floats between(Floats start, Floats end, Floats weight) {
    const Ints is_near = abs(weight) < 0.5f;
    return (is_near ? start : end) + (end - start) * (is_near ? weight : weight - 1);
}
BLEND(lerp, between(get(1), get(2), get(3)))

// Arithmetic keeps denormals, as NumPy's does. The smooth activations would make many, and need none.
constexpr bool KEEP = true, FLUSH = false;
#define ONE(name, inputs) {#name, inputs, 1, KEEP, name}
#define BOTH(name, ...) {#name, 1, __VA_ARGS__, name##_forward}, {#name "_backward", 2, __VA_ARGS__, name##_backward}
constexpr Map MAPS[] = {
    ONE(add, 2), ONE(sub, 2), ONE(mul, 2), ONE(div, 2), ONE(maximum, 2), ONE(minimum, 2), ONE(neg, 1), ONE(sign, 1),
    ONE(cube, 1), ONE(clamp_min_backward, 2), ONE(clamp_max_backward, 2), ONE(elu_inplace_backward, 2),
    ONE(prelu, 2), ONE(prelu_slope, 2), ONE(add_scaled, 3), ONE(addcmul, 4), ONE(addcdiv, 4), ONE(lerp, 3),
    ONE(floor, 1), ONE(ceil, 1), ONE(trunc, 1), ONE(nearest, 1), BOTH(clamp, 1, KEEP),
    {"pow", 2, 8, KEEP, pow}, BOTH(sin, 4, KEEP), BOTH(cos, 4, KEEP), BOTH(huber, 1, KEEP),
    {"remainder", 2, 4, KEEP, remainder}, {"atan2", 2, 4, KEEP, atan2}, BOTH(atan, 4, KEEP), BOTH(erf, 4, KEEP),
    BOTH(expm1, 4, KEEP), BOTH(log1p, 4, KEEP), {"erfinv", 1, 8, KEEP, erfinv}, {"hypot", 2, 4, KEEP, hypot},
    {"fmod", 2, 4, KEEP, fmod}, {"floor_divide", 2, 6, KEEP, floor_divide}, {"logaddexp", 2, 6, KEEP, logaddexp},
    BOTH(abs, 1, KEEP), BOTH(square, 1, KEEP), BOTH(reciprocal, 1, KEEP), BOTH(sqrt, 2, KEEP), BOTH(rsqrt, 2, KEEP),
    BOTH(exp, 3, KEEP), BOTH(log, 3, KEEP), BOTH(relu, 1, KEEP), BOTH(leaky_relu, 1, KEEP), BOTH(hardtanh, 1, KEEP),
    BOTH(hardsigmoid, 1, KEEP), BOTH(hardswish, 1, KEEP),
    BOTH(elu, 3, FLUSH), BOTH(sigmoid, 3, FLUSH), BOTH(logsigmoid, 4, FLUSH), BOTH(tanh, 3, FLUSH),
    BOTH(silu, 3, FLUSH), BOTH(gelu, 4, FLUSH), BOTH(gelu_tanh, 4, FLUSH), BOTH(softplus, 4, FLUSH), {},
};

// Operands: result, the values for true, those for false, and a mask of bytes that may have any step.
void where(const Tile* shared) {
    const Tile tile = *shared;
    const Index step = tile.column_step[3];
    for (Index number = 0; number < tile.rows; number++) {
        const Row row{tile, number};
        const auto* mask = reinterpret_cast<const unsigned char*>(row.start(3));
        each_vector(tile.columns, [&](Index column, auto lanes) LAMBDA {
            Ints flags{};
            if (step == 1) flags = load_integers(mask + column, lanes);
            else if (step == 0) flags += *mask;
            else for (int lane = 0; lane < lanes.count; lane++) flags[lane] = mask[(column + lane) * step];
            lanes.put(row.start(0) + column, flags != 0 ? row.get(1, column, lanes) : row.get(2, column, lanes));
        });
    }
}

// Operands: result, input, index. The hash is the one in _ops/dropout.py.
void dropout(const Tile* shared) {
    using Bits = Vector<unsigned>;
    const Tile tile = *shared;
    const int threshold = tile.options[0];
    const Floats scale = broadcast(tile.options[1]);
    const unsigned step = tile.column_step[2] * 0x9E3779B1u;
    for (Index row = 0; row < tile.rows; row++) {
        const unsigned first = reinterpret_cast<std::size_t>(tile.data[2]) + row * tile.row_step[2];
        Bits counter = first * 0x9E3779B1u + tile.keys[0] + Bits(lane_numbers()) * step;
        Row{tile, row}.each(0, [&](auto get, auto put) LAMBDA {
            Bits bits = (counter ^ (counter >> 16)) * 0x85EBCA6Bu + tile.keys[1];
            bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
            put(0, get(1) * (Ints((bits ^ (bits >> 16)) >> 8) >= threshold ? scale : ZERO));
            counter += step * WIDTH;
        });
    }
}

// Operands: parameter, gradient, and velocity or null.
void sgd(const Tile* shared) {
    const Tile tile = *shared;
    const float sign = tile.options[0], decay = tile.options[1], rate = tile.options[2];
    const float momentum = tile.options[3], gain = tile.options[4];
    const bool nesterov = tile.options[5];
    each_element(tile, [&](auto get, auto put) LAMBDA {
        Floats step = sign * get(1) + decay * get(0);
        if (tile.data[2]) {
            const Floats velocity = momentum * get(2) + gain * step;
            put(2, velocity);
            step = nesterov ? step + momentum * velocity : velocity;
        }
        put(0, get(0) - rate * step);
    });
}

// Operands: parameter, gradient, mean, mean square, and its peak or null.
void adam(const Tile* shared) {
    const Tile tile = *shared;
    const float sign = tile.options[0], decay = tile.options[1], rate = tile.options[2], shrink = tile.options[3];
    const float gain1 = tile.options[4], gain2 = tile.options[5], unbias = tile.options[6], eps = tile.options[7];
    each_element(tile, [&](auto get, auto put) LAMBDA {
        const Floats gradient = sign * get(1) + decay * get(0), mean = get(2) + gain1 * (gradient - get(2));
        Floats square = (1 - gain2) * get(3) + gain2 * gradient * gradient;
        put(2, mean);
        put(3, square);
        if (tile.data[4]) put(4, square = max(get(4), square));
        put(0, shrink * get(0) - rate * mean / (sqrt(square) * unbias + eps));
    });
}

}  // namespace

const PointwiseKernels pointwise_kernels = {MAPS, where, dropout, sgd, adam};

}  // namespace ISA
