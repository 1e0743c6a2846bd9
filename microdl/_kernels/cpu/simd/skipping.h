// The micro-kernel for an `a` with many zeros, as after a ReLU. It takes one row at a time, and only the terms that count.
#pragma once
#include "matrices.h"

using Terms = unsigned long long;  // a bit for each
enum { PIECE = 64 };  // the most terms in one call: a bit for each fits a word, and their b the first-level cache

// Some of the terms of a panel. `a`'s terms are adjacent, and b has no gaps between its rows of whole vectors.
struct Piece {
    Panel panel;
    Terms* terms;  // (rows,): those that are not zero
    float* sums;  // (rows, whole vectors): carried from one piece of a sum to the next
    bool is_marked;  // whether an earlier panel has filled in `terms`
    bool is_first, is_last;  // the first starts from zero. The last writes c rather than `sums`.
};

struct SkippingKernels {
    int widest;  // the most columns
    double densest;  // the share of nonzeros in `a` up to which it beats the plain micro-kernel
    void (*multiply)(Piece*);
};

DECLARE_KERNELS(SkippingKernels, skipping_kernels)
