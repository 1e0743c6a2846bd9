// The CPU's elementwise formulas and their gradients, for float32 and the 16-bit types.
// The launcher defines CASES as `CASE(number, name)` for each of them.
#include "common.cuh"
#include "strided.cuh"

namespace formulas {

using Floats = float;
constexpr Floats ZERO = 0;
#define INLINE __device__ inline
#define FORMULA(name, first, second, value) \
    INLINE Floats name##_of(Floats first, [[maybe_unused]] Floats second, [[maybe_unused]] float a, \
                            [[maybe_unused]] float b) { return value; }

// As in simd/floats.h, a NaN stays a NaN.
INLINE Floats max(Floats low, Floats x) { return low > x ? low : x; }
INLINE Floats clamp(Floats x, float low, float high) { return x > high ? high : max(low, x); }
INLINE Floats abs(Floats x) { return fabsf(x); }
INLINE Floats full_exp(Floats x) { return expf(x); }
INLINE Floats quick_exp(Floats x) { return expf(x); }
INLINE Floats sigmoid(Floats x) { return 1 / (1 + expf(-x)); }
INLINE Floats softplus(Floats x) { return max(0, x) + log1pf(expf(-abs(x))); }
INLINE Floats bell(Floats x) { return expf(-0.5f * x * x); }
INLINE Floats normal_cdf(Floats x) { return 0.5f * erfcf(-0.707106781f * x); }
INLINE Floats sine(Floats x, double shift) { return shift ? cosf(x) : sinf(x); }
INLINE Floats power(Floats x, Floats y) { return y == 2 ? x * x : y == 1 ? x : powf(x, y); }
INLINE Floats angle(Floats y, Floats x) { return atan2f(y, x); }
INLINE Floats error_function(Floats x) { return erff(x); }
INLINE Floats modulo(Floats x, Floats y) {
    const Floats rest = fmodf(x, y);
    return rest == 0 ? copysignf(0, y) : (rest < 0) == (y < 0) ? rest : rest + y;
}

#include "../cpu/simd/formulas.h"

}  // namespace formulas

constexpr int BATCH = 4;  // elements for each thread, whose loads are all under way at once

// result = formula(x, y, a, b). For an operand that is null, its number stands.
KERNEL map(int formula, STRIDED Stored* result, OPTIONAL STRIDED const Stored* x, OPTIONAL STRIDED const Stored* y,
           double x_number, double y_number, double a, double b, Index size, Strided strided) {
    const Index first = Index(blockIdx.x) * BATCH * THREADS + threadIdx.x;
    Index destinations[BATCH];
    float xs[BATCH], ys[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
        const Offsets offsets = strided.locate(first + i * THREADS);
        const bool inside = first + i * THREADS < size;
        destinations[i] = offsets.at[0];
        xs[i] = x && inside ? float(x[offsets.at[1]]) : float(x_number);
        ys[i] = y && inside ? float(y[offsets.at[2]]) : float(y_number);
    }
#define CASE(number, name)                                                \
    case number:                                                          \
        _Pragma("unroll") for (int i = 0; i < BATCH; ++i)                 \
            xs[i] = formulas::name##_of(xs[i], ys[i], float(a), float(b)); \
        break;
    switch (formula) { CASES }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
        if (first + i * THREADS < size) result[destinations[i]] = Stored(xs[i]);
}
