// The micro-kernels behind every matrix product and convolution. All offsets and steps are in bytes.
#pragma once
#include "dispatch.h"

// Where a row or a run starts in `a`, and where it starts in the other matrix that it belongs to.
struct Offsets {
    Index a, other;
};

// Memory that will be needed soon. A micro-kernel prefetches it bit by bit, between its own arithmetic.
struct Ahead {
    const char *next, *end;
};

struct Prefetch {
    Ahead *ahead, *stop;  // `ahead` moves on
    Index pace;  // bytes to prefetch for each 64 multiply-adds of vectors
};

// c = a b + bias, or c += a b, for one narrow panel of columns.
//
// Rows may lie anywhere, and the sum is made of equally long runs that may lie anywhere. That is what lets a
// convolution be a product without being unfolded.
struct Product {
    const char *a, *b, *bias;  // bias may be null
    char* c;
    const Offsets* rows;  // in a and c
    const Offsets* runs;  // in a and b
    Index row_count, run_count, run_length, columns;
    Index a_step, b_step;  // from one term of a run to the next
    bool accumulate;
    Ahead* ahead;
    int ahead_count;
};

// A matrix with any strides.
struct Matrix {
    char* data;
    Index row_step, column_step;
};

struct Kernels {
    int lanes;  // elements in a vector
    int panel, widest;  // the best number of columns for `multiply` and `lanewise`, and the most that they take

    // The columns of b and c are adjacent, and b can be read up to a whole vector.
    void (*multiply)(const Product*);
    // The same, but each column has an `a` of its own, lying next to the last one's.
    void (*lanewise)(const Product*);
    // For few columns. The terms of a run are adjacent in a and in b, and b_step leads from column to column.
    void (*dot)(const Product*);

    // target = source, or target += source.
    void (*copy)(const Matrix* source, const Matrix* target, Index rows, Index columns, bool accumulate);
    // target[row, column] = source[row, picks[column]], for whole vectors of adjacent columns whose picks ascend.
    // The source has no gaps.
    void (*pick)(const Matrix* source, const Matrix* target, Index rows, const int* picks, Index columns);
};

DECLARE_KERNELS(Kernels, float_kernels)
DECLARE_KERNELS(Kernels, double_kernels)
