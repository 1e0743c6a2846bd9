// The micro-kernel for plain matrices. Having no tables to read, it spends fewer instructions on a term than product.h's.
#pragma once
#include "product.h"

// c = a b + bias, or c += a b, for one narrow panel of columns.
struct Panel {
    Matrix a, b, c;  // a's rows or its columns are adjacent; the others' columns are, and b has whole vectors of them
    const char* bias;  // may be null
    Index rows, depth, columns;
    bool accumulate;
    bool bypass;  // write c past the cache; it must then be whole, aligned vectors
    Prefetch prefetch;
};

struct MatmulKernels {
    void (*multiply)(Panel*);
    void (*fence)();  // a thread calls this after its last product with `bypass`
};

DECLARE_KERNELS(MatmulKernels, matmul_kernels)
