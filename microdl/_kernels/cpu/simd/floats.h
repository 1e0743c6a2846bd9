// What the float32 kernels share: a loop over vectors with a ragged end, and the elementary functions.
#pragma once
#include "vector.h"

namespace ISA {

using Floats = Vector<float>;
using Ints = Vector<int>;
constexpr int WIDTH = LANES<float>;
constexpr float INF = __builtin_inff();

// The lanes that one step of a loop covers: all of them, or the first few.
struct Whole {
    static constexpr int count = WIDTH;
    INLINE Floats get(const float* source) const { return load(source); }
    INLINE void put(float* target, Floats value) const { store(target, value); }
    INLINE Floats filled(Floats value, float) const { return value; }
};

INLINE Ints lane_numbers() {
    Ints numbers;
    UNROLL for (int lane = 0; lane < WIDTH; lane++) numbers[lane] = lane;
    return numbers;
}

struct Part {
    int count;
    INLINE Floats get(const float* source) const { return load_first(source, count); }
    INLINE void put(float* target, Floats value) const { store_first(target, value, count); }
    INLINE Floats filled(Floats value, float rest) const { return lane_numbers() < count ? value : broadcast(rest); }
};

// Calls body(offset, lanes) for each vector in `count` elements.
template <class Body>
INLINE void each_vector(Index count, Body body) {
    Index offset = 0;
    for (; offset + WIDTH <= count; offset += WIDTH) body(offset, Whole{});
    if (offset < count) body(offset, Part{int(count - offset)});
}

// Unsigned bytes or shorts, or ints, one to a lane.
template <class T>
INLINE Ints load_integers(const T* memory, Whole) {
#if defined(__AVX512F__)  // GCC would widen lane by lane
    if constexpr (sizeof(T) == 1) return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)memory)));
    if constexpr (sizeof(T) == 2) return Ints(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)memory)));
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    if constexpr (sizeof(T) == 1) return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)memory)));
    if constexpr (sizeof(T) == 2) return Ints(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)memory)));
#endif
    return __builtin_convertvector((load<T, WIDTH * sizeof(T)>(memory)), Ints);
}

template <class T>
INLINE Ints load_integers(const T* memory, Part lanes) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 1) return Ints(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u << lanes.count) - 1, memory)));
#endif
    Ints values{};
    for (int lane = 0; lane < lanes.count; lane++) values[lane] = memory[lane];
    return values;
}

template <class T, class Lanes>
INLINE void store_integers(T* memory, Ints values, Lanes lanes) {
#if defined(__AVX512F__)
    if (sizeof(T) == 1) return _mm_mask_storeu_epi8(memory, (1u << lanes.count) - 1, _mm512_cvtepi32_epi8(__m512i(values)));
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    if (sizeof(T) <= 2 && lanes.count == WIDTH) {
        const __m256i ints = __m256i(values);
        const __m128i shorts = _mm_packus_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
        if (sizeof(T) == 2) return store(memory, shorts);
        return _mm_storel_epi64((__m128i*)memory, _mm_packus_epi16(shorts, shorts));
    }
#endif
    if (lanes.count == WIDTH) return store(memory, __builtin_convertvector(values, Vector<T, WIDTH * sizeof(T)>));
    for (int lane = 0; lane < lanes.count; lane++) memory[lane] = values[lane];
}

// A NaN stays a NaN.
INLINE Floats clamp(Floats x, float low, float high) {
#if defined(__AVX512F__)  // GCC would compare and blend
    return _mm512_min_ps(broadcast(high), _mm512_max_ps(broadcast(low), x));
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    return _mm256_min_ps(broadcast(high), _mm256_max_ps(broadcast(low), x));
#else
    return min(broadcast(high), max(broadcast(low), x));
#endif
}

INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
INLINE Floats with_sign_of(Floats sign, Floats size) { return Floats(Ints(size) | (Ints(sign) & ~0x7fffffff)); }

// The nearest whole number, or the even one of two. From 2^23 on, all are whole.
INLINE Floats whole(Floats x) { return with_sign_of(x, abs(x) < 0x1p23f ? abs(x) + 0x1p23f - 0x1p23f : abs(x)); }
INLINE Floats whole_below(Floats x) { return whole(x) > x ? whole(x) - 1 : whole(x); }

// Sizes compare as integers do, and that way a NaN is the largest.
INLINE Floats larger(Floats a, Floats b) { return Floats(max(Ints(a), Ints(b))); }
INLINE Floats smaller(Floats a, Floats b) { return Floats(min(Ints(a), Ints(b))); }

// A bit for each lane in which a comparison holds.
INLINE unsigned lanes_where(Ints holds) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(__m512i(holds));
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    return _mm256_movemask_ps(Floats(holds));
#else
    return sum_lanes<int>(holds & (1 << lane_numbers()));
#endif
}

// A bit for each lane in which a < b.
INLINE unsigned lanes_below(Floats a, Floats b) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
#else
    return lanes_where(a < b);
#endif
}

// A bit for each lane that is not zero.
INLINE unsigned nonzero_lanes(Floats x) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(x, Floats{}, _CMP_NEQ_UQ);
#else
    return lanes_where(x != 0);
#endif
}

INLINE Floats sqrt(Floats x) {
    UNROLL for (int lane = 0; lane < WIDTH; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

// Horner's rule, from the highest power down.
template <class... Rest>
INLINE Floats polynomial(Floats x, float first, Rest... rest) {
    Floats sum = broadcast(first);
    ((sum = sum * x + rest), ...);
    return sum;
}

constexpr float LOG_2 = 0.693359375f, LOG_2_REST = -2.12194440e-4f;  // small multiples of the first are exact

constexpr float ROUND_POWER = 12582912 + 127;  // adding it leaves the nearest integer, biased, in the lowest bits
INLINE Floats two_to_the(Floats rounded) { return Floats(Vector<unsigned>(rounded) << 23); }

// exp(x) = scale * (1 + excess), where scale is a power of two: 0 below -87.7, and inf above 88.4.
// With a `lift`, the scale is multiplied by two to that power, which moves those limits.
struct Exponential {
    Floats scale, excess;

    INLINE explicit Exponential(Floats x, Floats lift = Floats{}, float lowest = -88) {
        x = clamp(x, lowest, 89);
        const Floats shifted = x * 1.44269504f + (ROUND_POWER + lift), power = shifted - (ROUND_POWER + lift);
        const Floats r = x - power * LOG_2 - power * LOG_2_REST;
        scale = two_to_the(shifted);
        // A minimax fit for |r| <= log(2) / 2, with a relative error of 1e-8.
        excess = r + r * r * polynomial(r, 0.00138825284f, 0.00836654291f, 0.0416672005f, 0.166665435f, 0.499999982f);
    }
};

INLINE Floats exp(Floats x) {
    const Exponential parts(x);
    return parts.scale * (1 + parts.excess);
}

// Good to 3e-7, in three quarters of the time. It is for the activations, which are bound by their arithmetic.
INLINE Floats quick_exp(Floats x) {
    x = clamp(x, -88, 89);
    const Floats shifted = x * 1.44269504f + ROUND_POWER, power = shifted - ROUND_POWER;
#if defined(__FMA__) || defined(__aarch64__)  // the product is not rounded
    const Floats r = x - power * 0.693147181f;
#else
    const Floats r = x - power * LOG_2 - power * LOG_2_REST;
#endif
    return two_to_the(shifted) * polynomial(r, 0.00829032157f, 0.0418979451f, 0.166676357f, 0.499991506f, 0.999999702f, 1.f);
}

// Right out to the ends of float32, denormals included, which costs a little more.
INLINE Floats full_exp(Floats x) {
    const Exponential parts(x, x < 0 ? broadcast(32.f) : broadcast(-32.f), -104);
    return parts.scale * (1 + parts.excess) * (x < 0 ? broadcast(0x1p-32f) : broadcast(0x1p32f));
}

// For x <= 1.
INLINE Floats expm1(Floats x) {
    const Exponential parts(x);
    return parts.scale * parts.excess + (parts.scale - 1);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + quick_exp(-x)); }

// log(1 + t) is 2 atanh(t / (2 + t)), whose series is short for -1/2 <= t <= 1.
INLINE Floats log1p(Floats t) {
    const Floats s = t / (2 + t);
    return s * polynomial(s * s, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f);
}

INLINE Floats log(Floats x) {
    constexpr int ROOT_HALF = 0x3f3504f3;  // x is a power of two times a fraction between this and its inverse
    const Ints tiny = x < 0x1p-126f, bits = Ints(abs(tiny ? x * 0x1p24f : x)) - ROOT_HALF;
    const Floats fraction = Floats((bits & 0x7fffff) + ROOT_HALF);
    const Floats power = __builtin_convertvector((bits >> 23) - (tiny & 24), Floats);
    const Floats usual = log1p(fraction - 1) + power * LOG_2_REST + power * LOG_2;
    return x > 0 ? (x < INF ? usual : x) : x == 0 ? broadcast(-INF) : broadcast(__builtin_nanf(""));
}

INLINE Floats softplus(Floats x) { return max(Floats{}, x) + log1p(exp(-abs(x))); }

INLINE Floats tanh(Floats x) {
    const Floats drop = expm1(-2 * abs(x)), size = -drop / (drop + 2);
    return x < 0 ? -size : size;
}

// |x|, scaled so that exp(-x * x / 2) is 2^(-t * t), and limited to where that has become zero.
INLINE Floats bell_distance(Floats x) { return smaller(abs(x * 0.849321800f), broadcast(11.27f)); }

// exp(-x * x / 2), or zero for a NaN. The polynomials here and below are minimax fits, good to 1e-7 near the middle.
INLINE Floats bell(Floats x) {
    const Floats t = bell_distance(x), shifted = ROUND_POWER - t * t, r = (ROUND_POWER - shifted) - t * t;
    return two_to_the(shifted) * polynomial(r, 0.0013264739f, 0.00967151672f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.f);
}

// The normal distribution function, or 0 or 1 for a NaN.
INLINE Floats normal_cdf(Floats x) {
    const Floats t = bell_distance(x), above = polynomial(t, 0.338759899f, 2.11232209f, 5.58591652f, 6.78537226f);
    const Floats tail = bell(x) * (above / polynomial(t, 1.f, 6.22764921f, 17.2910099f, 23.9206142f, 13.5707455f));
    return x < 0 ? tail : 1 - tail;
}

}  // namespace ISA
