// Cheaper multiplications: a float32 product whose operands are first rounded to 16 bits, in one of several forms.
//
// Two terms share a 32-bit word: those of the first half of a run are paired with those of the second. A rounded b is
// (piece, pair, column) and then each column's unit. A rounded a is (band of rows, piece, chunk of pairs, row, pair)
// and then each row's unit, so that a micro-kernel reads both in order.
#pragma once
#include "product.h"

// What goes with a Product. Its float32 operands stay at hand, for the rows that a form cannot do well.
struct Rounded {
    char *a, *b;
    char* spare;  // as large as a rounded b, for `round_a`
    const Kernels* plain;
    Prefetch* prefetch;
    float gain;  // by how much later steps will multiply the error
    bool may_be_masked;  // whether a zero in b must keep an outlier in a from its column
};

struct FormKernels {
    int pieces;  // of each element
    int band, chunk;  // the rows and the pairs that go together; columns also take up room in chunks
    void (*round_a)(const Product*, const Rounded*);
    void (*round_b)(const Product*, const Rounded*);
    void (*multiply)(const Product*, const Rounded*);
    void (*engage)(int on);  // unless it is null, a task that multiplies begins and ends with this
};

// Those that the compiler cannot build are null.
struct Forms {
    FormKernels integers, vnni;
    FormKernels pieces[3], modelled_pieces[3];
};

DECLARE_KERNELS(Forms, forms)
