#include "sampling.h"

#include "floats.h"

namespace ISA {
namespace {

constexpr Floats ZERO{};
constexpr int FEW = 4;  // channels, for which a whole vector is slow
using Few = Vector<float, FEW * sizeof(float)>;

struct Sloped {  // numbers, and their derivatives by the grid's coordinate
    Floats value, slope;
};

// Keys' weight of the pixel `step` places after the one that a point has just passed.
INLINE Sloped cubic(Floats fraction, int step) {
    const float sign = step > 0 ? -1 : 1;
    const Floats distance = sign * (fraction - float(step));
    if (step == 0 || step == 1)
        return {polynomial(distance, 1.25f, -2.25f, 0.f, 1.f), sign * polynomial(distance, 3.75f, -4.5f, 0.f)};
    return {-0.75f * polynomial(distance, 1.f, -5.f, 8.f, -4.f), -0.75f * sign * polynomial(distance, 3.f, -10.f, 8.f)};
}

// What a vector of points reads along one axis.
struct Taps {
    Ints offsets[BICUBIC];  // in elements, or -1 outside the image
    Sloped weights[BICUBIC];

    void find(const Samples& all, int axis, Floats place) {
        const float size = all.sizes[axis], low = all.aligned ? 0 : -0.5f, span = size - all.aligned;
        const auto padded = [&](Sloped offset) LAMBDA {  // from the distance to the image's edge, a position in pixels
            if (all.padding == REFLECTION && span) {
                Floats rest = abs(offset.value);
                for (unsigned far = lanes_where(rest >= 2 * span); far; far &= far - 1)
                    rest[__builtin_ctz(far)] = __builtin_fmodf(rest[__builtin_ctz(far)], 2 * span);
                rest = (((offset.value < 0) & (rest > 0)) ? 2 * span - rest : rest) - span;
                offset = {span - abs(rest), rest < 0 ? offset.slope : rest > 0 ? -offset.slope : ZERO};
            }
            const Floats at = offset.value + low;
            if (all.padding == ZEROS) return Sloped{at, offset.slope};
            return Sloped{clamp(at, 0, size - 1), ((at <= 0) | (at >= size - 1)) ? ZERO : offset.slope};
        };
        const Sloped offset{(place + 1) * (span / 2), broadcast(span / 2)};
        // With four taps the padding moves each of them, not the point.
        const Sloped position = all.taps == BICUBIC ? Sloped{offset.value + low, offset.slope} : padded(offset);
        const Floats first = whole_below(position.value), fraction = position.value - first;
        for (int tap = 0; tap < all.taps; tap++) {
            Floats at = first + float(tap);
            Sloped weight{tap ? fraction : first + 1 - position.value, broadcast(2.f * tap - 1)};
            if (all.taps == NEAREST) at = whole(position.value), weight = {ZERO + 1, ZERO};
            if (all.taps == BICUBIC) at = padded({at - 1 - low, ZERO}).value, weight = cubic(fraction, tap - 1);
            const Ints is_inside = (at >= 0) & (at < size);
            offsets[tap] = __builtin_convertvector(is_inside ? at : ZERO, Ints) * all.steps[axis] | ~is_inside;
            weights[tap] = {weight.value, weight.slope * position.slope};
        }
    }
};

// The pixels that a vector of points reads: one for each choice of a tap along every axis.
struct Corners {
    static constexpr int MOST = BICUBIC * BICUBIC * BICUBIC;
    int count, points;
    int offsets[MOST][WIDTH];
    float weights[MOST][WIDTH], blank[WIDTH];  // what a sum starts from: NaN for a point that is not finite
    Floats slopes[MOST][3];

    template <bool WithSlopes>
    INLINE void find(const Samples& all, Index first) {
        Taps taps[3];
        taps[2].offsets[0] = Ints{}, taps[2].weights[0] = {ZERO + 1, ZERO};
        count = 0, points = min<Index>(WIDTH, all.points - first);
        for (int axis = 0; axis < all.rank; axis++) {
            float places[WIDTH] = {};
            for (int lane = 0; lane < points; lane++) places[lane] = all.grid[(first + lane) * all.rank + axis];
            taps[axis].find(all, axis, load(places));
        }
        Floats start{};
        for (int k = 0; k < (all.rank == 3 ? all.taps : 1); k++)
            for (int j = 0; j < all.taps; j++)
                for (int i = 0; i < all.taps; i++, count++) {
                    const Sloped &x = taps[0].weights[i], &y = taps[1].weights[j], &z = taps[2].weights[k];
                    const Ints &a = taps[0].offsets[i], &b = taps[1].offsets[j], &c = taps[2].offsets[k];
                    const Floats weight = x.value * y.value * z.value;
                    start = weight != weight ? weight : start;
                    store(weights[count], weight);
                    store(offsets[count], (((a | b | c) < 0) | (weight != weight)) ? Ints{} - 1 : a + b + c);
                    if (!WithSlopes) continue;
                    slopes[count][0] = x.slope * y.value * z.value, slopes[count][1] = x.value * y.slope * z.value;
                    slopes[count][2] = x.value * y.value * z.slope;
                }
        store(blank, start);
    }
};

// `Channels` is their number if they are few, and otherwise 0.
template <int Channels = FEW>
void forward(const Samples* shared) {
    const Samples all = *shared;
    if constexpr (Channels > 0)
        if (all.channels != Channels) return forward<Channels - 1>(shared);
    Corners corners;
    for (Index first = 0; first < all.points; first += WIDTH) {
        corners.find<false>(all, first);
        for (int lane = 0; lane < corners.points; lane++) {
            const auto blend = [&](auto total, auto get) LAMBDA {
                total += corners.blank[lane];
                for (int corner = 0; corner < corners.count; corner++)
                    if (const int offset = corners.offsets[corner][lane]; offset >= 0)
                        total += corners.weights[corner][lane] * get(all.image + offset);
                return total;
            };
            float* result = all.values + (first + lane) * all.channels;
            if constexpr (Channels > 0) {
                const Few total = blend(Few{}, [](const float* pixel) LAMBDA {
                    return Few{pixel[0], Channels > 1 ? pixel[1] : 0, Channels > 2 ? pixel[2] : 0, Channels > 3 ? pixel[3] : 0};
                });
                __builtin_memcpy(result, &total, Channels * sizeof(float));
            } else {
                each_vector(all.channels, [&](Index at, auto lanes) LAMBDA {
                    lanes.put(result + at, blend(ZERO, [&](const float* pixel) LAMBDA { return lanes.get(pixel + at); }));
                });
            }
        }
    }
}

// Adds a pixel's share of a point's gradient to its own, and returns the inner product of the two vectors.
template <int Channels>
INLINE float meet(const Samples& all, Index offset, const float* upstream, float weight) {
    const Index channels = Channels ? Channels : all.channels;
    float overlap = 0;
    if (all.image_grad)
        for (Index at = 0; at < channels; at++) all.image_grad[offset + at] += weight * upstream[at];
    if (!all.grid_grad) return 0;
    for (Index at = 0; at < Channels; at++) overlap += all.image[offset + at] * upstream[at];
    if (Channels) return overlap;
    Floats overlaps{};
    each_vector(channels, [&](Index at, auto lanes) LAMBDA {
        overlaps += lanes.get(all.image + offset + at) * lanes.get(upstream + at);
    });
    return sum_lanes<float>(overlaps);
}

template <int Channels = FEW>
void backward(const Samples* shared) {
    const Samples all = *shared;
    if constexpr (Channels > 0)
        if (all.channels != Channels) return backward<Channels - 1>(shared);
    Corners corners;
    for (Index first = 0; first < all.points; first += WIDTH) {
        corners.find<true>(all, first);
        const float* upstream = all.values + first * all.channels;
        Floats sums[3] = {load(corners.blank), load(corners.blank), load(corners.blank)};
        for (int corner = 0; corner < corners.count; corner++) {
            float overlaps[WIDTH] = {};
            for (int lane = 0; lane < corners.points; lane++)
                if (const int offset = corners.offsets[corner][lane]; offset >= 0)
                    overlaps[lane] = meet<Channels>(all, offset, upstream + lane * all.channels, corners.weights[corner][lane]);
            UNROLL for (int axis = 0; axis < 3; axis++) sums[axis] += load(overlaps) * corners.slopes[corner][axis];
        }
        for (int lane = 0; lane < corners.points && all.grid_grad; lane++)
            for (int axis = 0; axis < all.rank; axis++) all.grid_grad[(first + lane) * all.rank + axis] = sums[axis][lane];
    }
}

}  // namespace

const SamplingKernels sampling_kernels = {forward<>, backward<>};

}  // namespace ISA
