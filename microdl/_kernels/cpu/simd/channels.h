// Passes over dense channels-last data in which each channel has coefficients or sums of its own.
#pragma once
#include "dispatch.h"

// The result is (x - MEAN) * SCALE + SHIFT, and the input's gradient is g * SCALE + (x - MEAN) * SLOPE + OFFSET.
enum Coefficient { MEAN, SCALE, SHIFT, SLOPE, OFFSET, COEFFICIENTS };

// A row is `period` elements: a whole number of pixels, so that few channels still fill the vectors.
struct Stretch {
    const float *x, *g;
    float* out;
    const float* coefficients;  // (COEFFICIENTS, period)
    float* sums;  // (2, period), added to
    Index count, period;  // the last row may be short
    bool gated;  // if so, g counts only where low < result < high: the backward of a ReLU that followed
    float low, high;
};

using StretchFunction = void (*)(const Stretch*);

struct ChannelKernels {
    StretchFunction total;  // sums x
    StretchFunction moments;  // sums x - MEAN, and its square
    StretchFunction normalize;
    StretchFunction gradient_sums;  // sums g, and g * (x - MEAN)
    StretchFunction gradient;
};

DECLARE_KERNELS(ChannelKernels, channel_kernels)
