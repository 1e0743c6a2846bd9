// Winograd's transforms along one axis. All steps are in bytes.
#pragma once
#include "dispatch.h"

constexpr int MAX_POINTS = 8;

// One side of a sweep: a line's elements are `step` apart, and lines lie on a grid. Channels are adjacent.
struct Lines {
    char* data;
    Index step, outer_step, inner_step;
};

// A vector of results that are small beside the largest products of their tiles. See review.pyx.
struct Doubt {
    float* results;  // already stored
    const float* limits;  // below which each is faint
    int lanes;
    unsigned faint, lost;  // a bit for each lane
    bool is_faint;  // whether most are
};

struct Judge {
    float faint, lost;  // as shares of that product
    bool suspects;  // whether it wants the largest peak that has a faint result
    void (*hear)(void* hearer, const Doubt*);
    void* hearer;
};

// Applies a transform to every channel of outer x inner lines. Of a line of plain values only the elements in
// [first, last) exist: the others read as zero and are not written. Lines of points are whole, in whole vectors.
struct Sweep {
    Lines values, points;
    Index outer, inner, channels, first, last;
    const float* bias;  // for each channel, added by `contract`; may be null
    // The first sweep of a contraction raises the `peaks` (tile, channel) to the size of the points. The last one has
    // a `judge`, which compares its results with them, and `tile_lines` inner lines for each tile. Others have neither.
    float* peaks;
    const Judge* judge;
    Index tile_lines;
    unsigned long long sampled;  // a bit for each outer line whose points count toward the peaks
};

// F(m, r) makes m outputs of a filter with r taps from n = m + r - 1 products, one at each of n points.
// Sizes that are not compiled are null.
struct Transforms {
    // [n]: from n inputs to points.
    void (*interpolate[MAX_POINTS + 1])(const Sweep*);
    // [n][k]: from k taps, or k upstream gradients, to points.
    void (*evaluate[MAX_POINTS + 1][MAX_POINTS + 1])(const Sweep*);
    // [n][k]: its transpose, from points to k outputs or k taps' gradients. With a judge, it returns
    // infinity if any peak is NaN or may overflow, and otherwise what the judge `suspects`, or zero.
    float (*contract[MAX_POINTS + 1][MAX_POINTS + 1])(const Sweep*);

    bool (*is_blank)(const float* values, Index count);  // whether all are zero
};

DECLARE_KERNELS(Transforms, transforms)
