// Functions of each whole row of a dense matrix: sums, softmax and layer norm.
#pragma once
#include "dispatch.h"

constexpr int ABREAST = 128;

struct Rows {
    const float *x, *g;  // (rows, columns); the softmaxes' backward gets their result as x
    float* out;
    Index rows, columns;
    bool abreast;  // for the softmaxes: whether the matrices lie as (columns, ABREAST) instead

    // For layer norm.
    const float *weight, *bias;  // (columns,) or null
    double *mean, *variance;  // (rows,)
    float* sums;  // (2, columns): the gradients of weight and bias, added to
    double eps;
};

using RowsFunction = void (*)(const Rows*);

struct RowKernels {
    RowsFunction total;  // of x, or of x * g; out is (rows,)
    RowsFunction softmax, softmax_backward, log_softmax, log_softmax_backward, layer_norm, layer_norm_backward;
};

DECLARE_KERNELS(RowKernels, row_kernels)
