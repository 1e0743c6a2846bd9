// Conversions to and from float32, rounding to the nearest even.
#pragma once
#include "dispatch.h"

using Conversion = void (*)(const char* source, char* target, Index count);

struct Cast {
    const char *source, *target;  // NumPy's names. The list ends with a null one.
    Conversion convert;
};

struct CastKernels {
    const Cast* casts;
};

DECLARE_KERNELS(CastKernels, cast_kernels)
