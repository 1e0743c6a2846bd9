// Vectors of the width being compiled for. setup.py defines ISA (a namespace) and VECTOR_BYTES.
//
// Keep all code inside `namespace ISA` and away from the standard library's templates: the linker keeps one copy of
// each inline function, and might keep the AVX-512 one.
#pragma once
#include "dispatch.h"
#if defined(__AVX2__)
#pragma GCC diagnostic push
#if !defined(__clang__)  // GCC 12 warns, at length, of its own intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace ISA {

#if VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
    typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = VECTOR_BYTES>
using Vector = typename VectorOf<T, Bytes>::type;
template <class T>
constexpr int LANES = VECTOR_BYTES / sizeof(T);

template <class T>
INLINE T min(T a, T b) { return a < b ? a : b; }

template <class T>
INLINE T max(T a, T b) { return a > b ? a : b; }

template <class T>
INLINE Vector<T> broadcast(T value) { return value - Vector<T>{}; }

template <class T, int Bytes = VECTOR_BYTES>
INLINE Vector<T, Bytes> load(const T* source) {
    Vector<T, Bytes> vector;
    __builtin_memcpy(&vector, source, Bytes);
    return vector;
}

template <class T, class V>
INLINE void store(T* target, V vector) { __builtin_memcpy(target, &vector, sizeof vector); }

// The first `count` lanes, 0 <= count <= LANES, and zeros in the rest. Memory past them is not touched.
template <class T>
INLINE Vector<T> load_first(const T* source, int count) {
    [[maybe_unused]] const int words = count * int(sizeof(T)) / 4;
#if defined(__AVX512F__)
    return Vector<T>(_mm512_maskz_loadu_epi32((1u << words) - 1, source));
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    return Vector<T>(_mm256_maskload_ps((const float*)source, __m256i(Vector<int>{0, 1, 2, 3, 4, 5, 6, 7} < words)));
#else
    Vector<T> vector{};
    UNROLL for (int lane = 0; lane < LANES<T>; lane++)
        if (lane < count) vector[lane] = source[lane];
    return vector;
#endif
}

// Stores the first `count` lanes, 0 <= count <= LANES.
template <class T>
INLINE void store_first(T* target, Vector<T> vector, int count) {
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi32(target, (1u << (count * sizeof(T) / 4)) - 1, __m512i(vector));
#else  // in pieces, because AVX2's masked store is very slow on AMD
    T lanes[LANES<T>];
    store(lanes, vector);
    int done = 0;
    UNROLL for (int piece = LANES<T>; piece > 0; piece /= 2)
        if (count & piece) __builtin_memcpy(target + done, lanes + done, piece * sizeof(T)), done += piece;
#endif
}

// SHUFFLE takes lanes of two vectors by constant indices, and permute those of one by a vector of indices.
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
template <class V, class Indices>
INLINE V permute(V vector, Indices indices) {
    V result;
    UNROLL for (unsigned lane = 0; lane < sizeof(V) / sizeof(vector[0]); lane++) result[lane] = vector[indices[lane]];
    return result;
}
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
template <class V, class Indices>
INLINE V permute(V vector, Indices indices) { return __builtin_shuffle(vector, indices); }
#endif

// Joins the lanes into one, by halves.
template <class T, int Bytes = VECTOR_BYTES, class Join>
INLINE T fold_lanes(Vector<T, Bytes> vector, Join join) {
    if constexpr (Bytes == 2 * sizeof(T)) {
        return join(T(vector[0]), T(vector[1]));
    } else {
        Vector<T, Bytes / 2> halves[2];
        __builtin_memcpy(halves, &vector, Bytes);
        return fold_lanes<T, Bytes / 2>(join(halves[0], halves[1]), join);
    }
}

template <class T>
INLINE T sum_lanes(Vector<T> vector) { return fold_lanes<T>(vector, [](auto a, auto b) LAMBDA { return a + b; }); }

template <class T>
INLINE T largest_lane(Vector<T> vector) { return fold_lanes<T>(vector, [](auto a, auto b) LAMBDA { return max(a, b); }); }

}  // namespace ISA
