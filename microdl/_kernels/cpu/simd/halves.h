// Conversions between float32 and the two 16-bit floats, rounding to the nearest even.
#pragma once
#include "dispatch.h"

using Conversion = void (*)(const char* source, char* target, Index count);

struct HalfKernels {
    Conversion narrow[2], widen[2];  // for float16, then for bfloat16
};

DECLARE_KERNELS(HalfKernels, half_kernels)
