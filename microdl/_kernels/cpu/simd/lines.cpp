#include "lines.h"

#include "floats.h"

namespace ISA {
namespace {

float along(const float* line, Index length, float sign) {
    Floats peaks = broadcast(-INF), sizes{};
    each_vector(length, [&](Index position, auto lanes) LAMBDA {
        const Floats x = lanes.filled(sign * lanes.get(line + position), -INF);
        peaks = max(peaks, x), sizes = larger(sizes, abs(x));
    });
    return lanes_where(sizes != sizes) ? __builtin_nanf("") : sign * largest_lane<float>(peaks);
}

Index position_of(const float* line, Index length, float value) {
    for (Index position = 0; position < length; position += WIDTH) {
        const Floats x = load_first(line + position, min<Index>(WIDTH, length - position));
        if (const unsigned found = lanes_where((x == value) | (x != x))) return position + __builtin_ctz(found);
    }
    return 0;
}

void across(const float* source, int length, Index step, Index lines, float sign, float* values, int* positions) {
    constexpr int ROWS = 16;  // at a time, so that each row's lines of the cache are used up while they last
    for (int first = 0; first < length; first += min(ROWS, length - first))
        each_vector(lines, [&](Index line, auto lanes) LAMBDA {
            float* where = reinterpret_cast<float*>(positions + line);
            Floats best = sign * lanes.get((first ? values : source) + line);
            Ints found = first ? Ints(lanes.get(where)) : Ints{};
            for (int position = first; position - first < min(ROWS, length - first); position++) {
                const Floats x = sign * lanes.get(source + position * step + line);
                const Ints wins = ~(x <= best) & (best == best);
                best = wins ? x : best, found = wins ? Ints{} + position : found;
            }
            lanes.put(values + line, sign * best), lanes.put(where, Floats(found));
        });
}

}  // namespace

const LineKernels line_kernels = {along, position_of, across};

}  // namespace ISA
