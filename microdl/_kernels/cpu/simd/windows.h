// Pooling and resampling of dense channels-last data: each pixel of the result reads a few pixels of the source.
#pragma once
#include "dispatch.h"

constexpr int LONGEST_SUM = 64;  // terms that are added up in float32

// A table of _kernels/axis_maps.py.
struct AxisTable {
    const Index *starts, *sources, *taps;
    const double* weights;
    Index width;
};

// A row of the source that a row of the result reads, with its share of the weight and of the tap number.
struct SourceRow {
    Index offset;  // in elements
    float weight;
    int tap;
};

// The pixels from `first` up to `stop` in one row of the result. Every pixel reads the same source rows.
struct Line {
    const float* source;
    float* result;
    void* taps;  // bytes, or ints if `wide`; beside the result for `maximum`, and beside the source for `spread`
    bool wide;
    bool is_long;  // whether a window may have too many terms to add up in float32
    const SourceRow* rows;
    Index row_count, first, stop, channels;
    AxisTable across;
};

using LineFunction = void (*)(const Line*);

struct WindowKernels {
    LineFunction weighted_sum;
    LineFunction maximum;
    LineFunction spread;  // the transpose of `maximum`: sums the sources whose winning tap was this pixel
};

DECLARE_KERNELS(WindowKernels, window_kernels)
