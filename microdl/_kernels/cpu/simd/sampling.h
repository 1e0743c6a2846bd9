// Reading an image at the points of a grid. Each point has a few taps along each axis, as in _ops/warping.py.
#pragma once
#include "dispatch.h"

enum { NEAREST = 1, BILINEAR = 2, BICUBIC = 4 };  // the modes, by their taps along an axis
enum { ZEROS, BORDER, REFLECTION };

// Some points of one image.
struct Samples {
    const float *image, *grid;  // (*space, channels), of fewer than 2^31 elements, and (points, rank)
    float* values;  // (points, channels): the result, or its gradient
    double* image_grad;  // added to, or null
    float* grid_grad;  // or null
    Index points, channels;
    int sizes[3], steps[3];  // of the axes in the grid's order: x, y, z
    int rank, taps, padding;
    bool aligned;
};

struct SamplingKernels {
    void (*forward)(const Samples*), (*backward)(const Samples*);
};

DECLARE_KERNELS(SamplingKernels, sampling_kernels)
