// Intel's matrix unit, AMX: eight registers of 16 rows by 64 bytes. The model does what the instructions do, so that
// any machine can test the code that uses them.
#pragma once
#include "floats.h"
#include "forms.h"

#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 13)  // older toolchains lack the instructions
#define HAS_TILES 1
#endif

namespace ISA {
namespace {

#if HAS_TILES
struct Tiles {
    static void engage(int on) {
        struct alignas(64) Shapes {
            unsigned char palette, unused[15];
            unsigned short row_bytes[16];
            unsigned char rows[16];
        };
        static constexpr Shapes SHAPES = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
        if (on) asm volatile("ldtilecfg %0" : : "m"(SHAPES));  // other code on this thread may have changed them
        else asm volatile("tilerelease");
    }
    template <int T>
    INLINE void zero() { asm volatile("tilezero %%tmm%c0" : : "i"(T)); }
    template <int T>
    INLINE void load(const void* source, Index pitch) {
        asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(T), "r"(source), "r"(pitch) : "memory");
    }
    template <int T>
    INLINE void store(float* target, Index pitch) {
        asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(T), "r"(target), "r"(pitch) : "memory");
    }
    template <int C, int A, int B>
    INLINE void add_product() { asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B)); }
};
#endif

struct ModelTiles {
    unsigned words[8][TILE][TILE];

    static void engage(int) {}
    template <int T>
    INLINE void zero() { __builtin_memset(words[T], 0, sizeof words[T]); }
    template <int T>
    INLINE void load(const void* source, Index pitch) {
        for (int row = 0; row < TILE; row++) __builtin_memcpy(words[T][row], (const char*)source + row * pitch, 64);
    }
    template <int T>
    INLINE void store(float* target, Index pitch) {
        for (int row = 0; row < TILE; row++) __builtin_memcpy((char*)target + row * pitch, words[T][row], 64);
    }
    template <int C, int A, int B>
    INLINE void add_product() { add_product(C, A, B); }

    // Each word is two bfloat16s. The low halves' products and the high halves' are summed apart, and then added to c.
    // Denormals count as zero, as they do in every task.
    __attribute__((noinline)) void add_product(int c, int a, int b) {
        for (int row = 0; row < TILE; row++)
            for (int column = 0; column < TILE; column += WIDTH) {
                Floats low{}, high{};
                for (int pair = 0; pair < TILE; pair++) {
                    const auto left = broadcast(words[a][row][pair]), right = ISA::load(words[b][pair] + column);
                    low += Floats(left << 16) * Floats(right << 16);
                    high += Floats(left & 0xffff0000) * Floats(right & 0xffff0000);
                }
                unsigned* const sums = words[c][row] + column;
                ISA::store(sums, Floats(ISA::load(sums)) + (low + high));
            }
    }
};

}  // namespace
}  // namespace ISA
