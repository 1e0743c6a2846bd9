// The first NaN of a line, or else its first largest element. With a sign of -1, the smallest.
#pragma once
#include "dispatch.h"

struct LineKernels {
    float (*along)(const float* line, Index length, float sign);
    Index (*position_of)(const float* line, Index length, float value);  // of what `along` found
    // Of source[position * step + line], for a few adjacent lines.
    void (*across)(const float* source, int length, Index step, Index lines, float sign, float* values, int* positions);
};

DECLARE_KERNELS(LineKernels, line_kernels)
