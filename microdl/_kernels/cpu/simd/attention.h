// The steps of attention that are not matrix products. A tile has a lane for each query, so no sum crosses lanes.
#pragma once
#include "dispatch.h"

constexpr Index QUERY_PITCH = 80;  // floats from one row of a tile to the next: the widest panel of any product

// One value for each query.
struct Running {
    float peak[QUERY_PITCH];  // the largest score so far
    float total[QUERY_PITCH];  // the sum of exp(score - peak)
    float factor[QUERY_PITCH];  // each step says what
};

struct AttentionKernels {
    // Multiplies each query's lane by its factor.
    void (*scale)(float* tile, Index rows, Index queries, const Running*);
    // Hides from the query in lane j the keys in the rows after `diagonal` + j.
    void (*hide)(float* scores, Index keys, Index queries, Index diagonal);
    // Takes in more scores, and leaves exp(score - peak). The factor is what earlier ones have shrunk by.
    void (*exponentiate)(float* scores, Index keys, Index queries, Running*);
    // Sets the factor to the sum down each lane of left * right.
    void (*dot)(const float* left, const float* right, Index rows, Index queries, Running*);
    // Turns scores into shares, and the shares' gradients into the unscaled scores'. The factor is gradient . result.
    void (*differentiate)(float* scores, float* gradients, Index keys, Index queries, const Running*, float scale);
};

DECLARE_KERNELS(AttentionKernels, attention_kernels)
