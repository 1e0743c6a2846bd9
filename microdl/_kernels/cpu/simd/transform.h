// Winograd's transforms along one axis. All steps are in bytes.
#pragma once
#include "dispatch.h"

constexpr int MAX_POINTS = 8;

// One side of a sweep: a line's elements are `step` apart, and lines lie on a grid. Channels are adjacent.
struct Lines {
    char* data;
    Index step, outer_step, inner_step;
};

// Applies a transform to every channel of outer x inner lines. Of a line of plain values only the elements in
// [first, last) exist: the others read as zero and are not written. Lines of points are whole, in whole vectors.
struct Sweep {
    Lines values, points;
    Index outer, inner, channels, first, last;
    const float* bias;  // for each channel, added by `contract`; may be null
};

// F(m, r) makes m outputs of a filter with r taps from n = m + r - 1 products, one at each of n points.
// Sizes that are not compiled are null.
struct Transforms {
    // [n]: from n inputs to points.
    void (*interpolate[MAX_POINTS + 1])(const Sweep*);
    // [n][k]: from k taps, or k upstream gradients, to points.
    void (*evaluate[MAX_POINTS + 1][MAX_POINTS + 1])(const Sweep*);
    // [n][k]: its transpose, from points to k outputs or k taps' gradients. Returns whether they are all finite.
    bool (*contract[MAX_POINTS + 1][MAX_POINTS + 1])(const Sweep*);
};

DECLARE_KERNELS(Transforms, transforms)
