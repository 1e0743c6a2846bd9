// The micro-kernel of depthwise convolution in float32. All offsets and steps are in bytes.
#pragma once
#include "product.h"

constexpr int MOST_TAPS = 7, MOST_STRIDE = 2;  // along the width

// target[pixel, channel] = bias[channel] + the sum over lines and taps of
//     source[line, pixel * stride + tap, channel] * filters[line, tap, channel]
// or the filters' gradient, which is added to them. A line is a row of the kernel.
struct Strand {
    const char* source;
    char *target, *filters;
    const float* bias;  // or null
    const Offsets* lines;  // in the source and the filters
    Index line_count, pixels, channels;  // the channels fill a vector at least
    Index first, last;  // the source's columns in [first, last) exist, and the others are padding
    Index source_step, target_step, tap_step;
    Ahead* ahead;  // a stretch of the source, and one of the target
};

using Slide = void (*)(const Strand*);

struct Slides {
    Slide by_shape[2][MOST_STRIDE][MOST_TAPS];  // [for the filters' gradient][stride - 1][taps - 1]
};

DECLARE_KERNELS(Slides, slides)
