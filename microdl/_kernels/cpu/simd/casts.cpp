#include "casts.h"

#include "floats.h"

namespace ISA {
namespace {

// Each number's bits lie in a lane of their own.
using Bits = Vector<unsigned>;
[[maybe_unused]] constexpr unsigned REBIAS = (127 - 15) << 23, INFINITE = 0x7f800000;

// Drops the lowest bits, rounding to the nearest even. A carry runs on into the exponent, as it should.
INLINE Bits rounded(Bits bits, int dropped) {
    return (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
}

#if defined(__F16C__) && VECTOR_BYTES == 32
INLINE Bits to_float16(Bits bits) { return Bits(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(Floats(bits), 0))); }

INLINE Bits from_float16(Bits bits) {
    unsigned short halves[WIDTH];
    store_integers(halves, Ints(bits), Whole{});
    return Bits(_mm256_cvtph_ps(__m128i(load<unsigned short, 16>(halves))));
}
#else
INLINE Bits to_float16(Bits bits) {
    const Floats size = abs(Floats(bits));
    const Bits denormal = Bits(size + 0.5f) - Bits(broadcast(0.5f));  // the sum's last bit is worth float16's least
    const Bits finite = size < 0x1p-14f ? denormal : min(rounded(Bits(size) - REBIAS, 13), broadcast(0x7c00u));
    return (size == size ? finite : broadcast(0x7e00u)) | (bits >> 16 & 0x8000);
}

INLINE Bits from_float16(Bits bits) {
    const Bits size = bits & 0x7fff, normal = (size << 13) + REBIAS;
    const Bits denormal = Bits(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    return (Ints(size) < 0x400 ? denormal : Ints(size) < 0x7c00 ? normal : normal | INFINITE) | (bits & 0x8000) << 16;
}
#endif

INLINE Bits to_bfloat16(Bits bits) {
    return Ints(abs(Floats(bits))) > int(INFINITE) ? bits >> 16 | 0x40 : rounded(bits, 16);  // a NaN stays one
}

INLINE Bits from_bfloat16(Bits bits) { return bits << 16; }

template <class Source, class Target, Bits formula(Bits)>
void convert(const char* source, char* target, Index count) {
    each_vector(count, [&](Index at, auto lanes) LAMBDA {
        const Ints bits = load_integers((const Source*)source + at, lanes);
        store_integers((Target*)target + at, Ints(formula(Bits(bits))), lanes);
    });
}

template <class Source, class Target>
void plainly(const char* source, char* target, Index count) {
    for (Index at = 0; at < count; at++) ((Target*)target)[at] = ((const Source*)source)[at];
}

void from_bool(const char* source, char* target, Index count) {
    for (Index at = 0; at < count; at++) ((float*)target)[at] = source[at] != 0;
}

constexpr Cast CASTS[] = {
    {"float32", "float16", convert<int, unsigned short, to_float16>},
    {"float16", "float32", convert<unsigned short, int, from_float16>},
    {"float32", "bfloat16", convert<int, unsigned short, to_bfloat16>},
    {"bfloat16", "float32", convert<unsigned short, int, from_bfloat16>},
    {"float32", "float64", plainly<float, double>},
    {"float64", "float32", plainly<double, float>},
    {"uint8", "float32", plainly<unsigned char, float>},
    {"bool", "float32", from_bool},
    {},
};

}  // namespace

const CastKernels cast_kernels = {CASTS};

}  // namespace ISA
