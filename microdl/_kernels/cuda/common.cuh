// What every kernel shares. The launcher defines TYPE_<dtype>, which picks the element type.
//
// Arrays are dense and channels-last, with 1-D and 2-D space padded to three axes. Grids and blocks have one dimension.
// Sums are added in an order that depends on the shapes alone, so results repeat bit for bit.

// `Stored` is what lies in memory, and `Real` is what arithmetic is done in.
#if defined(TYPE_float16)
#include <cuda_fp16.h>
using Stored = __half;
using Real = float;
#elif defined(TYPE_bfloat16)
#include <cuda_bf16.h>
using Stored = __nv_bfloat16;
using Real = float;
#elif defined(TYPE_float32)
using Stored = float;
using Real = float;
#else
using Stored = double;
using Real = double;
#endif

using Index = long long;  // counts of pixels fit in 31 bits, but offsets of elements need not
using Byte = unsigned char;

constexpr int THREADS = 256;
#ifndef RESIDENT_BLOCKS
#define RESIDENT_BLOCKS 2  // on a multiprocessor, which leaves each thread 128 registers
#endif
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#define OPTIONAL  // marks a pointer that may be null

template <class T>
__device__ inline T ceil_div(T count, T size) {
    return (count + size - 1) / size;
}

// This thread's number among all those of the grid.
__device__ inline Index thread_number() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

// Split off the digit of `number` that has `base` values.
__device__ inline unsigned take_digit(unsigned& number, unsigned base) {
    const unsigned digit = number % base;
    number /= base;
    return digit;
}

// A position in space, and what is left of its number: for a pixel, the sample that it belongs to.
struct Point {
    unsigned outer, at[3];
};

__device__ inline Point unravel(unsigned number, unsigned depth, unsigned height, unsigned width) {
    const unsigned w = take_digit(number, width), h = take_digit(number, height), d = take_digit(number, depth);
    return {number, {d, h, w}};
}

// How blocks share out a (rows, channels) matrix: each takes `lanes` adjacent channels, and one of `splits` sets of
// interleaved rows. A grid may cross the matrix several times, once for each `task`.
struct Partition {
    int rows, channels, lanes, splits;
};

// One thread's part of a Partition: its channel, in the rows first, first + step, ... short of stop.
struct Share {
    unsigned channel, first, step, stop, split, task;
    bool leads;  // whether it speaks for its channel in this block

    __device__ explicit Share(Partition partition) {
        const unsigned abreast = THREADS / partition.lanes, lane = threadIdx.x % partition.lanes;
        task = blockIdx.x;
        channel = take_digit(task, ceil_div<unsigned>(partition.channels, partition.lanes)) * partition.lanes + lane;
        split = take_digit(task, partition.splits);
        first = split * abreast + threadIdx.x / partition.lanes;
        step = partition.splits * abreast;
        const bool inside = channel < unsigned(partition.channels);
        stop = inside ? partition.rows : 0;
        leads = inside && threadIdx.x == lane;
    }
};

// The sum of `value` over the block's threads of one channel, for the thread that leads it. All must call this.
template <class T>
__device__ inline T channel_total(T value, Partition partition) {
    __shared__ T values[THREADS];
    values[threadIdx.x] = value;
    __syncthreads();
    if (int(threadIdx.x) < partition.lanes)
        for (int other = threadIdx.x + partition.lanes; other < THREADS; other += partition.lanes)
            value += values[other];
    __syncthreads();
    return value;
}
