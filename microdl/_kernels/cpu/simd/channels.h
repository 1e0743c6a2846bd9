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
    float options[2];  // of the gate
};

using StretchFunction = void (*)(const Stretch*);

// Backward through an activation, the gate, and the norm before it. There g stands for the gradient between them.
struct Gate {
    const char* name;
    StretchFunction gradient_sums;  // sums g, and g * (x - MEAN). A costly gate also writes g to `out`.
    StretchFunction gradient;
    bool is_costly;
};

struct ChannelKernels {
    StretchFunction total;  // sums x
    StretchFunction moments;  // sums x - MEAN, and its square
    StretchFunction normalize;
    const Gate* gates;  // the first is no activation at all, and the last has no name
};

DECLARE_KERNELS(ChannelKernels, channel_kernels)
