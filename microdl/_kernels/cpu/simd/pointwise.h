// Functions of each element alone, applied to one tile of some arrays.
#pragma once
#include "dispatch.h"

constexpr int OPERANDS = 5;

// Operand 0 is written. Steps are in bytes; along a row they are one float, or 0 for an input that is broadcast.
struct Tile {
    char* data[OPERANDS];
    Index row_step[OPERANDS], column_step[OPERANDS];
    Index rows, columns;
    float options[8];
    unsigned keys[2];
};

using TileFunction = void (*)(const Tile*);

struct Map {
    const char* name;  // null at the end of the list
    int inputs;
    float cycles;  // for one element, roughly
    bool keeps_denormals;
    TileFunction function;
};

struct PointwiseKernels {
    const Map* maps;
    TileFunction where;
    TileFunction dropout;  // operand 2 is no array: its "address" is the element's index
    TileFunction sgd, adam;
};

DECLARE_KERNELS(PointwiseKernels, pointwise_kernels)
