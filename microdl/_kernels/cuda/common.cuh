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

constexpr int THREADS = 256, WARP = 32;
constexpr int MOST_SHARING_BLOCKS = 4096;  // in a grid whose sums are split, as in layout.py
#ifndef RESIDENT_BLOCKS
#define RESIDENT_BLOCKS 2  // on a multiprocessor, which leaves each thread 128 registers
#endif
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#define OPTIONAL  // marks a pointer that may be null
#define STRIDED   // and one to an array that may have gaps, or another order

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

// Combine `value` over the threads whose numbers differ only in the bits from `low` up to `high`, both powers of two.
// All of the block must call this, and all get their result.
template <class T, class Combine>
__device__ inline T across(T value, unsigned low, unsigned high, Combine combine) {
    __shared__ T values[THREADS];
    for (unsigned bit = low; bit < high; bit *= 2) {
        if (bit < WARP) {
            value = combine(value, __shfl_xor_sync(0xFFFFFFFFu, value, bit));
            continue;
        }
        values[threadIdx.x] = value;
        __syncthreads();
        value = combine(value, values[threadIdx.x ^ bit]);
        __syncthreads();
    }
    return value;
}

template <class T>
__device__ inline T sum_across(T value, unsigned low, unsigned high) {
    return across(value, low, high, [](T mine, T other) { return mine + other; });
}

// The sum of `value` over the block's threads of one channel.
template <class T>
__device__ inline T channel_total(T value, Partition partition) {
    return sum_across(value, partition.lanes, THREADS);
}

// Where the blocks that share a sum meet. There is one for all kernels, which run in turn and leave it ready.
struct Meeting {
    double parts[MOST_SHARING_BLOCKS][2][WARP];
    unsigned arrived[MOST_SHARING_BLOCKS];
};

// Add up each of `sums` over all the threads of a channel, in all its splits. The block that arrives last adds the
// parts, in an order that does not depend on which it is. True for the one thread that is to write the totals.
template <int COUNT>
__device__ inline bool finish_sums(double (&sums)[COUNT], const Share& share, Partition partition, Meeting* meeting) {
    for (double& sum : sums) sum = channel_total(sum, partition);
    if (partition.splits == 1) return share.leads;
    const unsigned lane = threadIdx.x % partition.lanes, splits = partition.splits;
    const unsigned party = share.task * ceil_div(partition.channels, partition.lanes) + share.channel / partition.lanes;
    volatile double(*parts)[2][WARP] = meeting->parts + party * splits;
    if (threadIdx.x == lane)
        for (int i = 0; i < COUNT; ++i) parts[share.split][i][lane] = sums[i];
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(&meeting->arrived[party], splits - 1) == splits - 1;  // and wraps to 0
    __syncthreads();
    if (!is_last) return false;
    __threadfence();
    for (int i = 0; i < COUNT; ++i) {
        double sum = 0;
        for (unsigned split = threadIdx.x / partition.lanes; split < splits; split += THREADS / partition.lanes)
            sum += parts[split][i][lane];
        sums[i] = channel_total(sum, partition);
    }
    return share.leads;
}

// A mean as the sum of two Reals, so that subtracting it loses nothing even far from zero.
struct Centre {
    Real high, low;

    __device__ explicit Centre(double mean) : high(Real(mean)), low(Real(mean - high)) {}
    __device__ Real deviation(Stored value) const { return Real(value) - high - low; }
};

// Unless a fault is on record already, record one: (number of the check, index).
__device__ inline void report(Index* fault, Index check, Index index) {
    if (atomicCAS(reinterpret_cast<unsigned long long*>(fault), 0ull, (unsigned long long)check) == 0) fault[1] = index;
}
