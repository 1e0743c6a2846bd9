#include "attention.h"

#include "floats.h"

namespace ISA {
namespace {

// Calls body(offset) for the vector at `lane` of each row. Lanes past the last query hold anything, and stay apart.
template <class Body>
INLINE void each_row(Index rows, Index lane, Body body) {
    _Pragma("GCC unroll 2") for (Index row = 0; row < rows; row++) body(row * QUERY_PITCH + lane);
}

// What to take off the scores. A query that has seen no key has a peak of -inf, and must get zeros rather than NaN.
INLINE Floats level_of(Floats peak) { return peak == -INF ? Floats{} : peak; }

void scale(float* tile, Index rows, Index queries, const Running* running) {
    for (Index lane = 0; lane < queries; lane += WIDTH) {
        const Floats factor = load(running->factor + lane);
        each_row(rows, lane, [&](Index at) LAMBDA { store(tile + at, load(tile + at) * factor); });
    }
}

void hide(float* scores, Index keys, Index queries, Index diagonal) {
    for (Index lane = 0; lane < queries; lane += WIDTH)
        for (Index key = max<Index>(diagonal + lane + 1, 0); key < keys; key++) {
            float* const row = scores + key * QUERY_PITCH + lane;
            store(row, lane_numbers() < int(key - diagonal - lane) ? broadcast(-INF) : load(row));
        }
}

void exponentiate(float* scores, Index keys, Index queries, Running* running) {
    for (Index lane = 0; lane < queries; lane += WIDTH) {
        const Floats before = load(running->peak + lane);
        Floats peak = before, total{};
        each_row(keys, lane, [&](Index at) LAMBDA { peak = max(load(scores + at), peak); });
        const Floats level = level_of(peak), factor = exp(before - level);
        each_row(keys, lane, [&](Index at) LAMBDA {
            const Floats power = exp(load(scores + at) - level);
            store(scores + at, power), total += power;
        });
        store(running->peak + lane, peak), store(running->factor + lane, factor);
        store(running->total + lane, load(running->total + lane) * factor + total);
    }
}

void dot(const float* left, const float* right, Index rows, Index queries, Running* running) {
    for (Index lane = 0; lane < queries; lane += WIDTH) {
        Floats sum{};
        each_row(rows, lane, [&](Index at) LAMBDA { sum += load(left + at) * load(right + at); });
        store(running->factor + lane, sum);
    }
}

void differentiate(float* scores, float* gradients, Index keys, Index queries, const Running* running, float scale) {
    for (Index lane = 0; lane < queries; lane += WIDTH) {
        const Floats level = level_of(load(running->peak + lane)), mean = load(running->factor + lane);
        const Floats total = load(running->total + lane), inverse = total == 0 ? Floats{} : 1 / total;
        each_row(keys, lane, [&](Index at) LAMBDA {
            const Floats share = exp(load(scores + at) - level) * inverse;
            store(scores + at, share), store(gradients + at, share * (load(gradients + at) - mean) * scale);
        });
    }
}

}  // namespace

const AttentionKernels attention_kernels = {scale, hide, exponentiate, dot, differentiate};

}  // namespace ISA
