// Which input pixel each tap reads for each output pixel, in the forward pass and in the input gradient alike.

struct Axis {
    int size, length, kernel, stride, padding, dilation;  // the convolution takes `size` positions to `length`
};

// `inputs` and `outputs` are the channels of one group that a pass reads and writes.
struct Conv {
    int batch, groups, inputs, outputs;
    Axis axes[3];
};

// One axis of one phase of a pass. A strided input gradient has `stride` phases, each a plain correlation with only
// the taps that reach it, so that no zeros are multiplied. The forward pass has one.
// Sources are unsigned, so one that is before the start wraps around and fails the same test as one past the end.
struct Walk {
    unsigned count, first, step, extent;         // output i < count is written at first + i * step, of `extent`
    unsigned taps, first_tap, tap_step, kernel;  // its tap t < taps is weight first_tap + t * tap_step, of `kernel`
    unsigned origin, stride, reach, size;        // and reads the source origin + i * stride + t * reach, of `size`

    __device__ unsigned source(unsigned i, unsigned t) const { return origin + i * stride + t * reach; }
};

__device__ inline Walk forward_walk(Axis axis) {
    const unsigned length = axis.length, kernel = axis.kernel, stride = axis.stride, size = axis.size;
    return {length, 0, 1, length, kernel, 0, 1, kernel, unsigned(-axis.padding), stride, unsigned(axis.dilation), size};
}

__device__ inline Walk backward_walk(Axis axis, unsigned phase) {
    const unsigned size = axis.size, kernel = axis.kernel, stride = axis.stride, length = axis.length;
    Walk walk = {ceil_div(size - phase, stride), phase, stride, size, 0, 0, 0, kernel, 0, 1, 0, length};
    // The taps that land on an output are evenly spaced, so the first two describe them all.
    for (unsigned tap = 0; tap < kernel; ++tap) {
        const Index lag = Index(phase) + axis.padding - Index(tap) * axis.dilation;
        if (lag % axis.stride) continue;
        const unsigned source = unsigned(lag / axis.stride);
        if (walk.taps == 0) walk.first_tap = tap, walk.origin = source;
        if (walk.taps == 1) walk.tap_step = tap - walk.first_tap, walk.reach = source - walk.origin;
        ++walk.taps;
    }
    return walk;
}

// Fill the block's shared `walks` for phase number `phase`. All threads must call this.
__device__ inline void plan_walks(Walk* walks, const Conv& conv, bool backward, unsigned phase) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
        const Axis axis = conv.axes[a];
        const unsigned own = take_digit(phase, backward ? min(axis.stride, axis.size) : 1);
        if (int(threadIdx.x) == a) walks[a] = backward ? backward_walk(axis, own) : forward_walk(axis);
    }
    __syncthreads();
}

// The number of the pixel that `tap` of `output` reads along the first `axes` axes, or -1 if that is in the padding.
__device__ inline Index source_of(const Walk* walks, Point output, Point tap, int axes = 3) {
    Index pixel = output.outer;
#pragma unroll
    for (int a = 0; a < axes; ++a) {
        const unsigned source = walks[a].source(output.at[a], tap.at[a]);
        if (source >= walks[a].size) return -1;
        pixel = pixel * walks[a].size + source;
    }
    return pixel;
}

// The number of the pixel where `output` is written.
__device__ inline Index destination_of(const Walk* walks, Point output) {
    Index pixel = output.outer;
#pragma unroll
    for (int a = 0; a < 3; ++a) pixel = pixel * walks[a].extent + walks[a].first + output.at[a] * walks[a].step;
    return pixel;
}

// The number of `tap` among all of the weight's.
__device__ inline unsigned weight_of(const Walk* walks, Point tap) {
    unsigned number = 0;
#pragma unroll
    for (int a = 0; a < 3; ++a) number = number * walks[a].kernel + walks[a].first_tap + tap.at[a] * walks[a].tap_step;
    return number;
}
