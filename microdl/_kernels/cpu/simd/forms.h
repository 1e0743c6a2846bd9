// float32 products on Intel's matrix unit, which multiplies bfloat16s. A float32 is exactly the sum of three of those:
// round, subtract, repeat. A form is a number of such pieces.
//
// Two terms share a 32-bit word: those of the first half of a run are paired with those of the second. A rounded b is
// (piece, pair, column), and a rounded a is (tile of rows, piece, tile of pairs, row, pair). After each comes a word
// for each column or row, which is not zero if the form cannot hold it.
#pragma once
#include "product.h"

constexpr int TILE = 16;  // the rows of one of the unit's registers, and the words in each

// What goes with a Product. Its float32 operands stay at hand, for the rows that the form cannot hold.
struct Rounded {
    char *a, *b;
    char* spare;  // as large as a rounded b, for `round_a`
    const Kernels* plain;
    Prefetch* prefetch;
};

struct FormKernels {
    void (*round_a)(const Product*, const Rounded*);
    void (*round_b)(const Product*, const Rounded*);
    void (*multiply)(const Product*, const Rounded*);
    void (*engage)(int on);  // a task that multiplies begins and ends with this
};

// For one, two and three pieces. The real ones are null where they are not compiled.
struct Forms {
    FormKernels real[3], modelled[3];
};

DECLARE_KERNELS(Forms, forms)
